"""LangChain's embeddings, for images as well as texts."""

from typing import Any

from langchain_core.embeddings import Embeddings

from .client import Client, Text
from .wire.items import Modality, split_item

_FORMS = ('documents="image"', 'documents="text"')
# LangChain's Qdrant store embeds this as a document, to learn the vectors' size.
_SIZE_PROBE = "dummy_text"


class TwinlensEmbeddings(Embeddings):
    def __init__(
        self, server: str | None = None, *, documents: Modality | None = None, **options: Any
    ) -> None:
        """
        A vector store hands over only a document's page content. With `documents="image"` that is an image's path
        or URL, and with "text" it is words. By default it is words or a data URI, and is refused if it names a
        picture. `server` and `options` are those of `Client`.
        """
        if documents not in (None, "image", "text"):
            raise ValueError(f'documents must be "image" or "text", not {documents!r}')
        self.client, self._documents = Client(server, **options), documents

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return self.client.encode(map(self._to_item, texts)).tolist()

    def embed_query(self, text: str) -> list[float]:
        """A query may come from anyone, so it never names a file to read."""
        return self.client.encode(text if text.startswith("data:image/") else Text(text)).tolist()

    def embed_image(self, uris: list[Any]) -> list[list[float]]:
        """Paths, URLs, or any other image that `Client` takes. LangChain's Chroma store passes `uris` by name."""
        if isinstance(uris, str):
            raise TypeError("embed_image takes a list of images")
        return self.client.encode({"image": each} for each in uris).tolist()

    def _to_item(self, content: str) -> Any:
        modality, _ = split_item(content, self._documents, _FORMS)
        return Text(content) if modality == "text" or content == _SIZE_PROBE else {"image": content}
