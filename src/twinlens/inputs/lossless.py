"""An in-memory Pillow image as file bytes, for sending."""

import io

from PIL import Image


def pil_to_bytes(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, exif=image.getexif())
    return buffer.getvalue()
