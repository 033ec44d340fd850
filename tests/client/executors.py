"""A user's executor, for the client's `call`."""

from docarray import DocumentArray
from jina import Executor, requests


class Library(Executor):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stored = DocumentArray()

    @requests(on="/index")
    def index(self, docs, **kwargs):
        self.stored.extend(doc for doc in docs if doc.embedding is not None)

    @requests(on="/search")
    def search(self, docs, parameters, **kwargs):
        docs.match(self.stored, limit=int(parameters["limit"]))

    @requests(on="/describe")
    def describe(self, parameters, **kwargs):
        return {
            "stored": len(self.stored),
            "asked": parameters.get("asked"),
            "model": parameters.get("model"),
        }
