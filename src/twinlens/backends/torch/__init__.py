"""PyTorch on the CPU, CUDA and Apple's GPUs, running the modules of transformers or open_clip."""

from twinlens.backends.base import Backend, Placement
from twinlens.backends.devices import BackendSpec, Kind
from twinlens.backends.graphs import own_options
from twinlens.model import Model
from twinlens.model.failure import as_setup_error
from twinlens.model.libraries import INSTALL, library_of
from twinlens.model.spec import Precision, Tower
from twinlens.wire.errors import Code, ServiceError

LARGE_BATCHES = "in batches of 128"


def check(spec: BackendSpec) -> tuple[Precision, ...]:
    with as_setup_error(f"{spec} cannot be used", INSTALL):
        import torch
    if spec.shares_processor:
        return ("fp32", "bf16")
    if spec.kind is Kind.MPS:
        if not torch.backends.mps.is_available():
            raise ServiceError(Code.SETUP, f"{spec} cannot be used: it needs a Mac with Apple silicon")
        return ("fp32", "fp16")
    with as_setup_error(f"{spec} cannot be used", "install NVIDIA's driver and a CUDA build of torch"):
        if not torch.backends.cuda.is_built():
            raise NotImplementedError(f"torch {torch.__version__} was built without CUDA")
        # Fails with the driver's reason, and on a card that this build has no kernels for.
        torch.ones(1, device=spec.device).sum().item()
        with torch.cuda.device(spec.device):
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return ("fp32", "fp16", "bf16") if has_bf16 else ("fp32", "fp16")


def variants(spec: BackendSpec, precision: Precision) -> tuple[str, ...]:
    return ("", LARGE_BATCHES) if spec.kind is Kind.CUDA and precision == "fp16" else ("",)


def open_backend(model: Model, tower: Tower, placement: Placement) -> Backend:
    from twinlens.backends.torch.cuda import CudaBackend
    from twinlens.backends.torch.eager import EagerBackend
    from twinlens.backends.torch.network import Network

    if given := own_options("torch", placement.options):
        raise ValueError(f"it takes no options: remove {', '.join(given)}")
    if (library := library_of(model.checked_source())) is None:
        raise NotImplementedError(
            "it has only graphs, and torch needs a transformers or open_clip checkpoint"
        )
    network = Network(library.load_tower(model.source, tower), model.spec, tower, placement)
    return (CudaBackend if placement.spec.kind is Kind.CUDA else EagerBackend)(network, placement)
