"""The pages' own files, served from memory."""

from collections.abc import Awaitable, Callable, Mapping
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from twinlens import probes

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".jpg": "image/jpeg",
}


def add_static_files(app: FastAPI, pages: Mapping[str, str]) -> set[str]:
    """Serves each of `pages` by its path, with all that pages load. Returns the paths."""
    folder = files(__package__) / "static"
    served = {f"/static/{file.name}": file for file in folder.iterdir() if not file.name.endswith(".html")}
    served |= {f"/static/samples/{photo.name}": photo for photo in probes.PHOTOS}
    served |= {path: folder / name for path, name in pages.items()}
    for path, file in served.items():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            app.add_route(
                path, _always(Response(file.read_bytes(), media_type=media_type)), include_in_schema=False
            )
    return set(served)


def _always(response: Response) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(_: Request) -> Response:
        return response

    return endpoint
