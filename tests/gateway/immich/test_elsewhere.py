"""Immich's variables, and its names and NLLB's languages on the other interfaces."""

import io
import json
import shutil

import numpy as np
import pytest
import requests
from PIL import Image

import twinlens
from tests.fixtures.servers import run_twinlens
from tests.gateway.immich import stock
from tests.gateway.immich.conftest import NLLB, SIGLIP
from tests.gateway.immich.test_predict import PHOTO, turned
from twinlens.inputs.images import ImagePreprocessor
from twinlens.inputs.spec import ImageSpec
from twinlens.model import load_model
from twinlens.pipeline.topology import load_topology
from twinlens.wire.errors import ServiceError

EXACT = {"backend": "onnxruntime:cpu", "precision": "fp32"}


def test_immichs_variables_lie_between_the_flow_and_ours(monkeypatch):
    def settled(**flags):
        topology = load_topology("immich", flags)
        [model] = topology.models.values()
        return topology.server.host, topology.server.http_port, model.idle_timeout

    assert settled() == ("127.0.0.1", 3003, 300)
    for name, value in {
        "IMMICH_HOST": "[::]",
        "IMMICH_PORT": "4",
        "MACHINE_LEARNING_MODEL_TTL": "-1",
    }.items():
        monkeypatch.setenv(name, value)
    assert settled() == ("::", 4, 0)
    assert settled(port=5, idle_timeout=6) == ("::", 5, 6)
    assert load_topology(None, {}).server.host == "127.0.0.1"


@pytest.mark.parametrize(
    ("flow", "flags", "cause"),
    [
        ("immich", {"model": SIGLIP}, "takes no model"),
        ("immich", {"gateways": 2}, "takes no gateways"),
        ("immich", {"forward": "immich-machine-learning:3003"}, "forward"),
        ("immich", {"preload_text": "ViT-B-33"}, "'ViT-B-33'"),
        ("immich", {"preload_text": SIGLIP, "preload_image": SIGLIP, "max_towers": 1}, "max_towers"),
        (None, {"forward": "http://127.0.0.1:3003"}, "serve immich"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(flow, flags, cause):
    with pytest.raises(ServiceError, match=cause):
        load_topology(flow, flags)


def test_the_long_side_is_rounded_as_immich_rounds_it():
    width, height, size = next(
        (side, short, 240)
        for short in range(300, 400)
        for side in range(short, 600)
        if int(side / short * 240) < side * 240 // short
    )
    photo = PHOTO.resize((width, height))
    long = int(width / height * size)
    expected = np.asarray(photo.resize((long, size), Image.Resampling.BICUBIC))[:, (long - size) // 2 :][
        :, :size
    ]
    spec = ImageSpec(size, "immich", "bicubic", (0, 0, 0), (1, 1, 1))
    assert np.abs(ImagePreprocessor(spec).from_array(np.asarray(photo)).astype(int) - expected).max() <= 2


def test_an_immich_name_gives_an_original_the_vector_of_its_preview(immich_cache, cache_dir, tmp_path):
    folder = immich_cache / "clip" / SIGLIP
    upright = io.BytesIO()
    Image.open(io.BytesIO(turned())).transpose(Image.Transpose.ROTATE_270).save(upright, "PNG")
    with twinlens.load(folder, cache_dir=cache_dir, towers="image", **EXACT) as model:
        assert model.encode(turned()) @ stock.Service(folder).image(upright.getvalue()) > 0.9999

    renamed = shutil.copytree(folder, tmp_path / "mine")
    for theirs, mine in ((None, "crop"), ("squash", None)):
        pairs = (folder, theirs), (renamed, mine)
        assert (
            len({load_model(str(path), cache_dir, resize=way).spec.fingerprint for path, way in pairs}) == 1
        )


def test_every_interface_tells_nllb_the_language(serving, immich_cache, cache_dir, tmp_path):
    folder = immich_cache / "clip" / NLLB
    nllb = stock.Service(folder)
    english, german, japanese = (
        pytest.approx(nllb.text("a dog", code), abs=1e-4) for code in ("eng_Latn", "deu_Latn", "jpn_Jpan")
    )
    with twinlens.load(folder, cache_dir=cache_dir, towers="text", language="ja", **EXACT) as model:
        assert model.encode("a dog") == japanese

    with serving(f"--model={folder}", "--towers=text") as server:

        def encode(language):
            with twinlens.Client(server.grpc, language=language) as client:
                return client.encode("a dog")

        assert (encode(None), encode("de-AT"), encode("jpn_Jpan")) == (english, german, japanese)
        with pytest.raises(ServiceError, match="does not know the language 'German'"):
            encode("German")
        reply = requests.post(f"{server.http}/v1/embeddings", json={"input": "a dog", "language": "de"})
        assert np.array(json.loads(reply.content)["data"][0]["embedding"]) == german

        (tmp_path / "texts.txt").write_text("a dog")
        flags = f"--server={server.grpc}", "--language=de", "-o", tmp_path / "out.npz"
        assert run_twinlens("embed", tmp_path / "texts.txt", *flags).returncode == 0
        assert np.load(tmp_path / "out.npz")["vectors"][0] == german


def test_index_and_search_over_http_tell_nllb_the_language(serving, immich_cache, tmp_path):
    folder = immich_cache / "clip" / NLLB
    german = stock.Service(folder).text("a dog", "deu_Latn")
    with serving("search", f"--index={tmp_path}/a.db", f"--model={folder}", "--towers=text") as server:
        documents = [
            {"id": "text", "text": "a dog"},
            {"id": "reference", "vector": np.ravel(german).tolist()},
        ]
        requests.post(f"{server.http}/index", json={"documents": documents, "language": "de"})
        reply = requests.post(f"{server.http}/search", json={"query": "a dog", "language": "de"})
    assert [match["cosine"] for match in reply.json()["matches"]] == pytest.approx([1, 1], abs=1e-5)
