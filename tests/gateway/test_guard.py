import math
from contextlib import nullcontext, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.documents import everything, forests
from tests.fixtures.servers import request_of
from twinlens.gateway.guard import check, parse_within_limits
from twinlens.pipeline.settings import Limits
from twinlens.wire.errors import ServiceError
from twinlens.wire.messages import Doc

seeded = settings(derandomize=True, deadline=None, max_examples=150)
# Makes a message long enough to be counted before it is parsed.
BALLAST = "x" * 200_000


def guard(data, limits):
    return check(parse_within_limits(data, limits), len(data), limits)


def depth(docs):
    return max((1 + depth([*doc.chunks, *doc.matches]) for doc in docs), default=0)


@seeded
@given(forests, st.integers(1, 20), st.integers(1, 4), st.integers(1, 4), st.sampled_from(["", BALLAST]))
def test_exactly_the_requests_past_a_limit_are_refused(docs, items, matches, nesting, ballast):
    data = request_of(docs, ballast=ballast).SerializeToString()
    every = list(everything(docs))
    past = len(every) > items or depth(docs) > nesting or any(len(doc.matches) > matches for doc in every)
    with pytest.raises(ServiceError, match="max_") if past else nullcontext():
        load = guard(data, Limits(max_items=items, max_matches=matches, max_nesting=nesting))
        assert load.items == max(1, len(every))


@seeded
@given(
    st.lists(st.integers(0, 5), max_size=4),
    st.sampled_from(["|u1", "<f4", ">f8", "|O", ""]),
    st.integers(0, 24),
)
def test_an_array_passes_only_with_the_bytes_that_it_claims(shape, dtype, length):
    doc = Doc()
    doc.embedding.dense.shape.extend(shape)
    doc.embedding.dense.dtype, doc.embedding.dense.buffer = dtype, bytes(length)
    honest = dtype[-1:].isdigit() and math.prod(shape) * int(dtype[-1]) == length
    with nullcontext() if honest else pytest.raises(ServiceError, match="tensor"):
        assert guard(request_of([Doc(chunks=[doc])]).SerializeToString(), Limits()).items == 2


@seeded
@given(forests, st.lists(st.tuples(st.integers(1, 200), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_message_is_refused_or_within_limits(docs, damage):
    data = bytearray(request_of(docs, ballast=BALLAST).SerializeToString())
    for from_end, byte in damage:
        data[-from_end] = byte
    with suppress(ServiceError):
        assert guard(bytes(data), Limits(max_items=10)).items <= 10
