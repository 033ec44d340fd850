"""Each kind of Python object is taken for what it is, or refused."""

import base64
import io
import os
import tempfile
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from tests.fixtures.checkpoints import reference_image_vectors, reference_text_vectors
from tests.fixtures.servers import picture, png
from twinlens import ItemErrors, ServiceError, Text, Url

BASE64 = base64.b64encode(png(1)).decode()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photo.png").write_bytes(png(1))


@pytest.fixture(scope="module")
def images(tiny_siglip2):
    return reference_image_vectors(tiny_siglip2, [picture(1), picture(2)])


def just_written(file):
    file.write(png(1))
    return file


IMAGES = {
    "a path": lambda: {"image": Path("photo.png")},
    "a name": lambda: {"image": "photo.png"},
    "base64": lambda: {"image": BASE64},
    "pixels in a row": lambda: {"image": picture(1), "label": 3, "text": None},
    "octet-stream": lambda: f"data:application/octet-stream;base64,{BASE64}",
    "a cell's bytes": lambda: {"bytes": png(1), "path": "elsewhere.jpg"},
    "a cell's path": lambda: {"bytes": None, "path": "photo.png"},
    "a cell in a row": lambda: {"image": {"bytes": png(1), "path": None}},
    "another mapping": lambda: MappingProxyType({"image": png(1)}),
    "an open file": lambda: Path("photo.png").open("rb"),  # noqa: SIM115
    "a buffer": lambda: just_written(io.BytesIO()),
    "a temporary file": lambda: just_written(tempfile.NamedTemporaryFile()),  # noqa: SIM115
    "Arrow binary": lambda: pa.scalar(png(1)),
    "Arrow struct": lambda: pa.scalar({"bytes": png(1), "path": "a.png"}),
    "a tensor": lambda: torch.tensor(np.asarray(picture(1))),
    "a tensor with a gradient": lambda: torch.tensor(np.asarray(picture(1)) / 255, requires_grad=True),
}


@pytest.mark.parametrize("make", IMAGES.values(), ids=IMAGES)
def test_an_image_alone_and_in_a_list(client, images, make):
    np.testing.assert_allclose(client.encode(make()), images[0], atol=1e-4)
    np.testing.assert_allclose(client.encode([make()]), images[:1], atol=1e-4)


def test_columns(client, images, tiny_siglip2):
    texts = reference_text_vectors(tiny_siglip2, ["cat", "dog"])
    for column in (
        pa.array,
        lambda values: pa.chunked_array([values]),
        lambda values: pd.Series(values, [7, 3]),
    ):
        np.testing.assert_allclose(client.encode(column(["cat", "dog"])), texts, atol=1e-4)
        np.testing.assert_allclose(client.encode(column([png(1), png(2)])), images, atol=1e-4)
    batch = torch.tensor(np.stack([picture(1), picture(2)]))
    np.testing.assert_allclose(client.encode(batch), images, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["/data/missing.jpg", "s3://b/x.jpg", "https://h/x.jpg?w=640", "img/7.jpg", BASE64]
)
def test_the_name_of_a_picture_is_refused_unless_said_to_be_words(client, tiny_siglip2, name):
    for bare in (name, pa.array([name]), pd.Series([name])):
        with pytest.raises(ItemErrors, match=r"pass Path\(\.\.\.\) or Url\(\.\.\.\) .* Text\(\.\.\.\)"):
            client.encode(bare)
    found = [each.vector for each in client.stream([Text(name), {"text": name}, {"text": Url(name)}])]
    np.testing.assert_allclose(found, reference_text_vectors(tiny_siglip2, [name] * 3), atol=1e-4)


def test_a_phrase_that_is_a_file_is_refused_but_a_word_is_not(client):
    Path("cat").mkdir()
    for name in ("cat/0001", "the last day in Rome.png"):
        assert client.encode(name).shape == (64,)
        Path(name).write_bytes(png(1))
        with pytest.raises(ItemErrors, match="seems to name an image"):
            client.encode(name)
    assert [each.error for each in client.stream(["cat", "a/b\0", "a/" * 3000])] == [None] * 3


def closed():
    (file := io.BytesIO()).close()
    return file


def pipe():
    os.mkfifo("pipe.jpg")
    return Path("pipe.jpg")


def huge():
    with Path("film.jpg").open("wb") as file:
        file.truncate(3 << 30)
    return Path("film.jpg")


REFUSED = {
    "splitlines": lambda: io.StringIO("a cat\na dog\n"),
    '"rb"': lambda: Path("photo.png").open(),  # noqa: SIM115
    "closed file": closed,
    "pipe.jpg: it is not a regular file": pipe,
    "not a regular file": Path,
    "null": lambda: Path("a\0.jpg"),
    "over 2 GB": huge,
    "'url'": lambda: {"url": "photo.png"},
    "just one of": lambda: {"text": "a cat", "image": png(1)},
    "'text', 'path'": lambda: {"text": "a cat", "path": "photo.png"},
    "must be a string": lambda: {"text": ["a cat"]},
    "a list is neither": lambda: {"image": [png(1)]},
    "No such file": lambda: {"image": "missing"},
    "allow_hosts": lambda: {"image": "http://127.0.0.1:9/a.jpg"},
    "NoneType": lambda: pa.array([None], pa.binary()),
    "a float is neither": lambda: pd.Series([np.nan]),
    "channels first": lambda: torch.zeros(3, 8, 8),
    "BFloat16": lambda: torch.zeros(8, 8, 3, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(client, cause):
    (result,) = client.stream(REFUSED[cause]())
    assert cause in str(result.error)


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table])
def test_a_table_is_not_its_column_names(client, table):
    with pytest.raises(ServiceError, match="one of its columns"):
        client.encode(table({"caption": ["a cat"]}))
