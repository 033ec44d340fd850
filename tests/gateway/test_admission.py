import asyncio
from contextlib import ExitStack

import pytest

from twinlens import ServiceError
from twinlens.gateway import admission
from twinlens.gateway.admission import Admission, Load
from twinlens.gateway.connections import Connections
from twinlens.pipeline.settings import Limits

LARGE, BATCH, PHOTO = (Load(count, count, 1) for count in (1000, 10, 1))


@pytest.fixture
def gate():
    return Admission(Limits(max_items_in_flight=100), Connections([]))


async def ask(gate, load, port, *, waits=False):
    """The admission, which may still be waiting, and what gives its room back."""
    held = ExitStack()
    asking = asyncio.create_task(gate.admit(load, ("host", port), held, waits=waits))
    await asyncio.sleep(0)
    return asking, held


def state(asking):
    return "waits" if not asking.done() else "refused" if asking.exception() else "in"


def test_a_photo_and_a_phrase_pass_large_requests_and_a_batch_does_not(gate):
    async def run():
        loads = [LARGE, LARGE, LARGE, BATCH, PHOTO, Load(1000, 0, 1)]
        asked = [await ask(gate, load, port) for port, load in enumerate(loads)]
        assert [state(each) for each, _ in asked] == ["in", "in", "refused", "refused", "in", "in"]

    asyncio.run(run())


def test_single_calls_that_keep_coming_do_not_starve_a_stream_nor_streams_them(gate):
    async def run():
        running = [await ask(gate, BATCH, 1) for _ in range(8)]
        streams = [await ask(gate, Load(40, 40, 1), port, waits=True) for port in range(10, 14)]
        later = []
        for _, held in running[:4]:
            held.close()
            later.append(await ask(gate, BATCH, 1))
        assert [state(each) for each, _ in streams] == ["in", "waits", "waits", "waits"]
        assert [state(each) for each, _ in later] == ["waits", "refused", "refused", "refused"]
        running[4][1].close()
        await asyncio.sleep(0)
        assert state(later[0][0]) == "in"

    asyncio.run(run())


def test_the_requests_that_wait_are_bounded_too(gate):
    async def run():
        asked = [await ask(gate, LARGE, port, waits=True) for port in range(6)]
        assert [state(each) for each, _ in asked] == ["in", "in", "waits", "waits", "refused", "refused"]

    asyncio.run(run())


def test_a_slow_caller_is_dropped_only_when_another_wants_its_room(gate, monkeypatch):
    monkeypatch.setattr(admission, "_GRACE_SECONDS", 0)
    monkeypatch.setattr(admission, "_CHECK_SECONDS", 0.001)
    monkeypatch.setattr(gate._connections, "close", (closed := []).extend)

    async def run():
        watching = asyncio.create_task(gate.drop_slow_callers())
        for port in (1, 2):
            await gate.room_for_upload(1 << 30, ("host", port), waits=True)
        with gate.transfer(("host", 1), is_upload=True), gate.transfer(("host", 2), is_upload=True, done=0.9):
            await asyncio.sleep(0.02)
            assert closed == []
            with pytest.raises(ServiceError, match="full"):
                await gate.room_for_upload(1 << 30, ("host", 3), waits=False)
            await asyncio.sleep(0.02)
            assert closed == [("host", 1)]
        watching.cancel()

    asyncio.run(run())
