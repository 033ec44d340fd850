"""The real Arm NN library, on its reference device."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.backends.contract import check_backend
from tests.fixtures.checkpoints import reference_image_vectors
from twinlens.backends import Placement, armnn, onnxruntime, parse_backend
from twinlens.backends.armnn import build, opencl, shim
from twinlens.backends.armnn.network import Network, Settings
from twinlens.backends.armnn.runtime import Tuning
from twinlens.inference.encoder import Choice, Encoder
from twinlens.model import load_model
from twinlens.model.spec import TOWERS
from twinlens.wire.errors import Code, ServiceError

pytestmark = pytest.mark.vendor

CPU = Settings("CpuRef")
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)


def open_tower(model, tower="image", precision="fp32", **options):
    options = {f"armnn.{key}": str(value) for key, value in options.items()}
    return armnn.open_backend(model, tower, Placement(parse_backend("armnn:CpuRef"), precision, 1, options))


@pytest.fixture
def writer(armnn_prefix):
    from tests.backends.edge.tflite import Writer

    return Writer()


@pytest.fixture
def subtract(writer, tmp_path):
    """More columns than 16 bits can count."""
    a, b = writer.input("a", [1, 70_000]), writer.input("b", [1, 70_000])
    return writer.save(tmp_path / "subtract.tflite", difference=writer.binary("Sub", a, b))


@pytest.mark.parametrize("form", ["tflite", "armnn", "nchw"])
def test_contract(networks, cache_dir, form):
    model = load_model(str(networks[form]), cache_dir)
    backend = open_tower(model)
    assert backend.batch_sizes == ((2,) if form == "nchw" else (1,))
    check_backend(backend, model, "image", least_cosine=0.999999)


def test_contract_of_the_text_tower(armnn_prefix, clip):
    check_backend(open_tower(clip, "text", "fp16"), clip, "text")


def test_the_vit_agrees_with_onnx_runtime_and_fp16_is_really_narrower(networks, clip):
    def outputs(backend):
        with closing(backend):
            return np.concatenate([backend.run(item[None]) for item in PIXELS])

    expected = outputs(
        onnxruntime.open_backend(clip, "image", Placement(parse_backend("onnxruntime:cpu"), "fp32", 1))
    )
    errors = {
        precision: np.abs(
            outputs(open_tower(clip, "image", precision, folder=networks["armnn"])) - expected
        ).max()
        for precision in armnn.check(parse_backend("armnn:CpuRef"))
    }
    assert errors["fp32"] < 2e-5 < errors["fp16"] < 0.05


def test_a_network_that_is_already_fp16_runs_and_is_reported_as_fp16(armnn_prefix, clip, tiny_clip, tmp_path):
    from tests.backends.edge.tflite import write_vit

    (tmp_path / "visual").mkdir()
    write_vit(tiny_clip, tmp_path / "visual/model.tflite", floats="float16")
    backend = open_tower(clip, precision="fp16", folder=tmp_path)
    assert backend.description == "armnn:CpuRef fp16"
    check_backend(backend, clip, "image", least_cosine=0.999)
    with pytest.raises(ServiceError, match="computes in fp16: use the precision fp16, or auto"):
        open_tower(clip, precision="fp32", folder=tmp_path)


def test_the_library_s_log_can_be_turned_on(networks, clip, capfd):
    try:
        open_tower(clip, folder=networks["armnn"], log="info").close()
    finally:
        shim.library().twinlens_log(-1)
    assert "Info: ArmNN v" in capfd.readouterr().out


def test_encoder_says_where_text_runs_and_agrees_with_transformers(networks, cache_dir):
    model = load_model(str(networks["nchw"]), cache_dir)
    choice = Choice(parse_backend("armnn:CpuRef"), dict.fromkeys(TOWERS, "fp32"))
    with closing(Encoder.open(model, choice, threads=1)) as encoder:
        assert encoder.description == "armnn:CpuRef fp32 for images, onnxruntime:cpu fp32 for texts"
        vectors = encoder.encode("image", PIXELS[:5])
    expected = reference_image_vectors(networks["nchw"], [Image.fromarray(item) for item in PIXELS[:5]])
    assert np.vecdot(vectors, expected).min() > 0.999999


def test_threads_share_networks_and_each_gets_its_own_answer(networks):
    paths = [networks["tflite"] / "visual/model.tflite", networks["armnn"] / "visual/model.armnn"]
    inputs = [{"image": item[None] / np.float32(255)} for item in PIXELS]
    with (
        closing(Network(paths[0], CPU)) as one,
        closing(Network(paths[1], CPU)) as two,
        ThreadPoolExecutor(4) as pool,
    ):
        expected = [one.run(item)["vectors"] for item in inputs]
        answers = pool.map(lambda i: (one if i % 4 else two).run(inputs[i % 6])["vectors"], range(36))
        np.testing.assert_array_equal(list(answers), expected * 6)


def test_different_networks_run_at_once(subtract, monkeypatch):
    together, run = threading.Barrier(2, timeout=30), shim.library().twinlens_run
    monkeypatch.setattr(
        shim.library(), "twinlens_run", lambda *arguments: (together.wait(), run(*arguments))[1]
    )
    ones = np.ones((1, 70_000), np.float32)
    with (
        closing(Network(subtract, CPU)) as one,
        closing(Network(subtract, CPU)) as two,
        ThreadPoolExecutor(2) as pool,
    ):
        answers = list(
            pool.map(lambda network, n: network.run({"a": ones * n, "b": ones}), [one, two], [3, 5])
        )
    assert [set(answer["difference"].flat) for answer in answers] == [{2}, {4}]


def test_networks_share_one_runtime_until_the_last_one_closes(subtract, monkeypatch):
    calls = []
    for name in ("twinlens_open_runtime", "twinlens_close_runtime", "twinlens_unload"):
        real = getattr(shim.library(), name)
        monkeypatch.setattr(
            shim.library(), name, lambda *a, n=name, real=real: (calls.append(n), real(*a))[1]
        )
    zeros = dict.fromkeys("ab", np.zeros((1, 70_000), np.float32))
    with ThreadPoolExecutor(4) as pool:
        last, *others = pool.map(lambda _: Network(subtract, CPU), range(8))
        list(pool.map(Network.close, others * 2))
    with pytest.raises(ServiceError, match="closed"):
        others[0].run(zeros)
    with pytest.raises(ServiceError, match="cannot tune while other networks are loaded"):
        Network(subtract, replace(CPU, tuning=Tuning(2)))
    assert not last.run(zeros)["difference"].any()
    last.close()
    assert calls == ["twinlens_open_runtime", *["twinlens_unload"] * 8, "twinlens_close_runtime"]


def test_shapes_are_reported_and_inputs_go_by_name(subtract):
    strided = np.arange(140_000, dtype=np.float32)[None, ::2]
    with closing(Network(subtract, CPU)) as network:
        assert sorted(map(str, network.inputs)) == ["a float32[1, 70000]", "b float32[1, 70000]"]
        assert list(map(str, network.outputs)) == ["difference float32[1, 70000]"]
        for inputs in ({"a": strided * 3, "b": strided}, {"b": strided, "a": strided * 3}):
            np.testing.assert_array_equal(network.run(inputs)["difference"], strided * 2)


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("b", (1, 70_000), "float64"),
        ("b", (1, 70_000), ">f4"),
        ("b", (1, 7), "float32"),
        ("c", (1, 70_000), "float32"),
    ],
)
def test_a_wrong_input_never_reaches_arm_nn(subtract, name, shape, dtype):
    with (
        closing(Network(subtract, CPU)) as network,
        pytest.raises(ServiceError, match="The network takes a float32"),
    ):
        network.run({"a": np.ones((1, 70_000), np.float32), name: np.ones(shape, dtype)})


@pytest.mark.parametrize("form", ["tflite", "armnn"])
@pytest.mark.parametrize("kept", [0, 3, 5000])
def test_a_damaged_file_is_one_line(networks, clip, tmp_path, capfd, form, kept):
    (tmp_path / "visual").mkdir()
    name = f"visual/model.{form}"
    (tmp_path / name).write_bytes((networks[form] / name).read_bytes()[:kept])
    with pytest.raises(ServiceError, match=f"^Arm NN .* cannot load .*{name} on CpuRef: .+$") as raised:
        open_tower(clip, folder=tmp_path)
    assert raised.value.code == Code.SETUP
    assert capfd.readouterr() == ("", "")


def test_a_layer_that_the_device_lacks_is_named(writer, tmp_path):
    x = writer.input("x", [1, 4], "int32")
    path = writer.save(tmp_path / "model.tflite", y=writer.op("TANH", [x], [1, 4], dtype="int32"))
    with pytest.raises(ServiceError, match="Activation is not supported on requested backend CpuRef"):
        Network(path, CPU)


def test_a_network_of_another_model_is_refused(networks, clip, siglip):
    larger = replace(clip, spec=replace(clip.spec, image=replace(clip.spec.image, size=224)))
    with pytest.raises(ServiceError, match=r"image float32\[1, 32, 32, 3\].* does not fit"):
        open_tower(larger, folder=networks["armnn"])
    choice = Choice(parse_backend("armnn:CpuRef"), {"image": "fp32"})
    with pytest.raises(ServiceError, match="disagrees"):
        Encoder.open(replace(siglip, source=networks["armnn"]), choice, threads=1, towers=("image",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has no visual/model.armnn or visual/model.tflite"),
        ({"tuning": 1}, "tuning.*armnn.tuning_level"),
        ({"tuning_level": 4}, "0, 1, 2, 3"),
    ],
)
def test_a_missing_file_or_wrong_option_is_refused(armnn_prefix, clip, options, message):
    with pytest.raises(ServiceError, match=message):
        open_tower(clip, **options)


@pytest.mark.parametrize(
    ("device", "message"),
    [("", "GpuAcc needs OpenCL"), ("CpuAcc", "built without CpuAcc"), ("Npu", "use armnn, armnn:CpuAcc")],
)
def test_a_missing_device_is_refused(armnn_prefix, monkeypatch, device, message):
    monkeypatch.setattr(opencl, "LIBRARIES", ("libabsent.so", "libm.so.6"))
    with pytest.raises(ServiceError, match=message):
        armnn.check(parse_backend(f"armnn:{device}"))


def test_a_failed_build_names_the_cause_and_keeps_the_old_shim(armnn_prefix, tmp_path, monkeypatch):
    output = tmp_path / "shim.so"
    output.write_text("old")
    with pytest.raises(ServiceError, match="Arm NN is not under"):
        build.build(tmp_path, output)
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(ServiceError, match="did not compile"):
        build.build(armnn_prefix, output)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
