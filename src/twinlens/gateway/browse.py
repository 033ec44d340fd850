"""The server of `twinlens browse`: a page for one folder's library, on loopback.

Any user of the machine can reach that port, so every address holds a secret. A cookie would not do: browsers send
it to every port of a host.
"""

import asyncio
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Header, Response
from pydantic import NonNegativeInt

from twinlens.collection.entries import Entry
from twinlens.collection.library import Library, Picture, picture_of
from twinlens.collection.pixels import SIDE, Squares
from twinlens.collection.walk import image_stamp
from twinlens.gateway.http.gate import Gate
from twinlens.gateway.http.static_files import add_static_files
from twinlens.inputs.spec import Preview
from twinlens.pipeline.settings import Limits, ServerSettings, from_variables
from twinlens.runtime.ports import listen_on, reserve
from twinlens.wire.errors import Code, ServiceError

_PAGE = 60
_SIDES = {"small": 480, "large": 2048}
# As in page.js: a phrase fits a photo if it is nearer to it than these words are.
_NEUTRAL = "a photo"


class Browsing:
    """What the page asks for. Each public method but `close` is a route, and runs in a thread."""

    def __init__(self, library: Library, folder: Path) -> None:
        self._library, self._folder = library, folder
        # Whoever updates the library keeps these current: its action, how many are done, and of how many.
        self.progress: tuple[str, int, int] | None = ("reading the folder", 0, 0)
        self.unreadable = 0
        self._decoders = Squares(SIDE, Limits.among(from_variables()))
        self._comparing = threading.Lock()
        # With the size of the library that they were found in.
        self._groups: tuple[int, list[list[Picture]]] = 0, []

    def state(self) -> dict[str, Any]:
        counts = {"photos": len(self._library), "unreadable": self.unreadable}
        return {"folder": _printable(self._folder.resolve().name), "progress": self.progress, **counts}

    def pictures(self, q: str = "", like: str = "", start: NonNegativeInt = 0) -> dict[str, Any]:
        """The newest, or the nearest to a phrase or to a picture."""
        library, end = self._library, start + _PAGE
        query = library.picture(like) if like else q.strip()
        if not query or not library:
            return _page([*map(self._described, library.listing(end)[start:])])
        vector = library.vector(query, (), ())
        found = [picture for picture, _ in library.search(vector, end)[start:]]
        page = _page([*map(self._described, found)])
        if not like and not start:
            margins = vector - library.vector(_NEUTRAL, (), ())
            page["fits"] = any(library.vector(picture, (), ()) @ margins >= 0 for picture in found)
        return page

    def duplicates(self, start: NonNegativeInt = 0) -> dict[str, Any]:
        with self._comparing:
            if not start and (size := len(self._library)) != self._groups[0]:
                self._groups = size, self._library.duplicates()
        return _page([[*map(self._described, group)] for group in self._groups[1][start : start + _PAGE]])

    def about(self, id: str) -> dict[str, Any]:
        return self._described(self._library.picture(id))

    def preview(self, id: str, size: Literal["small", "large"], if_none_match: str = Header("")) -> Response:
        picture, headers = self._library.picture(id), {"etag": f'"{id}"'}
        if if_none_match == headers["etag"]:
            return Response(status_code=304, headers=headers)
        jpeg = asyncio.run(self._decoders.decode(Preview(_content(picture), _SIDES[size]), (size,)))
        return Response(jpeg.tobytes(), media_type="image/jpeg", headers=headers)

    def close(self) -> None:
        self._decoders.close()

    def _described(self, picture: Picture) -> dict[str, Any]:
        size = None
        with suppress(OSError):
            size = Path(picture.path).stat().st_size
        return {
            "id": picture.id,
            "name": _printable(Path(picture.name).relative_to(self._folder)),
            "bytes": size,
        }


def _page(items: list[Any]) -> dict[str, Any]:
    return {"items": items, "more": len(items) == _PAGE}


def _printable(name: str | Path) -> str:
    return os.fsencode(name).decode(errors="replace")


def _content(picture: Picture) -> bytes:
    """Only of the file that was indexed, and not of one that has taken its place."""
    with suppress(OSError, ValueError):
        if picture_of(Entry(picture.name, picture.path, str(image_stamp(picture.path)))) == picture:
            return Path(picture.path).read_bytes()
    raise ServiceError(Code.NOT_FOUND, "the file has changed or gone since it was indexed")


def _create_app(browsing: Browsing, secret: str, settings: ServerSettings) -> FastAPI:
    def refuse(*_: object) -> Any:
        raise ServiceError(
            Code.FORBIDDEN, "open the address that twinlens browse printed when it last started"
        )

    async def check(key: str) -> None:
        if not secrets.compare_digest(key.encode(), secret.encode()):
            refuse()

    private = APIRouter(prefix="/{key}", dependencies=[Depends(check)])
    private.get("/state")(browsing.state)
    private.get("/pictures")(browsing.pictures)
    private.get("/duplicates")(browsing.duplicates)
    private.get("/pictures/{id}")(browsing.about)
    private.get("/pictures/{id}/{size}")(browsing.preview)
    app = FastAPI(openapi_url=None, exception_handlers={404: refuse})
    # Other origins may load these, since a link in a terminal or a file is one. They hold nothing of the folder.
    public = add_static_files(app, {"/{key}/": "browse.html"}) | {f"/{secret}/"}
    app.include_router(private)
    app.add_middleware(Gate, settings, frozenset(public))
    return app


@contextmanager
def serving(browsing: Browsing, port: int) -> Iterator[str]:
    """Serves from a thread of its own, and gives the page's address. Port 0 is any free one."""
    settings, secret = ServerSettings.among({"port": port}), secrets.token_urlsafe(16)
    app = _create_app(browsing, secret, settings)
    server = uvicorn.Server(
        uvicorn.Config(
            app, log_config=None, log_level="critical", lifespan="off", timeout_graceful_shutdown=1
        )
    )
    with closing(reserve(settings.host, port)) as holder:
        port = holder.getsockname()[1]
        thread = threading.Thread(target=server.run, args=[[listen_on(settings.host, port)]], daemon=True)
        thread.start()
        try:
            yield f"http://{settings.host}:{port}/{secret}/"
        finally:
            server.should_exit = True
            thread.join()
