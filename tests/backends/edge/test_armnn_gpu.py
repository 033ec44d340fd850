"""Tuning and the kernel cache, with stand-ins for GpuAcc and OpenCL between the shim and the real Arm NN."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.backends.contract import check_backend
from twinlens.backends import Placement, armnn, machine, parse_backend
from twinlens.backends.armnn import opencl, shim
from twinlens.backends.armnn.build import build
from twinlens.inference.selection import choose
from twinlens.wire.errors import ServiceError

pytestmark = pytest.mark.vendor

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def libraries(armnn_prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    build(armnn_prefix, folder / "shim.so", [str(HERE / "gpu_acc.cpp"), "-O0"])
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "opencl.c", "-o", folder / "opencl.so"], check=True)
    return folder


@pytest.fixture
def model(libraries, networks, clip, tmp_path, monkeypatch):
    monkeypatch.setattr(shim, "library_path", lambda: libraries / "shim.so")
    monkeypatch.setattr(opencl, "LIBRARIES", (str(libraries / "opencl.so"),))
    monkeypatch.setenv("STANDIN_GPU_DRIVER", "3.0")
    monkeypatch.setenv("STANDIN_GPU_LOG", str(tmp_path / "log"))
    shim.library.cache_clear()
    yield replace(
        clip,
        source=shutil.copytree(networks["armnn"], tmp_path / "source"),
        folder=shutil.copytree(clip.folder, tmp_path / "folder"),
    )
    shim.library.cache_clear()


@pytest.fixture
def start(model, tmp_path):
    """Open and close the image tower, and return what GpuAcc saw at each load."""

    def start(precision="fp32", trial=False, **options):
        (tmp_path / "log").write_text("")
        options = {f"armnn.{key}": str(value) for key, value in options.items()}
        armnn.open_backend(
            model, "image", Placement(parse_backend("armnn"), precision, 1, options, trial)
        ).close()
        lines = (tmp_path / "log").read_text().splitlines()
        return [dict(pair.split("=") for pair in line.split()) for line in lines]

    return start


def seen(loads, *keys):
    return [" ".join(load[key] for key in keys) for load in loads]


def test_the_default_device_is_the_gpu(model):
    backend = armnn.open_backend(model, "image", Placement(parse_backend("armnn"), "fp32", 1))
    assert backend.description == "armnn:GpuAcc fp32"
    check_backend(backend, model, "image")


def test_opencl_without_a_gpu_is_refused(model, monkeypatch):
    monkeypatch.delenv("STANDIN_GPU_DRIVER")
    with pytest.raises(ServiceError, match="OpenCL finds no GPU"):
        armnn.check(parse_backend("armnn"))


def test_kernels_are_reused_only_while_nothing_they_depend_on_changes(start, model, monkeypatch):
    def compiles_then_reuses(*arguments, **options):
        options |= {"tuning_level": 0}
        loads = start(*arguments, **options) + start(*arguments, **options)
        assert seen(loads, "kernels") == ["nothing", "compiled"]
        return seen(loads, "fp16", "fast_math")[0]

    assert compiles_then_reuses() == "0 0"
    assert compiles_then_reuses("fp16") == "1 0"
    assert compiles_then_reuses(fast_math="true") == "0 1"
    monkeypatch.setenv("STANDIN_GPU_DRIVER", "3.1")
    compiles_then_reuses()
    monkeypatch.setattr(shim, "version", lambda: "99.0.0")
    compiles_then_reuses()
    (model.source / "visual/model.armnn").touch()
    compiles_then_reuses()


@pytest.mark.parametrize(
    ("types", "narrowed"), [({"floats": "float16"}, ["0"]), ({"weights": "float16"}, ["1", "0"])]
)
def test_a_network_in_fp16_loads_where_arm_nn_will_not_narrow_it(
    types, narrowed, start, tiny_clip, tmp_path, monkeypatch
):
    from tests.backends.edge.tflite import write_vit

    monkeypatch.setenv("STANDIN_GPU_WILL_NOT_NARROW", "1")
    with pytest.raises(ServiceError, match="it cannot be narrowed"):
        start("fp16", trial=True)
    (tmp_path / "visual").mkdir()
    write_vit(tiny_clip, tmp_path / "visual/model.tflite", **types)
    assert seen(start("fp16", trial=True, folder=tmp_path), "fp16") == narrowed


def test_a_damaged_cache_is_rebuilt(start, model):
    start(tuning_level=0)
    (cache,) = (model.folder / "armnn").iterdir()
    cache.write_text("damaged")
    assert seen(start(tuning_level=0) + start(tuning_level=0), "kernels") == [
        "damaged",
        "nothing",
        "compiled",
    ]


def test_a_failed_load_or_a_trial_stores_nothing(start, model):
    start(trial=True, tuning_level=1)
    (model.source / "visual/model.armnn").write_text("damaged")
    for level in (0, 1):
        with pytest.raises(ServiceError, match="cannot load"):
            start(tuning_level=level)
    assert [path for path in (model.folder / "armnn").iterdir() if path.suffix != ".lock"] == []


def test_each_tuning_level_is_searched_once_and_saved_before_serving(start):
    assert seen(start(tuning_level=0), "search", "tuning") == ["0 nothing"]
    assert seen(start() + start(), "search", "tuning") == ["1 nothing", "0 level1", "0 level1"]
    for level in (3, 2):
        assert seen(start(tuning_level=level), "search", "tuning") == [f"{level} nothing", f"0 level{level}"]
        assert seen(start(tuning_level=level), "search", "tuning") == [f"0 level{level}"]
    assert seen(start(), "search", "tuning") == ["0 level3"]


@pytest.mark.parametrize("exists", [False, True], ids=["missing", "empty"])
def test_a_named_tuning_file_is_written_and_read(exists, start, tmp_path):
    file = tmp_path / "new" / "tuning.csv"
    if exists:
        file.parent.mkdir()
        file.touch()
    with pytest.raises(ServiceError, match=r"tuning\.csv is missing or empty"):
        start(tuning_file=file, tuning_level=0)
    start(tuning_file=file, tuning_level=2)
    assert file.read_text() == "level2"
    assert seen(start(tuning_file=file), "search", "tuning") == ["0 level2"]


def test_auto_takes_the_gpu_for_images_and_tunes_it(model, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/mali0").touch()
    choice = choose(model, threads=1)
    assert (str(choice.backend), choice.passed_over) == ("armnn", ())
    assert choice.backend_of("text").shares_processor
    assert [path.read_text() for path in model.folder.glob("armnn/*.tuning1")] == ["level1"]
