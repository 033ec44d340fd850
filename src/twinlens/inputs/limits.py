"""Default limits on one input."""

# Above a 200-megapixel phone sensor's 16384 x 12288.
MAX_PIXELS = 250_000_000
MAX_TEXT_CHARS = 1_000_000


class HeavyImage(Exception):
    """A picture within the limits that takes much memory or time to decode, so that it should wait its turn."""
