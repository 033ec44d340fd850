"""What every request passes: who may call, the headers of every reply, and errors on their way out."""

import ipaddress
import re

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from twinlens.gateway.http.replies import error_reply
from twinlens.pipeline.settings import ServerSettings
from twinlens.runtime.auth import check_key
from twinlens.system import metrics
from twinlens.system.logs import as_service_error
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import FINGERPRINT_KEY

_BROWSER_RULES = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class Gate:
    def __init__(
        self, app: ASGIApp, settings: ServerSettings, public_paths: frozenset[str], fingerprint: str = ""
    ) -> None:
        self._app, self._public_paths = app, public_paths
        self._key, self._own_name = settings.key, settings.host.lower()
        # With neither a key nor no_auth, the launcher has made sure that the host is a loopback one.
        self._local_only = not self._key and (not settings.no_auth or _is_loopback(self._own_name))
        self._headers = [(name.encode(), value.encode()) for name, value in _BROWSER_RULES.items()]
        self._default_fingerprint = fingerprint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        public, has_started = scope["path"] in self._public_paths, False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started, message = True, {**message, "headers": [*message["headers"], *self._headers]}
                if fingerprint := scope["served"].get("fingerprint"):
                    message["headers"].append((FINGERPRINT_KEY.encode(), fingerprint.encode()))
            await send(message)

        scope["served"] = {}
        try:
            headers = Headers(scope=scope)
            if self._local_only:
                self._refuse_foreign_host(headers)
            if not public:
                _refuse_other_origins(headers)
                check_key(self._key, headers.get("authorization"))
                # A route replaces it when it finds that another model is meant.
                scope["served"]["fingerprint"] = self._default_fingerprint
            await self._app(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as raised:
            error = (as_service_error if public else metrics.as_request_error)(raised, "gateway")
            if not has_started:
                await error_reply(error)(scope, receive, send_with_headers)

    def _refuse_foreign_host(self, headers: Headers) -> None:
        """A web page can point its own name at 127.0.0.1, and then counts as the same origin."""
        name = re.sub(r":\d*$", "", headers.get("host", self._own_name)).strip("[]").lower()
        if name != self._own_name and not _is_loopback(name):
            raise ServiceError(
                Code.FORBIDDEN,
                "a server without a key answers only to localhost: set TWINLENS_API_KEY to use another name",
            )


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _refuse_other_origins(headers: Headers) -> None:
    """Sec-Fetch-Site holds behind a proxy that rewrites Host, but browsers send it only to secure origins."""
    if site := headers.get("sec-fetch-site"):
        foreign = site not in ("same-origin", "none")
    else:
        origin = headers.get("origin")
        foreign = origin is not None and origin.partition("://")[2] != headers.get("host")
    if foreign:
        raise ServiceError(Code.FORBIDDEN, "web pages from other origins may not call this server")
