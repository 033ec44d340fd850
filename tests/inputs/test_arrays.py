import numpy as np
import pytest

from tests.inputs.pictures import SQUASH, difference, noise, over_white, squashed
from twinlens.inputs.images import ImagePreprocessor
from twinlens.wire.errors import Code, ServiceError

preprocessor = ImagePreprocessor(SQUASH)
RGBA = noise(50, 41, 4)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", ">f4", "f8"])
@pytest.mark.parametrize(
    ("array", "seen"),
    [
        (RGBA[..., 0], RGBA[..., 0]),
        (RGBA[..., :1], RGBA[..., 0]),
        (RGBA[::-1, :, :3], RGBA[::-1, :, :3]),
        (np.asfortranarray(RGBA[..., :3]), RGBA[..., :3]),
        (RGBA, over_white(RGBA[..., :3], RGBA[..., 3])),
        (RGBA[:3, :1, :3], RGBA[:3, :1, :3]),
    ],
)
def test_each_layout_and_type(array, seen, dtype):
    given = array if dtype == "u1" else (array / 255).astype(dtype)
    before = given.copy()
    assert difference(preprocessor.from_array(given), squashed(seen)) == 0
    assert np.array_equal(given, before)


def test_floats_may_be_off_by_rounding():
    assert (preprocessor.from_array(np.full((4, 5, 3), (-1e-4, 0.2, 1.0001))) == (0, 51, 255)).all()


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((3, 20, 20), np.uint8), "channels first"),
        (np.zeros((1, 20, 20, 3), np.uint8), "batch"),
        (np.zeros((20, 20, 2), np.uint8), "not an image"),
        (np.zeros(768, np.float32), "not an image"),
        (np.zeros((), np.uint8), "not an image"),
        (np.zeros((0, 5, 3), np.uint8), "empty"),
        (np.zeros((5, 5, 3), np.int64), "int64 has no known range"),
        (np.zeros((5, 5), np.uint16), "uint16 has no known range"),
        (np.zeros((5, 5), bool), "bool has no known range"),
        (np.full((5, 5), "a"), "no known range"),
        (np.full((5, 5), 200.0), "spans 200 to 200"),
        (np.full((5, 5), -0.5), "without normalising"),
        (np.array([[0, np.nan]]), "NaN"),
        (np.array([[0, np.inf]]), "infinity"),
    ],
)
def test_an_ambiguous_array_is_refused(array, cause):
    with pytest.raises(ServiceError, match=cause) as refusal:
        preprocessor.from_array(array)
    assert refusal.value.code == Code.INVALID
