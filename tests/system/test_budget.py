import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from twinlens.system.budget import Budget


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(0.01, 1.5), st.none() | st.integers(0, 6)), max_size=20))
def test_shares_stay_within_the_budget_in_order_and_all_come_back(jobs):
    budget, held, order = Budget(), [], []

    async def work(index, share):
        hold = await budget.take(share)
        held.append(share)
        order.append(index)
        try:
            assert len(held) == 1 or sum(held) <= 1 + 1e-6
            await asyncio.sleep(0)
        finally:
            held.remove(share)
            hold.release()

    async def run():
        tasks = [asyncio.create_task(work(index, share)) for index, (share, _) in enumerate(jobs)]
        for turn in range(7):
            await asyncio.sleep(0)
            for task, (_, cancel_at) in zip(tasks, jobs, strict=True):
                if cancel_at == turn:
                    task.cancel()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 30)

    assert all(
        outcome is None or isinstance(outcome, asyncio.CancelledError) for outcome in asyncio.run(run())
    )
    assert order == sorted(order)
    assert set(order) >= {index for index, (_, cancel_at) in enumerate(jobs) if cancel_at is None}
    assert budget.used == 0


def test_only_the_reserve_passes_those_who_wait_and_always_leaves_room_for_something_smaller():
    async def run():
        budget = Budget(10, reserve=4)
        first = budget.try_take(6)
        waiter = asyncio.create_task(budget.take(6))
        await asyncio.sleep(0)
        assert budget.try_take(1) is None
        passed = [budget.try_take(*asked) for asked in [(3, "a"), (2, "a"), (1, "a"), (2, "b"), (1, "b")]]
        assert [hold is not None for hold in passed] == [False, True, False, False, True]
        first.release()
        first.release()
        await waiter
        assert budget.used == 9

    asyncio.run(run())
