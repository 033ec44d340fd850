"""The index stage under Jina's own runtime, which needs to know its endpoints."""

from typing import Any

from jina import DocumentArray, requests

from twinlens.executors.base import StageExecutor
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import FINGERPRINT_KEY, Request
from twinlens.wire.requests import docs_of
from twinlens.wire.search import DELETE, INDEX, SEARCH


class Index(StageExecutor):
    """Keeps vectors and tags by id, and searches them. Takes `model`, and `index`: a path or postgresql://..."""

    role = "index"

    @requests(on=INDEX)
    async def on_index(self, docs: DocumentArray, parameters: dict[str, Any], **_: Any) -> DocumentArray:
        return await self._run(INDEX, docs, parameters)

    @requests(on=SEARCH)
    async def on_search(self, docs: DocumentArray, parameters: dict[str, Any], **_: Any) -> DocumentArray:
        return await self._run(SEARCH, docs, parameters)

    @requests(on=DELETE)
    async def on_delete(self, docs: DocumentArray, parameters: dict[str, Any], **_: Any) -> DocumentArray:
        return await self._run(DELETE, docs, parameters)

    async def process(self, request: Request) -> None:
        encoded_by = {dict(doc._metadata.items()).get(FINGERPRINT_KEY) for doc in docs_of(request)}
        if self.stage.spec and encoded_by - {None, self.stage.spec.fingerprint}:
            raise ServiceError(Code.SETUP, "encode and index have different models: give both the same one")
        await super().process(request)
