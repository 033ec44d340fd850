"""Known inputs, on which every back end and precision must agree with fp32."""

from pathlib import Path

PHOTOS = tuple(sorted(Path(__file__).parent.glob("*.jpg")))

TEXTS = (
    "a photo of a tabby cat",
    "espresso",
    "An astronaut in an orange suit, smiling beside a flag.",
    "a rocket on its launch pad at dusk",
    "ein Mann mit einer Kamera auf einem Stativ",
    "桌子上的旧硬币",
    "receipt 2019 total 42.50",
    "two children build a sandcastle on a windy beach while a brown dog runs after a red kite, "
    "seen from a wooden pier late in the afternoon, with fishing boats far out on a grey sea",
)
