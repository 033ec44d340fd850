"""`twinlens embed` on an output that exists, or that a run left unfinished."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.collection.test_output import ORIGIN
from tests.fixtures.commands import save_photos
from tests.fixtures.servers import environment, png
from twinlens.collection.entries import Entry
from twinlens.collection.output import open_output
from twinlens.collection.rows import Outcome

EMBED = ("embed", "photos", "-o", "out.npz")

# Runs the command, and stops dead once it has stored 50 vectors.
HALTING = """
import itertools, os, signal, sys
from twinlens.cli import main
from twinlens.collection.output import Output

def add(*arguments, add=Output.add, counter=itertools.count(1)):
    add(*arguments)
    if next(counter) == 50:
        os.kill(os.getpid(), signal.SIGSTOP)

Output.add = add
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main())
"""


@contextmanager
def halted_run(server):
    line = [sys.executable, "-c", HALTING, *EMBED, "--server", server.grpc]
    with subprocess.Popen(line, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            yield process
        finally:
            process.kill()


def check_output(client, names):
    saved = np.load("out.npz")
    assert saved["names"].tolist() == names
    assert_allclose(saved["vectors"], client.encode(map(Path, names)), atol=1e-5)
    assert not Path("out.npz.partial").exists()


def resave(**changes):
    np.savez("out.npz", **dict(np.load("out.npz")) | changes)


def test_only_new_and_changed_files_are_encoded(command, client, sent):
    names = save_photos("photos", range(10, 20))
    command(*EMBED)
    Path("out.npz").chmod(0o600)
    names += save_photos("photos", range(3))
    before = Path(names[4]).stat()
    Path(names[4]).write_bytes(png(99))
    os.utime(names[4], ns=(before.st_atime_ns, before.st_mtime_ns))

    sent.clear()
    assert "holds 13 vectors: 4 new, 9 done before" in command(*EMBED).err
    assert len(sent) == 4
    check_output(client, names)
    assert Path("out.npz").stat().st_mode & 0o777 == 0o600


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(command):
    (name,) = save_photos("photos", [0])
    size = len(png(0)) + 1000
    Path(name).write_bytes(png(0).ljust(size))
    command(*EMBED)
    before = Path(name).stat()
    Path(name).write_bytes(png(1).ljust(size))
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "1 new" in command(*EMBED).err


def test_the_same_files_by_another_route_change_nothing(command):
    save_photos("photos", range(3))
    command(*EMBED)
    before = Path("out.npz").stat()
    Path("link").symlink_to("photos")
    assert "3 vectors: 3 done before" in command("embed", Path("link").absolute(), "-o", "out.npz").err
    assert os.path.samestat(before, Path("out.npz").stat())


def test_what_earlier_runs_stored_is_kept(command):
    names = save_photos("photos", range(3))
    command(*EMBED)
    earlier = np.load("out.npz")["vectors"]
    shutil.rmtree("photos")
    names += save_photos("more", [7])
    assert "1 new, 3 others kept" in command("embed", "more", "-o", "out.npz").err
    assert np.load("out.npz")["names"].tolist() == names
    assert_array_equal(np.load("out.npz")["vectors"][:3], earlier)


def test_ctrl_c_loses_nothing_and_a_second_run_is_kept_out(command, client, server):
    names = save_photos("photos", range(80))
    with halted_run(server) as process:
        assert "another `twinlens embed` is writing out.npz" in command(*EMBED).refusal
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        assert process.communicate()[1] == "interrupted: run the same command to go on from here\n"
        assert process.returncode == 130
    # It may store a few more before it notices the signal.
    new, done = map(int, re.search(r"(\d+) new, (\d+) done before", command(*EMBED).err).groups())
    assert done >= 50
    assert new + done == 80
    check_output(client, names)


@pytest.mark.parametrize("torn_bytes, kept", [(0, 50), (100, 49)])
def test_a_killed_run_loses_only_a_torn_write(command, client, server, torn_bytes, kept):
    names = save_photos("photos", range(20))
    command(*EMBED)
    names += save_photos("photos", range(20, 100))
    with halted_run(server):
        pass
    assert len(np.load("out.npz")["vectors"]) == 20
    (log,) = Path("out.npz.partial").glob("*-wal")
    os.truncate(log, log.stat().st_size - torn_bytes)
    Path("out.npz.partial/draft").write_text("half an archive")
    assert f"{80 - kept} new, {20 + kept} done before" in command(*EMBED).err
    check_output(client, names)


def test_a_full_disk_is_one_line_and_loses_nothing(command, client, server):
    names = save_photos("photos", range(80))
    done = subprocess.run(
        [sys.executable, "-m", "twinlens", *EMBED, "--server", server.grpc],
        env=environment(),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
    )
    assert done.returncode == 1
    assert done.stderr.startswith("twinlens: cannot write out.npz") and done.stderr.count("\n") == 1
    assert "done before" in command(*EMBED).err
    check_output(client, names)


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda: resave(fingerprint="another"), "fingerprint another"),
        (lambda: resave(format_version=2), "has format 2"),
        (lambda: resave(notes=[1]), "would be lost (notes)"),
        (lambda: resave(names=["only one"]), "damaged"),
        (lambda: resave(names=np.array([None] * 3)), "damaged"),
        (lambda: os.truncate("out.npz", 900), "damaged"),
        (lambda: np.savez("out.npz", vectors=np.eye(3)), "not an output"),
        (lambda: Path("out.npz").write_text("my thesis"), "not an output"),
    ],
)
def test_a_file_that_cannot_be_added_to_is_left_alone(command, spoil, cause):
    save_photos("photos", range(3))
    command(*EMBED)
    spoil()
    before = Path("out.npz").read_bytes()
    save_photos("photos", [5])
    assert cause in command(*EMBED).refusal
    assert Path("out.npz").read_bytes() == before
    assert not Path("out.npz.partial").exists()


def test_unfinished_work_of_another_model_is_refused_and_kept(command):
    save_photos("photos", [0])
    with pytest.raises(KeyboardInterrupt), open_output(Path("out.npz")) as output:
        output.begin(ORIGIN)
        output.add(Entry("cat", "", "stamp"), Outcome({"text": np.ones(4)}))
        raise KeyboardInterrupt
    assert "out.npz.partial holds vectors of some/model" in command(*EMBED).refusal
    with open_output(Path("out.npz")) as output:
        output.begin(ORIGIN)
        assert output.finish() == 1
