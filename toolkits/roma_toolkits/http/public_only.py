"""A transport that connects only to public addresses. It imports httpx, so it is imported late."""

import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from itertools import chain, zip_longest

import anyio
import httpx

from roma_engine import ToolError

MAX_ADDRESSES = 4  # Of one host, tried in turn.

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Some Python versions call these global. The single address is Azure's host agent.
_SPECIAL = [ip_network(text) for text in ("192.0.0.0/24", "168.63.129.16/32", "2001::/23", "3fff::/20")]


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """An IPv6 address that wraps an IPv4 address is judged by the one inside."""
    if isinstance(address, IPv6Address):
        inner = _wrapped_ipv4(address)
        if inner is not None:
            return is_public(inner)
        if address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in network for network in _SPECIAL)


def _wrapped_ipv4(address: IPv6Address) -> IPv4Address | None:
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour


class Guard(httpx.AsyncBaseTransport):
    """Resolves each request's host once and connects to the address it checked, so DNS cannot change its answer."""

    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        self._transport = transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        host = request.url.raw_host.decode("ascii")
        addresses = await _resolve(host)
        if not all(map(is_public, addresses)):
            raise ToolError(
                f"{host} is a private, loopback or link-local address, or resolves to one, so fetch refuses it. "
                "The operator can set allow_private = true under [tools.web] in roma.toml."
            )
        *others, last = addresses[:MAX_ADDRESSES]
        for address in others:
            with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await self._send(request, host, address)
        return await self._send(request, host, last)

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _send(self, request: httpx.Request, host: str, address: IPv4Address | IPv6Address) -> httpx.Response:
        # The Host header and the name that the certificate must bear stay those of the URL.
        pinned = httpx.Request(
            request.method,
            request.url.copy_with(host=str(address)),
            headers=request.headers,
            extensions={**request.extensions, "sni_hostname": host.rstrip(".")},
        )
        return await self._transport.handle_async_request(pinned)


async def _resolve(host: str) -> list[IPv4Address | IPv6Address]:
    with suppress(ValueError):
        return [ip_address(host)]
    with suppress(OSError):
        return [IPv4Address(socket.inet_aton(host.rstrip(".")))]  # Old spellings, such as 0x7f.1 and 2130706433.
    try:
        found = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        found = []
    if not found:
        raise ToolError(f"Cannot find the host {host}. Check the spelling of the URL.")
    addresses = dict.fromkeys(ip_address(socket_address[0]) for *_, socket_address in found)
    # IPv4 and IPv6 alternate, since a machine may have a route for only one of them.
    ipv4 = [address for address in addresses if address.version == 4]
    ipv6 = [address for address in addresses if address.version == 6]
    alternating = chain.from_iterable(zip_longest(ipv4, ipv6))
    return [address for address in alternating if address is not None]
