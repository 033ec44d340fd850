"""What `Client` and `AsyncClient` share: everything but the waiting."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence, Sized
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from twinlens.client.batches import Batches
from twinlens.client.channel import Channel
from twinlens.client.results import Embedding, ItemErrors, Match, TruncationWarning, Vector
from twinlens.wire.arrays import read_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Doc, Request
from twinlens.wire.requests import SCORE_NAMES, ModelInfo, error_of, read_model_info, was_cut
from twinlens.wire.scoring import score

DEFAULT_SERVER = "grpc://127.0.0.1:51000"


class Scored(NamedTuple):
    position: int
    cosine: float
    error: ServiceError | None
    truncated: bool


class BaseClient:
    def __init__(
        self,
        server: str | None = None,
        *,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        retry_for: float = 120,
        batch_size: int = 32,
        in_flight: int | None = None,
    ) -> None:
        """
        `server` is grpc://host:port, or grpcs:// for TLS, with `ca_file` for a private authority.
        It defaults to TWINLENS_SERVER or else this machine, and `api_key` to TWINLENS_API_KEY.
        `timeout` limits each request, in seconds, and `retry_for` how long a full or restarting server is
        tried again. A request holds up to `batch_size` images, or several times as many texts, and
        `in_flight` requests are sent ahead: by default, as many as keep the server busy.
        """
        if batch_size < 1 or (in_flight is not None and in_flight < 1):
            raise ValueError("batch_size and in_flight must be at least 1")
        server = server or os.environ.get("TWINLENS_SERVER") or DEFAULT_SERVER
        key = (api_key or os.environ.get("TWINLENS_API_KEY", "")).strip()
        self._channel = Channel(server, key, Path(ca_file) if ca_file else None, timeout, retry_for)
        self._batch_size = batch_size
        self._in_flight = in_flight
        self._info: ModelInfo | None = None

    @property
    def _latest_info(self) -> ModelInfo:
        if self._info is None:
            raise ServiceError(Code.INTERNAL, "the server has not described its model")
        return self._info

    @contextmanager
    def _exchange(self, items: object, query: Doc | None, show_progress: bool) -> Iterator["Exchange"]:
        batches = Batches(self._channel, self._batch_size, self._in_flight, query)
        try:
            with _progress(len(items) if isinstance(items, Sized) else None, show_progress) as advance:
                yield Exchange(self, batches, advance)
        finally:
            batches.cancel()

    def _vectors(self, embeddings: list[Embedding], one: bool) -> Vector:
        _warn_of_cuts([each.index for each in embeddings if each.truncated])
        vectors = {each.index: each.vector for each in embeddings if each.vector is not None}
        if errors := {each.index: each.error for each in embeddings if each.error}:
            raise ItemErrors(errors, vectors=vectors)
        if not vectors:
            return np.empty((0, self._latest_info.dimensions), np.float32)
        return vectors[0] if one else np.stack(list(vectors.values()))

    def _matches(self, docs: list[Scored], candidates: object, top_k: int | None) -> list[Match]:
        _warn_of_cuts([doc.position for doc in docs if doc.truncated])
        good = [(doc.position, doc.cosine) for doc in docs if doc.error is None]
        matches = []
        if good:
            # Scored again here, since the softmax is over the candidates of all the requests.
            info = self._latest_info
            scores = score([cosine for _, cosine in good], info.logit_scale, info.logit_bias)
            for place in scores.best_first[:top_k]:
                index, cosine = good[place]
                sigmoid = None if scores.sigmoid is None else float(scores.sigmoid[place])
                candidate = candidates[index] if isinstance(candidates, Sequence) else None
                matches.append(Match(index, float(scores.softmax[place]), cosine, sigmoid, candidate))
        if errors := {doc.position: doc.error for doc in docs if doc.error}:
            raise ItemErrors(errors, matches=matches)
        return matches


class Exchange:
    """One call of the client, from its first item to its last reply."""

    def __init__(self, client: BaseClient, batches: Batches, advance: Callable[[int], None]) -> None:
        self.add = batches.add
        self._client = client
        self._batches = batches
        self._advance = advance
        self._finished = False
        self._fingerprint: str | None = None

    def finish(self) -> None:
        self._batches.finish()
        self._finished = True

    def due(self) -> Future[Request] | None:
        """The future of the reply that must be received before going on, if one must."""
        sent = self._batches.sent
        if sent and (self._finished or self._batches.are_enough or sent[0].reply.done()):
            return sent[0].reply
        return None

    def receive(self) -> list[Doc]:
        reply, docs = self._batches.receive()
        if reply is not None:
            self._client._info = info = read_model_info(reply)
            if self._fingerprint not in (None, info.fingerprint):
                raise ServiceError(
                    Code.UNAVAILABLE, f"the server changed its model to {info.model} in mid-call"
                )
            self._fingerprint = info.fingerprint
        self._advance(len(docs))
        return docs


def as_scored(doc: Doc) -> Scored:
    return Scored(int(doc.id), doc.scores[SCORE_NAMES["cosine"]].value, error_of(doc), was_cut(doc))


def as_embedding(doc: Doc) -> Embedding:
    vector = read_array(doc.embedding).copy() if doc.HasField("embedding") else None
    return Embedding(int(doc.id), vector, error_of(doc), was_cut(doc))


def _warn_of_cuts(indices: list[int]) -> None:
    if indices:
        message = f"{len(indices)} text(s) outran the model's context and were cut, the first being item {indices[0]}"
        warnings.warn(message, TruncationWarning, stacklevel=4)


@contextmanager
def _progress(total: int | None, shown: bool) -> Iterator[Callable[[int], None]]:
    if not shown:
        yield lambda _: None
        return
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task("Encoding", total=total)
        yield lambda count: bar.advance(task, count)
