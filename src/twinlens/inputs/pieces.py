"""SigLIP2's tokenizer as a SentencePiece model, which opens ten times sooner than its tokenizer.json."""

import json
import math
import re
import struct
from itertools import pairwise
from pathlib import Path

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, normalizers

_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
# Each byte's piece, and the character that makes it needless.
_BYTES = {f"<0x{byte:02X}>": chr(byte).replace(" ", "▁") if byte < 128 else None for byte in range(256)}
_BPE_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized")
# From sentencepiece_model.proto, whose Python module needs a newer protobuf than Jina allows.
_NORMAL, _UNKNOWN, _CONTROL, _BYTE = 1, 2, 3, 6
# trainer_spec {model_type: BPE, byte_fallback: true}
# normalizer_spec {add_dummy_prefix: false, remove_extra_whitespaces: false}
_SPECS = bytes.fromhex("1205 1802 980201  1a04 1800 2000")


class Pieces:
    """Opens what `convert` wrote beside the tokenizer.json at `path`."""

    def __init__(self, path: Path, length: int, lower: bool) -> None:
        self._model = SentencePieceProcessor(model_proto=path.with_suffix(".pieces").read_bytes())
        self._added, self._start, self._end = json.loads(path.with_suffix(".added").read_bytes())
        self._room = length - len(self._start) - len(self._end)
        longest_first = sorted(self._added, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})").split
        self._case = normalizers.Lowercase().normalize_str if lower else str

    def encode(self, text: str) -> tuple[list[int], bool]:
        """The ids that fit, and whether the text has more."""
        ids: list[int] = []
        for index, part in enumerate(self._split(text)):
            ids += [self._added[part]] if index % 2 else self._model.encode(self._case(part))
        return self._start + ids[: self._room] + self._end, len(ids) > self._room


def convert(path: Path) -> None:
    """Write the quick form of a tokenizer.json beside it, if SentencePiece gives the same ids for any text."""
    tokenizer = Tokenizer.from_file(str(path))
    config = json.loads(tokenizer.to_str())
    model, added = config["model"], [token for token in config["added_tokens"] if not token["special"]]
    vocabulary = model["vocab"]
    if not (
        (model["type"], model.get("byte_fallback"), config["normalizer"]) == ("BPE", True, _SPACES)
        # A split at spaces finds none after that normaliser.
        and (config["pre_tokenizer"] or _SPACES).get("pattern") == _SPACES["pattern"]
        and not any(model[option] for option in _BPE_OPTIONS)
        and not any(token[option] for token in added for option in _TOKEN_OPTIONS)
        and sorted(vocabulary.values()) == list(range(len(vocabulary)))
        and all(name in vocabulary or other in vocabulary for name, other in _BYTES.items())
    ):
        return
    ranks = {tuple(pair): rank for rank, pair in enumerate(model["merges"])}
    proto = bytearray(_SPECS)
    # SentencePiece insists on every byte and on an unknown piece. Those that are appended never occur.
    for piece in dict.fromkeys([*sorted(vocabulary, key=vocabulary.get), *_BYTES]):
        rank = _last_merge(piece, ranks)
        kind = _BYTE if piece in _BYTES else _CONTROL if rank == math.inf else _NORMAL
        proto += _piece(piece, kind, score=-rank if kind == _NORMAL else 0)
    proto += _piece("<no piece>", _UNKNOWN, score=0)

    tokenizer.no_padding()
    tokenizer.no_truncation()
    sample = tokenizer.encode("a")
    at = sample.special_tokens_mask.index(0)
    ids = {token["content"]: token["id"] for token in added}
    path.with_suffix(".added").write_text(json.dumps([ids, sample.ids[:at], sample.ids[at + 1 :]]))
    path.with_suffix(".pieces").write_bytes(proto)


def _piece(text: str, kind: int, score: float) -> bytes:
    """`pieces {piece, score, type}`. Both `pieces` and `piece` are field 1, as BytesValue's only field is."""
    from google.protobuf.wrappers_pb2 import BytesValue

    fields = BytesValue(value=text.encode()).SerializeToString() + struct.pack(
        "<BfBB", 0x15, score, 0x18, kind
    )
    return BytesValue(value=fields).SerializeToString()


def _last_merge(piece: str, ranks: dict[tuple[str, ...], int]) -> float:
    """The rank of the merge that completes the piece, or infinity if none does.

    tokenizer.json ranks pairs and SentencePiece ranks their results. The two agree, since within any text
    a piece forms by the same merges as it does alone.
    """
    parts, rank = list(piece), 0.0
    while len(parts) > 1 and rank < math.inf:
        rank, at = min((ranks.get(pair, math.inf), at) for at, pair in enumerate(pairwise(parts)))
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return rank
