"""Towers that come and go."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.fixtures.servers import eventually, picture
from tests.gateway.immich import stock
from tests.gateway.immich.conftest import NLLB, OTHER, SIGLIP
from tests.gateway.immich.stock import post, post_image, post_text, preview, vector_of
from tests.gateway.immich.test_predict import FACES
from tests.model.conftest import fake_hub  # noqa: F401
from twinlens.model import cache
from twinlens.runtime.ports import reserve

PHOTO = preview(picture(0))


def children(server):
    return {child.pid for child in psutil.Process(server.process.pid).children()}


def loaded_at_once(log):
    count = most = 0
    for line in log.splitlines():
        count += ("Loading the" in line) - ("Unloading the" in line)
        most = max(most, count)
    return most


def test_a_change_of_model_with_calls_in_flight_and_room_for_one(serving_immich, immich_cache):
    expected = {name: stock.Service(immich_cache / "clip" / name).image(PHOTO) for name in (SIGLIP, OTHER)}
    assert expected[SIGLIP] @ expected[OTHER] < 0.9
    names = [SIGLIP] * 12 + [OTHER, SIGLIP] + [OTHER] * 12
    with serving_immich("--max-towers=1") as server, ThreadPoolExecutor(4) as threads:
        replies = threads.map(lambda name: post_image(server.http, name, PHOTO), names)
        for name, reply in zip(names, replies, strict=True):
            assert vector_of(reply) @ expected[name] > 0.9999
        assert loaded_at_once(server.log) == 1
        assert len(children(server) - set(server.pids.values())) == 2

        reply = post(server.http, FACES, image=PHOTO)
        assert (reply.status, b"--forward" in reply.body) == (501, True)


def test_an_idle_tower_ends_a_call_may_race_that_and_a_preloaded_one_stays(serving_immich):
    variables = {
        "MACHINE_LEARNING_MODEL_TTL": "0.01",
        "MACHINE_LEARNING_PRELOAD__CLIP__TEXTUAL": f"{OTHER}, ",
    }
    with serving_immich(**variables) as server:
        eventually(lambda: f"Loaded the text tower of {OTHER}" in server.log)
        standing, vectors = children(server), set()
        for count in range(1, 4):
            vectors.add(vector_of(post_image(server.http, SIGLIP, PHOTO)).tobytes())
            # The next call comes while the processes are ending.
            eventually(lambda count=count: server.log.count("Unloading the image tower") == count)
        assert len(vectors) == 1
        eventually(lambda: children(server) == standing)
        assert "Unloading the text tower" not in server.log


def test_a_towers_processes_are_restarted_and_end_with_their_gateway(serving_immich):
    with reserve("127.0.0.1", 0) as holder:
        port = holder.getsockname()[1]
    with serving_immich(f"--http-port={port}", f"--forward=http://127.0.0.1:{port}") as server:
        standing = children(server)
        assert post_text(server.http, SIGLIP, "a cat").status == 200
        for pid in children(server) - standing:
            psutil.Process(pid).kill()
        assert post_text(server.http, SIGLIP, "a dog").status == 200

        towers = children(server) - standing
        psutil.Process(server.pids["gateway"]).kill()
        eventually(lambda: not towers & children(server))

        def answers():
            with suppress(OSError):
                return post_text(server.http, SIGLIP, "a bird").status == 200

        eventually(answers)
        reply = post(server.http, FACES, image=PHOTO)
        assert (reply.status, b"--forward leads to twinlens" in reply.body) == (508, True)


def test_a_download_and_a_build_hold_up_only_their_own_calls(
    serving_immich,
    immich_cache,
    fake_hub,  # noqa: F811
    tmp_path,
):
    from huggingface_hub import constants

    # Immich's cache has one model at this revision, and a part of another.
    models = tmp_path / "immich/clip"
    shutil.copytree(immich_cache / "clip" / SIGLIP, models / SIGLIP / "v2")
    shutil.copytree(
        immich_cache / "clip" / OTHER, models / OTHER / "v2", ignore=shutil.ignore_patterns("visual")
    )
    fake_hub.repositories[f"immich-app/{OTHER}"] = immich_cache / "clip" / SIGLIP
    fake_hub.repositories[f"immich-app/{OTHER}@v2"] = immich_cache / "clip" / OTHER
    variables = {
        "HF_ENDPOINT": constants.ENDPOINT,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }
    variables |= {
        "MACHINE_LEARNING_MODEL_REVISION": "v2",
        "MACHINE_LEARNING_CACHE_FOLDER": str(models.parent),
    }
    flags = f"--cache-dir={tmp_path / 'own'}", "--max-downloads=1"
    with serving_immich(*flags, **variables) as server, ThreadPoolExecutor(1) as thread:
        reply = post_text(server.http, NLLB, "a cat")
        assert (reply.status, f"cannot load the text tower of {NLLB}".encode() in reply.body) == (500, True)

        found = vector_of(post_text(server.http, OTHER, "a cat"))
        assert found == pytest.approx(stock.Service(immich_cache / "clip" / OTHER).text("a cat"), abs=1e-4)
        assert not list(tmp_path.glob("own/**/image*")), "a text needs nothing of the image tower"

        [built] = tmp_path.glob("own/*/models/*.text")
        with cache.locked(built.with_suffix(".image")):
            photo = thread.submit(post_image, server.http, OTHER, PHOTO)
            eventually(lambda: "Loading the image tower" in server.log)
            fake_hub.fetched.clear()
            assert server.get("/ping") == (200, "pong")
            assert post_text(server.http, SIGLIP, "a cat").status == 200
            assert not photo.done()
        assert photo.result().status == 200
        assert not fake_hub.fetched

        assert b"max_downloads" in post_text(server.http, "RN50__openai", "a cat").body
