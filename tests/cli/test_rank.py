"""`twinlens rank`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from tests.fixtures.commands import save_photos
from tests.fixtures.servers import environment, png, run_twinlens
from twinlens import Text

LABELS = ["black/white cat", "St. Bernard", "node.js", "AC/DC", "3.5", "photo", "cat " * 70 + "/dog.x"]


def results(outcome):
    assert outcome[0] == 0, outcome
    return json.loads(outcome[1])["results"]


def check(found, matches, names):
    """Against the server's own /rank, which the command does not use."""
    expected = {
        names[each.index]: approx((each.score, each.cosine, each.sigmoid), abs=1e-4) for each in matches
    }
    assert {each["name"]: (each["score"], each["cosine"], each["sigmoid"]) for each in found} == expected
    cosines = [each["cosine"] for each in found]
    assert cosines == sorted(cosines, reverse=True)


def test_a_folder_by_a_phrase(command, client):
    names = save_photos("photos", range(40))
    found = results(command("rank", "a red cat", "photos", "--json"))
    check(found, client.rank("a red cat", map(Path, names)), names)
    assert results(command("rank", "a red cat", "photos", "--json", "--top", 3)) == found[:3]

    table = command("rank", "a red cat", "photos")
    head, *rows = map(str.split, table.out.splitlines())
    assert head == ["score", "cosine", "sigmoid", "name"]
    assert [row[3] for row in rows] == [each["name"] for each in found[:20]]
    assert float(rows[0][0]) == approx(found[0]["score"], abs=1e-4)
    assert "the best 20 of 40" in table.err


@pytest.mark.filterwarnings("ignore::twinlens.TruncationWarning")
def test_labels_for_a_photo(command, client):
    (photo,) = save_photos("photos", [0])
    matches = client.rank(Path(photo), LABELS)
    check(results(command("rank", photo, *LABELS, "--json")), matches, LABELS)
    Path("labels.txt").write_text("\r\n".join(LABELS[1:]), encoding="utf-8-sig")
    check(results(command("rank", photo, "labels.txt", LABELS[0], "--json")), matches, LABELS)
    assert [each["name"] for each in results(command("rank", photo, "a lone cat", "--json"))] == [
        "a lone cat"
    ]


def test_words_that_are_also_paths(command, client):
    names = save_photos("beach", range(2))
    for query, text in [("beach", "beach"), (f"text:{names[0]}", names[0])]:
        check(
            results(command("rank", query, "beach", "--json")),
            client.rank(Text(text), map(Path, names)),
            names,
        )
    labels = ["beach", "gone.jpg"]
    found = results(command("rank", names[0], "text:beach", "text:gone.jpg", "--json"))
    check(found, client.rank(Path(names[0]), map(Text, labels)), labels)


@pytest.mark.parametrize(
    "arguments, named",
    [
        (["a cat", "phots"], "phots"),
        (["a cat", "My Holiday"], "My Holiday"),
        (["a cat", "photos", "holiday"], "holiday"),
        (["me.png", "phots"], "phots"),
        (["me.png", "dog", "lables.txt"], "lables.txt"),
        (["me.png", "dog", "photos/2024"], "photos/2024"),
        (["me.png", "dog", "phots/2024"], "phots/2024"),
        (["me.png", "dog", "/nowhere/at all"], "/nowhere"),
        (["me.png", "dog", "./dog"], "./dog"),
        (["me.png", "dog", "../no-such"], "../no-such"),
        (["me.png", "dog", "out.npz"], "out.npz"),
        (["https://example.com/x.jpg?w=640", "cat", "dog"], "https://"),
        (["IMG_1.CR2", "cat", "dog"], "IMG_1.CR2"),
        (["you.PNG", "cat", "dog"], "you.PNG"),
        (["me.pgn", "cat", "dog"], "me.pgn"),
        (["photos/", "cat", "dog"], "not an image"),
        (["photos", "a cat"], "a cat"),
        (["me.png", "cat", " "], "empty"),
    ],
)
def test_a_mistake_is_refused_before_any_model_starts(command, monkeypatch, arguments, named):
    save_photos("photos", [0])
    Path("me.png").write_bytes(png(1))
    monkeypatch.delenv("TWINLENS_SERVER")
    assert named in command("rank", *arguments, "--threads=0").refusal


def test_a_saved_output_is_not_encoded_again(command, sent):
    save_photos("photos", range(9))
    live = results(command("rank", "a cat", "photos", "--json"))
    command("embed", "photos", "-o", "out.npz")
    assert len(results(command("rank", "a cat", "out.npz", "photos", "--json"))) == 9
    shutil.rmtree("photos")

    sent.clear()
    assert results(command("rank", "a cat", "out.npz", "--json")) == [approx(each, abs=1e-5) for each in live]
    assert sent == ["a cat"]

    np.savez("other.npz", **dict(np.load("out.npz")) | {"fingerprint": "another"})
    assert "fingerprint another" in command("rank", "a cat", "other.npz").refusal


def test_images_and_texts_are_not_ranked_together(command, client):
    names = save_photos("photos", range(3))
    Path("labels.txt").write_text("a cat\na dog")
    command("embed", "photos", "labels.txt", "-o", "out.npz")
    for candidates in (["out.npz"], ["photos", "labels.txt"], ["photos", "text:a cat", "text:a dog"]):
        refusal = command("rank", "a cow", *candidates).refusal
        assert "mix images and texts" in refusal and "--only images" in refusal
        found = results(command("rank", "a cow", *candidates, "--only", "images", "--json"))
        check(found, client.rank("a cow", map(Path, names)), names)
        found = results(command("rank", names[0], *candidates, "--only", "texts", "--json"))
        check(found, client.rank(Path(names[0]), ["a cat", "a dog"]), ["a cat", "a dog"])
    assert len(results(command("rank", names[0], "out.npz", "labels.txt", "--only", "texts", "--json"))) == 2
    assert "found no text" in command("rank", "a cow", "photos", "--only", "texts").refusal


@pytest.mark.parametrize("arguments", [["photos/0001.png", "photos"], ["a cat", "a dog", "a cat"]])
def test_two_of_a_kind_get_a_cosine_and_no_sigmoid(command, arguments):
    save_photos("photos", range(2))
    best, other = results(command("rank", *arguments, "--json"))
    assert best["sigmoid"] is other["sigmoid"] is None
    assert command("rank", *arguments).out.splitlines() == [
        " cosine  name",
        f" 1.0000  {arguments[0]}",
        f"{other['cosine']:7.4f}  {other['name']}",
    ]


def test_a_pipe_as_the_query_is_refused(tmp_path):
    os.mkfifo(tmp_path / "fifo.jpg")
    line = [sys.executable, "-m", "twinlens", "rank", "fifo.jpg", "cat", "dog", "--threads=0"]
    done = subprocess.run(line, env=environment(), cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (1, "twinlens: cannot read fifo.jpg: not a regular file\n")


def test_a_bad_candidate_is_listed_and_a_bad_query_is_an_error(command):
    save_photos("photos", range(2))
    Path("photos/broken.jpg").write_text("no")
    outcome = command("rank", "a cat", "photos")
    assert (outcome.status, len(outcome.out.splitlines())) == (3, 3)
    assert "cannot read photos/broken.jpg: not an image" in outcome.err
    assert "the query: not an image" in command("rank", "photos/broken.jpg", "cat", "dog").refusal


def test_names_stay_inert(command):
    name = "[bold red]:cat:\x1b]0;x\x07\n\u202e\udce9 é.png"
    Path(name).write_bytes(png(0))
    assert command("rank", "a cat", ".").out.endswith(
        r"  [bold red]:cat:\x1b]0;x\x07\n\u202e\udce9 é.png" + "\n"
    )
    assert results(command("rank", "a cat", ".", "--json"))[0]["name"] == name


def test_a_reader_may_stop_early(server, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    line = [sys.executable, "-m", "twinlens", "rank", "a cat", "one", "two", "--server", server.grpc]
    done = subprocess.run(line, env=environment(), cwd=tmp_path, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.returncode == 0 and b"Error" not in done.stderr


def test_with_no_server(tmp_path, model_flags, client):
    names = save_photos(tmp_path, range(3))
    done = run_twinlens("rank", "a cat", tmp_path, "--json", *model_flags)
    check(results((done.returncode, done.stdout)), client.rank("a cat", map(Path, names)), names)
