"""Text to token ids."""

import html
import re
import string
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from twinlens.inputs.pieces import Pieces
from twinlens.inputs.spec import TextSpec
from twinlens.wire.errors import Code, ServiceError

# No vocabulary has a longer token, so this many characters for each position fill the context.
_CHARS_PER_TOKEN = 32
_LONG_GAP = re.compile(r"(\s{4})\s+")
_DROP_PUNCTUATION = str.maketrans("", "", string.punctuation)
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.int32]  # [context_length], padded
    count: int  # of ids before the padding, start and end tokens included
    truncated: bool


class TextPreprocessor:
    """Cleans and tokenizes texts as the model's own library does. Safe to share between threads."""

    def __init__(self, spec: TextSpec, tokenizer_path: Path) -> None:
        self._spec = spec
        kind = Pieces if tokenizer_path.with_suffix(".pieces").exists() else _JsonTokenizer
        try:
            self._tokenizer = kind(tokenizer_path, spec.context_length, lower=spec.clean == "lower")
        except Exception as error:  # the libraries raise no narrower type
            message = f"cannot read the tokenizer {tokenizer_path} ({error}): fetch the model again"
            raise ServiceError(Code.SETUP, message) from None

    def tokenize(self, text: str) -> Tokens:
        if not text or text.isspace():
            raise ServiceError(Code.INVALID, "the text is empty")
        head, was_cut = self._head(text)
        # JavaScript leaves half a surrogate pair where it cuts a string inside an emoji.
        head = _SURROGATE.sub("\ufffd", head)
        # macOS writes an accent apart from its letter, and a keyboard writes them as one.
        found, overflows = self._tokenizer.encode(self._clean(unicodedata.normalize("NFC", head)))
        ids = np.full(self._spec.context_length, self._spec.pad_id, np.int32)
        ids[: len(found)] = found
        return Tokens(ids, len(found), was_cut or overflows)

    def _head(self, text: str) -> tuple[str, bool]:
        """As much of the text as could reach the model, and whether that leaves any out."""
        length = self._spec.context_length * _CHARS_PER_TOKEN
        if len(text) <= length or self._spec.clean == "lower":  # there, white space is tokens too
            return text[:length], len(text) > length
        head = ""
        for start in range(0, len(text), length):
            # What yields no tokens must not use up the allowance.
            piece = text[start : start + length]
            if self._spec.clean == "siglip":
                piece = piece.translate(_DROP_PUNCTUATION)
            # Punctuation that the repair reads, as in "&amp;", must still be there for it.
            elif self._spec.clean == "canonicalize" and not _bare_words(piece):
                piece = piece.replace("_", " ").translate(_DROP_PUNCTUATION)
            if piece.isspace():
                head = head.rstrip() + " "
            else:
                head += _LONG_GAP.sub(r"\1", piece)
            if len(head.rstrip()) > length:
                return head[:length], True
        return head, False

    def _clean(self, text: str) -> str:
        match self._spec.clean:
            case "none" | "lower":  # the tokenizer lower-cases
                return text
            case "whitespace":
                return " ".join(_repair(text).split())
            case "clip":
                return " ".join(_repair(text).lower().split())
            case "siglip":
                return _bare_words(text)
            case "canonicalize":
                return _bare_words(_repair(text).replace("_", " "))


def _bare_words(text: str) -> str:
    return " ".join(text.translate(_DROP_PUNCTUATION).lower().split())


def _repair(text: str) -> str:
    import ftfy  # slow to import, and the default model never needs it

    # Twice, as in CLIP's training.
    return html.unescape(html.unescape(ftfy.fix_text(text)))


class _JsonTokenizer:
    def __init__(self, path: Path, length: int, lower: bool) -> None:
        self._tokenizer = tokenizer = Tokenizer.from_file(str(path))
        tokenizer.no_padding()
        tokenizer.enable_truncation(length)
        if lower:
            first, rest = normalizers.Lowercase(), tokenizer.normalizer
            tokenizer.normalizer = first if rest is None else normalizers.Sequence([first, rest])
        _treat_special_tokens_as_text(tokenizer)

    def encode(self, text: str) -> tuple[list[int], bool]:
        encoding = self._tokenizer.encode(text)
        return encoding.ids, bool(encoding.overflowing)


def _treat_special_tokens_as_text(tokenizer: Tokenizer) -> None:
    tokenizer.encode_special_tokens = True
    if not isinstance(tokenizer.model, models.Unigram):
        return
    # A Unigram model also finds them in its own vocabulary, unless their spelling is cut in two.
    spellings = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    if starts := [f"{re.escape(s[0])}(?={re.escape(s[1:])})" for s in spellings if len(s) > 1]:
        cut = pre_tokenizers.Split(Regex("|".join(starts)), "merged_with_previous")
        first = tokenizer.pre_tokenizer
        tokenizer.pre_tokenizer = cut if first is None else pre_tokenizers.Sequence([first, cut])
