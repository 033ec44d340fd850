"""Rockchip's simulator as a function. Run as a script, this is the half that lives in the toolkit's Python."""

import runpy
import subprocess
import sys
import threading
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np


# As lists, since the two sides have different versions of NumPy.
def pack(arrays):
    return [(array.dtype.name, array.tolist()) for array in arrays]


def unpack(packed):
    return [np.array(values, dtype) for dtype, values in packed]


@contextmanager
def simulator(python, folder):
    """Yield a function that compiles an ONNX file, and returns a function of its input arrays."""
    from twinlens.backends.rknn.export import TOOLKIT_SCRIPT

    (ours, theirs), lock = Pipe(), threading.Lock()

    def load(graph):
        def compute(*arrays):
            with lock:
                ours.send((str(graph), pack(arrays)))
                return unpack(ours.recv())[0]

        return compute

    command = [python, "-I", __file__, TOOLKIT_SCRIPT, str(theirs.fileno())]
    with subprocess.Popen(command, cwd=folder, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        yield load
        ours.send(None)


def serve(script, descriptor):
    toolkit, link, compiled = runpy.run_path(script), Connection(int(descriptor)), {}
    for graph, packed in iter(link.recv, None):
        if graph not in compiled:
            compiled[graph] = toolkit["compile_graph"](Path(graph), "rk3588", None, Path("model.rknn"))
        link.send(pack([toolkit["simulate"](compiled[graph], unpack(packed))]))


if __name__ == "__main__":
    serve(*sys.argv[1:])
