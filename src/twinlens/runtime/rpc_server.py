"""The gRPC server of the gateway and of each replica. Messages stay bytes until a handler has checked them."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from twinlens.runtime.auth import check_key
from twinlens.system import metrics
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.rpc import CODE_KEY

# Between the gateway and a replica.
WATCH_METHOD = "/twinlens.Replica/Watch"
METRICS_METHOD = "/twinlens.Replica/Metrics"

# Takes the call's context, and reads and writes its messages through that.
Handler = Callable[[Any], Awaitable[None]]

# Time for calls that were sent just before their client heard of the shutdown.
_LAST_CALL_SECONDS = 0.2
# gRPC's asyncio client hides the cause of a refusal that arrives before it has written its first message.
_KEY_REFUSAL_SECONDS = 0.2


class RpcServer(grpc.GenericRpcHandler, health_pb2_grpc.HealthServicer):
    """Serves the given methods and gRPC health, and none of Jina's debugging or snapshot services."""

    def __init__(
        self,
        name: str,
        methods: Mapping[str, Handler],
        *,
        key: str | None,
        ready: Callable[[], bool],
        options: Mapping[str, int],
    ) -> None:
        self._name, self._key, self._ready = name, key, ready
        self._open_calls = 0
        # A single call looks like a stream on the wire. Served as one, its key is checked before it is read.
        self._methods = {
            path: grpc.stream_stream_rpc_method_handler(self._guarded(handler))
            for path, handler in methods.items()
        }
        self._server = grpc.aio.server(handlers=[self], options=list(options.items()))
        health_pb2_grpc.add_HealthServicer_to_server(self, self._server)

    async def start(self, address: str, key_and_certificate: tuple[bytes, bytes] | None = None) -> None:
        if key_and_certificate:
            self._server.add_secure_port(address, grpc.ssl_server_credentials([key_and_certificate]))
        else:
            self._server.add_insecure_port(address)
        await self._server.start()

    async def drain(self, seconds: float) -> None:
        """Finish the open calls. gRPC alone would then wait 20 s more for each idle client to say goodbye."""
        stopping = asyncio.create_task(self._server.stop(seconds))
        await asyncio.wait([stopping], timeout=_LAST_CALL_SECONDS)
        while self._open_calls and not stopping.done():
            await asyncio.wait([stopping], timeout=_LAST_CALL_SECONDS)
        await asyncio.wait([stopping], timeout=_LAST_CALL_SECONDS)
        await asyncio.gather(self._server.stop(0), stopping)

    def service(self, handler_call_details: Any) -> Any:
        return self._methods.get(handler_call_details.method)

    async def Check(self, request: Any, context: Any) -> Any:
        serving = request.service == "liveness" or self._ready()
        return health_pb2.HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")

    def _guarded(self, handler: Handler) -> Callable[[Any, Any], Awaitable[None]]:
        async def serve(_: Any, context: Any) -> None:
            self._open_calls += 1
            try:
                check_key(self._key, metadata(context, "authorization"))
                await handler(context)
            except Exception as raised:
                # gRPC's own errors mean that the caller has gone.
                if context.done() or isinstance(raised, grpc.aio.BaseError):
                    return
                error = metrics.as_request_error(raised, self._name)
                context.set_code(grpc.StatusCode[error.status.grpc])
                context.set_details(error.message[:1000])
                context.set_trailing_metadata(((CODE_KEY, error.code.value),))
                if error.code is Code.UNAUTHENTICATED:
                    await asyncio.sleep(_KEY_REFUSAL_SECONDS)
            finally:
                self._open_calls -= 1

        return serve


def metadata(context: Any, key: str) -> str | None:
    return next((value for name, value in context.invocation_metadata() if name == key), None)


async def read_one(context: Any) -> bytes:
    data = await context.read()
    if data is grpc.aio.EOF:
        raise ServiceError(Code.INVALID, "the call has no request")
    return data


async def write_metrics(context: Any) -> None:
    await context.write(metrics.snapshot())
