import asyncio
import os
import sys

import pytest
import uvloop

from twinlens.runtime.unix_sockets import UnixServer, UnixStream
from twinlens.wire.errors import Code, ServiceError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


class Replica(UnixServer):
    """Answers with the request reversed. "bad" and "bug" fail, and "slow" waits to be let go."""

    def __init__(self):
        super().__init__("encode", self.reverse)
        self.started, self.let_go, self.dropped = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def reverse(self, data):
        self.started.set()
        if data in (b"bad", b"bug"):
            raise ServiceError(Code.TOO_LARGE, "caf\u00e9") if data == b"bad" else KeyError("private")
        try:
            if data == b"slow":
                await self.let_go.wait()
        except asyncio.CancelledError:
            self.dropped.set()
            raise
        return data[::-1]


def connected(test):
    async def run(monkeypatch):
        await (replica := Replica()).start()
        await asyncio.wait_for(test(replica, stream := UnixStream(replica.name), monkeypatch), 30)
        stream.cancel()
        await replica.drain(30)

    return lambda monkeypatch: uvloop.run(run(monkeypatch))


async def failure(call):
    with pytest.raises(ServiceError) as caught:
        await call
    return caught.value.code, caught.value.message


@connected
async def test_messages_of_any_length_and_errors_share_a_connection(replica, stream, _):
    for data in (b"ab", b"", os.urandom(5_000_000)):
        assert await stream.exchange(data) == data[::-1]
        assert await failure(stream.exchange(b"bad")) == (Code.TOO_LARGE, "caf\u00e9")
    assert await failure(stream.exchange(b"bug")) == (Code.INTERNAL, "encode failed with KeyError")
    assert len(replica.connections) == 1


@connected
async def test_closing_a_connection_drops_its_call(replica, stream, _):
    call = asyncio.create_task(stream.exchange(b"slow"))
    await replica.started.wait()
    stream.cancel()
    assert (await failure(call))[0] is Code.UNAVAILABLE
    await replica.dropped.wait()


@connected
async def test_a_replica_that_stops_finishes_its_call_and_takes_no_new_connection(replica, stream, _):
    call = asyncio.create_task(stream.exchange(b"slow"))
    await replica.started.wait()
    draining = asyncio.create_task(replica.drain(30))
    await asyncio.sleep(0)
    assert (await failure(UnixStream(replica.name).exchange(b"a")))[0] is Code.UNAVAILABLE
    replica.let_go.set()
    assert (await call, draining.done()) == (b"wols", False)
    stream.cancel()
    await draining


@connected
async def test_another_user_is_not_served(replica, stream, monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert (await failure(stream.exchange(b"a")))[0] is Code.UNAVAILABLE
    assert not replica.started.is_set()
