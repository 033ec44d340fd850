"""LlamaIndex's embedding model, for images as well as texts."""

from asyncio import to_thread
from pathlib import Path
from typing import Any

from llama_index.core.embeddings import MultiModalEmbedding
from llama_index.core.schema import ImageType
from pydantic import ConfigDict, Field, PrivateAttr

from .client import Client, Text


class TwinlensEmbedding(MultiModalEmbedding):
    """It holds the arguments of a `Client` as fields, from which LlamaIndex rebuilds it in another process."""

    model_config = ConfigDict(extra="forbid")

    server: str | None = None
    model_name: str = ""
    api_key: str | None = Field(default=None, exclude=True, repr=False)
    ca_file: Path | None = None
    timeout: float | None = None
    # LlamaIndex waits for each batch, and its own default of 10 would leave the server idle in between.
    embed_batch_size: int = Field(default=256, gt=0)
    # Set from the server. As a field it is part of the key under which an ingestion pipeline caches vectors.
    fingerprint: str = ""
    _client: Client = PrivateAttr()

    def model_post_init(self, context: Any, /) -> None:
        self._client = Client(
            self.server,
            model=self.model_name,
            api_key=self.api_key,
            ca_file=self.ca_file,
            timeout=self.timeout,
        )
        info = self._client.info()
        self.model_name, self.fingerprint = info.model, info.fingerprint

    @classmethod
    def class_name(cls) -> str:
        return "TwinlensEmbedding"

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return self._client.encode(map(Text, texts)).tolist()

    def _get_image_embeddings(self, img_file_paths: list[ImageType]) -> list[list[float]]:
        return self._client.encode({"image": each} for each in img_file_paths).tolist()

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._get_text_embeddings([text])[0]

    def _get_image_embedding(self, img_file_path: ImageType) -> list[float]:
        return self._get_image_embeddings([img_file_path])[0]

    async def _aget_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return await to_thread(self._get_text_embeddings, texts)

    async def _aget_image_embeddings(self, img_file_paths: list[ImageType]) -> list[list[float]]:
        return await to_thread(self._get_image_embeddings, img_file_paths)

    async def _aget_text_embedding(self, text: str) -> list[float]:
        return await to_thread(self._get_text_embedding, text)

    async def _aget_image_embedding(self, img_file_path: ImageType) -> list[float]:
        return await to_thread(self._get_image_embedding, img_file_path)

    _get_query_embedding, _aget_query_embedding = _get_text_embedding, _aget_text_embedding
