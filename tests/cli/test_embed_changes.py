"""`twinlens embed` after photos were deleted, moved or renamed."""

import hashlib
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from tests.cli.test_embed_again import resave
from tests.fixtures.commands import save_photos
from tests.fixtures.servers import png
from tests.inputs.pictures import scene
from twinlens.collection.entries import Entry


@pytest.fixture
def embed(command, sent, monkeypatch):
    """Gives the names of what it had to encode."""

    names, read = {}, Entry.read

    def noting_names(entry):
        _, content = found = read(entry)
        names[id(content)] = Path(entry.path).name
        return found

    monkeypatch.setattr(Entry, "read", noting_names)

    def run(*paths):
        sent.clear()
        names.clear()
        outcome = command("embed", *paths, "-o", "out.npz")
        assert outcome.status == 0, outcome
        return [item if isinstance(item, str) else names[id(item)] for item in sent]

    return run


def names():
    return sorted(np.load("out.npz")["names"].tolist())


def check(client, *folders):
    """The output is what a first run would write."""
    saved = np.load("out.npz")
    files = sorted(path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    assert sorted(saved["paths"]) == sorted(map(os.path.realpath, files))
    assert names() == sorted(map(str, files))
    assert_allclose(saved["vectors"], client.encode(map(Path, saved["paths"])), atol=1e-5)


def as_the_first_release_wrote_it():
    def stamp(name, path):
        if not path:
            return hashlib.blake2b(name.encode(), digest_size=16).hexdigest()
        return "{0.st_size}-{0.st_mtime_ns}-{0.st_ctime_ns}".format(Path(path).stat())

    saved = np.load("out.npz")
    resave(stamps=list(map(stamp, saved["names"], saved["paths"])))


def save_twins(*files):
    """Different pictures with one size and one time, as an archive leaves them."""
    for name in files:
        Path(name).write_bytes(png(ord(name[-5])).ljust(20_000))
        os.utime(name, (1_700_000_000, 1_700_000_000))


def test_deleted_photos_are_dropped_and_other_inputs_stay(embed, command):
    photos, others = save_photos("photos", range(3)), save_photos("photos-2", [7])
    save_photos("photos/album", [8, 9])
    Path("labels.txt").write_text("a cat")
    embed("photos", "photos-2", "labels.txt")
    Path(photos.pop(0)).unlink()
    shutil.rmtree("photos/album")
    Path(others[0]).rename("photos-2/renamed.png")
    assert "dropped 3 vectors" in command("embed", "photos", "-o", "out.npz").err
    assert names() == ["a cat", *others, *photos]


def test_a_file_that_has_changed_and_cannot_be_encoded_loses_its_vector(embed, command):
    broken, *kept = save_photos("photos", range(3))
    embed("photos")
    Path(broken).write_bytes(png(9)[:100])
    assert "truncated" in command("embed", "photos", "-o", "out.npz").err
    assert names() == kept


def test_deletions_in_a_linked_folder(embed):
    save_photos("photos", [0])
    save_photos("disk", [1, 2])
    Path("photos/link").symlink_to("../disk")
    embed("photos")
    Path("disk/0001.png").unlink()
    embed("photos")
    assert names() == ["photos/0000.png", "photos/link/0002.png"]


@pytest.mark.parametrize("released", [False, True])
def test_moves_are_followed_without_encoding(embed, client, released):
    save_photos("photos", range(3))
    save_photos("inbox", [5])
    embed("photos", "inbox")
    if released:
        as_the_first_release_wrote_it()
    Path("photos/0000.png").rename("photos/cat.png")
    Path("inbox/0005.png").rename("photos/0005.png")
    assert embed("photos") == []
    check(client, "photos")
    Path("photos").rename("pictures")
    assert embed("pictures") == []
    check(client, "pictures")


def test_a_folder_that_went_to_another_disk_behind_a_link(embed, client):
    save_photos("photos", range(2))
    embed("photos")
    shutil.copytree("photos", "disk", copy_function=shutil.copy)
    shutil.rmtree("photos")
    Path("photos").symlink_to("disk")
    assert embed("photos") == []
    check(client, "photos")


@pytest.mark.parametrize("released", [False, True])
def test_a_new_file_with_a_deleted_one_s_size_and_time_is_encoded(embed, client, released):
    Path("photos").mkdir()
    save_twins("photos/a.png")
    embed("photos")
    if released:
        as_the_first_release_wrote_it()
    Path("photos/a.png").unlink()
    save_twins("photos/b.png")
    assert embed("photos") == ["b.png"]
    check(client, "photos")


def test_any_changes_end_as_a_first_run_would(embed, client):
    choose = random.Random(0).choice
    save_photos("photos", range(6))
    embed("photos")
    for _ in range(12):
        stored = {path.read_bytes() for path in Path("photos").iterdir()}
        for _ in range(4):
            old, new = choose(sorted(Path("photos").iterdir())), Path(f"photos/{choose(range(12)):04}.png")
            match choose(["move", "copy", "write", "touch"]):
                case "move":
                    old.rename(new)
                case "copy" if old != new:
                    shutil.copy2(old, new)
                case "write":
                    new.write_bytes(png(choose(range(99))).ljust(20_000))
                case _:
                    old.touch()
        unseen = [path.name for path in sorted(Path("photos").iterdir()) if path.read_bytes() not in stored]
        assert embed("photos") == unseen
        check(client, "photos")


@pytest.mark.parametrize("disk", ["photos", "photos/disk"])
def test_an_unmounted_disk_drops_nothing(embed, command, disk):
    kept = save_photos("photos", [0]) + save_photos("photos/disk", [1]) + save_photos("photos/disk/2020", [2])
    embed("photos")
    shutil.copytree(disk, "backup")
    Path(disk).rename("away")
    Path(disk).mkdir()
    Path(disk, ".DS_Store").touch()
    command("embed", "photos", "-o", "out.npz")
    assert names() == kept
    embed("photos", "backup")
    assert [name for name in names() if name.startswith("photos")] == kept


def test_a_missing_folder_drops_nothing(embed, command):
    kept = save_photos("photos", range(2))
    embed("photos")
    shutil.rmtree("photos")
    assert "No such file" in command("embed", "photos", "-o", "out.npz").refusal
    assert names() == kept


def test_names_do_not_repeat(command, client, monkeypatch, tmp_path):
    for seed, folder in enumerate(["a", "b"]):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        Path("1.png").write_bytes(png(seed))
        command("embed", ".", "-o", "../out.npz")
    monkeypatch.chdir(tmp_path)
    assert names() == [os.path.realpath("b/1.png"), "1.png"]

    resave(names=["1.png", "1.png"])
    command("embed", "a", "-o", "out.npz")
    assert names() == [os.path.realpath("b/1.png"), "1.png"]

    Path("words.txt").write_text("1.png")
    command("embed", "words.txt", "--literal", "-o", "out.npz")
    assert names() == [os.path.realpath("a/1.png"), os.path.realpath("b/1.png"), "1.png"]


def test_what_the_first_release_may_have_got_wrong_is_encoded_again_once(embed):
    import pillow_heif

    pillow_heif.register_heif_opener()
    Path("photos").mkdir()
    opaque, other = Image.fromarray(scene()), Image.fromarray(scene(seed=1))
    clear = opaque.copy()
    clear.putalpha(100)
    for ending in ("png", "webp", "avif", "heic", "jpg"):
        opaque.save(f"photos/plain.{ending}")
    for ending in ("png", "webp", "avif", "heic", "tif"):
        clear.save(f"photos/clear.{ending}")
    for ending in ("png", "webp", "avif", "gif"):
        opaque.save(f"photos/frames.{ending}", save_all=True, append_images=[other])
    opaque.save("photos/hdr.heic", transfer_characteristics=16)
    Path("labels.txt").write_text("AC/DC")
    everything = embed("photos", "labels.txt")
    as_the_first_release_wrote_it()
    Path("photos/clear.png").rename("photos/clear.png.png")

    again = [name.replace(".png.png", ".png") for name in embed("photos", "labels.txt")]
    assert again == [name for name in everything if not name.startswith("plain")]
    assert len(names()) == len(everything)
    assert embed("photos", "labels.txt") == []


def test_large_files_among_small_ones_keep_their_names_and_are_known_by_their_content(embed, client):
    for seed, name in enumerate(save_photos("photos", range(30))):
        Path(name).write_bytes(png(seed) + bytes(600_000 * (seed % 12 < 10)))
    assert len(embed("photos")) == 30
    shutil.copy("photos/0003.png", "photos/copy.png")
    assert embed("photos") == []
    check(client, "photos")
