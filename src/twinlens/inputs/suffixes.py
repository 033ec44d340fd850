"""The endings of image files' names. They say what a user means; what a file is, its bytes say."""

import re

_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|avif|hei[cf]|hif|tiff?|bmp|gif)$", re.IGNORECASE)


def has_image_suffix(name: str) -> bool:
    return bool(_IMAGE_SUFFIX.search(name[-6:]))
