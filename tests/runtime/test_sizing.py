import pytest

from twinlens.backends import parse_backend
from twinlens.runtime.sizing import process_counts


@pytest.mark.parametrize(
    ("cores", "backends", "gateway_split_preprocess_rank"),
    [
        (2, ["onnxruntime:cpu"], [1, 1, 1, 1]),
        (16, ["openvino:CPU"], [1, 1, 1, 1]),
        (64, ["openvino:CPU"], [2, 1, 2, 1]),
        (8, ["rknn"], [1, 1, 1, 1]),
        (16, ["torch:cuda:0"], [3, 1, 3, 1]),
        (64, ["onnxruntime:tensorrt:0"], [3, 1, 3, 1]),
        (64, ["torch:cuda:0", "torch:cuda:1"], [6, 1, 6, 1]),
    ],
)
def test_the_default_flow_grows_with_what_its_devices_can_take(
    cores, backends, gateway_split_preprocess_rank
):
    assert [*process_counts(cores, [*map(parse_backend, backends)]).values()] == gateway_split_preprocess_rank
