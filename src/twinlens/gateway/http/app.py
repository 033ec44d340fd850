"""Which path leads where."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from twinlens import probes
from twinlens.gateway.http import embeddings, openapi, post, ranking
from twinlens.gateway.http.bodies import Body, Intake
from twinlens.gateway.http.gate import Gate
from twinlens.gateway.http.replies import RETRY_SOON, Refusal, json_reply
from twinlens.gateway.service import Service
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import RANK

_PAGES = {"index.html": "/", "docs.html": "/docs"}
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".jpg": "image/jpeg",
}


def create_app(service: Service) -> Starlette:
    intake = Intake(service.settings)

    def posted(path: str, answer: Callable[[Service, Body], Coroutine[Any, Any, Any]]) -> Route:
        async def endpoint(request: Request) -> Response:
            async with intake.read(request) as body:
                return json_reply(await _while_connected(request, answer(service, body)))

        return Route(path, endpoint, methods=["POST"])

    async def models(_: Request) -> Response:
        return json_reply(embeddings.ModelList(data=[embeddings.served_model(service)]))

    async def model(request: Request) -> Response:
        service.check_model_name(request.path_params["model"])
        return json_reply(embeddings.served_model(service))

    async def metrics(_: Request) -> Response:
        return Response(await service.metrics_page(), media_type=CONTENT_TYPE_LATEST)

    async def readyz(_: Request) -> Response:
        if problem := service.problem:
            return PlainTextResponse(problem, 503, RETRY_SOON)
        return PlainTextResponse("ok")

    guarded = [
        posted("/v1/embeddings", embeddings.embed),
        posted("/v1/rerank", partial(ranking.rerank, return_documents=True)),
        posted("/v2/rerank", partial(ranking.rerank, return_documents=False)),
        posted("/rank", _rank),
        posted("/post", post.post),
        Route("/v1/models", models),
        Route("/v1/models/{model:path}", model),
        Route("/metrics", metrics),
    ]
    public = [
        Route("/readyz", readyz),
        Route("/livez", _always(PlainTextResponse("ok"))),
        Route("/openapi.json", _always(json_reply(openapi.describe()))),
        *_files(),
    ]
    app = Starlette(
        routes=[*guarded, *public],
        middleware=[Middleware(Gate, service, frozenset(route.path for route in public))],
        exception_handlers={HTTPException: _no_route},
    )
    app.router.redirect_slashes = False
    return app


async def _rank(service: Service, body: Body) -> Any:
    """Jina's client reads /openapi.json, and sends its own form to any path that is named like its endpoint."""
    if "data" in body.fields:
        return await post.post(service, body, default_endpoint=RANK)
    return await ranking.rank(service, body)


async def _while_connected(request: Request, work: Coroutine[Any, Any, Any]) -> Any:
    # Once the body is read, the only message left to receive is that the client has gone.
    answer, gone = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        gone.cancel()


async def _no_route(_: Request, error: Any) -> Response:
    if error.status_code == 405:
        methods = error.headers["Allow"]
        raise Refusal(405, Code.INVALID, f"this route takes only {methods}", {"Allow": methods})
    raise ServiceError(Code.NOT_FOUND, "no such route: /docs lists them")


def _files() -> list[Route]:
    static = {
        _PAGES.get(file.name, f"/static/{file.name}"): file
        for file in files(__package__).joinpath("static").iterdir()
    }
    samples = {f"/static/samples/{photo.name}": photo for photo in probes.PHOTOS}
    return [
        Route(path, _always(Response(file.read_bytes(), media_type=media_type)))
        for path, file in (static | samples).items()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    ]


def _always(response: Response) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(_: Request) -> Response:
        return response

    return endpoint
