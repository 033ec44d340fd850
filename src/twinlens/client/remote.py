"""The clients of a server."""

import os

from .batches import BaseSession
from .search import AsyncSearchSession, SearchSession

DEFAULT_SERVER = "grpc://127.0.0.1:51000"


class _Remote(BaseSession):
    def __init__(
        self,
        server: str | None = None,
        *,
        model: str | None = None,
        language: str | None = None,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        retry_for: float = 120,
        batch_size: int = 32,
        in_flight: int | None = None,
    ) -> None:
        """
        `server` is grpc://host:port, or grpcs:// for TLS, with `ca_file` for a private authority.
        It defaults to TWINLENS_SERVER or else this machine, `api_key` to TWINLENS_API_KEY, and `model` to
        the server's first. `timeout` limits each request, in seconds, and `retry_for` how long a full or
        restarting server is tried again. A request holds up to `batch_size` images, or several times as many
        texts, and `in_flight` requests are sent ahead: by default, as many as keep the server busy.
        `language` is that of the texts, such as de, which only NLLB's models read.
        """
        # Imported here, so that a model in this process runs without gRPC.
        from .channel import Channel

        server = server or os.environ.get("TWINLENS_SERVER") or DEFAULT_SERVER
        key = (api_key or os.environ.get("TWINLENS_API_KEY", "")).strip()
        super().__init__(
            Channel(server, key, ca_file, timeout, retry_for), batch_size, in_flight, model, language
        )


class Client(_Remote, SearchSession):
    """Keeps its connection. Threads may share it."""


class AsyncClient(_Remote, AsyncSearchSession):
    """`Client` for asyncio. It also takes asynchronous iterables."""
