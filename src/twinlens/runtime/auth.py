"""The API key, as clients send it and as the Flow's processes prove it to each other."""

import hmac

from twinlens.wire.errors import Code, ServiceError


def check_key(key: str | None, authorization: str | None) -> None:
    """OpenAI-style clients put "Bearer" before the key, and clip_client does not."""
    if key is None:
        return
    scheme, _, rest = (authorization or "").partition(" ")
    given = rest.strip() if scheme.lower() == "bearer" else authorization or ""
    if not hmac.compare_digest(given.encode(), key.encode()):
        raise ServiceError(Code.UNAUTHENTICATED, "the API key is missing or wrong")


def stage_key(key: str | None) -> str | None:
    """Hops between stages have no TLS, so they carry a value that does not give the key away."""
    return key and hmac.new(key.encode(), b"twinlens stage", "sha256").hexdigest()
