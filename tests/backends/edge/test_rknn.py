"""The ctypes calls, the pool and the back end, against a stand-in for Rockchip's library."""

import ctypes
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.backends.edge.npu import NCHW, NHWC, Binary
from twinlens.backends import Placement, parse_backend, rknn, socs
from twinlens.backends.rknn import driver
from twinlens.backends.rknn.pool import Pool
from twinlens.wire.errors import Code, ServiceError

pytestmark = pytest.mark.vendor

IMMICH = '{"dims": [{}]}'
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)


def first_numbers(array):
    return array.reshape(len(array), -1)[:, :64]


def image_binary(shape=(1, 3, 32, 32), compute=first_numbers, **details):
    return Binary([("image", "float32", shape)], compute, **details)


@pytest.fixture
def open_binary(npu, clip, tmp_path):
    def open_binary(binary, tower="image", soc="rk3588", **options):
        npu.install(tmp_path / rknn.binary_name(tower, soc), binary)
        placement = Placement(
            parse_backend(f"rknn:{soc}"), "fp16", 1, {f"rknn.{key}": value for key, value in options.items()}
        )
        return closing(rknn.open_backend(replace(clip, source=tmp_path), tower, placement))

    return open_binary


def test_structures_have_the_sizes_in_rockchips_header():
    structures = (driver.Attributes, driver.Input, driver.Output, driver.ShapeList, driver.Counts)
    assert list(map(ctypes.sizeof, structures)) == [376, 32, 24, 33040, 8]


@pytest.mark.parametrize(("soc", "masks"), [("rk3588", [1, 2, 4]), ("rk3576", [0, 0]), ("rk3566", [0])])
def test_one_load_serves_a_context_on_each_core(npu, open_binary, soc, masks):
    npu.cores = len(masks)
    with open_binary(image_binary(custom_string=IMMICH), soc=soc) as backend:
        assert backend.concurrency == len(masks)
        assert [context.mask for context in npu.contexts.values()] == masks
        for _ in range(4):
            backend.run(PIXELS[:1])
    assert npu.calls.count("init") == npu.calls.count("query 7") == 1
    assert npu.calls.count("dup_context") == len(masks) - 1
    assert "query 13" not in npu.calls


def test_a_core_that_cannot_be_pinned_is_still_used(npu, open_binary):
    npu.failures["set_core_mask"] = -1
    with open_binary(image_binary(custom_string=IMMICH)) as backend:
        assert len(npu.contexts) == backend.concurrency == 3
        np.testing.assert_array_equal(
            backend.run(PIXELS[:1]), first_numbers(PIXELS[:1].transpose(0, 3, 1, 2))
        )


def test_the_library_s_version_is_checked(npu, open_binary):
    npu.version = "2.0.0b0 (35a6907d79@2024-03-24T10:31:14)"
    with pytest.raises(ServiceError, match=r"is version 2\.0\.0b0, which is too old: install version 2\.3"):
        open_binary(image_binary())
    npu.version = "2.10.0"
    with open_binary(image_binary()):
        assert len(npu.contexts) == 3


def test_immichs_newest_text_file_gets_token_rows_and_may_lie_in_a_variants_folder(
    npu, clip, tiny_clip, tmp_path
):
    inputs = [("text", "int32", (1, 77)), ("token_embeds", "float32", (1, 77, 64))]
    binary = Binary(inputs, lambda ids, rows: rows[:, 1] + ids[0, 1], IMMICH)
    npu.install(tmp_path / "textual/rknpu/rk3588/len77/model.rknn", binary)
    table = load_file(tiny_clip / "model.safetensors")["text_model.embeddings.token_embedding.weight"]
    placement = Placement(parse_backend("rknn:rk3588"), "fp16", 1)
    with closing(rknn.open_backend(replace(clip, source=tmp_path), "text", placement)) as backend:
        np.testing.assert_allclose(backend.run(np.full((1, 77), 9, np.int32))[0], table[9] + 9, rtol=1e-6)


def test_every_core_runs_at_once(npu, tmp_path):
    together = threading.Barrier(3, timeout=30)
    path = npu.install(
        tmp_path / "model.rknn", Binary([("x", "int32", (1, 1))], lambda x: x + 0 * together.wait())
    )
    with closing(Pool(path, 3)) as pool:
        jobs = [pool.submit(lambda context, x=x: context.run([np.int32([[x]])])) for x in range(6)]
        assert [job.result().item() for job in jobs] == list(range(6))


def test_runs_start_in_arrival_order_and_a_stuck_core_holds_none_up(npu, tmp_path):
    started, freed = [], [threading.Event(), threading.Event()]

    def compute(x):
        if x < 2:
            assert freed[x.item()].wait(30)
        started.append(x.item())
        return x

    path = npu.install(tmp_path / "model.rknn", Binary([("x", "int32", (1, 1))], compute))
    with closing(Pool(path, 2)) as pool:
        jobs = [pool.submit(lambda context, x=x: context.run([np.int32([[x]])])) for x in range(20)]
        freed[1].set()
        jobs[-1].result()
        freed[0].set()
    assert started == [*range(1, 20), 0]


@pytest.mark.parametrize("reports", [NHWC, NCHW])
@pytest.mark.parametrize("shape", [(1, 3, 32, 32), (1, 32, 32, 3)])
@pytest.mark.parametrize("custom_string", [IMMICH, "", "built on Tuesday", "[1]"])
def test_the_graph_gets_its_own_layout_normalised_once(open_binary, clip, shape, reports, custom_string):
    expected = PIXELS[:1]
    if custom_string != IMMICH:
        expected = (expected / 255 - clip.spec.image.mean) / clip.spec.image.std
    if shape[1] == 3:
        expected = expected.transpose(0, 3, 1, 2)
    with open_binary(image_binary(shape, custom_string=custom_string, reports=reports)) as backend:
        np.testing.assert_allclose(backend.run(PIXELS[:1]), first_numbers(expected), atol=1e-5)


def test_listed_shapes_that_fit_become_batch_sizes(npu, open_binary):
    shapes = ((1, 3, 64, 64), (4, 3, 32, 32), (1, 3, 32, 32))
    binary = image_binary(shapes[0], shapes=shapes, custom_string='{"dims": [{}, {}, {}]}')
    with open_binary(binary, cores="1") as backend:
        assert backend.batch_sizes == (1, 4)
        for size in (1, 4, 4, 1):
            expected = first_numbers(PIXELS[:size].transpose(0, 3, 1, 2))
            np.testing.assert_array_equal(backend.run(PIXELS[:size]), expected)
    assert npu.calls.count("set_input_shapes") == 3


def test_text_inputs_go_by_name_in_their_compiled_type(open_binary, clip):
    inputs = [("attention_mask", "int32", (1, 77)), ("input_ids", "int64", (1, 77))]
    ids = np.full((1, 77), clip.spec.text.pad_id, np.int32)
    ids[0, :3] = [7, 250_001, 9]
    with open_binary(Binary(inputs, lambda mask, ids: first_numbers(ids - 2 * mask)), "text") as backend:
        assert backend.run(ids)[0, :4].tolist() == [5, 249_999, 7, clip.spec.text.pad_id]


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (-1, "kernel driver is loaded"),
        (-2, "timed out"),
        (-3, "no NPU is available"),
        (-4, "out of memory"),
        (-5, "parameter is invalid"),
        (-6, "not a model"),
        (-7, "context is invalid"),
        (-8, "input is invalid"),
        (-9, "output is invalid"),
        (-10, "does not match the rknpu kernel driver"),
        (-11, "precompiled for another driver"),
        (-12, "optimisation level"),
        (-13, "another SoC"),
        (-99, "an unknown error"),
    ],
)
def test_each_error_code_is_explained(npu, open_binary, status, cause):
    npu.failures["init"] = status
    with pytest.raises(ServiceError, match=f"model.rknn: rknn_init returned {status}: .*{cause}") as raised:
        open_binary(image_binary())
    assert raised.value.code == Code.SETUP


@pytest.mark.parametrize("call", ["dup_context", "query"])
def test_a_failed_load_leaves_no_context(npu, open_binary, call):
    npu.failures[call] = -4
    with pytest.raises(ServiceError, match=f"rknn_{call} returned -4"):
        open_binary(image_binary())
    assert "destroy" in npu.calls


@pytest.mark.parametrize("call", ["inputs_set", "run", "outputs_get"])
def test_a_failed_run_may_be_retried_and_costs_no_core(npu, open_binary, call):
    with open_binary(image_binary(custom_string=IMMICH)) as backend:
        expected = backend.run(PIXELS[:1])
        npu.failures[call] = -2
        for _ in range(4):
            with pytest.raises(ServiceError, match=f"rknn_{call} returned -2") as raised:
                backend.run(PIXELS[1:2])
            assert raised.value.retryable
        npu.failures.clear()
        np.testing.assert_array_equal(backend.run(PIXELS[:1]), expected)


def test_a_closed_back_end_refuses_work(open_binary):
    with open_binary(image_binary()) as backend:
        backend.close()
        with pytest.raises(ServiceError, match="closed"):
            backend.run(PIXELS[:1])


def test_an_output_of_another_size_is_refused(open_binary):
    binary = image_binary(compute=lambda _: np.ones(128))
    with open_binary(binary) as backend, pytest.raises(ServiceError, match="128 numbers for 1 x 64"):
        backend.run(PIXELS[:1])


@pytest.mark.parametrize(
    ("binary", "options", "message"),
    [
        (image_binary((1, 3, 224, 224)), {}, r"image float32\[1, 3, 224, 224\], which does not fit"),
        (image_binary(custom_string='{"twinlens": 2, "dims": [{}]}'), {}, "another version of twinlens"),
        (image_binary(), {"core": "1"}, "core.*rknn.cores"),
        (image_binary(), {"cores": "4"}, "1, 2, 3"),
        (image_binary(), {"folder": "nowhere"}, "no visual/rknpu/rk3588/model.rknn.*export --rknn rk3588"),
    ],
)
def test_a_wrong_binary_or_option_is_refused(open_binary, binary, options, message):
    with pytest.raises(ServiceError, match=message) as raised:
        open_binary(binary, **options)
    assert raised.value.code == Code.SETUP


def test_the_soc_is_detected_or_named(npu):
    with pytest.raises(ServiceError, match="name it as in rknn:rk3588"):
        rknn.check(parse_backend("rknn"))
    assert socs.resolve("RK3576") == "rk3576"
    socs.DEVICE_TREE.write_bytes(b"xunlong,orangepi-5\0rockchip,rk3588s\0")
    assert socs.resolve("") == "rk3588"
    with pytest.raises(ServiceError, match="is an rk3588, not an rk3566"):
        rknn.check(parse_backend("rknn:rk3566"))


@pytest.mark.parametrize(
    ("library", "message"), [("libabsent.so", "LD_LIBRARY_PATH"), ("libm.so.6", "too old")]
)
def test_a_missing_or_old_library_is_refused(npu, monkeypatch, library, message):
    monkeypatch.setattr(driver, "LIBRARY", library)
    with pytest.raises(ServiceError, match=message):
        rknn.check(parse_backend("rknn:rk3588"))
