"""A pytest plugin for a run inside `unshare --net`: it brings loopback up, and fails a test that tries to leave."""

import fcntl
import socket
import struct
from pathlib import Path

import pytest

SIOCSIFFLAGS, UP_AND_RUNNING = 0x8914, 0x41


def pytest_configure():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise pytest.UsageError("these tests need a network with only loopback: run .ci/client")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_AND_RUNNING))


def outward_attempts():
    """A look-up goes to a name server that has no route from here, or to a closed port on loopback."""
    rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    counts = {}
    for names, values in zip(rows[::2], rows[1::2], strict=True):
        counts |= zip(names, values, strict=True)
    counts |= map(str.split, Path("/proc/net/snmp6").read_text().splitlines())
    return sum(int(counts[name]) for name in ("OutNoRoutes", "Ip6OutNoRoutes", "NoPorts"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    result = yield
    assert outward_attempts() == 0, "this test or an earlier one tried to reach an outside host"
    return result
