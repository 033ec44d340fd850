import pytest

from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.uris import decode_data_uri


@pytest.mark.parametrize(
    "uri",
    [
        "data:image/png;base64,+/9oaQ==",
        "DATA:image/png;charset=utf-8;BASE64,+/9oaQ==",
        "data:;base64,+/9oaQ",
        "data:image/png;base64,+/9o\r\naQ==\n",
        "data:image/png;base64,-_9oaQ==",
        "data:image/png;base64,%2B%2F9oaQ%3D%3D",
        "data:image/png,%FB%FFhi",
    ],
)
def test_each_spelling(uri):
    assert decode_data_uri(uri) == b"\xfb\xffhi"


@pytest.mark.parametrize(
    "uri",
    [
        "photo.jpg",
        "a,b",
        "data:image/png;base64",
        "data:;base64,a",
        "data:;base64,ab*d",
        "data:;base64,é\ud800",
    ],
    ids=ascii,
)
def test_malformed(uri):
    with pytest.raises(ServiceError, match="data URI") as refusal:
        decode_data_uri(uri)
    assert refusal.value.code == Code.INVALID
