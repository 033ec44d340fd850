"""Data URIs (RFC 2397)."""

from contextlib import suppress
from urllib.parse import unquote_to_bytes

from .errors import Code, ServiceError

try:
    from pybase64 import b64decode
except ImportError:  # twinlens-client does without this faster one
    from base64 import b64decode  # type: ignore[assignment]


def is_data_uri(uri: str) -> bool:
    return uri[:5].lower() == "data:"


def decode_data_uri(uri: str) -> bytes:
    """The bytes in a data URI. Its media type is ignored: an image is known by its bytes."""
    header, comma, payload = uri.partition(",")
    if not (is_data_uri(header) and comma):
        raise ServiceError(Code.INVALID, "not a data URI: expected data:<media type>;base64,<data>")
    is_base64 = header.lower().endswith(";base64")
    if is_base64:
        # The usual case in one pass. Tidying a 4 MB photo's text first takes longer than decoding it.
        with suppress(ValueError):
            return b64decode(payload, validate=True)
    # JSON can carry a lone surrogate, which UTF-8 proper refuses.
    data = unquote_to_bytes(payload.encode(errors="surrogatepass"))
    if not is_base64:
        return data
    # As in a browser, line breaks and missing padding are fine.
    data = b"".join(data.split()).rstrip(b"=")
    try:
        return b64decode(data + b"=" * (-len(data) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ServiceError(Code.INVALID, "the data URI does not hold valid base64") from None
