"""On a server's PYTHONPATH, this stands in for a cluster's DNS."""

import socket

ADDRESSES = {
    "split.test": "127.0.0.2",
    "preprocess.test": "127.0.0.3",
    "encode.test": "127.0.0.4",
    "rank.test": "127.0.0.5",
}
_look_up = socket.getaddrinfo
socket.getaddrinfo = lambda host, *rest, **named: _look_up(ADDRESSES.get(host, host), *rest, **named)
