"""A pool of real gRPC replicas in this process, each of which answers with a function."""

import asyncio
import json
from contextlib import asynccontextmanager

import grpc
import pytest

from twinlens.pipeline.link import CallLost
from twinlens.runtime.pool import Pool
from twinlens.runtime.ports import reserve
from twinlens.runtime.rpc_server import WATCH_METHOD, RpcServer
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import UNARY_METHOD


@asynccontextmanager
async def pool_of(*answers, stage="encode"):
    servers, targets = [], []
    for answer in answers:

        async def unary(context, answer=answer):
            while (data := await context.read()) is not grpc.aio.EOF:
                await context.write(await answer(data))

        async def watch(context):
            while True:
                await context.write(json.dumps({"name": f"{stage}/rep-0", "stage": stage}).encode())
                await asyncio.sleep(0.02)

        methods = {UNARY_METHOD: unary, WATCH_METHOD: watch}
        servers.append(RpcServer(stage, methods, key=None, ready=lambda: True, options={}))
        with reserve("127.0.0.1", 0) as holder:
            targets.append(f"127.0.0.1:{holder.getsockname()[1]}")
            await servers[-1].start(targets[-1])
    pool = Pool("encode", "encode", targets, (), restart_wait=30 if stage == "encode" else 0.5)
    while stage == "encode" and len(pool.ready) < len(answers):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    try:
        yield pool
    finally:
        await pool.close()
        await asyncio.gather(*(server.drain(0) for server in servers))


def failing(code, calls):
    async def answer(data):
        calls.append(data)
        raise ServiceError(code, "no")

    return answer


async def echo(data):
    return data


def test_a_call_that_one_replica_loses_goes_to_another():
    async def run():
        async with pool_of(failing(Code.UNAVAILABLE, lost := []), echo) as pool:
            assert await asyncio.gather(*(pool.call(b"%d" % n, "text", 1, 4) for n in range(4))) == [
                b"0",
                b"1",
                b"2",
                b"3",
            ]
        assert lost

    asyncio.run(run())


@pytest.mark.parametrize(
    ("code", "raised", "attempts"),
    [(Code.UNAVAILABLE, CallLost, 3), (Code.TIMEOUT, CallLost, 1), (Code.INVALID, ServiceError, 1)],
)
def test_only_a_lost_call_is_sent_again(code, raised, attempts):
    async def run():
        async with pool_of(failing(code, calls := [])) as pool:
            with pytest.raises(ServiceError) as caught:
                await pool.call(b"x", "text", 1, 3)
        assert (type(caught.value), len(calls)) == (raised, attempts)

    asyncio.run(run())


def test_a_replica_of_another_stage_gets_no_work():
    async def run():
        async with pool_of(echo, stage="rank") as pool:
            with pytest.raises(ServiceError, match="no encode replica is ready"):
                await pool.call(b"x", "text", 1, 3)

    asyncio.run(run())
