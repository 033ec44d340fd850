"""The real split and rank, around a made-up preprocess and encode whose calls the test controls."""

import asyncio

import numpy as np
import pytest

from tests.fixtures.servers import request_of
from twinlens.inputs.spec import ImageSpec
from twinlens.model.spec import ModelSpec
from twinlens.pipeline.in_process import _DirectLink
from twinlens.pipeline.items import pending, replace_content, shared_image
from twinlens.pipeline.link import CallLost
from twinlens.pipeline.pipeline import Pipeline
from twinlens.pipeline.settings import ModelSettings
from twinlens.pipeline.stages import Rank, Split, Stage
from twinlens.wire.arrays import read_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import RANK, Doc
from twinlens.wire.requests import docs_of, error_of
from twinlens.wire.shared_memory import can_share


class Numbers(Stage):
    """An item's vector is the number in its content. "slow" waits to be let go, and "crash" loses the call."""

    def __init__(self):
        self.seen, self.calls, self.waiting, self.let_go = [], 0, 0, asyncio.Event()

    def status(self):
        return {"batch": {"image": 1, "text": 1}, "concurrency": 1, "device": "made up"}

    async def process(self, request):
        contents = [item.text or item.uri or item.blob.decode() for item in pending(request)]
        self.seen += contents
        self.calls += 1
        if "crash" in contents:
            raise CallLost(Code.UNAVAILABLE, "it stopped")
        if any("slow" in content for content in contents):
            self.waiting += len(contents)
            await self.let_go.wait()
        for item, content in zip(list(pending(request)), contents, strict=True):
            replace_content(item, "embedding", np.float32([content.split()[-1]]))


@pytest.fixture
def stage():
    return Numbers()


@pytest.fixture
def pipeline(stage):
    links = [_DirectLink("split", Split(100)), _DirectLink("encode", stage), _DirectLink("rank", Rank())]
    return Pipeline(links, ModelSpec("m", 1, None, None, 10.0, -1.0, "f"), ModelSettings())


async def numbers(pipeline, docs, caller="a"):
    reply = await pipeline.run(request_of(docs, item_errors=True), (caller,))
    return [None if error_of(doc) else read_array(doc.embedding).item() for doc in docs_of(reply)]


def test_vectors_keep_their_places_and_repeats_and_recent_texts_are_encoded_once(pipeline, stage):
    docs = [Doc(text=f"text {n % 50}") if n % 3 else Doc(blob=b"image %d" % (n % 50)) for n in range(300)]
    assert asyncio.run(numbers(pipeline, docs)) == [n % 50 for n in range(300)]
    assert asyncio.run(numbers(pipeline, [Doc(text="text 7")])) == [7]
    assert len(stage.seen) == len(set(stage.seen)) == 100


def test_an_item_that_loses_its_calls_fails_alone(pipeline):
    docs = [Doc(blob=content) for content in (b"1", b"crash", b"3")]
    assert asyncio.run(numbers(pipeline, docs)) == [1, None, 3]


@pytest.mark.parametrize(("field", "others"), [("blob", 1), ("uri", 1), ("uri", 40)])
def test_a_backlog_is_bounded_and_holds_up_neither_one_photo_nor_if_it_is_urls_any_files(
    pipeline, stage, field, others
):
    async def run():
        slow = [Doc(blob=b"slow %d" % n) if field == "blob" else Doc(uri=f"slow {n}") for n in range(64)]
        backlog = asyncio.create_task(numbers(pipeline, slow))
        await asyncio.sleep(0.01)
        files = [Doc(blob=b"%d" % n) for n in range(others)]
        assert await asyncio.wait_for(numbers(pipeline, files, "b"), 10) == list(range(others))
        assert 0 < stage.waiting <= pipeline.depth("image") < 64
        stage.let_go.set()
        assert await backlog == list(range(64))

    asyncio.run(run())


def test_a_cancelled_request_leaves_its_room_and_sends_no_more(pipeline, stage):
    async def run():
        backlog = asyncio.create_task(numbers(pipeline, [Doc(blob=b"slow %d" % n) for n in range(64)]))
        await asyncio.sleep(0.01)
        backlog.cancel()
        assert (
            len(await asyncio.wait_for(numbers(pipeline, [Doc(blob=b"%d" % n) for n in range(20)]), 10)) == 20
        )
        assert stage.waiting <= pipeline.depth("image")

    asyncio.run(run())


@pytest.mark.skipif(not can_share(), reason="needs Linux")
@pytest.mark.parametrize(("loses_calls", "segments"), [(False, 2), (True, 4)])
def test_shared_memory_is_used_again_unless_a_replica_may_still_write_there(loses_calls, segments):
    class Sharing(Numbers):
        async def process(self, request):
            for item in pending(request):
                self.seen.append(shared_image(item).pixels.secret)
                if shared_image(item).file.read() == b"slow":
                    await self.let_go.wait()
                replace_content(item, "embedding", np.float32([0]))
            link.losses += loses_calls

    async def run():
        slow = asyncio.create_task(numbers(pipeline, [Doc(blob=b"slow")]))
        for _ in range(3):
            await numbers(pipeline, [Doc(blob=b"quick")])
        link.stage.let_go.set()
        await slow

    links = [
        _DirectLink("split", Split(100)),
        link := _DirectLink("encode", Sharing()),
        _DirectLink("rank", Rank()),
    ]
    spec = ModelSpec("m", 1, ImageSpec(2, "squash", "bilinear", (0, 0, 0), (1, 1, 1)), None, 10.0, -1.0, "f")
    pipeline = Pipeline(links, spec, ModelSettings(), shares_memory=True)
    asyncio.run(run())
    assert len(set(link.stage.seen)) == segments


def test_items_that_preprocess_has_had_encoded_are_not_sent_to_encode_again(stage):
    stages = {"split": Split(100), "preprocess": stage, "encode": (encode := Numbers()), "rank": Rank()}
    links = [_DirectLink(role, each) for role, each in stages.items()]
    pipeline = Pipeline(links, ModelSpec("m", 1, None, None, 10.0, -1.0, "f"), ModelSettings())
    assert asyncio.run(numbers(pipeline, [Doc(blob=b"1"), Doc(blob=b"2")])) == [1, 2]
    assert not encode.calls


def test_mixed_candidates_are_refused_before_any_is_encoded(pipeline, stage):
    request = request_of([Doc(text="1", matches=[Doc(text="2"), Doc(blob=b"3")])], RANK)
    with pytest.raises(ServiceError, match="mix images and texts"):
        asyncio.run(pipeline.run(request, ("a",)))
    assert not stage.seen
