from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.backends.contract import check_backend
from tests.fixtures.checkpoints import reference_image_vectors, reference_text_vectors
from tests.fixtures.servers import picture, png, run_twinlens
from twinlens import Client
from twinlens.backends import Placement, load_runtime, parse_backend
from twinlens.backends.devices import BackendSpec, Kind
from twinlens.backends.torch.network import Network
from twinlens.model import load_model
from twinlens.model.libraries import library_of
from twinlens.model.spec import TOWERS

DEVICES = [
    "cpu",
    pytest.param("cuda:0", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no NVIDIA GPU")),
    pytest.param(
        "mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no Apple GPU")
    ),
]


@pytest.fixture(params=["tiny_clip", "tiny_siglip2"])
def model(request, cache_dir):
    return load_model(str(request.getfixturevalue(request.param)), cache_dir)


@pytest.mark.parametrize("tower", TOWERS)
@pytest.mark.parametrize("device", DEVICES)
def test_the_contract(device, model, tower):
    runtime = load_runtime("torch")
    for precision in runtime.check(parse_backend(f"torch:{device}")):
        backend = runtime.open_backend(
            model, tower, Placement(parse_backend(f"torch:{device}"), precision, threads=1)
        )
        assert backend.description == f"torch:{device} {precision}"
        check_backend(backend, model, tower, least_cosine=0.9999 if precision == "fp32" else 0.999)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no NVIDIA GPU")
@pytest.mark.parametrize("trial", [False, True])
def test_large_batches_on_a_card(trial, model):
    runtime = load_runtime("torch")
    placement = Placement(
        parse_backend("torch:cuda:0"), "fp16", 1, trial=trial, variant=runtime.LARGE_BATCHES
    )
    backend = runtime.open_backend(model, "image", placement)
    assert backend.batch_sizes[-1] == 128
    check_backend(backend, model, "image", least_cosine=0.999)


@pytest.mark.parametrize("tower", TOWERS)
def test_a_tower_never_reads_a_value_back_which_a_cuda_graph_could_not_record(model, tower):
    """Tensors on the meta device have no values, so any such read raises."""
    module = library_of(model.source).load_tower(model.source, tower)
    network = Network(
        module, model.spec, tower, Placement(BackendSpec("torch", "meta", Kind.CUDA), "fp16", threads=1)
    )
    output = network(network.blank_batch(4).to("meta"))
    assert (output.shape, output.dtype) == ((4, model.spec.dimensions), torch.float32)


def test_a_tower_leaves_the_program_s_thread_count_and_frees_its_weights(model):
    before = torch.get_num_threads()
    placement = Placement(parse_backend("torch:cpu"), "fp32", threads=before + 1)
    backend = load_runtime("torch").open_backend(model, "image", placement)
    backend.run(model.reference("image").inputs[:1])
    with ThreadPoolExecutor(1) as new_thread:
        assert torch.get_num_threads() == new_thread.submit(torch.get_num_threads).result() == before
    module = backend._network._module
    backend.close()
    assert all(weight.is_meta for weight in module.parameters())


def test_the_server_gives_the_vectors_of_transformers(serving, tiny_siglip2):
    with serving("--backend=torch:cpu") as server, Client(server.grpc) as client:
        assert "torch:cpu fp32" in server.devices[0]
        found = np.asarray(client.encode([png(1), "A red car."]))
    expected = (
        reference_image_vectors(tiny_siglip2, [picture(1)]),
        reference_text_vectors(tiny_siglip2, ["A red car."]),
    )
    assert np.vecdot(found, np.concatenate(expected)).min() > 0.9999


def test_a_missing_gpu_is_one_line_and_no_fall_back(model_flags):
    done = run_twinlens("build", *model_flags, "--backend=torch:cuda:99")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("twinlens: torch:cuda:99 cannot be used")
    assert "Traceback" not in done.stderr
