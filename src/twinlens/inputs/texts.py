"""Text to token ids."""

import html
import re
import string
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from twinlens.inputs.languages import ENGLISH, flores_code, immichs_code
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
        self._spec, self._as_immich = spec, spec.clean.startswith("immich")
        length, lower = spec.context_length, spec.clean == "lower"
        self._tokenizer: Pieces | _JsonTokenizer
        self._languages: dict[str, int] = {}
        try:
            if tokenizer_path.with_suffix(".pieces").exists():
                self._tokenizer = Pieces(tokenizer_path, length, lower)
            else:
                self._tokenizer = _JsonTokenizer(tokenizer_path, length, lower, as_it_is=self._as_immich)
                self._languages = self._tokenizer.languages
        except Exception as error:  # the libraries raise no narrower type
            message = f"cannot read the tokenizer {tokenizer_path} ({error}): fetch the model again"
            raise ServiceError(Code.SETUP, message) from None

    def tokenize(self, text: str, language: str | None = None) -> Tokens:
        """Only NLLB's models read the language."""
        if self._as_immich:
            text = ("" if language is None else immichs_code(language)) + self._clean(text)
            return self._padded(*self._tokenizer.encode(text[: self._spec.context_length * _CHARS_PER_TOKEN]))
        if not text or text.isspace():
            raise ServiceError(Code.INVALID, "the text is empty")
        head, was_cut = self._head(text)
        # JavaScript leaves half a surrogate pair where it cuts a string inside an emoji.
        head = _SURROGATE.sub("\ufffd", head)
        # macOS writes an accent apart from its letter, and a keyboard writes them as one.
        found, overflows = self._tokenizer.encode(self._clean(unicodedata.normalize("NFC", head)))
        if self._languages:
            if (code := flores_code(language or ENGLISH)) not in self._languages:
                fix = "give a tag such as de or pt-BR, or a FLORES-200 code such as deu_Latn"
                raise ServiceError(Code.INVALID, f"the model does not know the language {code[:40]!r}: {fix}")
            found[0] = self._languages[code]
        return self._padded(found, was_cut or overflows)

    def _padded(self, found: list[int], truncated: bool) -> Tokens:
        ids = np.full(self._spec.context_length, self._spec.pad_id, np.int32)
        ids[: len(found)] = found
        return Tokens(ids, len(found), truncated)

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
            case "immich":
                return " ".join(text.split())
            case "immich-canonicalize":
                return " ".join(text.split()).translate(_DROP_PUNCTUATION).lower()


def _bare_words(text: str) -> str:
    return " ".join(text.translate(_DROP_PUNCTUATION).lower().split())


def _repair(text: str) -> str:
    import ftfy  # slow to import, and the default model never needs it

    # Twice, as in CLIP's training.
    return html.unescape(html.unescape(ftfy.fix_text(text)))


class _JsonTokenizer:
    def __init__(self, path: Path, length: int, lower: bool, as_it_is: bool = False) -> None:
        self._tokenizer = tokenizer = Tokenizer.from_file(str(path))
        tokenizer.no_padding()
        tokenizer.enable_truncation(length)
        if lower:
            first, rest = normalizers.Lowercase(), tokenizer.normalizer
            tokenizer.normalizer = first if rest is None else normalizers.Sequence([first, rest])
        # The id of each of NLLB's language codes, one of which starts every text.
        self.languages: dict[str, int] = {}
        if as_it_is:
            return
        added = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
        if {ENGLISH, "</s>"} <= added.keys():
            self.languages = {code: added[code] for code in added if re.fullmatch(r"[a-z]{3}_\w{4}", code)}
            tokenizer.post_processor = processors.TemplateProcessing(
                f"{ENGLISH} $A </s>", special_tokens=[(each, added[each]) for each in (ENGLISH, "</s>")]
            )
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
