"""Ports that stay ours while the processes that listen on them start and restart."""

import ipaddress
import platform
import socket
from contextlib import suppress

from twinlens.wire.errors import Code, ServiceError

LOOPBACK = "127.0.0.1"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def reserve(host: str, port: int) -> socket.socket:
    """Bind without listening. Only a socket of the same user that asks to share the port can then take it."""
    holder = socket.socket(_family(host))
    try:
        # On for the bind, to get past a previous run's closing connections, then off, to keep a second run out.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, port))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if platform.system() != "Linux" and ipaddress.ip_address(holder.getsockname()[0]).is_unspecified:
            # macOS gives a connection to the oldest socket on a wildcard address, listening or not.
            # The UDP port of the same number takes none, and still keeps a second run out.
            with holder as tcp:
                holder = socket.socket(tcp.family, socket.SOCK_DGRAM)
                holder.bind(tcp.getsockname())
            return holder
    except OSError as error:
        holder.close()
        raise ServiceError(
            Code.SETUP, f"cannot listen on {join_address(host, port)}: {error.strerror}"
        ) from None
    # Linux remembers that the port was bound for reuse, until a socket binds it without.
    with socket.socket(holder.family) as plain, suppress(OSError):
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        plain.bind(holder.getsockname())
    return holder


def is_loopback(holder: socket.socket) -> bool:
    return ipaddress.ip_address(holder.getsockname()[0]).is_loopback


def listen_on(host: str, port: int) -> socket.socket:
    listener = socket.create_server(
        (host, port), family=_family(host), reuse_port=True, dualstack_ipv6=host == "::"
    )
    # Connections inherit this. Without it a reply's body can wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
