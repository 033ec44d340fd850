"""What `twinlens classify` prints."""

import csv
import io
import json
from pathlib import Path

import pytest

from tests.fixtures.commands import save_photos
from tests.fixtures.servers import png

LABELS = ["a cat", "café, crème", "logo.png"]
CLASSIFY = ("classify", "photos", "--labels", "labels.txt")


@pytest.fixture
def photos(command):
    Path("labels.txt").write_bytes("\r\n\r\n".join([*LABELS, " a cat "]).encode("utf-16"))
    return save_photos("photos", range(4))


def test_each_form_has_the_clients_labels(command, client, photos, sent):
    Path("templates.txt").write_text("a {}\nthe {label}")
    Path("photos/bad.png").write_text("junk")
    line = (*CLASSIFY, "--templates=templates.txt", "--top=2", "--threshold=0")
    outcome = command(*line, "--json")
    assert (outcome.status, len(sent), "cannot read photos/bad.png" in outcome.err) == (3, 6 + 5, True)

    found = client.classify(map(Path, photos), LABELS, templates=["a {}", "the {}"], top_k=2)
    pairs = [(name, match) for name, each in zip(photos, found, strict=True) for match in each.matches]
    expected = [(name, match.candidate, pytest.approx(match.score, abs=1e-3)) for name, match in pairs]
    results = json.loads(outcome.out)["results"]
    assert [
        (each["name"], one["label"], one["score"]) for each in results for one in each["labels"]
    ] == expected
    assert [each["label"] for each in results] == [each.matches[0].candidate for each in found]
    rows = csv.DictReader(io.StringIO(command(*line, "--csv").out))
    assert [(row["name"], row["label"], float(row["score"])) for row in rows] == expected
    lines = command(*line).out.splitlines()[1:]
    assert [(text[53:], text[27:51].strip(), float(text[:7])) for text in lines] == expected


def test_an_output_of_embed_is_not_encoded_again(command, photos, sent):
    direct = command(*CLASSIFY, "--threshold=0").out
    command("embed", "photos", "labels.txt", "--literal", "-o", "out.npz")
    sent.clear()
    assert command("classify", "out.npz", *CLASSIFY[2:], "--threshold=0").out == direct
    assert all(isinstance(item, str) for item in sent)


def test_no_label_fits(command, photos):
    line = (*CLASSIFY, "--threshold=1", "--top=3")
    assert command(*line).out.count("(no label fits)") == 4
    assert [row["label"] for row in csv.DictReader(io.StringIO(command(*line, "--csv").out))] == [""] * 4
    assert [each["label"] for each in json.loads(command(*line, "--json").out)["results"]] == [None] * 4


def test_names_stay_text_in_a_spreadsheet(command):
    Path("=1+1.png").write_bytes(png(0))
    Path("labels.txt").write_text("@SUM(A1)\n-1+2\n007\n1/2\n1e3\na;=1+1\n3D printer")
    out = command("classify", ".", "--labels=labels.txt", "--csv", "--top=9", "--threshold=0").out
    rows = list(csv.DictReader(io.StringIO(out)))
    assert {row["name"] for row in rows} == {"'=1+1.png"}
    assert {row["label"] for row in rows} == {
        "'@SUM(A1)",
        "'-1+2",
        "'007",
        "'1/2",
        "'1e3",
        "a;=1+1",
        "3D printer",
    }
    assert '"a;=1+1"' in out


def test_mistakes_are_refused_before_anything_is_encoded(command, photos, sent):
    Path("empty.txt").write_text("\n")
    Path("words.txt").write_text("a cat")
    assert "has no labels" in command(*CLASSIFY[:3], "empty.txt").refusal
    assert "cannot read cat,dog" in command(*CLASSIFY[:3], "cat,dog").refusal
    assert "no {} for the label" in command(*CLASSIFY, "--templates=words.txt").refusal
    assert "'a cat', which is no file" in command("classify", "words.txt", *CLASSIFY[2:]).refusal
    assert "found no photo" in command("classify", "missing", *CLASSIFY[2:]).err
    assert sent == []
