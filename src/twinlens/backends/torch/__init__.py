"""PyTorch on the CPU, CUDA and Apple's GPUs, running the modules of transformers or open_clip."""

from twinlens.backends.base import Backend, Placement
from twinlens.backends.devices import BackendSpec, Kind
from twinlens.backends.graphs import own_options
from twinlens.model import Model
from twinlens.model.failure import as_setup_error
from twinlens.model.libraries import INSTALL, library_of
from twinlens.model.spec import Precision, Tower
from twinlens.wire.errors import Code, ServiceError


def check(spec: BackendSpec) -> None:
    with as_setup_error("torch cannot be loaded", INSTALL):
        import torch

    if spec.kind is Kind.MPS:
        with as_setup_error("torch:mps cannot be used", "it needs a Mac with Apple silicon"):
            if not torch.backends.mps.is_available():
                raise RuntimeError("torch finds no Metal device")
    elif spec.kind is Kind.CUDA:
        with as_setup_error(f"{spec} cannot be used", "install NVIDIA's driver and a CUDA build of torch"):
            if not torch.backends.cuda.is_built():
                raise ModuleNotFoundError(f"torch {torch.__version__} was built without CUDA")
            if (torch.device(spec.device).index or 0) >= (count := torch.cuda.device_count()):
                raise RuntimeError(f"the number of GPUs that torch finds is {count}")
            # Fails on a card that this build has no kernels for.
            torch.ones(1, device=spec.device).sum().item()


def precisions(spec: BackendSpec) -> tuple[Precision, ...]:
    import torch

    if spec.kind is not Kind.CUDA:
        return ("fp32", "bf16") if spec.shares_processor else ("fp32", "fp16")
    with torch.cuda.device(spec.device):
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return ("fp32", "fp16", "bf16") if has_bf16 else ("fp32", "fp16")


def open_backend(model: Model, tower: Tower, placement: Placement) -> Backend:
    from twinlens.backends.torch.cuda import CudaBackend
    from twinlens.backends.torch.eager import EagerBackend
    from twinlens.backends.torch.network import Network

    if given := own_options("torch", placement.options):
        raise ServiceError(Code.SETUP, f"torch takes no options: remove {', '.join(given)}")
    library = library_of(model.source)
    if library is None:
        raise ServiceError(
            Code.SETUP,
            f"torch needs a transformers or open_clip checkpoint, and {model.spec.name} has only graphs: "
            "serve the original checkpoint, or use another back end",
        )
    network = Network(library.load_tower(model.source, tower), model.spec, tower, placement)
    return (CudaBackend if placement.spec.kind is Kind.CUDA else EagerBackend)(network, placement)
