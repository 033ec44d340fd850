"""A library as a long-running program uses it."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from pytest import approx

import twinlens
from tests.fixtures.commands import save_photos
from tests.fixtures.servers import png
from twinlens.collection import indexing
from twinlens.collection.library import Library
from twinlens.wire.errors import ServiceError


@pytest.fixture
def towers():
    return []


@pytest.fixture
def open_library(server, tmp_path, monkeypatch, towers):
    monkeypatch.chdir(tmp_path)

    def connect(wanted):
        towers.extend(wanted)
        return twinlens.Client(server.grpc)

    return lambda folder="photos": closing(Library(Path(folder), Path("cache"), connect))


def test_it_is_searched_while_it_grows_and_can_be_stopped(open_library, monkeypatch):
    monkeypatch.setattr(indexing, "_WRITE_SECONDS", 0)
    save_photos("photos", range(200))
    stop, seen = threading.Event(), []
    with open_library() as library, ThreadPoolExecutor(1) as other:

        def progress(action, done, total):
            if (action, done) == ("indexing", 5):
                seen.extend([total, len(other.submit(library.search, "cat", 50).result())])
                stop.set()

        library.update(progress, stop=stop)
        assert seen == [200, 5]
        assert 5 <= len(library) < 200
        library.update()
        assert len(library) == 200


def test_ids_name_only_this_folders_pictures_as_they_are(open_library):
    names = save_photos("photos", range(3))
    shutil.copy(names[0], "photos/newest.png")
    save_photos("other", [9])
    with open_library("other") as other, open_library() as library:
        other.update()
        library.update()
        assert [[each.name for each in group] for group in library.duplicates()] == [
            [names[0], "photos/newest.png"]
        ]
        Path(names[1]).write_bytes(png(7))
        (before,) = [each for each in library.listing(10) if each.name == names[1]]
        library.update()
        (after,) = library.listing(1)
        assert (library.picture(after.id), after.name) == (after, names[1])
        for query in (after, png(7)):
            assert library.search(query, 1) == [(after, approx(1, abs=1e-4))]
        for id in (before.id, other.listing(1)[0].id, after.path, ""):
            with pytest.raises(ServiceError, match="no indexed picture"):
                library.picture(id)


def test_a_tower_is_loaded_only_when_it_is_needed(open_library, towers):
    save_photos("photos", [0])
    for encode, expected in [(False, []), (True, ["text", "image"]), (True, ["text"])]:
        towers.clear()
        Path(f"photos/broken {len(expected)}.jpg").write_text("no")
        with open_library() as library:
            library.update(encode=encode)
        assert (len(library), towers) == (1, expected)


def test_changes_are_noticed_after_updates_that_found_none(open_library):
    def updated():
        with open_library() as library:
            for _ in range(3):
                library.update()
            return sorted(each.name for each in library.listing(10))

    names = save_photos("photos", range(3))
    assert updated() == updated() == names
    Path(names.pop()).unlink()
    assert updated() == updated() == names
    (store,) = Path("cache").rglob("*.agreed")
    for file in set(store.parent.glob(f"{store.stem}*")) - {store}:
        file.unlink()
    assert updated() == names
