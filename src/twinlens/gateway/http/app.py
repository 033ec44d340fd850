"""The application: each dialect's routes, the probes and the pages."""

from typing import Any

from fastapi import APIRouter, FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from twinlens.gateway.http import cohere, embeddings, page, post, ranking, search
from twinlens.gateway.http.gate import Gate
from twinlens.gateway.http.replies import RETRY_SOON, Refusal
from twinlens.gateway.http.routes import TheService
from twinlens.gateway.http.static_files import add_static_files
from twinlens.gateway.service import Service
from twinlens.system import metrics
from twinlens.wire.errors import Code, ServiceError

_DESCRIPTION = (
    'An Item is a string, {"text": string} or {"image": string}. A bare string is a text, unless it is a data URI; '
    "one that names a picture is refused. An image is a data URI, base64, or a URL on a host that the server allows. "
    "If the server has a key, send it as Authorization: Bearer KEY."
)
_NO_KEY: dict[str, Any] = {"security": []}

_operations = APIRouter(default_response_class=PlainTextResponse)


@_operations.get("/metrics", summary="Prometheus metrics of every replica")
async def metrics_page(service: TheService) -> Response:
    return Response(await service.metrics_page(), media_type=metrics.CONTENT_TYPE)


@_operations.get(
    "/readyz", summary="200 while every stage has a live replica, or else 503", openapi_extra=_NO_KEY
)
async def readyz(service: TheService) -> Response:
    return (
        PlainTextResponse(problem, 503, RETRY_SOON)
        if (problem := service.problem)
        else PlainTextResponse("ok")
    )


@_operations.get("/livez", summary="200 while the gateway runs", openapi_extra=_NO_KEY)
async def livez() -> Response:
    return PlainTextResponse("ok")


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        from importlib.metadata import version

        self.version = version("twinlens")
        described: dict[str, Any] = super().openapi() | {"security": [{"key": []}]}
        described["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return described


def create_app(service: Service) -> FastAPI:
    routers: tuple[APIRouter, ...] = (
        embeddings.posted,
        cohere.posted,
        ranking.posted,
        post.posted,
        page.posted,
        embeddings.models,
        _operations,
    )
    if service.on_demand:
        # Imported here, since it brings Pillow into the gateway.
        from twinlens.gateway.http import immich

        routers = immich.posted, immich.probes, _operations
    routes: list[Any] = [route for router in routers for route in router.routes]
    routes += search.posted.routes if service.has_index else []
    app = _App(
        routes=routes,
        title="twinlens",
        description=_DESCRIPTION,
        # FastAPI's own pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        separate_input_output_schemas=False,
        exception_handlers={HTTPException: _no_route},
    )
    app.state.service = service
    public = {"/openapi.json", *(route.path for route in routes if route.openapi_extra == _NO_KEY)}
    public |= add_static_files(app, {"/": "index.html", "/docs": "index.html"})
    fingerprint = "" if service.on_demand else service.pipeline(None).info.fingerprint
    app.add_middleware(Gate, service.settings, frozenset(public), fingerprint)
    return app


async def _no_route(_: Request, error: Any) -> Response:
    if error.status_code == 405:
        methods = error.headers["Allow"]
        raise Refusal(405, Code.INVALID, f"this route takes only {methods}", {"Allow": methods})
    raise ServiceError(Code.NOT_FOUND, "no such route: /docs lists them")
