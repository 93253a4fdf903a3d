"""Builds a `Network` from URLs, the network options and the environment's proxies."""

import os
import sys
from urllib.parse import urlsplit

from ..config.settings import Settings
from ..errors import EvalkitError
from ..load.messages import Network
from ..load.transports import Endpoint


def full_url(url: str, flag: str = "--url") -> str:
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0:
            return url
    except ValueError:
        pass
    raise EvalkitError(f"{flag} takes an address such as http://127.0.0.1:8000/v1, with IPv6 hosts in brackets.")


def _proxy_for(url: str) -> str | None:
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    import urllib.request
    from ipaddress import ip_address, ip_network

    parts, proxies = urlsplit(url), urllib.request.getproxies_environment()
    host, proxy = parts.hostname or "", proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(f"{host}:{parts.port or (443 if parts.scheme == 'https' else 80)}"):
        return None
    for entry in proxies.get("no", "").split(","):  # the standard library knows no address ranges
        try:
            if ip_address(host) in ip_network(entry.strip(" []"), strict=False):
                return None
        except ValueError:
            continue
    if proxy.startswith("socks"):
        raise EvalkitError(
            "The proxy in the environment is a SOCKS proxy. Use an HTTP one, or add the host to NO_PROXY."
        )
    return proxy if "://" in proxy else f"http://{proxy}"


def network_for(settings: Settings, urls: tuple[str, ...], own: bool) -> Network:
    proxies = {} if own else {url: proxy for url in urls if (proxy := _proxy_for(url))}
    can_be_direct = sys.platform == "linux" and not proxies
    if settings.transport == "direct" and not can_be_direct:
        raise EvalkitError("--transport direct needs Linux and no proxy. Leave it out, or add the host to NO_PROXY.")
    network = Network(
        urls,
        settings.transport or ("direct" if can_be_direct else "aiohttp"),
        settings.headers,
        proxies,
        connect_timeout=settings.connect_timeout or 30,
        read_timeout=settings.read_timeout,
        total_timeout=settings.total_timeout,
        ca_cert=settings.ca_cert,
        client_cert=settings.client_cert,
        client_key=settings.client_key,
        insecure=settings.insecure,
    )
    for url in urls:
        Endpoint(network, url)  # reads the certificates, or says why not
    return network
