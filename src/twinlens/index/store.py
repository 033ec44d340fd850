"""What every store does, and the forms in which they all keep ids, tags and vectors."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from twinlens.wire.errors import Code, ServiceError

FORMAT = 1
# How long a call may wait for another writer, or for a database server.
WAIT_SECONDS = 60

Floats = NDArray[np.float32]
Tags = dict[str, Any]


class Owner(NamedTuple):
    """The model whose vectors an index holds. The name is only for messages."""

    name: str
    fingerprint: str
    dimensions: int


class Record(NamedTuple):
    id: str
    vector: Floats
    tags: Tags


class Match(NamedTuple):
    id: str
    cosine: float
    tags: Tags


class Store(Protocol):
    """Shared by any threads and processes. A write is all or nothing, and is on disk when it returns.

    Failures are `ServiceError`s. Ids are any strings, such as paths that are not UTF-8.
    """

    def put(self, records: Iterable[Record]) -> None:
        """Adds or replaces, with each vector scaled to unit length."""

    def delete(self, ids: Iterable[str]) -> list[bool]:
        """Whether each was there."""

    def get(self, id: str) -> Record | None: ...

    def search(self, vector: Floats, limit: int, where: Tags | None = None) -> list[Match]:
        """The nearest, best first, among those that have every tag in `where`."""

    def close(self) -> None: ...


def check_owner(place: str, stored: str, owner: Owner) -> None:
    """`stored` is what `described` gave when the index was made."""
    found = json.loads(stored)
    if found["format"] != FORMAT:
        raise ServiceError(Code.SETUP, f"{place} has format {found['format']}, which needs a newer twinlens")
    if (found["fingerprint"], found["dimensions"]) != (owner.fingerprint, owner.dimensions):
        raise ServiceError(
            Code.SETUP,
            f"{place} holds vectors of {found['name']} (fingerprint {found['fingerprint']}), not of "
            f"{owner.name} ({owner.fingerprint}): use that model, or another index",
        )


def described(owner: Owner) -> str:
    return json.dumps({"format": FORMAT, **owner._asdict()})


def unit(vector: NDArray[Any], dimensions: int) -> Floats:
    if vector.shape != (dimensions,):
        raise ServiceError(Code.INVALID, f"a vector needs the shape ({dimensions},), not {vector.shape}")
    length = np.linalg.norm(wide := vector.astype(np.float64))
    if not 0 < length < np.inf:
        raise ServiceError(Code.INVALID, "a vector must be finite, and not all zeros")
    return (wide / length).astype(np.float32)


def id_bytes(id: str) -> bytes:
    return id.encode(errors="surrogatepass")


def id_text(stored: bytes) -> str:
    return stored.decode(errors="surrogatepass")


def terms(tags: Tags) -> list[int]:
    """A 64-bit hash of each tag with its value, so that equality means the same in every store."""
    # Protobuf sends 1 as 1.0, so whole numbers get one spelling.
    plain = json.loads(
        json.dumps(tags), parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x
    )
    digests = (
        hashlib.blake2b(json.dumps(tag, sort_keys=True).encode(), digest_size=8) for tag in plain.items()
    )
    return [int.from_bytes(digest.digest(), signed=True) for digest in digests]
