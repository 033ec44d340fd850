import os

import numpy as np
import pytest

from twinlens import ServiceError
from twinlens.inputs.shared_images import SharedImage, can_share, share

pytestmark = pytest.mark.skipif(not can_share(), reason="needs Linux")


def test_each_image_keeps_its_own_file_and_pixels():
    files = [b"a", b"bb" * 5000, b"ccc"]
    with share(files, 2) as images:
        images = [SharedImage.parse(str(image)) for image in images]
        for level, image in enumerate(images):
            image.write_pixels(np.full((2, 2, 3), level, np.uint8))
        assert [image.read_file() for image in images] == files
        assert [set(image.read_pixels(2).flat) for image in images] == [{0}, {1}, {2}]


def test_a_late_writer_cannot_reach_the_next_piece_nor_a_reference_any_other_file(tmp_path):
    pixels = np.ones((1, 1, 3), np.uint8)
    with share([b"old"], 1) as (late,):
        pass
    with share([b"new"], 1) as (current,):
        assert current.path == late.path
        (tmp_path / "file").write_bytes(b"precious")
        for image in late, current._replace(path=str(tmp_path / "file")), current._replace(path=os.devnull):
            with pytest.raises(ServiceError, match="no longer"):
                image.write_pixels(pixels)
    assert (tmp_path / "file").read_bytes() == b"precious"
