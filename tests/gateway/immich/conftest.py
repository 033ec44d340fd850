import json
import shutil
from contextlib import ExitStack, contextmanager

import pytest

from tests.fixtures.servers import Running, environment
from twinlens.runtime.local import local_server

SIGLIP, OTHER, NLLB = "ViT-B-16-SigLIP2__webli", "ViT-B-16-SigLIP__webli", "nllb-clip-base-siglip__v1"
# Not NLLB's real ids: its tower here has only SigLIP's vocabulary, whose last entries stand in.
CODES = ("eng_Latn", "deu_Latn", "jpn_Jpan")


@pytest.fixture(scope="session")
def immich_cache(tiny_siglip, tiny_siglip2, tmp_path_factory):
    """A cache as Immich's service leaves it."""
    from tests.model.families.foreign import write_immich
    from tests.model.families.test_graph_folders import SIGLIP_CONFIG, SIGLIP_PREPROCESS, towers_of

    models = tmp_path_factory.mktemp("immich") / "clip"
    for name, checkpoint in ((SIGLIP, tiny_siglip2), (OTHER, tiny_siglip)):
        settings = {"config": SIGLIP_CONFIG, "preprocess": SIGLIP_PREPROCESS, "tokenizer": checkpoint}
        write_immich(models / name, *towers_of(checkpoint), **settings)

    nllb = shutil.copytree(models / OTHER, models / NLLB)
    (nllb / "config.json").write_text(json.dumps(SIGLIP_CONFIG | {"text_cfg": {"context_length": 64}}))
    tokenizer = json.loads((nllb / "textual/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    del tokenizer["model"]["merges"][-len(CODES) :]
    for code, piece in zip(CODES, list(vocabulary)[-len(CODES) :], strict=True):
        vocabulary[code] = vocabulary.pop(piece)
        tokenizer["added_tokens"].append(
            tokenizer["added_tokens"][0] | {"id": vocabulary[code], "content": code}
        )
    (nllb / "textual/tokenizer.json").write_text(json.dumps(tokenizer))
    return models.parent


@pytest.fixture(scope="session")
def serving_immich(immich_cache, cache_dir, tmp_path_factory):
    @contextmanager
    def start(*arguments, **variables):
        log_path = tmp_path_factory.mktemp("server") / "log"
        flags = [f"--cache-dir={cache_dir}", "--backend=onnxruntime:cpu", "--precision=fp32"]
        usual = {"MACHINE_LEARNING_CACHE_FOLDER": str(immich_cache), "HF_HUB_OFFLINE": "1"}
        usual["HF_HUB_CACHE"] = str(log_path.with_name("hub"))
        with log_path.open("w") as log, ExitStack() as stack:
            stack.callback(lambda: print(log_path.read_text()))
            server = local_server(
                ["immich", *flags, *arguments], env=environment(**usual | variables), stderr=log
            )
            yield Running(stack.enter_context(server), log_path)

    return start
