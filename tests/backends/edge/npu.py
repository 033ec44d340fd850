"""The device behind librknnrt.c. It holds callers to the rules in Rockchip's documents."""

import itertools
import socketserver
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

NCHW, NHWC, UNDEFINED = 0, 1, 3
TYPES = {0: "float32", 1: "float16", 3: "uint8", 6: "int32", 8: "int64"}


@dataclass
class Binary:
    """A compiled model: its inputs as name, type and shape in the graph, and a function of their arrays."""

    inputs: list[tuple[str, str, tuple[int, ...]]]
    compute: Callable
    custom_string: str = ""
    # The first input's shapes, if it was compiled for several.
    shapes: tuple[tuple[int, ...], ...] = ()
    reports: int = NHWC

    def reported(self, shape):
        if len(shape) != 4:
            return UNDEFINED, shape
        return self.reports, [shape[axis] for axis in (0, 2, 3, 1)] if self.reports == NHWC else shape


@dataclass
class Context:
    binary: Binary
    original: int | None = None
    mask: int = 0
    state: str = "idle"
    shapes: dict = field(default_factory=dict)
    arrays: dict = field(default_factory=dict)
    result: bytes = b""


class Npu:
    """Each method named after a call returns the reply's body, or a status as an int."""

    def __init__(self):
        self.cores = 3
        self.version = "2.3.2 (429f97ae6b@2025-04-09T09:09:27)"
        self.binaries = {}
        self.contexts = {}
        self.calls = []
        self.misuses = []
        # The status that a call returns instead of working, by name.
        self.failures = {}
        # Above 32 bits, so that a narrow handle is caught.
        self._handles = itertools.count(1 << 40)

    def __enter__(self):
        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), self._serve)
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def install(self, path, binary):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self.binaries[path] = binary
        return path

    def _serve(self, link, *_):
        with link.makefile("rb") as request:
            name, *arguments = request.readline().decode().split()
            payload = request.read()
        self.calls.append(name)
        try:
            reply = self.failures.get(name) or getattr(self, name)(payload, *map(int, arguments)) or b""
        except Exception as error:
            self.misuses.append(f"{name}: {error!r}")
            reply = -1
        if isinstance(reply, list):
            reply = " ".join(map(str, reply)).encode()
        link.sendall(b"%d\n" % reply if isinstance(reply, int) else b"0\n" + reply)

    def _add(self, context):
        handle = next(self._handles)
        self.contexts[handle] = context
        return [handle]

    def init(self, path, flags):
        assert flags == 0x2000, "it must keep the process's priority, and stay out of async mode"
        binary = self.binaries.get(Path(path.decode()))
        return self._add(Context(binary)) if binary else -6

    def dup_context(self, _, handle):
        return self._add(Context(self.contexts[handle].binary, original=handle))

    def destroy(self, _, handle):
        assert all(context.original != handle for context in self.contexts.values()), "duplicates go first"
        assert self.contexts.pop(handle).state == "idle"

    def set_core_mask(self, _, handle, mask):
        assert self.cores == 3, "only the RK3588 takes a core mask"
        assert 0 < mask < 1 << self.cores
        self.contexts[handle].mask = mask

    def query(self, _, handle, query, index):
        binary = self.contexts[handle].binary
        self.calls.append(f"query {query}")
        if query == 0:
            return [len(binary.inputs), 1]
        if query == 5:
            return self.version.encode()
        if query == 7:
            return binary.custom_string.encode()
        name, dtype, shape = binary.inputs[index]
        layout, shape = binary.reported(shape)
        if query == 1:
            return [name, layout, next(code for code in TYPES if TYPES[code] == dtype), len(shape), *shape]
        sizes = [size for shape in binary.shapes for size in binary.reported(shape)[1]]
        return [layout, len(binary.shapes), len(shape), *sizes] if sizes else -6

    def set_input_shapes(self, payload, handle, index, layout):
        context, shape = self.contexts[handle], np.frombuffer(payload, np.uint32)
        context.shapes[index] = tuple(shape[[0, 3, 1, 2]] if layout == NHWC else shape)
        assert index or context.shapes[index] in context.binary.shapes

    def inputs_set(self, payload, handle, index, dtype, layout, pass_through):
        context = self.contexts[handle]
        assert context.state == "idle", "one run at a time, and its outputs released"
        assert not pass_through
        shape = context.shapes[index] if context.binary.shapes else context.binary.inputs[index][2]
        array = np.frombuffer(payload, TYPES[dtype])
        if len(shape) == 4:
            assert layout == NHWC
            array = array.reshape(shape[0], shape[2], shape[3], shape[1]).transpose(0, 3, 1, 2)
        context.arrays[index] = array.reshape(shape).astype(context.binary.inputs[index][1])

    def run(self, _, handle):
        context = self.contexts[handle]
        assert context.state == "idle"
        context.state = "running"
        arrays = [context.arrays.pop(index) for index in range(len(context.binary.inputs))]
        context.result = np.asarray(context.binary.compute(*arrays), np.float32).tobytes()
        context.state = "idle"

    def outputs_get(self, _, handle):
        self.contexts[handle].state = "held"
        return self.contexts[handle].result

    def outputs_release(self, _, handle):
        self.contexts[handle].state = "idle"
