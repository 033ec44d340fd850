"""Benchmark inputs that never repeat, so that no cache can flatter a server."""

import io
import itertools
import random
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageOps

from twinlens.wire.errors import Code, ServiceError

_LOOKS = "red old small wooden blurry bright wet striped tall broken sunny quiet".split()  # noqa: SIM905
_THINGS = "dog bicycle bridge teapot violin forest truck sparrow window kitchen boat lamp".split()  # noqa: SIM905
_PLACES = "beach street table garden harbour market station field".split()  # noqa: SIM905


def prompts() -> Iterator[str]:
    """Short captions. The number differs between runs too, since a server remembers recent texts."""
    chance = random.Random(0)
    for number in itertools.count(secrets.randbelow(900_000)):
        look, thing, place = (chance.choice(words) for words in (_LOOKS, _THINGS, _PLACES))
        yield f"a {look} {thing} by the {place} {number}"


def photos(sources: Sequence[Path], size: tuple[int, int] = (500, 375)) -> Iterator[bytes]:
    """JPEGs of this size, each a different crop of one of the sources."""
    chance = random.Random(0)
    for source in itertools.cycle(sources):
        try:
            with Image.open(source) as image:
                whole = ImageOps.exif_transpose(image).convert("RGB")
        except OSError as error:
            raise ServiceError(Code.INVALID, f"cannot read {source}: {error}") from None
        left, top, right, bottom = (chance.uniform(0, 0.1) * side for side in 2 * whole.size)
        crop = whole.resize(size, box=(left, top, whole.width - right, whole.height - bottom))
        buffer = io.BytesIO()
        crop.save(buffer, "JPEG", quality=92)
        yield buffer.getvalue()
