"""Pictures of any format as small JPEGs, which every browser shows."""

import io

from PIL import Image

from twinlens.inputs.images import ImagePreprocessor
from twinlens.inputs.resample import Size
from twinlens.inputs.spec import ImageSpec


class Previewer(ImagePreprocessor):
    """Keeps a picture's proportions, and reduces its long side to `side`."""

    def __init__(self, side: int, max_pixels: int) -> None:
        # Only a JPEG's scale depends on this size: a 3:2 photo is decoded with no less than `side` along it.
        super().__init__(ImageSpec(side // 6, "squash", "lanczos", (0, 0, 0), (1, 1, 1)), max_pixels)
        self._side = side

    def jpeg(self, data: bytes, *, light_only: bool) -> bytes:
        file = io.BytesIO()
        Image.fromarray(self.from_bytes(data, light_only=light_only)).save(file, "JPEG", quality=82)
        return file.getvalue()

    def _resized_size(self, stored: Size) -> Size:
        scale = min(1, self._side / max(stored))
        return max(1, round(stored[0] * scale)), max(1, round(stored[1] * scale))
