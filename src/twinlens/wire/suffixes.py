"""The endings of image files' names. They say what a user means; what a file is, its bytes say."""

import re

READABLE = "jpe?g|jpe|jfif|png|webp|avif|hei[cf]|hif|tiff?|bmp|gif"
# Cameras' raw files, videos and other pictures that the server does not decode.
UNREADABLE = (
    "arw|cr[23]|dng|nef|orf|raf|rw2|pef|srw|mp4|mov|avi|mkv|webm|svg|jxl|jp2|psd|ico|p[bgp]m|tga|exr|dcm"
)
_IMAGE_SUFFIX = re.compile(rf"\.({READABLE})$", re.IGNORECASE)


def has_image_suffix(name: str) -> bool:
    return bool(_IMAGE_SUFFIX.search(name[-6:]))
