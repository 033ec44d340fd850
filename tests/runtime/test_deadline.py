import asyncio

import pytest

from twinlens import ServiceError
from twinlens.runtime.deadline import Deadline


async def tick(deadline, times):
    for _ in range(times):
        await asyncio.sleep(0)
        deadline.tick(1)


def test_only_the_oldest_calls_time_counts_and_only_while_the_stage_is_not_working():
    async def run():
        working, first_may_end = True, asyncio.Event()
        deadline = Deadline("stage", 5, lambda: working, can_cancel=True)
        first = asyncio.create_task(deadline.run(first_may_end.wait()))
        second = asyncio.create_task(deadline.run(asyncio.Event().wait()))
        await tick(deadline, 20)
        working = False
        await tick(deadline, 4)
        first_may_end.set()
        await first
        await tick(deadline, 5)
        assert deadline.fault is None
        await tick(deadline, 1)
        with pytest.raises(ServiceError, match="stage gave no answer in 5 s"):
            await second

    asyncio.run(run())


@pytest.mark.parametrize("can_cancel", [True, False])
def test_a_started_call_that_cannot_be_cancelled_is_watched_after_its_caller_has_gone(can_cancel):
    async def run():
        deadline = Deadline("stage", 2, lambda: False, can_cancel=can_cancel)
        calls = [asyncio.create_task(deadline.run(asyncio.Event().wait())) for _ in range(3)]
        await tick(deadline, 2)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        await tick(deadline, 3)
        assert (deadline.fault is None, len(asyncio.all_tasks())) == (can_cancel, 1 if can_cancel else 2)

    asyncio.run(run())
