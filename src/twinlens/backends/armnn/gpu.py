"""What GpuAcc keeps between starts: tuned work sizes, and compiled kernels."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from twinlens.backends.armnn import opencl, shim
from twinlens.backends.armnn.network import Network, Settings, new_file
from twinlens.backends.armnn.runtime import Tuning
from twinlens.model import cache
from twinlens.wire.errors import Code, ServiceError

log = logging.getLogger(__name__)

# The rapid search.
_FIRST_LEVEL = 1


def with_stored_work(
    network: Path, settings: Settings, folder: Path, level: int | None, file: Path | None
) -> Settings:
    """Add the kernel cache and tuning file under `folder` to `settings`, and tune first if that is due."""
    stat = network.stat()
    identity = (str(network.resolve()), stat.st_size, stat.st_mtime_ns)
    key = cache.digest(identity, shim.version(), opencl.gpu(), settings.fp16, settings.fast_math)
    stem = folder / "armnn" / key

    # Without a file or a level named, take the results of the hardest search so far.
    if not (file or level):
        file = max(stem.parent.glob(f"{key}.tuning[1-3]"), default=None)
    if level is None:
        level = _FIRST_LEVEL if file or cache.is_writable(folder) else 0
    if level:
        file = file or stem.with_suffix(f".tuning{level}")
    # Immich creates its tuning file empty.
    if file and not (file.exists() and file.stat().st_size):
        if not level:
            raise ServiceError(Code.SETUP, f"{file} is missing or empty: raise armnn.tuning_level to fill it")
        _tune(network, settings, level, file)

    kernels = stem.with_suffix(".kernels")
    if cache.is_writable(folder):
        kernels.parent.mkdir(exist_ok=True)
    usable = kernels.exists() or cache.is_writable(kernels.parent)
    return replace(settings, tuning=Tuning(0, file), kernel_cache=kernels if usable else None)


def _tune(path: Path, settings: Settings, level: int, file: Path) -> None:
    """Closing the runtime is what saves the results. Do it now, so that a killed replica loses nothing."""
    log.info("Tuning %s at level %d, which can take minutes", path, level)
    with (
        cache.locked(file),
        new_file(file) as draft,
        closing(Network(path, replace(settings, tuning=Tuning(level, draft)))) as network,
    ):
        network.run({tensor.name: np.zeros(tensor.shape, tensor.dtype) for tensor in network.inputs})
