import asyncio
import itertools

from tests.fixtures.servers import eventually
from twinlens.system.idle import Unloadable


def test_it_is_never_unloaded_while_in_use_and_each_load_is_unloaded_once():
    loads, unloaded = itertools.count(), []
    held = Unloadable(lambda: next(loads), 0.001, unloaded.append)

    async def use(pause):
        await asyncio.sleep(pause)
        async with held.use() as value:
            await asyncio.sleep(0.002)
            assert value not in unloaded

    async def run():
        await asyncio.gather(*(use(number // 3 * 0.005) for number in range(90)))

    eventually(lambda: unloaded == [0])
    asyncio.run(run())
    held.close()
    assert unloaded == list(range(next(loads))) and len(unloaded) > 1
