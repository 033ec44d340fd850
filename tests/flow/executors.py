"""Executors that a user might add, and stages that go wrong on cue."""

import asyncio
import os
import signal
import time
from pathlib import Path

import numpy as np
from docarray import DocumentArray
from jina import Executor, requests

from twinlens.executors import Encode, Preprocess
from twinlens.wire.arrays import read_array, write_array
from twinlens.wire.requests import docs_of


class Indexer(Executor):
    def __init__(self, limit, **kwargs):
        super().__init__(**kwargs)
        self.limit, self.stored = limit, DocumentArray()

    @requests(on="/index")
    def index(self, docs, **kwargs):
        self.stored.extend(docs)

    @requests(on="/search")
    def search(self, docs, **kwargs):
        docs.match(self.stored, limit=self.limit)

    @requests(on="/delete")
    def delete(self, docs, **kwargs):
        del self.stored[docs[:, "id"]]

    @requests(on="/list")
    def list(self, docs, **kwargs):
        return {"ids": self.stored["@r,c"][:, "id"]}

    @requests(on="/hang")
    def hang(self, **kwargs):
        time.sleep(3600)

    @requests(on="/fail")
    def fail(self, docs, **kwargs):
        raise ValueError(docs[0].text)


class NeedsTensors(Executor):
    """Placed after preprocess, it fails on an item that preprocess has failed."""

    @requests
    def check(self, docs, **kwargs):
        assert all(doc.tensor is not None for doc in docs)


class FragilePreprocess(Preprocess):
    """Crashes or hangs on cue."""

    async def process(self, request):
        if any(doc.blob == b"poison" for doc in docs_of(request)):
            os.kill(os.getpid(), signal.SIGKILL)
        if any(doc.blob == b"hang" for doc in docs_of(request)):
            await asyncio.Event().wait()
        await super().process(request)


class Device:
    """A real back end that obeys $CUES/<pid> or $CUES/all: "nan", "hang", or seconds for each item."""

    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def run(self, batch, *, alone=False):
        cues = [Path(os.environ["CUES"], name) for name in (str(os.getpid()), "all")]
        order = next((cue.read_text() for cue in cues if cue.exists()), "0")
        vectors = self._backend.run(batch, alone=alone).copy()
        if order == "nan":
            return vectors * np.nan
        time.sleep(3600 if order == "hang" else float(order or 0) * len(batch))
        # An all-black image overflows this device.
        vectors[~batch.reshape(len(batch), -1).any(axis=1)] = np.inf
        return vectors


class CuedEncode(Encode):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        for tower, loaded in self.stage._towers.items():
            loaded.value._backends[tower] = Device(loaded.value._backends[tower])
            loaded.value.encode(tower, self.stage._model.reference(tower).inputs[:1])


class InvertingEncode(Encode):
    async def process(self, request):
        for doc in docs_of(request):
            write_array(doc.tensor, 255 - read_array(doc.tensor))
        await super().process(request)
