"""`twinlens.load`, against transformers."""

import asyncio
import gc
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import twinlens
from tests.fixtures.checkpoints import reference_image_vectors, reference_text_vectors
from tests.fixtures.servers import environment, eventually, picture, png
from twinlens import ItemErrors, ServiceError
from twinlens.inference.encoder import Encoder


@pytest.fixture(scope="module")
def load(tiny_siglip2, cache_dir):
    usual = {"cache_dir": cache_dir, "backend": "onnxruntime:cpu", "precision": "fp32"}
    return lambda **settings: twinlens.load(tiny_siglip2, **usual | settings)


def test_it_gives_the_librarys_vectors_from_threads_and_inside_an_event_loop(load, tiny_siglip2):
    images = reference_image_vectors(tiny_siglip2, [picture(seed) for seed in range(8)])
    (text,) = reference_text_vectors(tiny_siglip2, ["a cat"])

    async def as_in_a_notebook():
        return model.rank("a cat", [png(seed) for seed in range(8)])

    with load() as model, ThreadPoolExecutor(8) as threads:
        np.testing.assert_allclose([*threads.map(model.encode, map(png, range(8)))], images, atol=1e-4)
        assert [match.index for match in asyncio.run(as_in_a_notebook())] == np.argsort(
            -images @ text
        ).tolist()
        assert (model.info().model, model.info().dimensions) == (str(tiny_siglip2), 64)
        with pytest.raises(ItemErrors) as caught:
            model.encode(["a cat", b"junk"])
        np.testing.assert_allclose(caught.value.vectors[0], text, atol=1e-4)
    with pytest.raises(ServiceError, match="closed"):
        model.encode("a cat")


def test_a_tower_may_be_unloaded_before_the_other_has_loaded(load, monkeypatch):
    opened, closed, open_tower, close = [], [], Encoder.open, Encoder.close

    def open_late(*arguments, **options):
        eventually(lambda: len(closed) == len(opened))
        opened.append(open_tower(*arguments, **options))
        return opened[-1]

    monkeypatch.setattr(Encoder, "open", open_late)
    monkeypatch.setattr(Encoder, "close", lambda self: closed.append(close(self)))
    with load(idle_timeout=0.05) as model:
        assert model.encode(png(1)).shape == (64,)


def test_a_path_object_on_the_import_path_does_not_stop_the_decoders(load, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    with load() as model:
        assert model.encode(png(1)).shape == (64,)


def test_of_a_servers_several_models_it_takes_the_first(tiny_siglip2, cache_dir, monkeypatch):
    monkeypatch.setenv("TWINLENS_MODEL", f"{tiny_siglip2},org/other")
    with twinlens.load(cache_dir=cache_dir, backend="onnxruntime:cpu", precision="fp32") as model:
        assert model.info().model == str(tiny_siglip2)


def test_dropping_it_ends_its_decoders(load):
    before = set(psutil.Process().children())
    model = load()
    model.encode(png(1))
    decoders = set(psutil.Process().children()) - before
    assert decoders
    del model
    gc.collect()
    eventually(lambda: not decoders & set(psutil.Process().children()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precison": "int8"}, "did you mean 'precision'"),
        ({"max_matches": 5}, "unknown setting 'max_matches'"),
        ({"backend": "openvino,onnxruntime"}, "one back end"),
    ],
)
def test_mistakes(load, settings, message):
    with pytest.raises(ServiceError, match=message):
        load(**settings)


PROGRAM = """
import json, logging, os, signal, sys, warnings
import numpy, twinlens
from PIL import Image, ImageFile

def state():
    handlers = [str(signal.getsignal(each)) for each in signal.valid_signals()]
    pillow = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    return handlers, pillow, dict(os.environ), os.nice(0), list(logging.root.handlers), list(warnings.filters)

before = state()
model = twinlens.load(sys.argv[1], cache_dir=sys.argv[2], backend="onnxruntime:cpu", precision="fp32")
model.encode(["a cat", Image.new("RGB", (9, 9))])
assert state() == before
print(json.dumps([name for name in ("jina", "docarray", "grpc", "torch") if name in sys.modules]))
"""


def test_it_imports_no_jina_changes_nothing_and_need_not_be_closed(load, tiny_siglip2, cache_dir):
    load().close()
    command = [sys.executable, "-c", PROGRAM, tiny_siglip2, cache_dir]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, "")
    assert json.loads(run.stdout) == []
