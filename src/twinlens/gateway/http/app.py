"""The application: each dialect's routes, the probes and the pages."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from twinlens import probes
from twinlens.gateway.http import cohere, embeddings, page, post, ranking
from twinlens.gateway.http.gate import Gate
from twinlens.gateway.http.replies import RETRY_SOON, Refusal
from twinlens.gateway.http.routes import TheService
from twinlens.gateway.service import Service
from twinlens.system import metrics
from twinlens.wire.errors import Code, ServiceError

_DESCRIPTION = (
    'An Item is a string, {"text": string} or {"image": string}. A bare string is a text, unless it is a data URI; '
    "one that names a picture is refused. An image is a data URI, base64, or a URL on a host that the server allows. "
    "If the server has a key, send it as Authorization: Bearer KEY."
)
_PAGES = {"index.html": "/", "docs.html": "/docs"}
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".jpg": "image/jpeg",
}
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
    routers = (
        embeddings.posted,
        cohere.posted,
        ranking.posted,
        post.posted,
        page.posted,
        embeddings.models,
        _operations,
    )
    routes: list[Any] = [route for router in routers for route in router.routes]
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
    for path, response in _files().items():
        app.add_route(path, _always(response), include_in_schema=False)
        public.add(path)
    app.add_middleware(Gate, service, frozenset(public))
    return app


async def _no_route(_: Request, error: Any) -> Response:
    if error.status_code == 405:
        methods = error.headers["Allow"]
        raise Refusal(405, Code.INVALID, f"this route takes only {methods}", {"Allow": methods})
    raise ServiceError(Code.NOT_FOUND, "no such route: /docs lists them")


def _files() -> dict[str, Response]:
    static = {
        _PAGES.get(file.name, f"/static/{file.name}"): file
        for file in files(__package__).joinpath("static").iterdir()
    }
    samples = {f"/static/samples/{photo.name}": photo for photo in probes.PHOTOS}
    return {
        path: Response(file.read_bytes(), media_type=media_type)
        for path, file in (static | samples).items()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }


def _always(response: Response) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(_: Request) -> Response:
        return response

    return endpoint
