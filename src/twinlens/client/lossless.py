"""An in-memory Pillow image as file bytes, for sending."""

import io

from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from ..wire.errors import Code, ServiceError

_TIFF_MODES = {"CMYK", "F", "I", "I;16L", "LAB"}
# Modes that no file holds.
_STAND_INS = {"HSV": "RGB", "La": "LA", "PA": "RGBA", "RGBX": "RGB", "RGBa": "RGBA", "YCbCr": "RGB"}


def pil_to_bytes(image: Image.Image) -> bytes:
    """The current frame without loss, with its orientation, profile and transparency and nothing else."""
    if 0 in image.size:
        raise ServiceError(Code.INVALID, "the image has no pixels")
    try:
        return _untouched_jpeg(image) or _encode(image)
    except (OSError, SyntaxError, ValueError) as error:
        raise ServiceError(Code.INVALID, f"cannot read the Pillow image: {error}") from None


def _untouched_jpeg(image: Image.Image) -> bytes | None:
    """The file behind an opened JPEG that was never decoded: far smaller than its pixels, and ready."""
    if not (isinstance(image, JpegImageFile) and image.tile and image.fp and image.tell() == 0):
        return None
    image.fp.seek(0)
    data = image.fp.read()
    return data if _header(JpegImageFile(io.BytesIO(data))) == _header(image) else None


def _header(image: Image.Image) -> tuple[object, ...]:
    return image.size, image.mode, _orientation(image), image.info.get("icc_profile")


def _orientation(image: Image.Image) -> int:
    try:
        return range(1, 9).index(image.getexif()[ExifTags.Base.Orientation]) + 1
    except Exception:  # absent or damaged, and Pillow's parser fails in many ways
        return 1


def _encode(image: Image.Image) -> bytes:
    image.load()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = _orientation(image)
    profile = image.info.get("icc_profile")
    if image.mode == "I;16N":
        image = Image.frombytes("I;16", image.size, image.tobytes(), "raw", "I;16N")
    elif image.mode in _STAND_INS:
        image = image.convert(_STAND_INS[image.mode])
    file = io.BytesIO()
    if image.mode in _TIFF_MODES:
        # The copy sheds the tags of a TIFF file that the image came from.
        image.copy().save(file, "TIFF", compression="raw", exif=exif, icc_profile=profile)
    else:
        image.save(file, "PNG", compress_level=1, exif=exif, icc_profile=profile)
    return file.getvalue()
