"""FastAPI's routes, with bodies that are read and replies that are written in bounded memory."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

from fastapi import APIRouter, Depends
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from twinlens.gateway.connections import Peer, to_peer
from twinlens.gateway.http.bodies import Body, read_body
from twinlens.gateway.http.replies import ErrorReply, send_json
from twinlens.gateway.service import Job, Service
from twinlens.wire.messages import Request as WireRequest


async def _service(request: Request) -> Service:
    return request.app.state.service


@dataclass
class _Call:
    """One posted request, from its body's first byte to its reply's last."""

    service: Service
    body: Body
    peer: Peer
    held: ExitStack
    scope: Scope

    async def check(self, request: WireRequest) -> Job:
        job = await self.service.check(request, self.body.size, self.peer)
        self.scope["served"]["fingerprint"] = job.pipeline.info.fingerprint
        return job

    async def answer(self, job: Job, *, waits: bool = False) -> WireRequest:
        return await self.service.answer(job, self.held, waits=waits)


TheService = Annotated[Service, Depends(_service)]
# `PostedRoute` supplies this itself. Naming a dependency keeps it out of the OpenAPI description.
Call = Annotated[_Call, Depends(_service)]


class PostedRoute(APIRoute):
    """For `async def endpoint(asked: Shape, call: Call) -> Shape`. FastAPI itself would read a body of any size."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        shape = get_type_hints(self.endpoint)["asked"]

        async def handler(request: Request) -> Response:
            return _Exchange(
                request, lambda call: self.endpoint(call.body.to(shape.for_fields(call.body.fields)), call)
            )

        return handler


class _Exchange(Response):
    """Reading, answering and sending are one block, so that the room which they hold is always given back."""

    def __init__(self, request: Request, answer: Callable[[_Call], Awaitable[Any]]) -> None:
        super().__init__()
        self._request, self._answer = request, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, peer = await _service(self._request), to_peer(*scope["client"] or ("", 0))
        with ExitStack() as held:
            body = await read_body(self._request, service.limits, service.admission, peer, held)

            async def reply() -> None:
                content = await self._answer(_Call(service, body, peer, held, scope))
                with service.admission.transfer(peer) as transfer:
                    if isinstance(content, Response):
                        await content(scope, receive, send)
                    else:
                        await send_json(content, send, transfer)

            # Once the body is read, the only message left to receive is that the client has gone.
            replied, gone = asyncio.create_task(reply()), asyncio.ensure_future(receive())
            try:
                await asyncio.wait([replied, gone], return_when=asyncio.FIRST_COMPLETED)
                if not replied.done():
                    raise ClientDisconnect
                replied.result()
            finally:
                gone.cancel()
                if replied.cancel():
                    await asyncio.wait([replied])


def new_router(*, posted: bool = False) -> APIRouter:
    errors = {"model": ErrorReply, "description": "An error"}
    return APIRouter(route_class=PostedRoute if posted else APIRoute, responses={"default": errors})


def example(body: dict[str, Any], **other_content: Any) -> dict[str, Any]:
    """For a route's `openapi_extra`."""
    return {"requestBody": {"content": {"application/json": {"example": body}, **other_content}}}
