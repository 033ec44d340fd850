import asyncio
import threading

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from twinlens.inference.batcher import Batcher

SIZES = {"image": 2, "text": 5}
jobs = st.lists(
    st.tuples(
        st.sampled_from(["image", "text"]),
        st.sampled_from(["good", "good", "bad", "cancelled"]),
        st.booleans(),
    ),
    max_size=40,
)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(jobs, st.integers(1, 4))
def test_each_item_gets_its_own_outcome(jobs, concurrency):
    batches, running, peak = [], {"image": 0, "text": 0}, []
    lock = threading.Lock()

    def encode(tower, batch, *, alone):
        with lock:
            running[tower] += 1
            peak.append(running[tower])
            batches.append((tower, batch[:, 0].tolist()))
        try:
            if any(jobs[index][1] == "bad" for index in batch[:, 0]):
                raise ValueError
            return batch * 10
        finally:
            with lock:
                running[tower] -= 1

    async def run():
        batcher, results = Batcher(SIZES, concurrency), []
        for index, (tower, fate, pause) in enumerate(jobs):
            results.append(batcher.submit(encode, tower, (index % 3,), np.array([index])))
            if fate == "cancelled":
                results[-1].cancel()
            if pause:
                await asyncio.sleep(0)
        outcomes = await asyncio.gather(*results, return_exceptions=True)
        batcher.close()
        return outcomes

    for index, ((_, fate, _), outcome) in enumerate(zip(jobs, asyncio.run(run()), strict=True)):
        if fate == "good":
            assert outcome.tolist() == [index * 10]
        else:
            assert isinstance(outcome, ValueError if fate == "bad" else asyncio.CancelledError)
    assert max(peak, default=0) <= concurrency
    for tower, indices in batches:
        assert len(indices) <= SIZES[tower]
        assert all(jobs[index][0] == tower and jobs[index][1] != "cancelled" for index in indices)


def test_a_lone_item_runs_at_once_a_backlog_is_batched_and_a_text_passes_it():
    calls, release = [], threading.Event()

    def encode(tower, batch, *, alone):
        calls.append((tower, len(batch), alone))
        if tower == "image":
            release.wait()
        return batch

    async def run():
        batcher = Batcher(SIZES, 1)
        images = [batcher.submit(encode, "image", ("a",), np.zeros(1))]
        await asyncio.sleep(0)
        images += [batcher.submit(encode, "image", ("a",), np.zeros(1)) for _ in range(4)]
        await batcher.submit(encode, "text", ("a",), np.zeros(1))
        assert not any(image.done() for image in images)
        release.set()
        await asyncio.gather(*images)

    asyncio.run(run())
    assert sorted(calls) == sorted(
        [("image", 1, True), ("text", 1, True), ("image", 2, False), ("image", 2, True)]
    )
