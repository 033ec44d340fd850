"""An output while it grows, with no model."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from twinlens.cli.terminal import PrintedReport
from twinlens.collection.entries import Entry
from twinlens.collection.npz import Origin, Saved
from twinlens.collection.output import open_output
from twinlens.collection.rows import Outcome
from twinlens.collection.sources import gather
from twinlens.wire.errors import ServiceError

ORIGIN = Origin("some/model", "0123456789abcdef", 4)


def test_a_file_that_appears_during_the_run_is_not_overwritten(tmp_path):
    path = tmp_path / "out.npz"
    with pytest.raises(ServiceError, match="another program"), open_output(path) as output:
        output.begin(ORIGIN)
        output.add(Entry("cat", "", "stamp"), Outcome({"text": np.ones(4)}))
        path.write_text("my thesis")
        output.finish()
    assert path.read_text() == "my thesis"


def test_memory_does_not_grow_with_the_output(tmp_path):
    def peak(count):
        """Of a run that adds to the output of the one before."""
        (tmp_path / "list.txt").write_text("\n".join(f"text {number}" for number in range(count)))
        tracemalloc.start()
        try:
            with open_output(tmp_path / "out.npz") as output, gather(PrintedReport()) as sources:
                sources.add_path(str(tmp_path / "list.txt"))
                sources.drop(output.changes.reuse)
                output.begin(ORIGIN._replace(dimensions=256))
                for entry, _ in sources:
                    output.add(entry, Outcome({"text": np.ones(256)}))
                assert output.finish() == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    _, small, _, large = map(peak, [1000, 1001, 3000, 3001])
    assert large < small + 100_000


def test_format_1_still_opens_and_grows(tmp_path):
    """Never make this file again: it stands for those that users keep."""
    path = Path(shutil.copy(Path(__file__).with_name("format-1.npz"), tmp_path))
    saved = Saved(path)
    assert saved.origin == ORIGIN
    assert [entry[:2] for entry in saved.entries()] == [
        ("photos/caf\udce9.jpg", "/photos/caf\udce9.jpg"),
        ("a cat", ""),
    ]
    assert_array_equal(list(saved.vectors()), np.eye(4)[:2])

    with open_output(path) as output, gather(PrintedReport()) as sources:
        sources.add_text("a cat")
        sources.add_text("a dog")
        # A text of twinlens 0.1.0 is encoded again, in its row.
        assert sources.drop(output.changes.reuse) == 0
        output.begin(ORIGIN)
        for (entry, _), vector in zip(sources, np.eye(4)[2:], strict=True):
            output.add(entry, Outcome({"text": vector}))
        output.finish()
    assert_array_equal(np.load(path)["vectors"], np.eye(4)[[0, 2, 3]])


def test_a_flipped_bit_is_not_carried_into_the_next_output(tmp_path):
    path = tmp_path / "out.npz"

    def add(*texts):
        with open_output(path) as output:
            output.begin(ORIGIN._replace(dimensions=4096))
            for text in texts:
                output.add(Entry.of_text(text), Outcome({"text": np.ones(4096)}))
            output.finish()

    add(*"abcdefghijklmnopqrstuvwxyz")
    path.write_bytes(path.read_bytes().replace(np.float32(1).tobytes(), np.float32(1.5).tobytes(), 1))
    with pytest.raises(ServiceError, match="damaged"):
        add("more")
