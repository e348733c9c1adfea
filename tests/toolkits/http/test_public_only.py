"""The resolver and the transport are both injected, so nothing here opens a socket."""

import socket
import ssl
from collections import defaultdict

import anyio
import httpcore
import httpx
import pytest

from roma_engine import ToolError
from roma_toolkits.web import toolkit as web

PUBLIC, PUBLIC_6 = "11.22.33.44", "2a00:1::1"


class Network(httpx.AsyncBaseTransport):
    def __init__(self):
        self.names = defaultdict(list)
        self.lookups, self.requests, self.redirects, self.down = [], [], {}, set()

    async def resolve(self, host, *_, **__):
        self.lookups.append(host)
        if not self.names[host]:
            raise socket.gaierror
        return [(0, 0, 0, "", (address, 0)) for address in self.names[host].pop(0)]

    async def handle_async_request(self, request):
        self.requests.append(request)
        if request.url.host in self.down:
            raise httpx.ConnectError("no route")
        if location := self.redirects.get(request.url.path):
            return httpx.Response(302, headers={"Location": location, "Set-Cookie": "seen=1"})
        return httpx.Response(200, stream=httpx.ByteStream(b"Hello"))


@pytest.fixture
def network(monkeypatch):
    network = Network()
    monkeypatch.setattr(anyio, "getaddrinfo", network.resolve)
    monkeypatch.setattr(httpx, "AsyncHTTPTransport", lambda **_: network)
    return network


@pytest.fixture
def fetch(start, network):
    use = start(web)
    return lambda url: use("fetch", url=url)


FOURS = "127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.0.7 100.64.0.1 192.0.0.9 198.18.0.1"
SIXES = "::1 :: fe80::1 fc00::1 fd12::1 fec0::1 ff0e::1 2001::1 2001:db8::1 64:ff9b:1::1"
WRAPPED = "::ffff:127.0.0.1 ::ffff:a00:1 ::127.0.0.1 ::ffff:0:a00:1 64:ff9b::a00:1 2002:7f00:1::"
PRIVATE = f"{FOURS} 224.0.0.1 255.255.255.255 {SIXES} {WRAPPED}".split()


@pytest.mark.parametrize("address", PRIVATE)
async def test_a_private_address_is_refused_in_the_url_in_dns_and_after_a_redirect(fetch, network, address):
    literal = f"http://[{address}]/" if ":" in address else f"http://{address}/"
    network.names["inside.test"] = [[PUBLIC, address]]
    network.redirects["/out"] = literal
    for url in (literal, "http://inside.test/", f"http://{PUBLIC}/out"):
        with pytest.raises(ToolError, match="allow_private = true"):
            await fetch(url)
    assert [request.url.host for request in network.requests] == [PUBLIC]


@pytest.mark.parametrize(
    "host",
    [
        *("2130706433", "0x7f000001", "0X7F.1", "017700000001", "0177.0.0.1", "127.1", "0", "127.0.0.1."),
        *("127。0。0。1", "１２７.０.０.１", "%31%32%37.0.0.1", "[fe80::1%25eth0]", "[0:0:0:0:0:FFFF:7F00:1]"),
        *("LOCALHOST", "localhost.", f"{PUBLIC}@127.0.0.1", f"127.0.0.1#@{PUBLIC}", f"127.0.0.1\\@{PUBLIC}"),
    ],
)
async def test_odd_spellings_reach_nothing(fetch, network, host):
    network.names.update({"localhost": [["127.0.0.1"]], "localhost.": [["::1"]]})
    with pytest.raises(ToolError, match=r"private|not a valid URL|Cannot find the host|no user name"):
        await fetch(f"http://{host}/")
    assert not network.requests


@pytest.mark.parametrize("address", [PUBLIC, PUBLIC_6, "64:ff9b::b16:212c"])
async def test_the_checked_address_is_the_one_connected_to(fetch, network, address):
    network.names["xn--bcher-kva.test"] = [[address], ["127.0.0.1"]]
    result = await fetch("bücher.test:8443/a?b=c")
    (request,) = network.requests
    assert (request.url.scheme, request.url.host, request.url.port) == ("https", address, 8443)
    assert request.url.raw_path == b"/a?b=c"
    assert request.headers["host"] == "xn--bcher-kva.test:8443"
    assert request.extensions["sni_hostname"] == "xn--bcher-kva.test"
    assert len(network.lookups) == 1
    assert result.sources[0].uri == "https://xn--bcher-kva.test:8443/a?b=c"


async def test_each_hop_dials_the_checked_address_and_verifies_its_own_name(start, monkeypatch):
    """The real connection pool, over streams that are only buffers."""
    dialled, verified = [], []
    replies = [b"302 Found\r\nLocation: https://two.test/", b"200 OK"]

    class Stream(httpcore.AsyncMockStream):
        async def start_tls(self, ssl_context, server_hostname, timeout):
            verified.append((server_hostname, ssl_context.check_hostname, ssl_context.verify_mode))
            return self

    async def connect(_, host, port, **__):
        dialled.append((host, port))
        return Stream([b"HTTP/1.1 " + replies.pop(0) + b"\r\nContent-Length: 5\r\n\r\nHello"])

    network = Network()
    network.names.update({"one.test": [[PUBLIC]], "two.test": [[PUBLIC]]})
    monkeypatch.setattr(anyio, "getaddrinfo", network.resolve)
    monkeypatch.setattr(httpcore.AnyIOBackend, "connect_tcp", connect)
    assert "Hello" in (await start(web)("fetch", url="https://one.test/")).text
    assert dialled == [(PUBLIC, 443)] * 2
    assert verified == [(name, True, ssl.CERT_REQUIRED) for name in ("one.test", "two.test")]


async def test_a_name_that_rebinds_between_redirects_is_refused(fetch, network):
    network.names["site.test"] = [[PUBLIC], ["10.0.0.1"]]
    network.redirects["/a"] = "/b"
    with pytest.raises(ToolError, match="private"):
        await fetch("http://site.test/a")
    assert len(network.requests) == 1


async def test_cookies_follow_the_name_and_not_the_address(fetch, network):
    network.names.update({"one.test": [[PUBLIC]] * 2, "two.test": [[PUBLIC]]})
    network.redirects.update({"/a": "/b", "/b": "http://two.test/c"})
    await fetch("http://one.test/a")
    seen = [(request.headers["host"], request.headers.get("cookie")) for request in network.requests]
    assert seen == [("one.test", None), ("one.test", "seen=1"), ("two.test", None)]


async def test_the_other_family_is_tried_when_one_has_no_route(fetch, network):
    fours = [f"11.22.33.{n}" for n in range(1, 9)]
    network.names["site.test"], network.down = [[*fours, PUBLIC_6]], set(fours)
    assert "Hello" in (await fetch("http://site.test/")).text


async def test_a_proxy_variable_does_not_route_around_the_guard(fetch, network, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.test:3128")
    await fetch(f"http://{PUBLIC}/")
    assert len(network.requests) == 1


@pytest.mark.parametrize(
    "url", ["file:///notes.txt", "ftp://site.test/", "data:text/plain,x", "http://site.test:99999"]
)
async def test_other_schemes_are_refused_after_a_redirect_too(fetch, network, url):
    network.redirects["/out"] = url
    for first in (url, f"http://{PUBLIC}/out"):
        with pytest.raises(ToolError, match=r"only http and https|not a valid URL"):
            await fetch(first)
    assert len(network.requests) == 1
