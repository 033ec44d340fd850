"""Copies of photos as people make them, and other pictures that look like copies."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont

Resampling = Image.Resampling
# A file's name, its picture, and the options to save it with.
Made = tuple[str, Image.Image, dict[str, Any]]


def copies(photo: Image.Image) -> Iterator[Made]:
    def scaled(factor: float, resampling: Resampling) -> Image.Image:
        return photo.resize((round(photo.width * factor), round(photo.height * factor)), resampling)

    yield "half.jpg", scaled(0.5, Resampling.LANCZOS), {"quality": 75}
    yield "quarter.jpg", scaled(0.25, Resampling.BICUBIC), {"quality": 75}
    yield "messenger.jpg", scaled(0.7, Resampling.BILINEAR), {"quality": 50}
    yield "nearest.png", scaled(0.6, Resampling.NEAREST), {}
    yield "stretched.jpg", photo.resize((224, 224)), {"quality": 85}
    yield "quality-60.jpg", photo, {"quality": 60}
    yield "quality-20.jpg", photo, {"quality": 20}
    yield "converted.webp", photo, {"quality": 60, "method": 1}
    yield "converted.avif", photo, {"quality": 50, "speed": 10}
    yield "converted.gif", photo.quantize(method=Image.Quantize.FASTOCTREE), {}
    yield "converted.bmp", photo, {}
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    yield "turned.jpg", photo.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


def other_shots(photo: Image.Image, random: np.random.Generator) -> Iterator[Made]:
    """Stand-ins for the next frames of a burst, and edits. Their vectors are nearer than those of many copies."""
    width, height = photo.size

    def view(left: float, top: float, right: float, bottom: float) -> Image.Image:
        box = (left * width, top * height, right * width, bottom * height)
        return photo.resize(photo.size, Resampling.BICUBIC, box)

    yield "panned.jpg", view(0.01, 0, 1, 1), {"quality": 90}
    yield "zoomed.jpg", view(0.03, 0.03, 0.97, 0.97), {"quality": 90}
    yield (
        "tilted.jpg",
        Image.composite(photo.rotate(1, Resampling.BICUBIC), photo, Image.new("1", photo.size, 1).rotate(1)),
        {"quality": 90},
    )
    # From a tripod: a patch near the middle, a seventh of each side, moves by a sixth of its width.
    moved, mask = photo.rotate(0, translate=(width // 40, 0)), Image.new("L", photo.size)
    left, top = random.uniform(0.3, 0.55, 2) * photo.size
    ImageDraw.Draw(mask).ellipse((left, top, left + width / 7, top + height / 7), 255)
    yield "moved.jpg", Image.composite(moved, photo, mask.filter(ImageFilter.BoxBlur(2))), {"quality": 90}
    yield "brighter.jpg", ImageEnhance.Brightness(photo).enhance(1.25), {"quality": 90}


def plain_pictures(random: np.random.Generator) -> Iterator[Made]:
    """One of each kind, of which any two are nearly alike."""
    sky = np.linspace((90, 140, 220), (170, 200, 240), 480)[:, None]
    for name, colour in {"dark": 6, "wall": 200, "sky": sky}.items():
        noisy = np.asarray(colour) + random.normal(0, 3, (480, 640, 3)) + random.uniform(-2, 2)
        yield f"{name}.jpg", Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), {"quality": 90}

    moon, (x, y) = Image.new("RGB", (640, 480)), random.uniform(200, 400, 2)
    ImageDraw.Draw(moon).ellipse((x, y, x + 12, y + 12), "white")
    yield "moon.jpg", moon, {}

    def words(count: int) -> str:
        return " ".join(
            "".join(random.choice([*"etaoinshrdlu"], random.integers(2, 9))) for _ in range(count)
        )

    font = ImageFont.load_default(18)
    page = Image.new("RGB", (850, 1100), "white")
    ImageDraw.Draw(page).text((80, 80), "\n".join(words(12) for _ in range(40)), "black", font)
    yield "page.png", page, {}
    # One screen, in which only a number differs.
    screen = Image.new("RGB", (540, 960), "white")
    ImageDraw.Draw(screen).rectangle((0, 0, 540, 120), "teal")
    text = f"Payment received\n\nAmount: {random.integers(10_000, 99_999)}\n\nThank you"
    ImageDraw.Draw(screen).text((40, 200), text, "black", font)
    yield "screen.png", screen, {}
