"""EXIF orientation."""

from typing import NamedTuple

from PIL import ExifTags, Image

Box = tuple[float, float, float, float]


class Orientation(NamedTuple):
    """The steps that turn stored pixels upright, in order."""

    tag: int
    swap_axes: bool
    mirror: bool
    flip: bool

    def upright(self, image: Image.Image) -> Image.Image:
        if self.swap_axes:
            image = image.transpose(Image.Transpose.TRANSPOSE)
        if self.mirror:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self.flip:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return image

    def upright_size(self, stored: tuple[int, int]) -> tuple[int, int]:
        return stored[::-1] if self.swap_axes else stored

    def stored_box(self, upright: Box) -> Box:
        """Where a box on the upright picture lies on the stored one, both in fractions of the sides."""
        left, top, right, bottom = upright
        if self.mirror:
            left, right = 1 - right, 1 - left
        if self.flip:
            top, bottom = 1 - bottom, 1 - top
        return (top, left, bottom, right) if self.swap_axes else (left, top, right, bottom)


_ORIENTATIONS = {
    tag: Orientation(tag, swap_axes=tag >= 5, mirror=tag in (2, 3, 6, 7), flip=tag in (3, 4, 7, 8))
    for tag in range(1, 9)
}


def read_orientation(image: Image.Image) -> Orientation:
    """What is left to apply to a loaded image: the TIFF and HEIC decoders have done it and say 1."""
    try:
        return _ORIENTATIONS[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # absent or damaged, and Pillow's parser fails in many ways
        return _ORIENTATIONS[1]
