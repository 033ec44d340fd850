"""Text to token ids."""

import html
import re
import string
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from twinlens.inputs.spec import TextSpec
from twinlens.system.allocator import release_free_memory
from twinlens.wire.errors import Code, ServiceError

# No vocabulary has a longer token, so this many characters for each position fill the context.
_CHARS_PER_TOKEN = 32
_LONG_GAP = re.compile(r"(\s{4})\s+")
_DROP_PUNCTUATION = str.maketrans("_", " ", string.punctuation.replace("_", ""))
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.int32]  # [context_length], padded
    count: int  # of ids before the padding, start and end tokens included
    truncated: bool


class TextPreprocessor:
    """Cleans and tokenizes texts as the model was trained. Safe to share between threads."""

    def __init__(self, spec: TextSpec, tokenizer_path: Path) -> None:
        self._spec = spec
        self._tokenizer = _load_tokenizer(tokenizer_path)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(spec.context_length)
        _treat_special_tokens_as_text(self._tokenizer)

    def tokenize(self, text: str) -> Tokens:
        if not text or text.isspace():
            raise ServiceError(Code.INVALID, "the text is empty")
        head, was_cut = self._head(text)
        # JavaScript leaves half a surrogate pair where it cuts a string inside an emoji.
        encoding = self._tokenizer.encode(self._clean(_SURROGATE.sub("\ufffd", head)))
        ids = np.full(self._spec.context_length, self._spec.pad_id, np.int32)
        ids[: len(encoding)] = encoding.ids
        return Tokens(ids, len(encoding), was_cut or bool(encoding.overflowing))

    def _head(self, text: str) -> tuple[str, bool]:
        """As much of the text as could reach the model, and whether that leaves any out."""
        length = self._spec.context_length * _CHARS_PER_TOKEN
        if len(text) <= length:
            return text, False
        head = ""
        for start in range(0, len(text), length):
            # What yields no tokens must not use up the allowance.
            piece = text[start : start + length]
            words = piece.translate(_DROP_PUNCTUATION)
            # Punctuation that the repair reads, as in "&amp;", must still be there for it.
            if self._spec.clean == "siglip" or (self._spec.clean == "canonicalize" and not words.strip()):
                piece = words
            if piece.isspace():
                head = head.rstrip() + " "
            else:
                head += _LONG_GAP.sub(r"\1", piece)
            if len(head.rstrip()) > length:
                return head[:length], True
        return head, False

    def _clean(self, text: str) -> str:
        match self._spec.clean:
            case "none":
                return text
            case "whitespace":
                return " ".join(_repair(text).split())
            case "clip":
                return " ".join(_repair(text).lower().split())
            case "siglip":
                return _bare_words(text)
            case "canonicalize":  # open_clip's form of SigLIP's
                return _bare_words(_repair(text))


def _bare_words(text: str) -> str:
    return " ".join(text.translate(_DROP_PUNCTUATION).lower().split())


def _repair(text: str) -> str:
    import ftfy  # slow to import, and the default model never needs it

    # Twice, as in CLIP's training.
    return html.unescape(html.unescape(ftfy.fix_text(text)))


def _load_tokenizer(path: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises no narrower type
        raise ServiceError(
            Code.SETUP, f"cannot read the tokenizer {path} ({error}): fetch the model again"
        ) from None
    # Parsing SigLIP2's file leaves 250 MB of freed heap, which glibc keeps unless asked.
    release_free_memory()
    return tokenizer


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
