"""What the page at / needs beyond the API. It is for that page alone, so /docs does not list it."""

from twinlens.gateway.http.items import Item, ModelRequest, to_doc
from twinlens.gateway.http.replies import Shape
from twinlens.gateway.http.routes import Call, new_router
from twinlens.wire.arrays import read_array
from twinlens.wire.messages import ENCODE
from twinlens.wire.requests import PREVIEW, add_docs, docs_of, error_of, tags_of

posted = new_router(posted=True)

_PREVIEW_SIDE = 480


class PhotoRequest(ModelRequest):
    photo: Item


class PhotoReply(Shape):
    fingerprint: str
    vector: list[float]
    preview: str
    """A JPEG in base64."""


@posted.post("/page/photo", include_in_schema=False)
async def photo(asked: PhotoRequest, call: Call) -> PhotoReply:
    """The page keeps the vector, so that a photo is uploaded once for any number of phrases."""
    request = asked.start(ENCODE)
    add_docs(docs_of(request), [to_doc(asked.photo, "photo")])
    job = await call.check(request)
    job.request.parameters[PREVIEW] = _PREVIEW_SIDE
    [doc] = docs_of(await call.answer(job))
    if error := error_of(doc):
        raise error
    vector, preview = read_array(doc.embedding).tolist(), tags_of(doc).get("preview", "")
    return PhotoReply(fingerprint=job.pipeline.info.fingerprint, vector=vector, preview=preview)
