"""Vectors and tags kept by id, and searched by cosine."""

from twinlens.index.sqlite import SqliteStore
from twinlens.index.store import Match, Owner, Record, Store, Tags

__all__ = ["Match", "Owner", "Record", "SqliteStore", "Store", "Tags"]
