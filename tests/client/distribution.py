"""twinlens-client as installed by .ci/client, which runs this file."""

import json
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import numpy as np

from tests.fixtures.checkpoints import reference_image_vectors, reference_text_vectors
from tests.fixtures.servers import CHECKOUT, environment, picture, png

INSTALLS = Path(os.environ["CLIENT_INSTALLS"])

ALONE = """
import asyncio, base64, importlib.metadata, json, os, pathlib, sys

before = dict(os.environ)
# What Windows lacks, less what the standard library itself picks by platform.
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"]))
import twinlens_client as light
import numpy

photo = pathlib.Path(sys.argv[2])
uri = "data:image/png;base64," + base64.b64encode(photo.read_bytes()).decode()

async def rank():
    async with light.AsyncClient(sys.argv[1]) as client:
        return [match.index for match in await client.rank(photo, [numpy.zeros((8, 8), "u1"), photo])]

with light.Client(sys.argv[1]) as client:
    print(json.dumps({
        "vectors": client.encode(["a cat", photo, uri], show_progress=True).tolist(),
        "refused": [str(each.error) for each in client.stream(["cat.jpg", b"junk"])],
        "tags": client.call("/encode", {"text": "a", "tags": {"n": [1, 2.5]}}).documents[0]["tags"],
        "label": client.classify(photo, ["cat"], threshold=0)[0].label,
        "ranking": asyncio.run(rank()),
        "installed": {each.name.lower(): each.version for each in importlib.metadata.distributions()},
        "same environment": before == os.environ,
    }))
"""

BESIDE = """
import importlib, sys
for name in sys.argv[2:]:
    importlib.import_module(name)
import numpy, twinlens, twinlens_client

for one, other in ((twinlens, twinlens_client), (twinlens_client, twinlens)):
    with one.Client(sys.argv[1]) as client:
        assert numpy.array_equal(client.encode(other.Text("a.jpg")), client.encode({"text": "a.jpg"}))
        (fetched,) = client.stream(other.Url("http://127.0.0.1:9/a"))
        assert "allow_hosts" in str(fetched.error), fetched
"""


def run(python, code, *arguments, **variables):
    command = [python, "-P", "-c", code, *arguments]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_alone_beside_the_newest_grpcio_and_protobuf(server, tiny_siglip2, tmp_path):
    (photo := tmp_path / "photo.png").write_bytes(png(1))
    found = json.loads(run(INSTALLS / "alone/bin/python", ALONE, server.grpc, photo, PYTHONPATH=""))

    (text,) = reference_text_vectors(tiny_siglip2, ["a cat"])
    (image,) = reference_image_vectors(tiny_siglip2, [picture(1)])
    np.testing.assert_allclose(found["vectors"], [text, image, image], atol=1e-4)
    assert found["label"] == "cat"
    assert "Text(...)" in found["refused"][0]
    assert "image" in found["refused"][1]
    assert (found["tags"], found["ranking"], found["same environment"]) == ({"n": [1, 2.5]}, [1, 0], True)
    installed = {name.replace("_", "-"): version for name, version in found["installed"].items()}
    # grpcio brings typing-extensions.
    assert installed.keys() - {"typing-extensions"} == {"twinlens-client", "grpcio", "numpy", "protobuf"}
    assert int(installed["protobuf"].split(".")[0]) >= 7
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert installed["twinlens-client"] == project["version"]


def test_beside_twinlens_and_jina(server):
    for order in (("twinlens", "jina", "twinlens_client"), ("twinlens_client", "twinlens", "jina")):
        run(sys.executable, BESIDE, server.grpc, *order, PYTHONPATH=str(INSTALLS / "beside"))


def test_no_file_of_the_wheel_is_twinlens_own():
    (wheel,) = INSTALLS.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"twinlens_client"}
    assert "twinlens_client/py.typed" in names
