import platform
import socket

import pytest

from twinlens.runtime.ports import is_loopback, listen_on, reserve
from twinlens.wire.errors import ServiceError


@pytest.mark.parametrize("system", ["Linux", "Darwin"])
@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_a_reserved_port_keeps_a_second_run_out_and_lets_ours_listen(host, system, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: system)
    with reserve(host, 0) as holder:
        port = holder.getsockname()[1]
        assert is_loopback(holder) == (host == "127.0.0.1")
        with pytest.raises(ServiceError, match=f"{port}: Address already in use"):
            reserve(host, port)
        with listen_on(host, port) as listener, socket.create_connection(("127.0.0.1", port)):
            listener.accept()[0].close()


def test_on_macos_no_tcp_socket_holds_a_wildcard_address(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with reserve("0.0.0.0", 0) as holder, socket.socket() as unshared:
        unshared.bind(holder.getsockname())
        assert holder.type == socket.SOCK_DGRAM
