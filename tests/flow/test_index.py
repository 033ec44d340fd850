"""The search Flow, through each client."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import clip_client
import httpx
import numpy as np
import pytest
from docarray import Document
from jina.excepts import BadServer

from tests.fixtures.databases import PASSWORD
from tests.fixtures.servers import environment, picture, png, run_twinlens, write_flow
from tests.gateway.http.support import cosines, data_uri, refusal
from twinlens import AsyncClient, Client, ItemErrors, ServiceError
from twinlens.pipeline.topology import load_topology

INDEX = {"name": "mine", "uses": "twinlens.executors.Index"}


@pytest.fixture(scope="module")
def flow(serving, tiny_siglip2, tiny_clip, tmp_path_factory):
    models = f"--model={tiny_siglip2},{tiny_clip}"
    with serving(
        "search", f"--index={tmp_path_factory.mktemp('index')}/a.db", models, "--max-items=2000"
    ) as running:
        yield running


@pytest.fixture
def client(flow):
    with Client(flow.grpc) as connected:
        yield connected


@pytest.fixture
def mine(request):
    """Tags that keep one test's documents apart from the others'."""
    return {"test": request.node.name}


def nested(levels):
    return {"in": nested(levels - 1)} if levels else 0


def test_search_agrees_with_transformers_for_every_kind_of_query(client, mine, tiny_siglip2):
    documents = [{"id": seed, "image": png(seed), "tags": mine} for seed in range(40)]
    assert client.index(documents) == client.index(iter(documents)) == [str(seed) for seed in range(40)]
    expected = cosines(tiny_siglip2, "a cat", [picture(seed) for seed in range(40)])
    hits = client.search("a cat", limit=99, filter=mine)
    assert [hit.cosine for hit in hits] == pytest.approx(sorted(expected, reverse=True), abs=1e-4)
    assert [hit.cosine for hit in hits] == pytest.approx([expected[int(hit.id)] for hit in hits], abs=1e-4)
    assert hits[0][2:] == (mine, None, None)

    vector = client.encode(png(7))
    found = client.search([png(7), vector, vector.tolist(), {"id": 7}], limit=1, filter=mine)
    found += [client.search(vector, filter=mine), *client.search(np.stack([vector] * 2), filter=mine)]
    assert [hits[0].id for hits in found] == ["7"] * 7
    assert client.delete(np.array([7, 777])) == [True, False] and client.delete("7") is False
    assert len(client.search(vector, limit=99, filter=mine)) == 39


def test_a_bad_item_costs_one_item_and_any_number_may_be_sent(client, mine):
    vector = client.encode("a dog")
    good = [
        {"id": f"many {number}", "vector": vector, "tags": mine | {"twinlens": 1}} for number in range(2500)
    ]
    bad = [
        {"id": "many 0", "image": b"half a file"},
        {"vector": [1, 2]},
        {"vector": 0 * vector},
        {"id": "nothing"},
        {"id": "x" * 3000, "vector": vector},
        {"vector": vector, "tags": {"long": "x" * 40_000}},
        {"vector": vector, "colour": "red"},
        {"vector": vector, "tags": nested(40)},
        Path("caf\udce9.jpg"),
    ]
    with pytest.raises(ItemErrors) as raised:
        client.index([*good[:3], *bad, *good[3:]])
    assert [*raised.value.errors] == [*range(3, 12)] and len(raised.value.results) == 2500
    with pytest.raises(ItemErrors, match=r"item 0: .*not in the index") as raised:
        client.search([{"id": "absent"}, "", *[vector] * 3], limit=1000, filter=mine)
    assert {index: len(hits) for index, hits in raised.value.results.items()} == {2: 1000, 3: 1000, 4: 1000}
    assert client.delete(each["id"] for each in good) == [True] * 2500


def test_items_without_ids_are_not_added_twice(flow, mine, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(99))

    async def use():
        async with AsyncClient(flow.grpc) as client:
            items = [path, {"text": "a boat", "tags": mine}, "a boat", await client.encode(png(98))]
            ids = await client.index(items)
            assert ids == await client.index(items) and ids[0] == str(path) and len(set(ids)) == 4
            assert [hit.text for hit in await client.search("a ship", filter=mine)] == ["a boat"]
            assert await client.delete(ids) == [True] * 4

    asyncio.run(use())


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        *(({"limit": each}, "limit must be") for each in (0, 1.5, "3", True, 1001)),
        ({"limit": 1000}, "queries times the limit"),
        ({"filter": "year=1"}, "a filter gives"),
        ({"filter": {"year": {"$gt": 1}}}, r"takes no \$gt"),
        ({"filter": {"$or": []}}, r"takes no \$or"),
    ],
)
def test_a_search_that_cannot_be_done_says_why(client, parameters, cause):
    with pytest.raises(ServiceError, match=cause):
        client.call("/search", ["a", "b", "c"], **parameters)


def test_the_other_model_encodes_but_cannot_reach_the_index(flow, tiny_clip):
    with Client(flow.grpc, model=str(tiny_clip)) as other:
        assert other.encode("a cat").any()
        with pytest.raises(ServiceError, match="no endpoint '/index'"):
            other.index("a cat")


def test_clip_client(flow, mine, tmp_path, tiny_siglip2):
    (path := tmp_path / "a.png").write_bytes(png(1))
    stock, only = clip_client.Client(flow.grpc), {"filter": {"test": {"$eq": mine["test"]}}}
    docs = [Document(text="a cat", tags=mine), Document(uri=str(path), tags=mine)]
    assert stock.index(docs).embeddings.shape[0] == len(asyncio.run(stock.aindex(docs))) == 2
    for [query] in (
        stock.search(["a cat"], parameters=only),
        asyncio.run(stock.asearch(["a cat"], parameters=only)),
    ):
        assert query.matches[:, ["id", "text", "uri"]] == [
            [doc.id for doc in docs],
            ["a cat", ""],
            ["", str(path)],
        ]
        distances = [0, 1 - cosines(tiny_siglip2, "a cat", [picture(1)])[0]]
        assert query.matches[:, "scores__cosine__value"] == pytest.approx(distances, abs=1e-4)
    with pytest.raises(BadServer, match="broken"):
        stock.index([Document(text="fine", tags=mine), Document(id="broken", blob=b"half")])
    with pytest.raises(BadServer, match="levels deep"):
        stock.index([Document(text="fine", tags=mine), Document(text="deep", tags=nested(17))])
    assert len(stock.search(["fine"], parameters=only)[0].matches) == 2


def test_http(flow, client, mine, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(1))
    web, vector = httpx.Client(base_url=flow.http, timeout=60), client.encode(png(5)).tolist()
    documents = [{"id": "h0", "text": "a cat"}, {"id": 1001, "image": data_uri(5)}, {"text": "no id"}]
    documents += [
        {"id": "h3", "image": str(path)},
        {"id": "h4", "vector": [10**400]},
        {"id": "h5", "path": str(path)},
    ]
    reply = web.post("/index", json={"documents": [each | {"tags": mine} for each in documents]}).json()
    assert (reply["indexed"], [error["index"] for error in reply["errors"]]) == (2, [2, 3, 4, 5])
    for query in (data_uri(5), {"vector": vector}, {"id": 1001}):
        best, other = web.post("/search", json={"query": query, "filter": mine}).json()["matches"]
        assert best == {
            "id": "1001",
            "cosine": pytest.approx(1, abs=1e-5),
            "tags": mine,
            "text": None,
            "uri": None,
        }
        assert other["text"] == "a cat"
    assert (
        len(
            web.post(
                "/search", files={"query": png(5)}, data={"limit": 1, "filter": json.dumps(mine)}
            ).json()["matches"]
        )
        == 1
    )
    as_jinas = web.post("/search", json={"data": [{"id": "h0"}], "parameters": {"filter": mine}}).json()
    assert [match["id"] for match in as_jinas["data"][0]["matches"]] == ["h0", "1001"]
    assert web.post("/delete", json={"ids": ["h0", 1001, "h3"]}).json() == {"deleted": 2}
    assert "not in the index" in refusal(web.post("/search", json={"query": {"id": "h0"}}), 404)
    assert "filters" in refusal(web.post("/search", json={"query": "a", "filters": mine}), 400)
    assert "for each id" in refusal(
        web.post("/delete", json={"data": [], "parameters": {"ids": ["h0"]}}), 400
    )
    assert "empty" in refusal(web.post("/search", json={"query": ""}), 400)


def test_the_described_examples_work(flow):
    paths = httpx.get(f"{flow.http}/openapi.json").json()["paths"]
    for path, key in {"/index": "indexed", "/search": "matches", "/delete": "deleted"}.items():
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert httpx.post(flow.http + path, json=example, timeout=60).json()[key]


def test_the_index_outlives_its_replica(flow, client, mine):
    client.index({"id": "kept", "text": "a tree", "tags": mine})
    os.kill(flow.pids["index/rep-0"], signal.SIGKILL)
    assert [hit.id for hit in client.search("a tree", filter=mine)] == ["kept"]


@pytest.mark.postgres
def test_replicas_share_a_database_whose_password_is_not_shown(serving, postgres, tmp_path):
    path = write_flow(tmp_path, extra=[(4, INDEX | {"replicas": 2})])
    with serving(path, TWINLENS_INDEX=postgres.new_database()) as running, Client(running.grpc) as client:
        client.index(f"text {number}" for number in range(300))
        os.kill(running.pids["mine/rep-0"], signal.SIGKILL)
        assert {len(hits) for hits in client.search(["a"] * 9, limit=999)} == {300}
        assert PASSWORD not in running.log + running.get("/metrics")[1]


def test_an_address_of_another_kind_does_not_become_a_file(model_flags):
    result = run_twinlens(
        "serve", "search", *model_flags, "--port=0", "--http-port=0", "--index=mysql://me:secret@db"
    )
    assert result.returncode and "or postgresql://" in result.stderr and "secret" not in result.stderr


def test_where_an_index_may_stand(tmp_path):
    def roles(*extra, **flags):
        return [
            each.role for each in load_topology(str(write_flow(tmp_path, extra=extra)), flags).deployments
        ]

    assert roles((4, INDEX))[4] == "index"
    assert roles((4, {"name": "index", "uses": "Index", "py_modules": "mine.py"}))[4] is None
    for extra, cause in [
        ([], "twinlens serve search"),
        ([(3, INDEX)], "before any Index"),
        ([(4, INDEX), (5, INDEX | {"name": "again"})], "one Index executor"),
    ]:
        with pytest.raises(ServiceError, match=cause):
            roles(*extra, index="a.db")
    assert "secret" not in repr(load_topology("search", {"index": "postgresql://me:secret@db"}))


PLAIN_FLOW = """
import asyncio, sys
import twinlens.executors as ours
from jina import Document, Flow
from jina.orchestrate.orchestrator import BaseOrchestrator
BaseOrchestrator.address_public = BaseOrchestrator.address_private = "127.0.0.1"

model, other, folder = sys.argv[1:]
local = {"host": "127.0.0.1"}
flow = Flow(quiet=True, **local)
for each in (ours.Split, ours.Preprocess, ours.Encode, ours.Rank):
    flow = flow.add(uses=each, **local)
flow = flow.add(uses=ours.Index, uses_with={"index": folder + "/a"}, **local)
with flow:
    flow.post("/index", [Document(id=text, text=text) for text in ("a cat", "a dog", "tree")])
    flow.post("/encode", Document(text="not indexed"))
    flow.post("/delete", Document(id="tree"))
    print("found", flow.post("/search", Document(text="a dog"))[0].matches.texts)
    encoded = flow.post("/other", Document(text="a cat"))
try:
    asyncio.run(ours.Index(model=other, index=folder + "/b").on_index(encoded, {}))
except Exception as error:
    print(error)
"""


def test_in_a_plain_jina_flow(tiny_siglip2, tiny_clip, cache_dir, tmp_path):
    settings = {
        "MODEL": tiny_siglip2,
        "CACHE_DIR": cache_dir,
        "BACKEND": "onnxruntime:cpu",
        "PRECISION": "fp32",
    }
    variables = environment(**{f"TWINLENS_{name}": str(value) for name, value in settings.items()})
    command = [sys.executable, "-c", PLAIN_FLOW, tiny_siglip2, tiny_clip, tmp_path]
    run = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=180)
    assert "found ['a dog', 'a cat']" in run.stdout, run.stdout + run.stderr
    assert "encode and index have different models" in run.stdout
