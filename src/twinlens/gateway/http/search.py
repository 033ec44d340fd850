"""/index, /search and /delete, for a Flow that has an index."""

from typing import Any

from pydantic import ConfigDict, Json

from twinlens.client.calls import as_json, write_document
from twinlens.gateway.guard import check_count
from twinlens.gateway.http import post
from twinlens.gateway.http.items import Item, ModelRequest, raise_if_failed, to_doc
from twinlens.gateway.http.replies import Shape
from twinlens.gateway.http.routes import Call, example, new_router
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Doc
from twinlens.wire.requests import add_docs, docs_of, error_of, tags_of, was_cut
from twinlens.wire.search import DEFAULT_LIMIT, DELETE, INDEX, SEARCH, hits_of

posted = new_router(posted=True)


class _Asked(ModelRequest):
    # A misspelt filter must not match everything.
    model_config = ConfigDict(extra="forbid")

    @classmethod
    def for_fields(cls, fields: dict[str, Any]) -> type[Shape]:
        """Jina's client sends its own form here, as it does to /rank."""
        return post.PostRequest if "data" in fields else cls

    async def send(self, call: Call, endpoint: str, docs: list[Doc], **parameters: Any) -> Any:
        request = self.start(endpoint, **as_json(parameters, "the request"))
        add_docs(docs_of(request), docs)
        return docs_of(await call.answer(await call.check(request)))


class IndexRequest(_Asked):
    documents: list[Any]
    """Each has an id, one of text, image and vector, and may have tags."""


class SearchRequest(_Asked):
    query: Item
    """A text, an image, {"vector": [...]} or {"id": ...}. In a form, a file."""
    limit: int = DEFAULT_LIMIT
    filter: dict[str, Any] | Json[dict[str, Any]] | None = None
    """Tags that a match must have, with these values. In a form, as JSON."""


class DeleteRequest(_Asked):
    ids: list[str | int]


class BadDocument(Shape):
    index: int
    code: Code
    message: str


class IndexReply(Shape):
    indexed: int
    errors: list[BadDocument]
    """The documents that were not indexed."""


class SearchReply(Shape):
    matches: list[dict[str, Any]]
    """Best first. Each has id, cosine, tags, text and uri."""
    query_truncated: bool


class DeleteReply(Shape):
    deleted: int
    """How many of them were in the index."""


def _to_document(given: Any, place: str) -> Doc:
    if not isinstance(given, dict) or not given.keys() & {"id", "vector"}:
        return to_doc(given, place)
    doc = to_doc(given, place) if given.get("text") is not None or given.get("image") is not None else Doc()
    if unknown := given.keys() - {"id", "tags", "vector", "text", "image"}:
        raise ServiceError(Code.INVALID, f"a document has no {min(unknown)!r:.40}: put it in its tags")
    # Without its content, which the client's code would take for a file to read.
    doc.MergeFrom(
        write_document(
            {"id": given.get("id", place), "tags": given.get("tags"), "vector": given.get("vector")}
        )
    )
    return doc


@posted.post(
    INDEX,
    summary="Add or replace documents by id",
    openapi_extra=example({"documents": [{"id": "1", "text": "a cat", "tags": {"kind": "pet"}}]}),
    response_model=IndexReply,
)
async def index(asked: IndexRequest, call: Call) -> IndexReply | post.PostReply:
    if isinstance(asked, post.PostRequest):
        return await post.post_to(asked, call, INDEX)
    check_count(len(asked.documents), call.service.limits)
    docs, errors = {}, {}
    for number, given in enumerate(asked.documents):
        try:
            if not isinstance(given, dict) or "id" not in given:
                raise ServiceError(Code.INVALID, 'a document needs an id, as {"id": "1", "text": "a cat"}')
            docs[number] = _to_document(given, f"documents[{number}]")
        except ServiceError as error:
            errors[number] = error
    answered = zip(docs, await asked.send(call, INDEX, [*docs.values()]), strict=True)
    errors |= {number: failure for number, doc in answered if (failure := error_of(doc))}
    bad = [
        BadDocument(index=number, code=each.code, message=each.message)
        for number, each in sorted(errors.items())
    ]
    return IndexReply(indexed=len(asked.documents) - len(bad), errors=bad)


@posted.post(
    SEARCH,
    summary="The indexed documents that are nearest to a query",
    openapi_extra=example({"query": "a kitten", "limit": 3, "filter": {"kind": "pet"}}),
    response_model=SearchReply,
)
async def search(asked: SearchRequest, call: Call) -> SearchReply | post.PostReply:
    if isinstance(asked, post.PostRequest):
        return await post.post_to(asked, call, SEARCH)
    [query] = await asked.send(
        call, SEARCH, [_to_document(asked.query, "query")], limit=asked.limit, filter=asked.filter
    )
    raise_if_failed(query)
    return SearchReply(matches=[hit._asdict() for hit in hits_of(query)], query_truncated=was_cut(query))


@posted.post(
    DELETE,
    summary="Take documents out of the index",
    openapi_extra=example({"ids": ["1"]}),
    response_model=DeleteReply,
)
async def delete(asked: DeleteRequest, call: Call) -> DeleteReply | post.PostReply:
    if isinstance(asked, post.PostRequest):
        return await post.post_to(asked, call, DELETE)
    check_count(len(asked.ids), call.service.limits)
    docs = await asked.send(call, DELETE, [Doc(id=str(id)) for id in as_json(asked.ids, "ids")])
    return DeleteReply(deleted=sum(tags_of(doc).get("deleted", False) for doc in docs))
