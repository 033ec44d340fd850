"""What `twinlens embed` reads, and what it writes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.fixtures.commands import save_photos
from tests.fixtures.servers import environment, png, run_twinlens
from twinlens import Text

LABELS = ["a red cat", "café crème", "black/white cat", "St. Bernard"]


def names_in(path="out.npz"):
    return np.load(path)["names"].tolist()


def test_numpy_opens_the_vectors_that_the_client_gives(command, client):
    photos = save_photos("photos", range(70))
    Path("labels.txt").write_text("\n".join(LABELS))
    assert command("embed", "photos", "labels.txt", "-o", "out.npz").status == 0

    saved = np.load("out.npz", allow_pickle=False)
    assert saved["names"].tolist() == photos + LABELS
    assert saved["paths"].tolist() == [os.path.realpath(name) for name in photos] + [""] * 4
    assert (saved["fingerprint"], saved["format_version"]) == (client.info().fingerprint, 1)
    assert saved["vectors"].dtype == np.float32
    assert_allclose(saved["vectors"], client.encode([*map(Path, photos), *LABELS]), atol=1e-5)
    assert sorted(os.listdir()) == ["labels.txt", "out.npz", "photos"]  # noqa: PTH208


def test_a_folder_as_people_keep_it(command):
    Path("deep/er").mkdir(parents=True)
    good = ["IMG.JPG", "caf\udce9.png", "deep/er/写真 1.Jpeg", "new\nline.png", "no-ending"]
    for seed, name in enumerate(good):
        Path(name).write_bytes(png(seed))
    for name in [".DS_Store", "Thumbs.db", "._IMG.JPG", "IMG.JPG.xmp", "clip.MOV", "notes.txt", "README"]:
        Path(name).write_text("something else")
    save_photos(".thumbnails", [1])
    os.mkfifo("pipe")
    Path("deep/er/up").symlink_to("../..")
    Path("again").symlink_to("deep")

    outcome = command("embed", ".", "-o", "out.npz")
    assert outcome.status == 0
    assert names_in() == good
    assert "skipped 9 other files" in outcome.err


def test_unreadable_files_are_listed_and_cost_nothing_else(command):
    good = save_photos("photos", range(3))
    Path("photos/broken.jpg").write_text("<html>")
    Path("photos/empty\x1b[2J.png").touch()
    Path("photos/gone.jpg").symlink_to("nowhere")
    Path("photos/loop.jpg").symlink_to("loop.jpg")
    os.mkfifo("photos/pipe.jpg")
    with Path("photos/huge.tif").open("wb") as sparse:
        sparse.truncate(1 << 30)
    Path("table.xlsx").write_text("a,b")

    outcome = command("embed", "photos", "table.xlsx", "-o", "out.npz")
    assert outcome.status == 3
    assert names_in() == good
    for line in [
        "photos/broken.jpg: unsupported format (HTML)",
        r"photos/empty\x1b[2J.png: the file is empty",
        "photos/gone.jpg: No such file",
        "photos/loop.jpg: Too many levels",
        "photos/pipe.jpg: not a regular file",
        "photos/huge.tif: larger than",
        "table.xlsx: not an image, nor a list",
        "7 inputs could not be read",
    ]:
        assert line in outcome.err


def test_a_closed_folder_and_file_are_listed(command, server):
    good = save_photos("photos", range(3))
    save_photos("photos/closed", [9])
    Path("photos/closed").chmod(0)
    Path(good.pop()).chmod(0)
    # Root reads everything, unless it gives that power up.
    humble = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    line = [
        *humble,
        sys.executable,
        "-m",
        "twinlens",
        "embed",
        "photos",
        "-o",
        "out.npz",
        "--server",
        server.grpc,
    ]
    done = subprocess.run(line, env=environment(), capture_output=True, text=True)
    Path("photos/closed").chmod(0o700)
    assert done.returncode == 3
    assert "cannot read photos/closed: Permission denied" in done.stderr
    assert "cannot read photos/0002.png: Permission denied" in done.stderr
    assert names_in() == good


@pytest.mark.parametrize(
    "start, end, encoding",
    [
        ("\ufeff", "\r\n", "utf-8"),
        ("", "\r", "utf-8"),
        ("\n \n", " \t\n\n", "utf-8"),
        ("\ufeff", "\r\n\ufeff", "utf-8"),
        ("\ufeff", "\ufeff", "utf-8"),
        ("\ufeff", "\r\n", "utf-16-le"),
        ("\ufeff", "\r\n\ufeff", "utf-16-be"),
        ("", "\r\n", "cp1252"),
    ],
)
def test_lists_as_editors_save_and_join_them(command, client, start, end, encoding):
    Path("LABELS.TXT").write_bytes((start + end.join([*LABELS, LABELS[0]]) + end).encode(encoding))
    assert "left out 1 repeat" in command("embed", "LABELS.TXT", "-o", "out.npz").err
    assert names_in() == LABELS
    assert_allclose(np.load("out.npz")["vectors"], client.encode(LABELS), atol=1e-5)


@pytest.mark.parametrize(
    "content, cause",
    [
        ("cat".encode("utf-16")[:-1], "damaged"),
        ("cat".encode("utf-16-le"), "item 1 has a NUL"),
        (b"cat\n" + b"x" * 1_000_001, "item 2 is longer"),
        (b"\n\n", "found no image or text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_list_that_cannot_be_read_is_refused(command, content, cause):
    Path("labels.txt").write_bytes(content)
    assert cause in command("embed", "labels.txt", "-o", "out.npz").refusal
    assert not list(Path().glob("out*"))


def test_lines_that_name_images_are_images_unless_literal(command, client):
    photos = save_photos("set/photos", range(2))
    lines = [photos[0], "photos/0001.png", "missing.jpg", "a cat"]
    Path("set/list.txt").write_text("\n".join(lines))

    outcome = command("embed", "set/list.txt", "-o", "out.npz")
    assert outcome.status == 3 and "cannot read missing.jpg" in outcome.err
    assert_allclose(np.load("out.npz")["vectors"], client.encode([*map(Path, photos), "a cat"]), atol=1e-5)
    assert command("embed", "set/list.txt", "--literal", "-o", "texts.npz").status == 0
    assert_allclose(np.load("texts.npz")["vectors"], client.encode(map(Text, lines)), atol=1e-5)


def test_a_line_that_names_a_file_is_never_a_text(command, client):
    photos = save_photos("pics", range(2))
    Path("pics/no ending").write_bytes(png(2))
    for name in ("pics/a.CR2", "pics/b.mp4", "pics/README"):
        Path(name).write_text("something else")
    bad = ["pics", "pics/a.CR2", "pics/b.mp4", "pics/README", "pics/gone.CR2", f"{photos[0]},fish"]
    Path("list.txt").write_text("\n".join([*bad, f'"{photos[0]}"', f"'{photos[1]}'", "pics/no ending"]))

    outcome = command("embed", "list.txt", "-o", "out.npz")
    assert outcome.status == 3
    assert [line.split(":")[0] for line in outcome.err.splitlines()[:6]] == [
        f"cannot read {each}" for each in bad
    ]
    assert names_in() == [*photos, "pics/no ending"]
    assert_allclose(np.load("out.npz")["vectors"], client.encode(map(Path, names_in())), atol=1e-5)


def test_long_texts_are_reported_and_kept_apart(command):
    Path("long.txt").write_text("\n".join(["cat " * 500 + "one", "cat " * 500 + "two", "short"]))
    outcome = command("embed", "long.txt", "-o", "out.npz")
    assert outcome.status == 0 and "2 texts outran" in outcome.err
    assert list(map(len, names_in())) == [1000, 1000, 5]
    assert len(set(names_in())) == 3


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["phots", "-o", "out.npz"], "cannot read phots: No such file"),
        (["", "-o", "out.npz"], "No such file"),
        (["photos", "-o", "out.npy"], "the ending .npz"),
        (["photos", "-o", "nowhere/out.npz"], "cannot write nowhere/out.npz: No such file"),
        (["photos", "-o", "out.npz", "--precision=fp32"], "--precision cannot change a running server"),
        (["photos", "-o", "out.npz", "--ca-file", "ca.pem"], "grpcs://"),
        (
            ["photos", "-o", "out.npz", "--ca-file", "ca.pem", "--server", "grpcs://127.0.0.1"],
            "cannot read ca.pem",
        ),
    ],
)
def test_mistakes_get_one_line_and_leave_nothing(command, arguments, cause):
    save_photos("photos", [0])
    assert cause in command("embed", *arguments).refusal
    assert list(Path().iterdir()) == [Path("photos")]


def test_a_list_on_standard_input_with_no_server(tmp_path, model_flags, client):
    line = [sys.executable, "-m", "twinlens", "embed", "-", "-o", tmp_path / "out.npz", *model_flags]
    # The settings of the user's own server must not reach the private one.
    env = environment(TWINLENS_API_KEY="other", TWINLENS_STAGE="rank", TWINLENS_HOST="example.invalid")
    done = subprocess.run(line, env=env, input="\n".join(LABELS), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "finishing" not in done.stderr
    assert_allclose(np.load(tmp_path / "out.npz")["vectors"], client.encode(LABELS), atol=1e-5)


def test_a_failed_start_is_one_line(tmp_path):
    save_photos(tmp_path / "photos", [0])
    done = run_twinlens("embed", tmp_path / "photos", "-o", tmp_path / "out.npz", "--threads", "0")
    assert done.returncode == 1
    assert done.stderr.startswith("twinlens: bad setting threads") and done.stderr.count("\n") == 1
