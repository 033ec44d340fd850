"""Moved to `twinlens.wire.suffixes`."""

from twinlens.wire.suffixes import has_image_suffix as has_image_suffix
