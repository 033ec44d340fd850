"""`classify` on both clients and on a loaded model."""

import asyncio
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import twinlens
from tests.fixtures.checkpoints import reference_image_vectors, reference_text_vectors
from tests.fixtures.servers import picture, png
from twinlens import AsyncClient, ItemErrors, ServiceError

LABELS = ["cat", "{braces} \\1", "logo.png", "cat", "dog"]
TEMPLATES = ["{}", "a {label}, a small {label}"]


def test_scores_are_those_of_averaged_prompts_in_transformers(client, server, tiny_siglip2, sent):
    distinct = list(dict.fromkeys(LABELS))
    means = [
        reference_text_vectors(tiny_siglip2, [each, f"a {each}, a small {each}"]).mean(0) for each in distinct
    ]
    images = reference_image_vectors(tiny_siglip2, [picture(seed) for seed in range(40)])
    cosines = images @ np.transpose([mean / np.linalg.norm(mean) for mean in means])

    found = client.classify(map(png, range(40)), LABELS, templates=TEMPLATES, threshold=0)
    assert len(sent) == 40 + 8
    for row, (label, matches) in zip(cosines, found, strict=True):
        assert label == distinct[row.argmax()]
        assert [LABELS[match.index] for match in matches] == [distinct[at] for at in np.argsort(-row)]
        assert_allclose([match.cosine for match in matches], np.sort(row)[::-1], atol=1e-4)
        assert sum(match.score for match in matches) == pytest.approx(1)

    async def classify():
        async with AsyncClient(server.grpc) as other:
            return await other.classify(png(3), LABELS, templates=TEMPLATES, threshold=0, top_k=1)

    ((label, (best,)),) = asyncio.run(classify())
    assert (label, best.cosine) == (found[3].label, pytest.approx(cosines[3].max(), abs=1e-4))


def test_no_label_fits_only_where_there_is_a_sigmoid(client, tiny_clip, cache_dir):
    ((_, (best, *_)),) = client.classify(png(0), LABELS)
    assert client.classify(png(0), LABELS, threshold=best.sigmoid * 0.99)[0].label == best.candidate
    ((label, matches),) = client.classify(png(0), LABELS, threshold=best.sigmoid * 1.01)
    assert (label, matches[0].candidate) == (None, best.candidate)
    with twinlens.load(tiny_clip, cache_dir=cache_dir, backend="onnxruntime:cpu", precision="fp32") as model:
        ((label, (best, *_)),) = model.classify(png(0), LABELS, threshold=1)
    assert (label, best.sigmoid) == (best.candidate, None)


def test_a_bad_image_loses_no_other(client):
    with pytest.raises(ItemErrors) as raised:
        client.classify([png(0), b"junk", "cat.jpg", png(1)], LABELS)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (list(error.errors), list(error.labelled)) == ([1, 2], [0, 3])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": "cat"}, "a list of at least one label"),
        ({"labels": ["cat", " "]}, "not blank"),
        ({"templates": "a photo"}, "has no {} for the label"),
        ({"top_k": 0}, "at least 1"),
        ({"images": ["cat", "dog"]}, "'cat' is a text"),
    ],
)
def test_mistakes_are_named(client, change, cause):
    with pytest.raises(ServiceError, match=cause):
        client.classify(**{"images": png(0), "labels": LABELS} | change)
