"""`twinlens search`."""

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
from tests.fixtures.servers import environment, png
from twinlens.client.session import Session
from twinlens.inputs.decoders import Decoders


@pytest.fixture
def search(command, sent, tmp_path):
    """Gives the names found, and the files that were encoded for it. The cosines must be those of `rank`."""

    def run(folder, status=0):
        sent.clear()
        outcome = command("search", "a red cat", folder, "--json")
        assert outcome.status == status, outcome.err
        encoded = sorted(os.path.relpath(item) for item in sent if isinstance(item, Path))
        found = {each["name"]: each["cosine"] for each in json.loads(outcome.out)["results"]}
        ranked = json.loads(command("rank", "a red cat", folder, "--json").out)["results"]
        assert found == {each["name"]: approx(each["cosine"], abs=1e-4) for each in ranked}
        return sorted(found), encoded

    return run


@pytest.fixture(autouse=True)
def own_index(command, monkeypatch, tmp_path):
    monkeypatch.setenv("TWINLENS_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("query", ["a red cat", "photos/0003.png"])
def test_it_prints_what_rank_prints(command, query):
    names = save_photos("photos", range(25))
    found, ranked = (json.loads(command(name, query, "photos", "--json").out) for name in ("search", "rank"))
    assert found == ranked | {"results": [approx(each, abs=1e-4) for each in ranked["results"]]}
    table, expected = command("search", query, "photos"), command("rank", query, "photos")
    assert [line.split()[-1] for line in table.out.splitlines()] == [
        line.split()[-1] for line in expected.out.splitlines()
    ]
    assert table.err == "the best 20 of 25; --top shows more\n"
    paths = command("search", query, "photos", "--paths", "--top", 3).out.splitlines()
    assert paths == [each["path"] for each in ranked["results"][:3]]
    assert sorted(map(str, Path("photos").iterdir())) == names


def test_plus_and_minus(command, client):
    names = save_photos("photos", range(8))
    cat, dog, snow, *photos = client.encode(["cat", "dog", "snow", *map(Path, names)])
    query = cat + dog - snow + (photos[0] - photos[1]) / 3
    flags = "--plus", "dog", "--plus", names[0], "--minus", "snow", "--minus", names[1]
    found = json.loads(command("search", "cat", "photos", *flags, "--json").out)["results"]
    expected = dict(zip(names, photos @ query / np.linalg.norm(query), strict=True))
    assert {each["name"]: each["cosine"] for each in found} == approx(expected, abs=1e-4)
    assert found[0]["sigmoid"] is None


def test_only_new_content_is_encoded(search):
    inner = save_photos("photos/2024", range(4))
    assert search("photos/2024") == (inner, inner)
    # A folder whose name starts the same is another folder.
    outer = save_photos("photos/2024 trip", range(4, 6))
    assert search("photos") == (outer + inner, outer)
    assert search("photos/2024") == (inner, [])

    Path(inner[0]).write_bytes(png(10))
    Path(inner[1]).unlink()
    Path(inner[2]).rename("photos/caf\udce9.png")
    shutil.copy(inner[3], "photos/copy.png")
    Path(outer[0]).rename("swap")
    Path(outer[1]).rename(outer[0])
    Path("swap").rename(outer[1])
    assert search("photos")[1] == [inner[0]]
    Path("photos").rename("pictures")
    assert search("pictures")[1] == []

    # What was deleted has been forgotten.
    Path("pictures/back.png").write_bytes(png(1))
    assert search("pictures")[1] == ["pictures/back.png"]


def test_an_unmounted_disk_is_not_shown_and_not_forgotten(search, command):
    here, away = save_photos("photos", [0]), save_photos("photos/disk", range(1, 9))
    search("photos")
    Path("photos/disk").rename("unmounted")
    Path("photos/disk").mkdir()
    assert search("photos") == (here, [])
    assert command("search", "cat", "photos", "--paths", "--top", 1).out == f"{Path(here[0]).resolve()}\n"
    assert "found no photo" in command("search", "cat", "photos/disk").refusal
    Path("unmounted").replace("photos/disk")
    assert search("photos") == (here + away, [])


def test_linked_folders(search):
    save_photos("elsewhere", [1, 2])
    save_photos("photos/inner", [3])
    Path("photos/link").symlink_to("../elsewhere")
    Path("photos/again").symlink_to("inner")
    assert search("photos")[0] == ["photos/inner/0003.png", "photos/link/0001.png", "photos/link/0002.png"]
    assert search("elsewhere")[1] == []


def test_an_unreadable_file_is_named_each_time_but_decoded_once(search, command, monkeypatch):
    names = save_photos("photos", range(2))
    search("photos")
    Path(names[1]).write_bytes(png(1)[:100])
    assert search("photos", status=3) == (names[:1], [])
    with monkeypatch.context() as patch:
        patch.setattr(Decoders, "decode", None)
        again = command("search", "cat", "photos")
    assert (again.status, again.err.splitlines()[0]) == (
        3,
        f"cannot read {names[1]}: the PNG file is truncated",
    )
    Path(names[1]).write_bytes(png(5))
    assert search("photos") == (names, names[1:])


def test_a_raised_limit_is_tried_at_once(command, monkeypatch):
    save_photos("photos", [0])
    monkeypatch.setenv("TWINLENS_MAX_PIXELS", "100")
    assert "max_pixels" in command("search", "cat", "photos").err
    monkeypatch.delenv("TWINLENS_MAX_PIXELS")
    assert command("search", "cat", "photos").status == 0


def test_a_path_with_a_line_break_is_not_piped(command):
    names = save_photos("photos", [0])
    Path("photos/a\nb.png").write_bytes(png(1))
    outcome = command("search", "cat", "photos", "--paths")
    assert outcome.out == f"{Path(names[0]).resolve()}\n"
    assert "left out photos/a\\nb.png" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["cat", "phots"], "phots: there is no such folder"),
        (["cat", ""], "an argument is empty"),
        (["cat", "photos/0000.png"], "it is not a folder"),
        (["photos/", "cat"], "the query comes first"),
        (["cat", "photos", "--plus", "missing.jpg"], "is no file or folder"),
        (["broken.png", "photos"], "the query: not an image"),
        (["cat", "photos", "--minus", "cat"], "cancels the query"),
        (["cat", "photos", "--cache-dir", "broken.png"], "cannot use the index"),
    ],
)
def test_mistakes_are_refused_before_indexing(command, sent, arguments, cause):
    save_photos("photos", [0])
    Path("broken.png").write_text("no")
    assert cause in command("search", *arguments).refusal
    assert Path("photos/0000.png").resolve() not in sent


def test_two_at_once(search, server):
    names = save_photos("photos", range(100))
    variables = environment(TWINLENS_SERVER=server.grpc, TWINLENS_CACHE_DIR="cache")
    arguments = [sys.executable, "-m", "twinlens", "search", "cat", "photos", "--paths", "--top=200"]
    for process in [subprocess.Popen(arguments, env=variables, stdout=subprocess.PIPE) for _ in range(2)]:
        assert (len(process.communicate()[0].splitlines()), process.returncode) == (100, 0)
    assert search("photos") == (names, [])


def test_an_interruption_keeps_every_vector_that_had_arrived(search, command, monkeypatch):
    names, stream = save_photos("photos", range(30)), Session.stream

    def interrupted(session, items):
        for embedding in stream(session, items):
            if embedding.index == 20:
                raise KeyboardInterrupt
            yield embedding

    with monkeypatch.context() as patch:
        patch.setattr(Session, "stream", interrupted)
        assert command("search", "cat", "photos").status == 130
    found, encoded = search("photos")
    assert (found, len(encoded)) == (names, 10)


def test_each_model_has_its_own_vectors_and_needs_no_server(command, model_flags, monkeypatch, sent):
    save_photos("in process", range(3))
    monkeypatch.delenv("TWINLENS_SERVER")
    outcomes = []
    for resize, encoded in [("squash", 3), ("crop", 3), ("squash", 0)]:
        sent.clear()
        outcomes.append(command("search", "cat", "in process", *model_flags, f"--resize={resize}").out)
        assert sum(isinstance(item, Path) for item in sent) == encoded
    assert outcomes[0] == outcomes[2] != outcomes[1]
