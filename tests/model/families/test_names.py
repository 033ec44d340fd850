import pytest

from tests.model.families.support import refusal
from twinlens.model import load_model
from twinlens.model.names import NAMES, canonical_name


@pytest.mark.parametrize(
    ("repository", "spellings"),
    [
        ("ViT-B-32__openai", ["ViT-B/32", "ViT-B-32::openai", "vit-b-32", "ViT-B-32-quickgelu::openai"]),
        ("ViT-L-14-336__openai", ["ViT-L/14@336px", "ViT-L-14-336::openai"]),
        ("ViT-L-14__openai", ["ViT-L/14"]),
        ("RN50__openai", ["RN50", "RN50::openai"]),
        ("RN50x4__openai", ["RN50x4"]),
        ("RN50__cc12m", ["RN50::cc12m"]),
        ("ViT-B-32__laion2b-s34b-b79k", ["ViT-B-32::laion2B-s34B-b79K", "ViT-B-32::laion2b_s34b_b79k"]),
        ("ViT-B-32__laion400m_e31", ["ViT-B-32::laion400m_e31"]),
        ("ViT-B-16-SigLIP2__webli", ["ViT-B-16-SigLIP2::webli"]),
        ("XLM-Roberta-Large-Vit-B-16Plus", ["M-CLIP/XLM-Roberta-Large-Vit-B-16Plus"]),
        ("LABSE-Vit-L-14", ["M-CLIP/LABSE-Vit-L-14"]),
    ],
)
def test_every_spelling_leads_to_one_repository(repository, spellings):
    for spelling in (*spellings, repository, f"immich-app/{repository}"):
        assert canonical_name(spelling) == f"immich-app/{repository}"


def test_no_two_models_share_a_spelling():
    assert [canonical_name(name) for name in NAMES] == [f"immich-app/{name}" for name in NAMES]


@pytest.mark.parametrize(
    "name", ["google/siglip2-base-patch16-224", "someone/ViT-B-32__openai", "./RN50", ""]
)
def test_other_names_stay_as_they_are(name):
    assert canonical_name(name) == name


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("ViT-B/33", "ViT-B-32__openai"),
        ("RN5O", "RN50__openai"),
        ("ViT-B-16-SigLIP2", "did you mean ViT-B-16-SigLIP2__webli"),
        ("ViT-B-32::datacomp_xl_s13b_b90k", "twinlens export"),
    ],
)
def test_an_unknown_name_gets_near_ones_without_the_network(name, hint, fake_hub, tmp_path):
    assert hint in refusal(load_model, name, tmp_path)
