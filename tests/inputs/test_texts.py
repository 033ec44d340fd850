import string
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from twinlens.inputs import pieces
from twinlens.inputs.spec import TextSpec
from twinlens.inputs.texts import TextPreprocessor
from twinlens.model import load_model
from twinlens.wire.errors import Code, ServiceError

PAD, START, END, UNKNOWN = range(4)
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>"]
LENGTH = 24
PADDED = {"padding": "max_length", "max_length": 64, "truncation": True}
CLEANS = ["clip", "siglip", "lower", "canonicalize", "whitespace", "none"]


def save(tokenizer, folder):
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", START), ("</s>", END)]
    )
    tokenizer.enable_padding(length=50, pad_id=UNKNOWN)
    tokenizer.enable_truncation(5, direction="left")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


@pytest.fixture(scope="module")
def preprocessors(tmp_path_factory):
    """Each clean-up, on a tokenizer whose ids are UTF-8 bytes plus 4, so that they can be read back."""
    names = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
    model = models.BPE({piece: index for index, piece in enumerate(names)}, [], byte_fallback=True)
    path = save(Tokenizer(model), tmp_path_factory.mktemp("bytes"))
    return {clean: TextPreprocessor(TextSpec(clean, LENGTH, PAD), path) for clean in CLEANS}


def expected_ids(text):
    ids = [START, *(byte + 4 for byte in text.encode()[: LENGTH - 2]), END]
    return ids + [PAD] * (LENGTH - len(ids))


@pytest.mark.parametrize(
    ("clean", "text", "cleaned"),
    [
        ("clip", "  A\n\tCat!  ", "a cat!"),
        ("clip", "CafÃ© &amp;amp; <b>", "café & <b>"),
        ("clip", "\u201cHi\u201d", '"hi"'),
        ("whitespace", " A &lt;  CafÃ©", "A < Café"),
        ("siglip", " Tabby_Cat, (it's)  - OK? ", "tabbycat its ok"),
        ("canonicalize", " Tabby_Cat, (it's)", "tabby cat its"),
        ("lower", " C++  AC/DC_&amp;\n", " c++  ac/dc_&amp;\n"),
        ("lower", "\u039f\u03a3", "\u03bf\u03c3"),
        *((clean, "cafe\u0301 \u1112\u1161\u11ab", "caf\u00e9 \ud55c") for clean in CLEANS),
        ("siglip", "ЁЖ。猫 🐈", "ёж。猫 🐈"),
        ("siglip", "?", ""),
        ("canonicalize", "Fish &amp; \u201cChips\u201d", "fish chips"),
        ("none", " A_b,  &amp;", " A_b,  &amp;"),
        ("none", "a</s><pad>", "a</s><pad>"),
        ("none", "cut \ud83d", "cut \ufffd"),
        ("none", "a\0b", "a\0b"),
    ],
)
def test_clean_up(preprocessors, clean, text, cleaned):
    tokens = preprocessors[clean].tokenize(text)
    assert tokens.ids.dtype == np.int32
    assert tokens.ids.tolist() == expected_ids(cleaned)
    assert (tokens.count, tokens.truncated) == (len(cleaned.encode()) + 2, False)


@pytest.mark.parametrize("text", ["", " \t\n", "\u3000\xa0", " " * 5000], ids=len)
@pytest.mark.parametrize("clean", CLEANS)
def test_a_blank_text_is_refused(preprocessors, clean, text):
    with pytest.raises(ServiceError, match="empty") as refusal:
        preprocessors[clean].tokenize(text)
    assert refusal.value.code == Code.INVALID


@pytest.mark.parametrize("length", [LENGTH - 2, LENGTH - 1, 10**6])
@pytest.mark.parametrize("clean", CLEANS)
def test_an_overlong_text_keeps_its_end_token_and_is_reported(preprocessors, clean, length):
    tokens = preprocessors[clean].tokenize("a" * length)
    assert tokens.ids.tolist() == expected_ids("a" * length)
    assert (tokens.count, tokens.truncated) == (LENGTH, length > LENGTH - 2)


@pytest.mark.parametrize(("clean", "filler"), [("clip", " \n"), ("siglip", " \n"), ("siglip", "._ ")])
def test_words_far_apart_are_all_kept(preprocessors, clean, filler):
    tokens = preprocessors[clean].tokenize((filler * 50_000).join(["", "a", "cat", ""]))
    assert tokens.ids.tolist() == expected_ids("a cat")
    assert not tokens.truncated


@pytest.mark.parametrize("unit", ["word ", "猫", "a" + " " * 999], ids=len)
@pytest.mark.parametrize("clean", CLEANS)
def test_only_the_start_of_an_overlong_text_is_cleaned_and_tokenized(preprocessors, clean, unit, monkeypatch):
    preprocessor, lengths = preprocessors[clean], []
    real = preprocessor._clean
    monkeypatch.setattr(preprocessor, "_clean", lambda text: lengths.append(len(text)) or real(text))
    assert preprocessor.tokenize(unit * (10**6 // len(unit))).truncated
    assert sum(lengths) in range(1, 1000)


def siglip_clean(text):
    kept = [character for character in text if character not in string.punctuation]
    return " ".join("".join(kept).lower().split())


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.text("aB猫 \n._", max_size=3), st.sampled_from([1, 2, 400, 900])), max_size=8))
def test_reading_only_the_start_equals_cleaning_the_whole(preprocessors, runs):
    text = "".join(unit * count for unit, count in runs) + "z"
    tokens = preprocessors["siglip"].tokenize(text)
    assert tokens.ids.tolist() == expected_ids(siglip_clean(text))
    assert tokens.truncated == (len(siglip_clean(text).encode()) > LENGTH - 2)


def test_a_unigram_vocabulary_does_not_match_special_tokens(tmp_path):
    scored = [(piece, 0.0) for piece in SPECIAL] + [(piece, -5.0) for piece in "▁<>/spad"]
    tokenizer = Tokenizer(models.Unigram(scored, UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokens = TextPreprocessor(TextSpec("none", LENGTH, PAD), save(tokenizer, tmp_path)).tokenize(
        "a</s> <pad>"
    )
    assert [scored[index][0] for index in tokens.ids[: tokens.count]] == ["<s>", *"▁a</s>▁<pad>", "</s>"]


def test_threads_share_one_preprocessor(preprocessors):
    texts = [f"text {number}" for number in range(400)]
    with ThreadPoolExecutor(8) as pool:
        results = [tokens.ids.tolist() for tokens in pool.map(preprocessors["clip"].tokenize, texts)]
    assert results == [expected_ids(text) for text in texts]


def test_a_damaged_tokenizer_file(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(ServiceError, match="cannot read the tokenizer") as refusal:
        TextPreprocessor(TextSpec("none", LENGTH, PAD), tmp_path / "tokenizer.json")
    assert refusal.value.code == Code.SETUP


def spelt_with(parts):
    return st.lists(st.sampled_from(parts) | st.characters(codec="utf-8"), max_size=30).map("".join)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.randoms(use_true_random=True), st.booleans())
def test_the_quick_form_gives_the_ids_of_tokenizer_json_whatever_the_merges(tmp_path_factory, chance, lower):
    words, merges = list("abB▁"), set()
    for _ in range(40):
        merges.add(pair := (chance.choice(words[:14]), chance.choice(words[:14])))
        words = list(dict.fromkeys([*words, "".join(pair)]))
    vocabulary = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *words, "bbbbbbbbbbbbbbbbba"]
    ids = {piece: index for index, piece in enumerate(dict.fromkeys(vocabulary))}
    tokenizer = Tokenizer(models.BPE(ids, chance.sample(sorted(merges), len(merges)), byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("▁▁", "▁▁▁", "<b>")])
    path = save(tokenizer, tmp_path_factory.mktemp("merges"))
    spec = TextSpec("lower" if lower else "none", LENGTH, PAD)
    library = TextPreprocessor(spec, path)
    pieces.convert(path)
    path.unlink()
    quick = TextPreprocessor(spec, path)
    for _ in range(100):
        parts = chance.choices([*"aaabbbAB  ▁猫\0", "<b>", "<B>", "</s>"], k=chance.randrange(30))
        found, expected = (each.tokenize("".join(parts) + "a") for each in (quick, library))
        assert (found.ids.tolist(), found.truncated) == (expected.ids.tolist(), expected.truncated)


AWKWARD = [
    "a photo of a cat.",
    "black-and-white",
    "AC/DC",
    "C++",
    "C#",
    "Tabby_Cat",
    "一只猫 🐈‍⬛",
    "قطة سوداء",
    "?",
]


@pytest.mark.real_model
def test_siglip2_ids_are_those_of_transformers():
    from transformers import Siglip2Tokenizer

    model = load_model("google/siglip2-base-patch16-224", Path.home() / ".cache/twinlens")
    assert model.tokenizer_path.with_suffix(".pieces").exists()
    ours = TextPreprocessor(model.spec.text, model.tokenizer_path)
    theirs = Siglip2Tokenizer.from_pretrained(model.source, split_special_tokens=True)

    @settings(derandomize=True, max_examples=500, deadline=None, database=None)
    @given(
        spelt_with([*AWKWARD, *" \t\n▁Σİ\0", "   ", "<eos>", "<b>", "<B>", "many words " * 999, "猫" * 9999])
    )
    def check(text):
        text = unicodedata.normalize("NFC", f"{text}.")
        assert ours.tokenize(text).ids.tolist() == theirs(text, **PADDED).input_ids

    check()


@pytest.mark.real_model
def test_siglip_ids_are_those_of_transformers():
    from huggingface_hub import hf_hub_download
    from transformers import SiglipTokenizer

    name = "google/siglip-base-patch16-224"
    ours = TextPreprocessor(TextSpec("siglip", 64, 1), Path(hf_hub_download(name, "tokenizer.json")))
    theirs = SiglipTokenizer.from_pretrained(name)
    for text in AWKWARD:
        assert ours.tokenize(text).ids.tolist() == theirs(text, **PADDED).input_ids
