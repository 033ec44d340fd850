"""The protocol of Immich's machine-learning service. Its CLIP tasks are done here, and the rest passed on."""

import io
from typing import Any, Literal, cast

from pydantic import AnyHttpUrl, Field, TypeAdapter
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response

from twinlens.gateway import guard
from twinlens.gateway.admission import Load
from twinlens.gateway.http.bodies import Upload
from twinlens.gateway.http.replies import Refusal, Shape
from twinlens.gateway.http.routes import Call, new_router
from twinlens.gateway.on_demand import OnDemand
from twinlens.gateway.service import Job
from twinlens.inputs.formats import identify
from twinlens.model.immich import read_name
from twinlens.system.logs import log
from twinlens.wire.arrays import read_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.items import well_formed
from twinlens.wire.messages import ENCODE
from twinlens.wire.requests import DROP_IMAGE_CONTENT, ITEM_ERRORS, LANGUAGE, docs_of, error_of, new_request

posted, probes = new_router(posted=True), new_router()

_VIA = "1.1 twinlens"
_CONNECT_SECONDS = 10


class PredictRequest(Shape):
    entries: Any = None
    """JSON, such as {"clip":{"textual":{"modelName":"ViT-B-32__openai"}}}."""
    image: Any = None
    text: str | None = None


class _Options(Shape):
    language: str | None = None


class _Entry(Shape):
    name: str = Field(alias="modelName")
    options: _Options = _Options()


_TASKS = TypeAdapter(dict[str, dict[str, Any]])
_TOWERS = TypeAdapter(dict[Literal["visual", "textual"], _Entry])


@probes.get("/", summary="Says which protocol this is", openapi_extra={"security": []})
async def root() -> dict[str, str]:
    return {"message": "Immich ML"}


@probes.get("/ping", summary="pong, even while a model loads", openapi_extra={"security": []})
async def ping() -> Response:
    return PlainTextResponse("pong")


@posted.post("/predict", summary="One of Immich's tasks, sent as a form")
async def predict(asked: PredictRequest, call: Call) -> Any:
    towers = cast(OnDemand, call.service.on_demand)
    try:
        if task := _clip_task(asked.entries):
            return await _encode(asked, call, towers, *task)
        return await _forward(asked, call, towers.settings.forward)
    except ServiceError as error:
        # Immich's own log shows only the status.
        log.warning("/predict failed: %s", error)
        raise


def _clip_task(entries: Any) -> tuple[str, _Entry] | None:
    """The tower and its model, or None if any other task is asked for."""
    try:
        tasks = _TASKS.validate_json(entries)
        if tasks.keys() - {"clip"}:
            return None
        [task] = _TOWERS.validate_python(tasks.get("clip")).items()
    except ValueError:
        form = '{"clip":{"visual":{"modelName":NAME}}}, or the same with "textual"'
        raise Refusal(422, Code.INVALID, f"entries must be JSON of the form {form}") from None
    return task


async def _encode(
    asked: PredictRequest, call: Call, towers: OnDemand, tower: str, entry: _Entry
) -> dict[str, Any]:
    name, service, is_image = read_name(entry.name), call.service, tower == "visual"
    request = new_request(ENCODE, **{ITEM_ERRORS: True, DROP_IMAGE_CONTENT: True})
    if is_image and isinstance(asked.image, Upload):
        docs_of(request).add(blob=asked.image.data)
    elif not is_image and asked.text:
        docs_of(request).add(text=well_formed(asked.text))
        if name.startswith("nllb") and entry.options.language is not None:
            request.parameters[LANGUAGE] = entry.options.language
    else:
        raise ServiceError(Code.INVALID, f"the form needs {'one image, as a file' if is_image else 'a text'}")

    # Immich does not try again, so a call waits for room.
    load = guard.check(request, call.body.size, service.limits)
    await service.admission.admit(load, call.peer, call.held, waits=True)
    async with towers.use(name, load.kind) as pipeline:
        call.scope["served"]["fingerprint"] = pipeline.info.fingerprint
        [doc] = docs_of(await service.run(Job(request, load, pipeline, call.peer)))
    if error := error_of(doc):
        raise error
    reply: dict[str, Any] = {"clip": to_json(read_array(doc.embedding).tolist()).decode()}
    if is_image:
        # Only the header is read, of a file that a decoder has just read whole.
        with identify(asked.image.data).open(io.BytesIO(asked.image.data)) as image:
            reply |= {"imageHeight": image.height, "imageWidth": image.width}
    return reply


async def _forward(asked: PredictRequest, call: Call, url: AnyHttpUrl | None) -> Response:
    import aiohttp

    if not url:
        fix = "for faces and OCR, start it with --forward and the URL of Immich's own service"
        raise Refusal(501, Code.SETUP, f"twinlens does only smart search: {fix}")
    if Headers(scope=call.scope).get("via") == _VIA:
        raise Refusal(508, Code.SETUP, "--forward leads to twinlens, and must lead to Immich's own service")
    await call.service.admission.admit(Load(1, 1, call.body.size), call.peer, call.held, waits=True)
    form = aiohttp.FormData(default_to_multipart=True)
    for name, value in vars(asked).items():
        if isinstance(value, Upload):
            form.add_field(name, io.BytesIO(value.data), filename="blob")
        elif isinstance(value, str):
            form.add_field(name, well_formed(value))
    try:
        # No limit on the reply: that service may be downloading a model.
        async with aiohttp.request(
            "POST",
            f"{str(url).rstrip('/')}/predict",
            data=form,
            headers={"Via": _VIA},
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
        ) as reply:
            return Response(await reply.read(), reply.status, media_type=reply.headers.get("Content-Type"))
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = f"Immich's own service at {url.host}:{url.port} did not answer ({type(error).__name__})"
        raise Refusal(502, Code.UNAVAILABLE, cause) from None
