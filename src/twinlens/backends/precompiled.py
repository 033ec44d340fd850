"""What the back ends that run ahead-of-time compiled networks (Arm NN, RKNN) have in common."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinlens.backends.graphs import own_options
from twinlens.inputs.spec import ImageSpec
from twinlens.model import Model, hub
from twinlens.wire.errors import Code, ServiceError


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{list(self.shape)}"


def find_network(model: Model, folder: str, names: Sequence[str], fix: str) -> Path:
    """The first match of `names` in `folder` or, if that is empty, among the model's own files."""
    root = Path(folder).expanduser() if folder else model.source
    for name in names:
        if found := min(filter(Path.is_file, root.glob(name)), default=None):
            return found
    if not folder and (fetched := hub.download_extra(root, names)):
        return fetched
    raise ServiceError(Code.SETUP, f"{root} has no {' or '.join(names)}: {fix}")


def takes_images(shape: Sequence[int], image: ImageSpec) -> bool:
    return tuple(shape[1:]) in ((3, image.size, image.size), (image.size, image.size, 3))


def lay_out(pixels: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """View NHWC pixels in the layout of a shape that `takes_images`."""
    return pixels if shape[-1] == 3 else np.moveaxis(pixels, 3, 1)


def normalise(pixels: NDArray[Any], image: ImageSpec) -> NDArray[np.float32]:
    mean, std = np.array([image.mean, image.std], np.float32) * 255
    return (pixels - mean) / std


def mismatch(path: Path, found: Sequence[Tensor], model: Model) -> ServiceError:
    return ServiceError(
        Code.SETUP,
        f"{path} has {', '.join(map(str, found))}, which does not fit {model.spec.name}: "
        "convert the network from this model",
    )


def read_options(
    runtime: str, options: Mapping[str, str], allowed: Mapping[str, Sequence[str] | None]
) -> dict[str, str]:
    """The `<runtime>.<key>` options by key. `allowed` lists each key's values, or has None for any."""
    own = own_options(runtime, options)
    for key, value in own.items():
        if key not in allowed:
            known = ", ".join(f"{runtime}.{known}" for known in allowed)
            raise ServiceError(Code.SETUP, f"{runtime} has no option {key!r}: it has {known}")
        if (values := allowed[key]) and value not in values:
            raise ServiceError(Code.SETUP, f"{runtime}.{key} cannot be {value!r}: use {', '.join(values)}")
    return own
