"""Every request here goes to a loopback server that the test starts."""

import asyncio
import gzip
import socket
import threading

import pytest
from aiohttp import web
from yarl import URL

from twinlens.inputs.fetch import HostRule, ImageFetcher
from twinlens.wire.errors import Code, ServiceError

MAX_BYTES = 100_000


class Site:
    def __init__(self):
        self.requests = []
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.port = self.socket.getsockname()[1]
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.host}"

    async def answer(self, request):
        self.requests.append(request)
        size = int(request.query.get("size", 5))
        match request.path:
            case "/image":
                return web.Response(body=b"x" * size, headers={"Set-Cookie": "visitor=1"})
            case "/gzip":
                return web.Response(body=gzip.compress(b"x" * size), headers={"Content-Encoding": "gzip"})
            case "/redirect":
                return web.Response(status=302, headers={"Location": request.query.get("to", "/redirect")})
            case "/endless" | "/drip" | "/broken":
                return await self.stream(request)
        return web.Response(status=404)

    async def stream(self, request):
        response = web.StreamResponse()
        await response.prepare(request)
        while request.path != "/broken":
            await response.write(b"x" * (10_000 if request.path == "/endless" else 1))
            await asyncio.sleep(0.01)
        await response.write(b"x")
        request.transport.close()
        return response


@pytest.fixture
def start_site():
    loop, runners = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    async def start():
        site = Site()
        runners.append(web.ServerRunner(web.Server(site.answer, handler_cancellation=True)))
        await runners[-1].setup()
        await web.SockSite(runners[-1], site.socket).start()
        return site

    yield lambda: asyncio.run_coroutine_threadsafe(start(), loop).result()
    for runner in runners:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def site(start_site):
    return start_site()


def fetch(hosts, *urls, timeout=30):
    fetcher = ImageFetcher(hosts, MAX_BYTES, timeout)

    async def run():
        try:
            return [await fetcher.fetch(url, lambda size: asyncio.sleep(0)) for url in urls]
        finally:
            await fetcher.close()

    return asyncio.run(run())


def refused(hosts, url, cause, code=Code.INVALID, **options):
    with pytest.raises(ServiceError, match=cause) as refusal:
        fetch(hosts, url, **options)
    assert refusal.value.code == code
    return refusal.value.message


@pytest.mark.parametrize("path", ["/image", "/gzip"])
def test_an_allowed_host_up_to_the_size_limit(site, path):
    assert fetch([site.host], f"{site.url}{path}?size={MAX_BYTES}") == [b"x" * MAX_BYTES]


def test_no_host_is_allowed_by_default(site):
    refused([], f"{site.url}/image", "allow_hosts")
    assert not site.requests


def test_another_port_is_another_host(site, start_site):
    other = start_site()
    refused([site.host], f"{other.url}/image", "allow_hosts")
    refused([site.host], f"http://{site.host}@{other.host}/image", "allow_hosts")
    refused([site.host], f"{site.url}/redirect?to={other.url}/image", "redirect.*allow_hosts")
    refused([site.host], f"{site.url}/redirect?to=//{other.host}/image", "redirect.*allow_hosts")
    assert not other.requests


def test_redirects_are_followed_without_the_first_hosts_password(site, start_site):
    other = start_site()
    url = f"http://user:secret@{site.host}/redirect?to={other.url}/image"
    assert fetch([site.host, other.host], url, f"{site.url}/redirect?to=image") == [b"xxxxx"] * 2
    assert "Authorization" in site.requests[0].headers
    assert "Authorization" not in other.requests[0].headers


def test_a_signed_url_is_sent_as_written(site):
    signed = "/image?key=a%2Fb%3Ac%7E"
    fetch([site.host], site.url + signed, str(URL(f"{site.url}/redirect").with_query(to=signed)))
    assert [request.raw_path for request in site.requests[::2]] == [signed] * 2


def test_spaces_and_accents_in_a_url_are_escaped(site):
    fetch([site.host], f"{site.url}/image?name=café 1")
    assert site.requests[0].query["name"] == "café 1"


def test_a_redirect_loop(site):
    refused([site.host], f"{site.url}/redirect", "more than 5 times")


def test_paths_and_other_schemes_are_refused(site, tmp_path):
    path = tmp_path / "photo.jpg"
    path.write_bytes(b"private")
    for address in (str(path), path.as_uri(), f"ftp://{site.host}/image", f"//{site.host}/image", "http://["):
        refused([site.host], address, "not an http")
    assert not site.requests
    refused([site.host], f"{site.url}/redirect?to={path.as_uri()}", "redirect is not an http")


@pytest.mark.parametrize("path", [f"/image?size={MAX_BYTES + 1}", "/gzip?size=20000000", "/endless"])
def test_size_limit(site, path):
    refused([site.host], site.url + path, "100,000 bytes", Code.TOO_LARGE)


def test_time_limit_covers_a_body_that_keeps_coming(site):
    refused([site.host], f"{site.url}/drip", "in 0.2 s", timeout=0.2)


def test_failures_name_the_cause_and_not_the_url(site):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for url, cause in {
            f"{site.url}/missing": "status 404",
            f"{site.url}/broken": "broke off",
            f"https://{site.host}/image": "TLS",
            f"http://127.0.0.1:{deaf.getsockname()[1]}/image": "no connection",
        }.items():
            assert "secret" not in refused(["127.0.0.1"], f"{url}?token=secret", cause)


def test_no_cookie_is_kept(site):
    # By name, because aiohttp keeps none for a bare address anyway.
    fetch(["localhost"], *[f"http://localhost:{site.port}/image"] * 2)
    assert "Cookie" not in site.requests[1].headers


@pytest.mark.parametrize(
    ("entry", "url", "allowed"),
    [
        ("Example.test", "https://EXAMPLE.test./a", True),
        ("example.test", "http://example.test:8080/a", True),
        ("example.test", "http://a.example.test/", False),
        ("example.test", "http://example.test.other.test/", False),
        ("example.test:443", "https://example.test/", True),
        ("example.test:443", "http://example.test/", False),
        ("example.test:80", "http://example.test:81/", False),
        ("*.example.test", "http://a.b.example.test/", True),
        ("*.example.test", "http://example.test/", False),
        ("*.example.test", "http://badexample.test/", False),
        ("bücher.test", "http://xn--bcher-kva.test/", True),
        ("[::1]:8000", "http://[::1]:8000/", True),
    ],
)
def test_host_rules(entry, url, allowed):
    assert HostRule.parse(entry).allows(URL(url)) == allowed


@pytest.mark.parametrize(
    "entry", ["", "*", "https://example.test", "example.test/a", "a*.test", "a.test:99999"]
)
def test_a_malformed_entry_stops_start_up(entry):
    with pytest.raises(ServiceError, match="allow_hosts") as refusal:
        ImageFetcher([entry], MAX_BYTES, 1)
    assert refusal.value.code == Code.SETUP
