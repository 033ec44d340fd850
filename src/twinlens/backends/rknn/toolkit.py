"""Compiles a graph with Rockchip's toolkit. A script for the toolkit's own Python, which lacks twinlens.

Usage: toolkit.py SOC CUSTOM_STRING, in a folder that holds model.onnx and, for the simulator, inputs.npz.
It writes model.rknn and the simulator's vectors.npy beside them, or the cause of failure as error.txt.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np


def compile_graph(graph: Path, soc: str, custom_string: str, binary: Path) -> Any:
    """Return the toolkit, ready to simulate: it can run only what it has just built."""
    try:
        return _build(graph, soc, custom_string, binary, [])
    except Exception:
        # The fusion makes attention faster, but crashes on a constant query, as in SigLIP's pooling.
        return _build(graph, soc, custom_string, binary, ["fuse_matmul_softmax_matmul_to_sdpa"])


def _build(graph: Path, soc: str, custom_string: str, binary: Path, without: list[str]) -> Any:
    from rknn.api import RKNN

    toolkit = RKNN()
    for step, arguments in (
        (toolkit.config, {"target_platform": soc, "custom_string": custom_string, "disable_rules": without}),
        (toolkit.load_onnx, {"model": str(graph)}),
        (toolkit.build, {"do_quantization": False}),
        (toolkit.export_rknn, {"export_path": str(binary)}),
        (toolkit.init_runtime, {}),
    ):
        # It reports some failures by raising, and others by its result.
        if step(**arguments):
            raise RuntimeError(f"its {step.__name__} step failed")
    return toolkit


def simulate(toolkit: Any, inputs: list[Any]) -> Any:
    return toolkit.inference(inputs, data_format=["nchw"] * len(inputs))[0]


def main(soc: str, custom_string: str) -> None:
    toolkit = compile_graph(Path("model.onnx"), soc, custom_string, Path("model.rknn"))
    with np.load("inputs.npz") as stored:
        items = zip(*(stored[f"arr_{index}"] for index in range(len(stored))), strict=True)
        vectors = [simulate(toolkit, [array[None] for array in item]).ravel() for item in items]
    np.save("vectors.npy", vectors)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        Path("error.txt").write_text(str(error), encoding="utf-8")
        raise
