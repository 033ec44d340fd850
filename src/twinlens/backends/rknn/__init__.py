"""Rockchip NPUs, through librknnrt."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinlens.backends import precompiled, socs
from twinlens.backends.base import Backend, Placement
from twinlens.backends.devices import BackendSpec
from twinlens.backends.rknn import driver
from twinlens.backends.rknn.inputs import Metadata, fits, input_makers
from twinlens.backends.rknn.pool import Pool
from twinlens.model import Model
from twinlens.model.spec import TOWER_FOLDERS, Precision, Tower
from twinlens.wire.errors import Code, ServiceError


def check(spec: BackendSpec) -> tuple[Precision, ...]:
    socs.resolve(spec.device)
    driver.library()
    return ("fp16",)


def open_backend(model: Model, tower: Tower, placement: Placement) -> Backend:
    soc = socs.resolve(placement.spec.device)
    counts = [str(count + 1) for count in range(socs.NPU_CORES[soc])]
    options = precompiled.read_options("rknn", placement.options, {"folder": None, "cores": counts})
    fix = f"make it with `twinlens export --rknn {soc}`"
    # Immich gives a folder to each variant of a network that has several.
    names = [binary_name(tower, soc), binary_name(tower, f"{soc}/*")]
    path = precompiled.find_network(model, options.get("folder", ""), names, fix)
    try:
        return RknnBackend(model, tower, path, soc, int(options.get("cores", counts[-1])))
    except driver.DriverError as error:
        raise ServiceError(Code.SETUP, f"RKNN cannot load {path}: {error}") from error


def binary_name(tower: Tower, soc: str) -> str:
    return f"{TOWER_FOLDERS[tower]}/rknpu/{soc}/model.rknn"


class RknnBackend:
    def __init__(self, model: Model, tower: Tower, path: Path, soc: str, cores: int) -> None:
        self.description = f"rknn:{soc} fp16"
        self.concurrency = cores
        self._dimensions = model.spec.dimensions
        self._pool = Pool(path, cores, pin=soc == socs.PINNABLE)
        try:
            self._pool.submit(lambda context: self._inspect(context, model, tower, path)).result()
        except BaseException:
            self._pool.close()
            raise

    def run(self, batch: NDArray[Any], *, alone: bool = False) -> NDArray[np.float32]:
        arrays = [make(batch) for make in self._makers]

        def job(context: driver.Context) -> NDArray[np.float32]:
            if self._has_listed_shapes:
                context.select_shapes([array.shape for array in arrays])
            return context.run(arrays)

        vectors = self._pool.submit(job).result()
        if vectors.size != len(batch) * self._dimensions:
            raise ServiceError(
                Code.INTERNAL,
                f"The RKNN model gave {vectors.size} numbers for {len(batch)} x {self._dimensions}",
            )
        return vectors.reshape(len(batch), -1)

    def close(self) -> None:
        self._pool.close()

    def _inspect(self, context: driver.Context, model: Model, tower: Tower, path: Path) -> None:
        metadata, tensors = Metadata.parse(context.custom_string(), path), context.inputs()
        # Asking a model of one shape for its list makes the library print a warning.
        listed = [] if metadata.shape_count == 1 else context.listed_shapes()
        shapes = [shape for shape in listed or [tensors[0].shape] if fits(shape, model, tower)]
        if not shapes:
            raise precompiled.mismatch(path, tensors, model)
        if len(tensors) == 1:
            tensors = [tensors[0]._replace(shape=shapes[0])]
        self._has_listed_shapes = bool(listed)
        self._makers = input_makers(model, tower, tensors, metadata, path)
        self.batch_sizes: tuple[int, ...] = tuple(sorted({shape[0] for shape in shapes}))
