"""Both back ends through `twinlens serve`."""

import numpy as np
import pytest

from tests.fixtures.checkpoints import reference_image_vectors, reference_text_vectors
from tests.fixtures.servers import picture, png, run_twinlens
from twinlens import Client

pytestmark = pytest.mark.vendor

TEXTS = ["a red car", "the dog in a small house"]


def check_vectors(server, checkpoint):
    with Client(server.grpc) as client:
        vectors = client.encode([*map(png, range(5)), *TEXTS])
    images = reference_image_vectors(checkpoint, [picture(seed) for seed in range(5)])
    assert np.vecdot(vectors, [*images, *reference_text_vectors(checkpoint, TEXTS)]).min() > 0.9999


def test_arm_nn_serves_and_reports_where_text_runs(serving, networks):
    with serving(f"--model={networks['armnn']}", "--backend=armnn:CpuRef") as server:
        assert list(server.devices) == ["armnn:CpuRef fp32 for images, onnxruntime:cpu fp32 for texts"]
        check_vectors(server, networks["armnn"])


def test_rknn_serves_and_unloads_when_stopped(serving, npu, librknnrt, simulated, exported, tiny_siglip2):
    npu.binaries = simulated
    flags = [
        "--backend=rknn:rk3588",
        "--precision=auto",
        f"--backend-options=rknn.folder={exported['siglip'][0]}",
    ]
    with serving(*flags, LD_LIBRARY_PATH=str(librknnrt.parent)) as server:
        assert list(server.devices) == ["rknn:rk3588 fp16"]
        check_vectors(server, tiny_siglip2)


@pytest.mark.parametrize(
    ("backend", "has_library", "message"),
    [
        ("armnn:CpuAcc", True, "built without CpuAcc"),
        ("armnn:CpuRef", True, "has no visual/model.armnn"),
        ("rknn:rk3588", False, "librknnrt.so in /usr/lib"),
        ("rknn:rk3566", True, "has no visual/rknpu/rk3566/model.rknn"),
        ("rknn:rk3588", True, "no NPU is available"),
    ],
)
def test_something_missing_is_one_line_and_a_failure(
    armnn_prefix, npu, librknnrt, exported, model_flags, backend, has_library, message
):
    npu.failures["init"] = -3
    done = run_twinlens(
        *("serve", *model_flags, "--port=0", "--http-port=0", f"--backend={backend}"),
        "--precision=auto",
        f"--backend-options=rknn.folder={exported['siglip'][0]}",
        LD_LIBRARY_PATH=str(librknnrt.parent) if has_library else "",
    )
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert message in line
