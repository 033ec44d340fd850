import os

import pytest

from twinlens import ServiceError
from twinlens.wire.shared_memory import Segment, Segments, Span, can_share

pytestmark = pytest.mark.skipif(not can_share(), reason="needs Linux")


def test_each_span_keeps_its_own_bytes():
    segment, files = Segment(), [b"a", b"bb" * 5000, b"ccc"]
    spans = [(Span.parse(str(segment.add(file))), segment.reserve(12)) for file in files]
    for level, (_, room) in enumerate(spans):
        room.write(bytes([level] * 12))
    assert [(file.read(), set(room.read())) for file, room in spans] == [
        (f, {n}) for n, f in enumerate(files)
    ]


def test_a_late_writer_cannot_reach_the_next_segment_nor_a_reference_any_other_file(tmp_path):
    segments = Segments()
    late = (first := segments.take()).add(b"old")
    segments.give_back(first, is_unused=False)
    current = (_second := segments.take()).add(b"new")
    assert current.path == late.path and current.is_reachable()
    (tmp_path / "file").write_bytes(b"precious")
    with (tmp_path / "file").open("rb") as file:
        for span in late, current._replace(path=f"/proc/{os.getpid()}/fd/{file.fileno()}"):
            assert not span.is_reachable()
            with pytest.raises(ServiceError, match="no longer"):
                span.write(b"bad")
    assert ((tmp_path / "file").read_bytes(), current.read()) == (b"precious", b"new")


def test_what_is_kept_is_bounded_even_while_it_holds_something_small():
    segments, in_use, kept = Segments(), [], 0
    for _ in range(20):
        (large := Segment()).reserve(100 << 20)
        segments.give_back(large, is_unused=True)
        in_use.append(segments.take())
        kept += in_use[-1] is large
    assert kept == 2


def test_another_users_memory_is_out_of_reach(monkeypatch):
    span, other = (_segment := Segment()).add(b"mine"), os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert not span.is_reachable()


@pytest.mark.parametrize("path", ["/etc/hostname", "/proc/self/fd/0", "/proc/1/fd/0/../../environ"])
def test_a_reference_names_only_a_descriptor(path):
    assert Span.parse(f"shared-memory:{path}/{'0' * 32}/0/1") is None
