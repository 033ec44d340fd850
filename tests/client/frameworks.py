"""docs/frameworks.md and the adapters, with the libraries as installed by .ci/client, which runs this file."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.fixtures.servers import CHECKOUT, picture, png
from tests.gateway.http.support import KEY, data_uri, reference
from tests.test_docs import EXAMPLE, default_server  # noqa: F401
from twinlens import Client
from twinlens.probes import PHOTOS

INSTALLS = Path(os.environ["CLIENT_INSTALLS"])
_, *SECTIONS = (CHECKOUT / "docs/frameworks.md").read_text().split("\n## ")
EXAMPLES = [(text.partition("\n")[0], *example) for text in SECTIONS for example in EXAMPLE.findall(text)]

SWITCHES = {
    "LANGSMITH_TRACING": "false",
    "LITELLM_OFFLINE_MODE": "true",
    "RAY_ADDRESS": "local",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@pytest.fixture
def run(tmp_path, pytestconfig):
    """Runs a program in `tmp_path`, which is also its home, and returns what it printed."""
    assert pytestconfig.pluginmanager.has_plugin("tests.client.loopback")
    # Without this file, Ray asks the cloud's metadata service where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    # Ray's sockets need a short path.
    folders = {
        "HOME": tmp_path,
        "PYTHONPATH": INSTALLS / "beside",
        "RAY_TMPDIR": INSTALLS,
        "PATH": os.defpath,
    }

    def run(code, *arguments):
        command = [os.environ["FRAMEWORKS_PYTHON"], "-P", "-c", code, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=SWITCHES | folders, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def locked_server(serving):
    with serving(TWINLENS_API_KEY=KEY) as running:
        yield running


def test_every_program_in_the_manual_is_run():
    assert len(EXAMPLES) == "".join(SECTIONS).count("```python")


@pytest.mark.parametrize(("section", "code", "output"), EXAMPLES, ids=[each[0] for each in EXAMPLES])
def test_example(run, default_server, tmp_path, section, code, output):  # noqa: F811
    shutil.copytree(PHOTOS[0].parent, tmp_path / "photos")
    images = {"broken.jpg": b"junk"} | {photo.name: photo.read_bytes() for photo in PHOTOS}
    cells = [{"bytes": data, "path": name} for name, data in images.items()]
    pq.write_table(pa.table({"id": list(images), "image": cells}), tmp_path / "photos.parquet")
    code = code.replace("grpc://127.0.0.1:51000", default_server.grpc)
    code = code.replace("http://127.0.0.1:51001", default_server.http)

    if section == "Qdrant":  # A second run adds no points.
        code, output = code * 2, output * 2
    assert run(code) == output

    if section == "Ray Data":
        written = {row["id"]: row["image_vector"] for row in pq.read_table(tmp_path / "vectors").to_pylist()}
        with Client(default_server.grpc) as client:
            cosines = np.sum(client.encode(PHOTOS) * [written[photo.name] for photo in PHOTOS], axis=1)
        assert cosines.min() > 0.99
        assert written["broken.jpg"] is None


PRELUDE = """
import asyncio, io, json, pathlib, pickle, sys
grpc, http, key, model, uri = sys.argv[1:]

def error_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as error:
        return str(error)
"""

LANGCHAIN = """
from langchain_openai import OpenAIEmbeddings
from langchain_qdrant import QdrantVectorStore
from twinlens_client.langchain import TwinlensEmbeddings

plain, texts, images = (TwinlensEmbeddings(grpc, documents=kind, api_key=key) for kind in (None, "text", "image"))
store = QdrantVectorStore.from_texts(["a.png", "no suffix"], images, location=":memory:")
assert store.similarity_search(uri, k=1)[0].page_content == "a.png"
assert plain.embed_documents([]) == []

assert 'documents="image"' in error_of(plain.embed_documents, ["a.png"])
assert "item 1: cannot read missing" in error_of(images.embed_documents, ["a.png", "missing"])
assert "allow_hosts" in error_of(images.embed_image, [http + "/static/samples/cat.jpg"])
assert "list" in error_of(plain.embed_image, "a.png")
assert "'images'" in error_of(TwinlensEmbeddings, documents="images")
# As OpenAIEmbeddings sends them by default, once it has downloaded its vocabulary.
openai = OpenAIEmbeddings(base_url=http + "/v1", api_key=key, model=model)
assert "check_embedding_ctx_length=False" in error_of(openai.client.create, input=[[64, 8415]], model=model)

print(json.dumps({
    "words": [*texts.embed_documents(["a.png"]), images.embed_query("a.png"), asyncio.run(plain.aembed_query("a.png"))],
    "image": [*plain.embed_documents([uri]), *plain.embed_image(uris=["a.png", pathlib.Path("a.png"), uri])],
    "in order": asyncio.run(images.aembed_documents(["a.png", "no suffix"])),
}))
"""

LLAMA_INDEX = """
from llama_index.core.indices import MultiModalVectorStoreIndex
from llama_index.core.schema import ImageNode, TextNode
from twinlens_client.llama_index import TwinlensEmbedding

made = TwinlensEmbedding(server=grpc, api_key=key)
assert made.model_name == model and made.to_dict()["fingerprint"] == made.fingerprint != ""
assert key not in made.to_json() + repr(made)
assert "Extra inputs" in error_of(TwinlensEmbedding, server=grpc, api_key=key, model="other")
assert "other" in error_of(TwinlensEmbedding, server=grpc, api_key=key, model_name="other")
assert "cannot read missing" in error_of(made.get_image_embedding, "missing")

# As an ingestion pipeline's worker gets it.
copy = pickle.loads(pickle.dumps(made))
nodes = [
    ImageNode(id_="a", image=uri.partition(",")[2], metadata={"year": 2020}),
    ImageNode(image_path="no suffix", metadata={"year": 2021}),
    TextNode(text="a cat"),
]
index = MultiModalVectorStoreIndex(nodes, embed_model=copy, image_embed_model=copy, use_async=True)
retriever = index.as_retriever()
assert asyncio.run(retriever.aimage_to_image_retrieve("a.png"))[0].node_id == "a"
assert len(retriever.retrieve("a cat")) == 3

print(json.dumps({
    "words": [
        made.get_text_embedding("a.png"),
        made.get_query_embedding("a.png"),
        asyncio.run(made.aget_query_embedding("a.png")),
        *asyncio.run(made.aget_text_embedding_batch(["a.png"])),
    ],
    "image": [made.get_image_embedding("a.png"), index.image_vector_store.get("a")],
    "in order": made.get_image_embedding_batch([io.BytesIO(pathlib.Path("a.png").read_bytes()), "no suffix"]),
}))
"""


@pytest.mark.parametrize("code", [LANGCHAIN, LLAMA_INDEX], ids=["LangChain", "LlamaIndex"])
def test_an_adapter_gives_transformers_vectors(run, locked_server, tiny_siglip2, tmp_path, code):
    (tmp_path / "a.png").write_bytes(png(1))
    (tmp_path / "no suffix").write_bytes(png(2))
    arguments = locked_server.grpc, locked_server.http, KEY, locked_server.model, data_uri(1)
    found = json.loads(run(PRELUDE + code, *arguments))

    words, first, second = reference(tiny_siglip2, ["a.png", picture(1), picture(2)])
    for name, expected in {"words": words, "image": first, "in order": [first, second]}.items():
        assert np.abs(np.array(found[name]) - expected).max() < 1e-4, name
