"""The state dict that `torch.save` wrote, read without torch. Nothing that the pickle names is imported or run."""

import collections
import pickle
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_STORAGES = {
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "DoubleStorage": np.float64,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


class _Unpickler(pickle.Unpickler):
    """Gives each tensor as (storage's key, offset, shape, strides)."""

    def __init__(self, file: IO[bytes], dtypes: dict[str, np.dtype[Any]]) -> None:
        super().__init__(file)
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *tensor: tensor[:4]
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGES:
                return name
        raise ValueError(
            f"its weights are pickled with {module}.{name}, which could run code: "
            "save the state dict alone, best with safetensors"
        )

    def persistent_load(self, storage: Any) -> str:
        _, kind, key, *_ = storage
        self._dtypes[key] = np.dtype(_STORAGES[kind])
        return key


def read_tensors(path: Path) -> dict[str, Callable[[], NDArray[Any]]]:
    """For each tensor, a function that reads it."""
    dtypes: dict[str, np.dtype[Any]] = {}
    spans: dict[str, slice] = {}
    with path.open("rb") as file:
        if file.peek(2)[:2] == b"PK":
            archive = zipfile.ZipFile(path)
            root = archive.namelist()[0].partition("/")[0]
            tensors = _Unpickler(archive.open(f"{root}/data.pkl"), dtypes).load()
        else:  # before torch 1.6: three pickles of header, the tensors, the storages' keys, and then each storage
            *_, tensors, keys = (_Unpickler(file, dtypes).load() for _ in range(5))
            for key in keys:
                (count,) = struct.unpack("<q", file.read(8))
                spans[key] = slice(file.tell(), file.seek(count * dtypes[key].itemsize, 1))

    def read(key: str, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> NDArray[Any]:
        content = np.memmap(path, mode="r")[spans[key]] if spans else archive.read(f"{root}/data/{key}")
        size = dtypes[key].itemsize
        # This refuses a view that reaches outside its storage.
        return np.ndarray(shape, dtypes[key], content, offset * size, [stride * size for stride in strides])

    return {name: partial(read, *tensor) for name, tensor in tensors.items() if isinstance(tensor, tuple)}
