import onnx
import pytest

from tests.backends.contract import check_backend
from twinlens.backends import AUTOMATIC, Placement, load_runtime, parse_backend
from twinlens.backends.devices import BackendSpec, Kind
from twinlens.model import load_model
from twinlens.model.spec import TOWERS
from twinlens.wire.errors import Code, ServiceError


@pytest.mark.parametrize("tower", TOWERS)
@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("backend", ["onnxruntime:cpu", "openvino:CPU"])
@pytest.mark.parametrize("family", ["tiny_siglip2", "tiny_clip"])
def test_the_contract(family, backend, precision, tower, cache_dir, request):
    model, spec = load_model(str(request.getfixturevalue(family)), cache_dir), parse_backend(backend)
    opened = load_runtime(spec.runtime).open_backend(model, tower, Placement(spec, precision, 2))
    assert opened.description == f"{backend} {precision}"
    check_backend(opened, model, tower, least_cosine=0.9999 if precision == "fp32" else 0.999)


@pytest.mark.parametrize(
    ("text", "runtime", "device"),
    [
        ("openvino", "openvino", "CPU"),
        ("openvino:GPU.1", "openvino", "GPU.1"),
        ("onnxruntime:cuda:1", "onnxruntime", "cuda:1"),
        ("torch:mps", "torch", "mps"),
        ("armnn", "armnn", ""),
        ("rknn:rk3588", "rknn", "rk3588"),
    ],
)
def test_a_spec_names_a_runtime_and_a_device(text, runtime, device):
    spec = parse_backend(text)
    assert (spec.runtime, spec.device) == (runtime, device)
    assert parse_backend(str(spec)) == spec


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("tensorflow", "auto, cpu, openvino:CPU, .*onnxruntime:cpu"),
        ("openvino:AUTO", "openvino:GPU"),
        ("torch:cuda:x", "torch:cuda:0"),
    ],
)
def test_an_unknown_spec_lists_the_known_ones(text, advice):
    with pytest.raises(ServiceError, match=advice) as raised:
        parse_backend(text)
    assert raised.value.code == Code.SETUP


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_start_is_not_replaced_by_the_cpu(tiny_siglip2, cache_dir):
    model = load_model(str(tiny_siglip2), cache_dir)
    with pytest.raises(RuntimeError):
        load_runtime("onnxruntime").open_backend(
            model, "image", Placement(parse_backend("onnxruntime:cuda:99"), "fp32", 1)
        )


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("cuda:1", {"device_id": "1"}),
        ("coreml", {"ModelFormat": "MLProgram"}),
        (
            "tensorrt:0",
            {
                "trt_fp16_enable": "True",
                "trt_engine_cache_enable": "True",
                "trt_profile_min_shapes": "ids:1x1,embeddings:1x1x64",
                "trt_profile_max_shapes": "ids:64x77,embeddings:64x77x64",
            },
        ),
    ],
)
def test_an_accelerator_s_graph_and_shapes_pass_the_contract_on_the_cpu(
    device, expected, tiny_clip, cache_dir, monkeypatch
):
    runtime, asked = load_runtime("onnxruntime"), []
    real = runtime._session

    def on_cpu(graph, options, providers):
        asked.extend(providers)
        if device == "coreml":  # it cannot read weights from another file
            graph = graph.read_bytes()
            assert not any(tensor.external_data for tensor in onnx.load_from_string(graph).graph.initializer)
        return real(graph, options, runtime._CPU)

    monkeypatch.setattr(runtime, "_session", on_cpu)
    model = load_model(str(tiny_clip), cache_dir)
    check_backend(
        runtime.open_backend(model, "text", Placement(parse_backend(f"onnxruntime:{device}"), "fp16", 1)),
        model,
        "text",
    )
    assert expected.items() <= asked[0][1].items()


@pytest.mark.parametrize(
    ("text", "shares_processor", "feeding_cores"),
    [
        *(
            (text, True, 0)
            for text in (*AUTOMATIC["cpu"], "openvino", "torch", "armnn:CpuAcc", "armnn:cpuref")
        ),
        *((text, False, 16) for text in ("torch:cuda", "onnxruntime:cuda:1", "onnxruntime:tensorrt:0")),
        *(
            (text, False, 0)
            for text in ("openvino:GPU.1", "openvino:NPU", "torch:mps", "armnn", "rknn:rk3588")
        ),
    ],
)
def test_a_spec_knows_what_its_device_asks_of_the_processor(text, shares_processor, feeding_cores):
    spec = parse_backend(text)
    assert (spec.shares_processor, spec.feeding_cores) == (shares_processor, feeding_cores)


def test_an_intel_gpu_s_network_has_a_bounded_batch_and_is_kept_for_each_driver(
    tiny_clip, tmp_path, monkeypatch
):
    import openvino

    model, runtime = load_model(str(tiny_clip), tmp_path), load_runtime("openvino")
    on_the_cpu_plugin = Placement(BackendSpec("openvino", "CPU", Kind.INTEL_GPU), "fp32", 1)
    for count, driver in ((1, "24.1"), (1, "24.1"), (2, "25.2")):
        monkeypatch.setattr(
            openvino.Core, "get_property", lambda _, __, name, d=driver: {"GPU_DRIVER_VERSION": d}[name]
        )
        check_backend(runtime.open_backend(model, "image", on_the_cpu_plugin), model, "image")
        blobs = list(model.folder.rglob("network.blob"))
        assert len(blobs) == count
    network = openvino.Core().import_model(blobs[0].read_bytes(), "CPU")
    assert str(network.input().partial_shape) == "[1..16,32,32,3]"
