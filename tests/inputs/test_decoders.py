import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
from benchmarks.heavy_callers import FRAGILE
from PIL import Image

from tests.fixtures.servers import png, run_twinlens
from twinlens.inputs.decoders import Decoders
from twinlens.inputs.spec import ImageSpec

SPEC = ImageSpec(8, "squash", "bilinear", (0, 0, 0), (1, 1, 1))


def flat(level, side=8):
    Image.new("L", (side, side), level).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def in_order_of_finishing(decoders, *jobs):
    """Each job is a caller and a file, and gives the picture's level or its error."""
    finished = []

    async def decode(caller, data):
        try:
            finished.append(int((await decoders.decode(data, (caller,))).mean()))
        except Exception as error:
            finished.append(str(error))

    async def run():
        await asyncio.gather(*(decode(*job) for job in jobs))

    asyncio.run(run())
    return finished


def test_a_file_that_crashes_or_hangs_a_decoder_costs_only_itself(monkeypatch):
    monkeypatch.syspath_prepend(FRAGILE)
    with closing(Decoders(SPEC, 10**9, 1, timeout=4)) as decoders:
        files = flat(1), flat(0) + b"crash", flat(2), flat(0) + b"hang", flat(3)
        assert sorted(in_order_of_finishing(decoders, *(("a", data) for data in files)), key=str) == [
            1,
            2,
            3,
            "the image crashed its decoder twice: it is probably damaged",
            "the image was not decoded in 4 s",
        ]


def test_each_of_many_small_files_gets_its_own_pixels_in_whichever_thread():
    def level_of(data):
        return asyncio.run(asyncio.wait_for(decoders.decode(data, ()), 20), debug=True).mean()

    with closing(Decoders(SPEC, 10**9, 2, timeout=30)) as decoders, ThreadPoolExecutor(24) as threads:
        assert list(threads.map(level_of, map(flat, range(200)))) == list(range(200))


def test_a_decoder_that_is_killed_from_outside_costs_nothing():
    before = set(psutil.Process().children())
    with closing(Decoders(SPEC, 10**9, 1, timeout=30)) as decoders:
        (decoder,) = set(psutil.Process().children()) - before
        decoder.kill()
        assert in_order_of_finishing(decoders, ("a", flat(7))) == [7]
    assert set(psutil.Process().children()) <= before


def test_callers_take_turns_even_with_small_files_that_are_slow():
    with closing(Decoders(SPEC, 10**9, 1, timeout=30)) as decoders:
        finished = in_order_of_finishing(decoders, *[("many", flat(1, 7000))] * 8, ("one", flat(2)))
    # One was under way, and one may have been queued before the other caller came.
    assert finished.index(2) <= 2


def test_heavy_pictures_hold_up_no_others():
    with closing(Decoders(SPEC, 10**9, 1, timeout=30)) as decoders:
        finished = in_order_of_finishing(decoders, *[("many", flat(1, 10_001))] * 3, ("one", flat(2)))
    assert finished == [2, 1, 1, 1]


def test_a_file_that_crashes_a_decoder_costs_embed_one_item(model_flags, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for name, data in {"a": png(1), "b": png(2) + b"crash", "c": png(3)}.items():
        (folder / f"{name}.png").write_bytes(data)
    run = run_twinlens("embed", folder, "-o", tmp_path / "out.npz", *model_flags, PYTHONPATH=str(FRAGILE))
    assert run.returncode == 3 and "b.png: the image crashed its decoder" in run.stderr
    assert [Path(name).stem for name in np.load(tmp_path / "out.npz")["names"]] == ["a", "c"]
