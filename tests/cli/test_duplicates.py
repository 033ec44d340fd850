"""`twinlens duplicates`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from benchmarks.copies import copies, other_shots, plain_pictures
from PIL import ExifTags, Image, ImageOps
from pillow_heif import from_pillow

from tests.fixtures.servers import png
from twinlens import probes
from twinlens.collection import duplicates
from twinlens.inputs import decoders
from twinlens.inputs.decoders import Decoders


@pytest.fixture
def groups(command, monkeypatch, sent):
    monkeypatch.setenv("TWINLENS_CACHE_DIR", "cache")
    Path("photos").mkdir()

    def run(status=0):
        outcome = command("duplicates", "photos", "--json")
        assert (outcome.status, sent) == (status, []), outcome.err
        return [[Path(path).name for path in group] for group in json.loads(outcome.out)["groups"]]

    return run


@pytest.fixture
def photo():
    return Image.open(probes.PHOTOS[0]).convert("RGB")


def save(made, prefix=""):
    names = []
    for name, picture, options in made:
        picture.save(f"photos/{prefix}{name}", **options)
        names.append(prefix + name)
    return names


def test_copies_are_grouped_and_other_shots_are_not(groups, photo):
    camera = Image.Exif()
    camera[ExifTags.Base.Model] = "a camera"
    photo.save("photos/original.jpg", quality=90, exif=camera)
    from_pillow(photo).save("photos/phone.heic")
    names = save(copies(photo))
    save([*other_shots(photo, np.random.default_rng(0)), ("grey.jpg", photo.convert("L"), {})])
    ImageOps.mirror(photo).save("photos/mirrored.jpg")
    before = {path: path.read_bytes() for path in Path("photos").iterdir()}

    (group,) = groups()
    assert sorted(group) == sorted(["original.jpg", "phone.heic", *names])
    assert (group[:2], group[-1]) == (["original.jpg", "converted.bmp"], "quarter.jpg")
    assert {path: path.read_bytes() for path in Path("photos").iterdir()} == before


def test_plain_pictures_are_copies_only_of_their_own(groups):
    random = np.random.default_rng(0)
    for prefix in "abc":
        save(plain_pictures(random), prefix)
    shutil.copy("photos/adark.jpg", "photos/adark copy.jpg")
    Image.open("photos/bscreen.png").save("photos/bscreen.jpg")
    assert groups() == [["adark.jpg", "adark copy.jpg"], ["bscreen.png", "bscreen.jpg"]]


def test_groups_do_not_chain(groups, photo):
    """Each step of a slow fade passes for a copy of the one before it."""
    other = Image.open(probes.PHOTOS[1]).convert("RGB").resize(photo.size)
    for step in range(60):
        Image.blend(photo, other, step / 100).save(f"photos/{step}.bmp")
    spans = [np.ptp([int(Path(name).stem) for name in group]) for group in groups()]
    assert len(spans) > 3
    assert max(spans) < 15


def test_copies_are_found_across_blocks(groups, monkeypatch):
    monkeypatch.setattr(duplicates, "_BLOCK", 3)
    for seed in range(20):
        noise = np.random.default_rng(seed).integers(5 * seed, 5 * seed + 150, (16, 16, 3), np.uint8)
        Image.fromarray(noise).resize((128, 128)).save(f"photos/{seed:02}.png")
        Image.fromarray(noise).resize((96, 96)).save(f"photos/{seed:02}.jpg")
    assert groups() == [[f"{seed:02}.png", f"{seed:02}.jpg"] for seed in range(20)]


def test_a_link_is_no_copy_of_its_target(groups, command):
    Path("photos/real\x1b.png").write_bytes(png(0))
    Path("photos/a.png").symlink_to("real\x1b.png")
    assert groups() == []
    shutil.copy("photos/a.png", "photos/copy.png")
    assert command("duplicates", "photos").out == "photos/real\\x1b.png\n  photos/copy.png\n"


def test_changed_and_broken_files_leave_their_group(groups, photo):
    for name in "abcd":
        photo.save(f"photos/{name}.jpg")
    assert groups() == [["a.jpg", "b.jpg", "c.jpg", "d.jpg"]]
    Path("photos/a.jpg").write_bytes(png(0))
    Path("photos/b.jpg").write_text("broken")
    assert groups(status=3) == [["c.jpg", "d.jpg"]]


def test_after_a_search_only_the_candidates_are_decoded(groups, command, photo, sent, monkeypatch):
    for seed in range(5):
        Path(f"photos/{seed}.png").write_bytes(png(seed))
    photo.save("photos/a.png")
    photo.save("photos/b.jpg")
    command("search", "cat", "photos")
    sent.clear()
    decoded, decode = [], Decoders.decode
    monkeypatch.setattr(Decoders, "decode", lambda *given: decoded.append(given) or decode(*given))
    assert (groups(), len(decoded)) == ([["a.png", "b.jpg"]], 2)


def test_a_file_that_kills_its_decoder_costs_only_itself(groups, photo, monkeypatch):
    for name in ("a.png", "b.jpg", "c.bmp"):
        photo.save(f"photos/{name}")
    groups()
    exchange = decoders._Process.exchange

    def crashing(process, sources):
        if any(source.startswith(b"\xff\xd8") for source in sources):
            process._process.kill()
        return exchange(process, sources)

    monkeypatch.setattr(decoders._Process, "exchange", crashing)
    assert groups() == [["c.bmp", "a.png"]]
