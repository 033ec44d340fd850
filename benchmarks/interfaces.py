"""Each way that users call twinlens, behind one pair of methods."""

import asyncio
import base64
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
import clip_client
from docarray import Document

from twinlens import AsyncClient
from twinlens.runtime.local import LocalServer

Items = Sequence[str | bytes]

HTTP_BATCH_ITEMS, HTTP_BATCH_BYTES, HTTP_IN_FLIGHT = 32, 16 << 20, 2


class Interface:
    def __init__(self, server: LocalServer) -> None:
        self.server = server

    async def prepare(self, items: Items) -> Any:
        """What a user would already have before the call. It is not timed."""
        return items

    async def encode(self, items: Any) -> None:
        raise NotImplementedError

    async def rank(self, photos: Any, labels: Sequence[str]) -> None:
        """Rank the same labels for each photo."""
        raise NotImplementedError

    async def close(self) -> None:
        pass


class OurClient(Interface):
    def __init__(self, server: LocalServer) -> None:
        self._client = AsyncClient(server.grpc)

    async def encode(self, items: Items) -> None:
        await self._client.encode(items)

    async def rank(self, photos: Items, labels: Sequence[str]) -> None:
        for photo in photos:
            await self._client.rank(photo, labels)

    async def close(self) -> None:
        await self._client.close()


class ClipClient(Interface):
    def __init__(self, server: LocalServer) -> None:
        self._client = clip_client.Client(server.grpc)

    async def encode(self, items: Items) -> None:
        await self._client.aencode([Document(content=item) for item in items])

    async def rank(self, photos: Items, labels: Sequence[str]) -> None:
        queries = [
            Document(blob=photo, matches=[Document(text=label) for label in labels]) for photo in photos
        ]
        await self._client.arank(queries)


class Http(Interface):
    def __init__(self, server: LocalServer) -> None:
        self._session = aiohttp.ClientSession(server.http)
        self._slots = asyncio.Semaphore(HTTP_IN_FLIGHT)

    async def encode(self, items: Items) -> None:
        size = max(1, min(HTTP_BATCH_ITEMS, HTTP_BATCH_BYTES // len(items[0])))
        await asyncio.gather(*(self._embed(items[at : at + size]) for at in range(0, len(items), size)))

    async def rank(self, photos: Items, labels: Sequence[str]) -> None:
        for photo in photos:
            await self._post("/rank", {"query": as_string(photo), "candidates": labels})

    async def close(self) -> None:
        await self._session.close()

    async def _embed(self, items: Items) -> None:
        async with self._slots:
            await self._post(
                "/v1/embeddings", {"input": [*map(as_string, items)], "encoding_format": "base64"}
            )

    async def _post(self, path: str, body: dict[str, Any]) -> None:
        while True:
            async with self._session.post(path, json=body) as response:
                if response.status != 429:
                    response.raise_for_status()
                    await response.json()
                    return
            await asyncio.sleep(0.5)


class CommandLine(Interface):
    """Timed from the start of the process to its end, against a running server."""

    def __init__(self, server: LocalServer) -> None:
        super().__init__(server)
        self._scratch = tempfile.TemporaryDirectory()

    async def prepare(self, items: Items) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
        if isinstance(items[0], str):
            (folder / "lines.txt").write_text("\n".join(map(str, items)))
            return folder / "lines.txt"
        for index, item in enumerate(items):
            (folder / f"{index}.jpg").write_bytes(bytes(item))
        return folder

    async def encode(self, items: Path) -> None:
        await self._run("embed", items, "-o", f"{items}.npz")

    async def rank(self, photos: Path, labels: Sequence[str]) -> None:
        for photo in await asyncio.to_thread(lambda: sorted(photos.iterdir())):
            await self._run("rank", photo, *labels)

    async def close(self) -> None:
        self._scratch.cleanup()

    async def _run(self, *arguments: str | Path) -> None:
        command = (sys.executable, "-m", "twinlens", *arguments, "--server", self.server.grpc)
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
        _, errors = await process.communicate()
        if process.returncode:
            raise RuntimeError(errors.decode())


def as_string(item: str | bytes) -> str:
    return item if isinstance(item, str) else "data:image/jpeg;base64," + base64.b64encode(item).decode()


INTERFACES = {"client": OurClient, "clip_client": ClipClient, "HTTP": Http, "command line": CommandLine}
