import errno
import os
import pickle
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from twinlens.backends import machine
from twinlens.inference import encoder, selection
from twinlens.inference.encoder import Encoder
from twinlens.inference.selection import choose
from twinlens.model import cache, load_model
from twinlens.wire.errors import Code, ServiceError


@pytest.fixture
def model(tiny_siglip2, tmp_path):
    return load_model(str(tiny_siglip2), tmp_path)


@pytest.fixture
def device(monkeypatch):
    """A runtime on a made-up clock. `ways` has each precision's seconds and cosine, or a pair for a tower."""
    state = SimpleNamespace(ways={}, now=0.0, opened=0, checked=[], faults={}, gpu_gain=10, tried=[])

    def open_backend(model, tower, placement):
        state.opened += 1
        seconds, cosine = state.ways.get((placement.precision, tower)) or state.ways[placement.precision]
        seconds /= 1 if placement.spec.shares_processor else state.gpu_gain
        state.tried.append((str(placement.spec), tower, placement.precision))
        inputs, vectors = model.reference(tower)

        def run(batch, alone=False):
            state.now += seconds
            exact = vectors[[np.array_equal(item, batch[0]) for item in inputs]][0]
            across = np.roll(exact, 1) - (np.roll(exact, 1) @ exact) * exact
            return (cosine * exact + np.sqrt(1 - cosine**2) * across / np.linalg.norm(across))[None]

        return SimpleNamespace(description="fake", batch_sizes=(1,), concurrency=1, run=run, close=list)

    def check(spec):
        state.checked.append(str(spec))
        if str(spec) in state.faults:
            raise state.faults[str(spec)]
        return tuple(way for way in state.ways if isinstance(way, str))

    runtime = SimpleNamespace(check=check, open_backend=open_backend)
    for module in (selection, encoder):
        monkeypatch.setattr(module, "load_runtime", lambda _: runtime)
    clocks = dict.fromkeys(["process_time", "perf_counter"], lambda: state.now)
    monkeypatch.setattr(selection, "time", SimpleNamespace(**clocks))
    return state


@pytest.mark.parametrize(
    ("int8", "expected"),
    [
        ((1, 0.9993), "int8"),
        ((1, 0.998), "bf16"),
        ((1, 0.5), "bf16"),
        ((3, 1), "bf16"),
        ((1.99, 0.9993), "bf16"),
    ],
    ids=["faster", "strays", "broken", "slower", "barely faster"],
)
def test_auto_takes_the_fastest_that_agrees(int8, expected, device, model):
    device.ways = {"fp32": (4, 1), "bf16": (2, 0.9999), "int8": int8}
    assert choose(model, "openvino", threads=2).precisions == {"image": expected, "text": expected}


def test_each_tower_has_its_own_precision(device, model):
    device.ways = {"fp32": (4, 1), "int8": (1, 0.9995), ("int8", "image"): (1, 0.995)}
    assert choose(model, "openvino", threads=2).precisions == {"image": "fp32", "text": "int8"}


def test_a_pinned_precision_may_stray_but_not_past_the_least_agreement(device, model):
    device.ways = {"fp32": (4, 1), "bf16": (2, 0.995), "int8": (1, 0.98)}
    assert choose(model, "openvino", "bf16", threads=2).precisions["image"] == "bf16"
    with pytest.raises(ServiceError, match="disagrees"):
        choose(model, "openvino", "int8", threads=2)


def test_the_choice_is_remembered_for_this_machine_only(device, model, monkeypatch):
    device.ways = {"fp32": (4, 1), "int8": (1, 0.9995)}
    first = choose(model, "openvino", threads=2)
    device.ways["int8"], device.opened = (9, 1), 0
    assert choose(model, "openvino", threads=2) == first == pickle.loads(pickle.dumps(first))
    assert device.opened == 0
    assert choose(model, "openvino", threads=2, towers=("text",)).precisions == {"text": "int8"}

    monkeypatch.setattr(selection, "describe_machine", lambda _: ["another"])
    assert choose(model, "openvino", threads=2).precisions["image"] == "fp32"


NVIDIA = "pci:v000010DEd00002684sv00001043sd000088E2bc03sc00i00\n"
NVIDIAS_AUDIO = "pci:v000010DEd000022BAsv00001043sd000088E2bc04sc03i00\n"
NO_DRIVER = {
    "torch:cuda:0": ModuleNotFoundError("No module named 'torch'"),
    "onnxruntime:cuda:0": RuntimeError("CUDA failure 35: driver version is insufficient"),
    "openvino:GPU": RuntimeError("OpenVINO finds only CPU"),
}


@pytest.fixture
def plug_in(device, tmp_path, monkeypatch):
    """Gives a machine whose GPU runtimes all fail one PCI device."""
    device.ways, device.faults = {"fp32": (4, 1)}, dict(NO_DRIVER)
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (slot := tmp_path / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    return (slot / "modalias").write_text


def test_a_gpu_that_fails_is_reported_at_every_start_until_it_is_repaired(plug_in, device, model):
    plug_in(NVIDIA)
    for _ in range(2):
        device.opened = 0
        choice = choose(model, threads=1)
        assert choice.backend.shares_processor
        assert choice.passed_over == (
            "torch:cuda:0 cannot be used: No module named 'torch'",
            "onnxruntime:cuda:0 cannot be used: CUDA failure 35: driver version is insufficient",
        )
    assert device.opened == 0, "the processor was measured again"
    del device.faults["onnxruntime:cuda:0"]
    choice = choose(model, threads=1)
    assert (str(choice.backend), choice.passed_over) == ("onnxruntime:cuda:0", ())


def test_a_gpu_without_its_runtime_is_reported_without_another_try(plug_in, device, model):
    plug_in(NVIDIA)
    device.faults["onnxruntime:cuda:0"] = NotImplementedError("this build has no CUDAExecutionProvider")
    first = choose(model, threads=1)
    device.checked.clear()
    assert choose(model, threads=1) == first
    assert (len(first.passed_over), device.checked) == (2, [])


@pytest.mark.parametrize(("card", "visible"), [(NVIDIAS_AUDIO, "0"), (NVIDIA, ""), (NVIDIA, "-1")])
def test_nothing_is_said_of_a_gpu_that_is_absent_or_hidden(card, visible, plug_in, model, monkeypatch):
    plug_in(card)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert choose(model, threads=1).passed_over == ()


def test_a_board_s_device_is_passed_over_if_it_strays(plug_in, device, model, tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/mali0").touch()
    device.ways["fp32", "image"] = (4, 0.995)
    choice = choose(model, threads=1)
    assert choice.backend.shares_processor
    assert choice.passed_over == ("armnn's image vectors stray from fp32 further than auto allows",)


def test_a_choice_that_twinlens_0_1_remembered_still_holds(device, model):
    device.ways = {"fp32": (4, 1)}
    choose(model, "openvino", threads=1, towers=("text",))
    (file,) = (path for path in (model.folder / "choices").iterdir() if not path.suffix)
    cache.remember(file, ["openvino:CPU", {"text": "int8"}, {"text": "fp32"}])
    assert choose(model, "openvino", threads=1, towers=("text",)).precisions == {"text": "int8"}


def test_cpu_leaves_a_faster_gpu_alone(plug_in, device, model):
    plug_in(NVIDIA)
    device.faults.clear()
    assert choose(model, "cpu", threads=1).backend.shares_processor
    assert set(device.checked) == {"openvino:CPU", "onnxruntime:cpu"}
    assert not choose(model, "auto", threads=1).backend.shares_processor


@pytest.mark.parametrize(
    ("gain", "trials", "winner"), [(20, 1, "torch:cuda:0"), (5, 9, "torch:cuda:0"), (1.5, 9, "openvino:CPU")]
)
def test_the_processor_is_timed_beside_a_gpu_only_if_it_could_win(
    gain, trials, winner, plug_in, device, model
):
    plug_in(NVIDIA)
    del device.faults["torch:cuda:0"]
    device.ways, device.gpu_gain = {"fp32": (4, 1), "fp16": (3.9, 1)}, gain
    assert str(choose(model, threads=2).backend) == winner
    on_the_processor = [each for each in device.tried if "cpu" in each[0].lower()]
    assert len(on_the_processor) == trials + 2 * (winner == "openvino:CPU")  # the winner opens once more


@pytest.mark.parametrize(("fp16_cosine", "expected"), [(0.9999, "fp16"), (0.995, "bf16")])
def test_an_nvidia_card_tries_bf16_only_if_fp16_strays(fp16_cosine, expected, device, model):
    device.ways = {"fp32": (4, 1), "fp16": (1, fp16_cosine), "bf16": (1, 0.9995)}
    assert choose(model, "torch:cuda:0", threads=1, towers=("image",)).precisions == {"image": expected}
    assert (("torch:cuda:0", "image", "bf16") in device.tried) == (expected == "bf16")


def test_a_remembered_choice_imports_no_runtime(tiny_clip, cache_dir):
    choose(load_model(str(tiny_clip), cache_dir), "cpu", threads=1)
    script = (
        "import pathlib, sys\n"
        "from twinlens.inference.selection import choose\n"
        "from twinlens.model import load_model\n"
        "choose(load_model(sys.argv[1], pathlib.Path(sys.argv[2])), 'cpu', threads=1)\n"
        "print(*{'onnx', 'onnxruntime', 'openvino', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiny_clip, cache_dir]).split() == []


def test_auto_finds_a_real_back_end(tiny_clip, cache_dir):
    model = load_model(str(tiny_clip), cache_dir)
    inputs, expected = model.reference("text")
    with closing(Encoder.open(model, choose(model, threads=2), threads=2)) as opened:
        assert (opened.encode("text", inputs) * expected).sum(1).mean() >= 0.999


def break_writes(monkeypatch, code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(cache.Path, "write_text", fail)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_read_only_cache_serves_with_what_is_built(backend, model, monkeypatch):
    break_writes(monkeypatch, errno.EROFS)
    monkeypatch.setattr(cache, "is_writable", lambda _: False)
    choice = choose(model, backend, threads=2)
    assert "int8" not in choice.precisions.values()
    Encoder.open(model, choice, threads=2).close()
    assert not (model.folder / "choices").exists()


def test_a_full_disk_is_an_error_and_not_a_slower_choice(model, monkeypatch):
    break_writes(monkeypatch, errno.ENOSPC)
    with pytest.raises(ServiceError, match="No space left on device"):
        choose(model, "onnxruntime", threads=2)


@pytest.mark.parametrize(
    ("backend", "precision", "options", "cause"),
    [
        ("onnxruntime:cuda:99", "auto", {}, "onnxruntime:cuda:99 cannot be used.*install cuda"),
        ("onnxruntime:tensorrt:99", "fp16", {}, "cannot be used.*TensorRT"),
        ("openvino:GPU.99", "auto", {}, "finds only CPU"),
        ("openvino:NPU.99", "fp16", {}, "finds only CPU"),
        ("onnxruntime:cpu", "bf16", {}, "does not run bf16 here: use auto, fp32, int8"),
        ("onnxruntime:cpu", "fp32", {"onnxruntime.speed": "1"}, "remove speed"),
        ("openvino:CPU", "fp32", {"openvino.SPEED": "1"}, "SPEED"),
    ],
)
def test_what_is_pinned_but_missing_is_one_line(backend, precision, options, cause, tiny_clip, cache_dir):
    with pytest.raises(ServiceError, match=cause) as raised:
        choose(load_model(str(tiny_clip), cache_dir), backend, precision, threads=1, options=options)
    assert raised.value.code == Code.SETUP
    assert "\n" not in raised.value.message
