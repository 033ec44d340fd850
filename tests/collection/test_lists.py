"""What the lines of a list are."""

from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from twinlens.collection.lists import path_in, read_lines


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.jpg", "a b,c.jpg", "run", "cat/1", "set/b.xyz"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    return Path("set")


def test_short_utf_8_is_never_misread(tmp_path):
    @settings(derandomize=True, max_examples=300, deadline=None, database=None)
    @given(st.text(st.characters(categories=("L", "M", "N", "P", "S")), min_size=1, max_size=6))
    @example("é")
    @example("퇴근")
    @example("Ã©")
    def check(word):
        (tmp_path / "list.txt").write_bytes(word.encode())
        assert list(read_lines(str(tmp_path / "list.txt"))) == [word]

    check()


@pytest.mark.parametrize("word", ["é", "À la carte", "naïve 5 €", "maíz", "l\u2019été", "í\xa0€x"])
def test_short_windows_lists(tmp_path, word):
    (tmp_path / "list.txt").write_bytes(f"{word}\r\n".encode("cp1252"))
    assert list(read_lines(str(tmp_path / "list.txt"))) == [word]


@pytest.mark.parametrize(
    "line, path",
    [
        ("run", "run"),
        ("cat/1", "cat/1"),
        ("cat/", "cat"),
        ('"a b,c.jpg"', "a b,c.jpg"),
        ("b.xyz", "set/b.xyz"),
    ],
)
def test_paths(folder, line, path):
    assert path_in(line, folder, "") == Path(path)


@pytest.mark.parametrize(
    "line",
    [
        "cat",
        "a dog, a cat; run",
        "node.js",
        "AC/DC",
        "this / that ... or .",
        '"',
        '"a quote"',
        "long " * 2000,
    ],
    ids=lambda line: line[:20],
)
def test_words(folder, line):
    assert path_in(line, folder, "dog") is None


@pytest.mark.parametrize(
    "line",
    [
        *("gone.jpg", '"gone.jpg"', "gone.CR2", "/data/gone", "s3://b/x", "https://h/x.jpg?w=640"),
        *("a.jpg,fish", "gone.jpg;fish", "7\tgone.jpg\tfish", '"a b.jpg","a fish"', "a.jpg 3", "cat/1,fish"),
    ],
)
def test_neither(folder, line):
    with pytest.raises(ValueError, match=r"no such file|one item a line"):
        path_in(line, folder, "")
