from types import SimpleNamespace

import pytest

from twinlens.gateway.grpc_front import _peer


@pytest.mark.parametrize(
    ("written", "peer"),
    [("ipv4:127.0.0.1:5", ("127.0.0.1", 5)), ("ipv6:%5B::1%5D:5", ("::1", 5)), ("unknown", ("", 0))],
)
def test_a_peer_is_read_even_if_it_hung_up_before_its_call_began(written, peer):
    assert _peer(SimpleNamespace(peer=lambda: written)) == peer
