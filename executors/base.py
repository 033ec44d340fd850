"""Runs a stage under Jina's own runtime."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from inspect import Parameter, Signature
from typing import Any, ClassVar

from docarray.proto.docarray_pb2 import DocumentArrayProto
from jina import DocumentArray, Executor, requests

from twinlens.pipeline.endpoints import resolve_model
from twinlens.pipeline.flow_file import Role
from twinlens.pipeline.items import name_model
from twinlens.pipeline.settings import (
    STAGE_FIELDS,
    Limits,
    ModelSettings,
    from_variables,
    refuse_unknown_keys,
)
from twinlens.pipeline.stages import Stage, build_stage
from twinlens.pipeline.topology import share_out
from twinlens.wire.messages import ENCODE, FINGERPRINT_KEY, RANK, Request
from twinlens.wire.requests import MODEL, docs_of, new_request, tags_of

_OTHER = "/other"
_JINAS_ARGUMENTS = ("metas", "requests", "runtime_args", "workspace", "dynamic_batching")


class StageExecutor(Executor):
    role: ClassVar[Role]
    # Jina keeps all endpoints in one table by the class's name, and would give ours to a user's own `Index`.
    requests_by_class: ClassVar[dict[str, Any]] = {}

    def __init__(self, **arguments: Any) -> None:
        """A setting that is not among the arguments comes from its TWINLENS_* variable."""
        super().__init__(**{name: arguments.pop(name) for name in _JINAS_ARGUMENTS if name in arguments})
        refuse_unknown_keys(arguments, STAGE_FIELDS, f"setting of {type(self).__name__}")
        # `twinlens serve` has settled the settings, and hands a subclass its stage.
        self.stage: Stage = getattr(self.runtime_args, "stage", None) or self._build(
            from_variables() | arguments
        )

    async def process(self, request: Request) -> None:
        """Work on the request in place. A subclass may add to this."""
        await self.stage.process(request)

    @requests(on=["/", ENCODE])
    async def on_encode(self, docs: DocumentArray, parameters: dict[str, Any], **_: Any) -> DocumentArray:
        return await self._run(ENCODE, docs, parameters)

    @requests(on=RANK)
    async def on_rank(self, docs: DocumentArray, parameters: dict[str, Any], **_: Any) -> DocumentArray:
        return await self._run(RANK, docs, parameters)

    @requests
    async def on_other(self, docs: DocumentArray, parameters: dict[str, Any], **_: Any) -> DocumentArray:
        """Documents on their way to a user's endpoint, whose name Jina does not pass on."""
        return await self._run(_OTHER, docs, parameters)

    async def _run(self, endpoint: str, docs: DocumentArray, parameters: dict[str, Any]) -> DocumentArray:
        request = new_request(endpoint)
        request.parameters.update(parameters)
        request.data.docs.ParseFromString(docs.to_protobuf().SerializeToString())
        if spec := self.stage.spec:
            resolve_model(parameters.get(MODEL), [spec.name])
            if self.role != "index":
                name_model(docs_of(request)[0], spec)
        fingerprint = (
            self.role == "rank" and endpoint == _OTHER and tags_of(docs_of(request)[0]).get("fingerprint")
        )
        await self.process(request)
        # No gateway of ours is here to see that an index gets only its own model's vectors.
        for doc in docs_of(request) if fingerprint else ():
            doc._metadata[FINGERPRINT_KEY] = fingerprint
        return DocumentArray.from_protobuf(
            DocumentArrayProto.FromString(request.data.docs.SerializeToString())
        )

    def close(self) -> None:
        # Jina calls this inside its event loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, self.stage.close()).result()

    def _build(self, values: dict[str, Any]) -> Stage:
        # A replica's number is only in its name, such as "encode/rep-1".
        number = int((getattr(self.runtime_args, "name", None) or "").partition("/rep-")[2] or 0)
        count = max(number + 1, getattr(self.runtime_args, "replicas", None) or 1)
        settings = share_out(ModelSettings.among(values), count, self.role)[number]
        return build_stage(self.role, settings, Limits.among(values))


# Jina warns of each argument that a signature does not name, as if it had no effect.
_named = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *STAGE_FIELDS)]
vars(StageExecutor.__init__)["__signature__"] = Signature(
    [*_named, Parameter("others", Parameter.VAR_KEYWORD)]
)
