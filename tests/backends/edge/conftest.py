"""These tests need what `.ci/vendor-edge` installs, and fail without it."""

import ctypes
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.backends.edge.npu import Binary, Npu
from tests.backends.edge.simulator import simulator
from twinlens.backends import socs
from twinlens.backends.armnn.build import find_libraries
from twinlens.backends.rknn import binary_name, driver
from twinlens.backends.rknn.export import export_rknn
from twinlens.backends.rknn.inputs import CUSTOM_STRING
from twinlens.backends.rknn.lowering import write_lowered
from twinlens.model import load_model
from twinlens.model.spec import TOWERS

HERE = Path(__file__).parent


def installed(variable):
    if variable not in os.environ:
        pytest.fail(f"{variable} is not set: run these tests with .ci/vendor-edge", pytrace=False)
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def armnn_prefix():
    return installed("ARMNN_PREFIX")


@pytest.fixture(scope="session")
def rknn_python():
    return installed("RKNN_PYTHON")


@pytest.fixture(scope="session")
def clip(tiny_clip, cache_dir):
    return load_model(str(tiny_clip), cache_dir)


@pytest.fixture(scope="session")
def siglip(tiny_siglip2, cache_dir):
    return load_model(str(tiny_siglip2), cache_dir)


@pytest.fixture(scope="session")
def networks(armnn_prefix, tiny_clip, tmp_path_factory):
    """Copies of the CLIP checkpoint, each with its image tower for Arm NN in another form."""
    from tests.backends.edge.tflite import write_vit

    root = tmp_path_factory.mktemp("networks")
    folders = {name: shutil.copytree(tiny_clip, root / name) for name in ("tflite", "armnn", "nchw")}
    for folder in folders.values():
        (folder / "visual").mkdir()
    write_vit(tiny_clip, folders["tflite"] / "visual/model.tflite")
    write_vit(tiny_clip, folders["nchw"] / "visual/model.tflite", batch=2, nchw=True)

    libraries, converter = find_libraries(armnn_prefix), root / "to_armnn.so"
    flags = [
        f"-I{armnn_prefix}/include",
        f"-L{libraries}",
        "-larmnn",
        "-larmnnTfLiteParser",
        "-larmnnSerializer",
    ]
    subprocess.run(
        ["c++", "-std=c++17", "-shared", "-fPIC", HERE / "to_armnn.cpp", "-o", converter, *flags], check=True
    )
    ctypes.CDLL(converter).convert(
        bytes(folders["tflite"] / "visual/model.tflite"), bytes(folders["armnn"] / "visual/model.armnn")
    )
    return folders


@pytest.fixture(scope="session")
def exported(clip, siglip, rknn_python, tmp_path_factory):
    """By model, the folder that it was exported to for an RK3588, and what `export_rknn` returned."""
    results = {}
    for name, model in (("clip", clip), ("siglip", siglip)):
        folder = tmp_path_factory.mktemp(f"rknn-{name}")
        results[name] = folder, export_rknn(model, "rk3588", folder, python=rknn_python)
    return results


@pytest.fixture(scope="session")
def simulated(clip, siglip, exported, rknn_python, tmp_path_factory):
    """For each exported file, a binary that Rockchip's simulator computes. It cannot read the file itself."""
    scratch, binaries = tmp_path_factory.mktemp("simulator"), {}
    with simulator(rknn_python, scratch) as load:
        for (name, model), tower in itertools.product({"clip": clip, "siglip": siglip}.items(), TOWERS):
            graph = scratch / f"{name}-{tower}.onnx"
            inputs = [(name, dtype.name, shape) for name, shape, dtype in write_lowered(model, tower, graph)]
            binaries[exported[name][0] / binary_name(tower, "rk3588")] = Binary(
                inputs, load(graph), CUSTOM_STRING
            )
        yield binaries


@pytest.fixture(scope="session")
def librknnrt(tmp_path_factory):
    library = tmp_path_factory.mktemp("librknnrt") / driver.LIBRARY
    subprocess.run(
        ["cc", "-Wall", "-Werror", "-shared", "-fPIC", HERE / "librknnrt.c", "-o", library], check=True
    )
    return library


@pytest.fixture
def npu(librknnrt, tmp_path, monkeypatch):
    """The device behind the stand-in library. Every test must leave it with nothing open."""
    monkeypatch.setattr(driver, "LIBRARY", str(librknnrt))
    monkeypatch.setattr(socs, "DEVICE_TREE", tmp_path / "compatible")
    driver.library.cache_clear()
    with Npu() as npu:
        monkeypatch.setenv("STANDIN_NPU_PORT", str(npu.port))
        yield npu
    driver.library.cache_clear()
    assert npu.misuses == []
    assert npu.contexts == {}
