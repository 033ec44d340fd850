import httpx
import pytest

from tests.fixtures.servers import write_flow
from tests.gateway.http.support import KEY


@pytest.fixture
def web(server):
    with httpx.Client(base_url=server.http, timeout=60) as client:
        yield client


@pytest.fixture(scope="package")
def strict_server(serving, tiny_clip, tmp_path_factory):
    """A CLIP model behind a key and low limits."""
    holding = {"uses": "tests.gateway.http.executors.HoldingPreprocess"}
    flow = write_flow(tmp_path_factory.mktemp("flow"), preprocess=holding)
    limits = ["--max-request-bytes=300000", "--max-bytes-in-flight=300000", "--max-items-in-flight=8"]
    with serving(flow, f"--model={tiny_clip}", "--max-items=100", *limits, TWINLENS_API_KEY=KEY) as running:
        yield running


@pytest.fixture
def strict(strict_server):
    headers = {"Authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=strict_server.http, headers=headers, timeout=60) as client:
        yield client
