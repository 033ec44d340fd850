"""What the four executors share."""

from contextvars import ContextVar
from typing import Any

from docarray.proto.docarray_pb2 import DocumentArrayProto
from jina import DocumentArray, Executor, requests

from twinlens.pipeline.settings import Settings
from twinlens.wire.messages import ENCODE, RANK, Request
from twinlens.wire.requests import new_request

# How the launcher hands a replica its settings. Jina's `uses_with` would expand `$` and `{}` in their values.
current_settings: ContextVar[Settings | None] = ContextVar("settings", default=None)


class Stage(Executor):
    """An executor that works on a request in place, in its wire form.

    `twinlens serve` calls `process` directly. Under Jina's own runtime the endpoints below lead to it,
    and the settings come from TWINLENS_* variables.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.settings = current_settings.get() or Settings.load()
        self.threads = self.settings.usable_threads
        self.model = self.settings.load_model()

    async def process(self, request: Request) -> None:
        raise NotImplementedError

    def fault(self) -> str | None:
        """Why this replica must be restarted, if it must."""
        return None

    def status(self) -> dict[str, Any]:
        """What the gateway and the start-up report are told about this replica."""
        return {}

    async def aclose(self) -> None:
        """Release what needs the event loop. Jina's `close` follows."""

    @requests
    async def on_any(self, docs: DocumentArray, parameters: dict[str, Any], **kwargs: Any) -> DocumentArray:
        return await self._process_documents(ENCODE, docs, parameters)

    @requests(on=RANK)
    async def on_rank(self, docs: DocumentArray, parameters: dict[str, Any], **kwargs: Any) -> DocumentArray:
        return await self._process_documents(RANK, docs, parameters)

    async def _process_documents(
        self, endpoint: str, docs: DocumentArray, parameters: dict[str, Any]
    ) -> DocumentArray:
        request = new_request(endpoint)
        request.parameters.update(parameters)
        request.data.docs.ParseFromString(docs.to_protobuf().SerializeToString())
        await self.process(request)
        return DocumentArray.from_protobuf(
            DocumentArrayProto.FromString(request.data.docs.SerializeToString())
        )
