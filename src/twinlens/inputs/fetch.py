"""Downloads images, from the hosts that the operator allows and no others."""

import asyncio
import io
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

import aiohttp
from yarl import URL

from twinlens.wire.errors import Code, ServiceError

MAX_REDIRECTS = 5
# A host must send this much before room is kept for the rest, so that a silent one holds none.
_SMALL_BYTES = 1 << 20
_REDIRECTS = {301, 302, 303, 307, 308}
_URL_CHARACTERS = "%:/?#[]@!$&'()*+,;="
_HOST_RULE = re.compile(r"(?P<wildcard>\*\.)?(?P<authority>([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d+)?)")

_MakeRoom = Callable[[int], Awaitable[None]]


@dataclass(frozen=True)
class HostRule:
    host: str
    port: int | None
    wildcard: bool

    @classmethod
    def parse(cls, entry: str) -> "HostRule":
        match = _HOST_RULE.fullmatch(entry)
        url = _http_url(f"http://{match['authority']}") if match else None
        if match is None or url is None:
            raise ServiceError(
                Code.SETUP, f"allow_hosts entry {entry!r} must look like host, host:port or *.example.com"
            )
        return cls(_host(url), url.explicit_port, bool(match["wildcard"]))

    def allows(self, url: URL) -> bool:
        host = _host(url)
        named = host.endswith(f".{self.host}") if self.wildcard else host == self.host
        return named and self.port in (None, url.port)


class ImageFetcher:
    """Fetches http(s) URLs. `max_bytes` and `timeout` (seconds) cap each fetch, redirects included."""

    def __init__(self, allowed_hosts: Sequence[str], max_bytes: int, timeout: float) -> None:
        self._rules = [HostRule.parse(entry) for entry in allowed_hosts]
        self._max_bytes = max_bytes
        self._timeout = timeout
        self._session: aiohttp.ClientSession | None = None

    async def fetch(self, url: str, make_room: _MakeRoom) -> bytes:
        """`make_room` is awaited with the most that a large image may hold. That wait is not the host's time."""
        now = asyncio.get_running_loop().time

        async def untimed(size: int) -> None:
            left = (timer.when() or 0) - now()
            timer.reschedule(None)
            await make_room(size)
            timer.reschedule(now() + left)

        try:
            async with asyncio.timeout(self._timeout) as timer:
                return await self._follow(url, untimed)
        except TimeoutError:
            raise ServiceError(
                Code.INVALID, f"the image URL did not finish downloading in {self._timeout:g} s"
            ) from None
        except (aiohttp.ClientError, ValueError) as error:
            # The library's own message can hold the whole URL, with a signature or password in it.
            raise ServiceError(Code.INVALID, f"cannot fetch the image URL: {_cause(error)}") from None

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()
            self._session = None

    async def _follow(self, address: str, make_room: _MakeRoom) -> bytes:
        url = self._allowed(address, "the image URL")
        for _ in range(MAX_REDIRECTS + 1):
            async with self._open_session().get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await self._read(response, make_room)
                target = url.join(URL(response.headers["Location"], encoded=True))
            url = self._allowed(str(target), "the image URL's redirect")
        raise ServiceError(Code.INVALID, f"the image URL redirects more than {MAX_REDIRECTS} times")

    def _allowed(self, address: str, subject: str) -> URL:
        url = _http_url(address)
        if url is None:
            raise ServiceError(
                Code.INVALID,
                f"{subject} is not an http(s) address, and the server opens no paths: "
                "send the image's bytes or a data URI",
            )
        if not any(rule.allows(url) for rule in self._rules):
            raise ServiceError(
                Code.INVALID,
                f"{subject} names the host {url.host_port_subcomponent!r:.300}, which the server may not "
                "fetch from: the allow_hosts setting enables it",
            )
        return url

    async def _read(self, response: aiohttp.ClientResponse, make_room: _MakeRoom) -> bytes:
        if response.status != 200:
            raise ServiceError(Code.INVALID, f"the image URL answered with HTTP status {response.status}")
        self._check_size(response.content_length or 0)
        declared = None if "Content-Encoding" in response.headers else response.content_length
        body = io.BytesIO()
        async for chunk in response.content.iter_any():
            if body.tell() <= _SMALL_BYTES < body.tell() + len(chunk):
                await make_room(declared or self._max_bytes)
            body.write(chunk)
            self._check_size(body.tell())
        return body.getvalue()

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise ServiceError(
                Code.TOO_LARGE, f"the image URL holds more than the limit of {self._max_bytes:,} bytes"
            )

    def _open_session(self) -> aiohttp.ClientSession:
        # Made on first use, because a session belongs to the event loop that is running.
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # The gateway bounds the fetches. A bound here would let a silent host keep others waiting.
                connector=aiohttp.TCPConnector(limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"Accept-Encoding": "identity", "User-Agent": "twinlens"},
                timeout=aiohttp.ClientTimeout(),
            )
        return self._session


def _http_url(address: str) -> URL | None:
    try:
        url = URL(address)
    except ValueError:
        return None
    if url.scheme not in ("http", "https") or not url.raw_host:
        return None
    # Parsing rewrites escapes, which would break a signed URL: keep the path and query as written.
    written = urlsplit(quote(address, safe=_URL_CHARACTERS, errors="replace"))
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority,
        path=written.path,
        query_string=written.query,
        encoded=True,
    )


def _host(url: URL) -> str:
    return (url.raw_host or "").removesuffix(".")


def _cause(error: Exception) -> str:
    match error:
        case aiohttp.ClientSSLError():
            return "the host's TLS handshake or certificate failed"
        case aiohttp.ClientConnectorError():
            return "no connection to its host"
        case aiohttp.ClientPayloadError():
            return "the download broke off or is damaged"
        case _:
            return "its host gave no valid HTTP answer"
