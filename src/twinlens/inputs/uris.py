"""Moved to `twinlens.wire.uris`."""

from twinlens.wire.uris import decode_data_uri as decode_data_uri
from twinlens.wire.uris import is_data_uri as is_data_uri
