"""Text to token ids."""

import html
import string
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ftfy
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from twinlens.errors import Code, ServiceError
from twinlens.model.spec import TextSpec


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    count: int  # type: ignore[assignment]
    truncated: bool


_P = str.maketrans("_", " ", string.punctuation.replace("_", ""))
_CLEANERS: dict[str, Callable[[str], str]] = {
    "clip": lambda t: " ".join(html.unescape(html.unescape(ftfy.fix_text(t))).split()).lower(),
    "whitespace": lambda t: " ".join(html.unescape(html.unescape(ftfy.fix_text(t))).split()),
    "siglip": lambda t: " ".join(t.translate(_P).lower().split()),
    "none": lambda t: t,
}


class TextPreprocessor:
    def __init__(self, spec: TextSpec, tokenizer_path: Path) -> None:
        self._spec = spec
        self._tokenizer = Tokenizer.from_file(str(tokenizer_path))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(spec.context_length)
        self._tokenizer.encode_special_tokens = True

    def tokenize(self, text: str) -> Tokens:
        if not text.strip():
            raise ServiceError(Code.INVALID, "the text is empty")
        encoding = self._tokenizer.encode(_CLEANERS[self._spec.clean](text[:4096]))
        ids = np.full(self._spec.context_length, self._spec.pad_id, np.int32)
        ids[: len(encoding)] = encoding.ids
        return Tokens(ids, len(encoding), bool(encoding.overflowing))
