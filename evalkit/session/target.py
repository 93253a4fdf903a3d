"""Where an invocation's requests go: the servers, the way to them, and what the probe has learnt of them."""

import os
import sys
from urllib.parse import urlsplit

import msgspec

from ..config import Config
from ..errors import EvalkitError
from ..load import oneshot
from ..load.messages import Network
from ..load.transports import Endpoint
from ..plugin import Launch, Request, ServerMetric, Target
from ..settings import DEFAULT_PORT, Settings
from . import own_server
from .scraper import read_page


def _full_url(url: str, flag: str = "--url") -> str:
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


def _network(settings: Settings, urls: tuple[str, ...], own: bool) -> Network:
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


class Destination:
    """The servers of an invocation. `server` is set if evalkit is to start one."""

    def __init__(self, config: Config) -> None:
        settings, api = config.settings, config.api
        self._config = config
        if api.starts_server and settings.url:
            raise EvalkitError(f"--api {settings.api} starts its own server. Leave out --url, or choose another --api.")
        port, self.server = settings.port or DEFAULT_PORT, None
        nothing_said = not (settings.url or settings.model or settings.model_mix)
        if api.starts_server or (nothing_said and not settings.wait and not own_server.is_listening(port)):
            if settings.port and own_server.is_listening(port):
                raise EvalkitError(f"Port {port} is taken. Choose another --port, or leave it out.")
            own_port = settings.port or own_server.free_port()
            if server := api.server(Launch(settings.model, own_port, settings.data_source, settings.trust_remote_code)):
                port, self.server = own_port, server
        if self.server and settings.ray:
            raise EvalkitError("Workers on --ray cannot reach a server on this machine's loopback. Give a --url.")
        self.demonstration = self.server is not None and nothing_said
        urls = tuple(map(_full_url, settings.url)) or (f"http://127.0.0.1:{port}",)
        self.network = _network(settings, urls, own=self.server is not None)
        self.model = self.server.model if self.server else settings.model or next(iter(settings.model_weights), None)
        self.context_length: int | None = None
        self.adapted: dict[str, str | None] = {}  # fields that the server refuses, each with the name sent instead
        self.metrics_pages = self._metrics_pages()

    def target(self, replica: int = 0) -> Target:
        config = self._config
        path = urlsplit(self.network.urls[replica]).path.rstrip("/")
        forced = self.server is not None and config.dataset.synthetic
        seed, token_ids = config.settings.seed, config.settings.tokenize_prompt
        return Target(path, self.model or "", config.key, seed, token_ids, forced, tuple(self.adapted))

    def _metrics_pages(self) -> dict[str, tuple[Network, Request]]:
        """Credentials go only to a page on one of the servers that they were given for."""
        settings, pages = self._config.settings, {}
        servers = {urlsplit(url)[:2]: replica for replica, url in enumerate(self.network.urls)}
        if settings.server_metrics == "auto":
            urls = [f"{scheme}://{authority}/metrics" for scheme, authority in servers]
        else:
            urls = [_full_url(settings.server_metrics, "--server-metrics")] if settings.server_metrics else []
        for url in urls:
            replica = servers.get(urlsplit(url)[:2])
            listing = None if replica is None else self._config.api.list_models(self.target(replica))
            network = _network(settings, (url,), own=self.server is not None and replica is not None)
            page = Request(urlsplit(url).path or "/metrics", b"", listing.headers if listing else {}, "GET", "whole")
            pages[url] = (msgspec.structs.replace(network, headers={}) if replica is None else network, page)
        return pages

    def peak_gpu_memory(self) -> int | None:
        """Of the server that evalkit started, since it started."""
        if not (self.server and self.server.memory_gauge):
            return None
        network = msgspec.structs.replace(self.network, total_timeout=2)
        page = oneshot.fetch(network, network.urls[0], Request("/metrics", method="GET", framing="whole"))[1]
        series = read_page(page.decode(), {self.server.memory_gauge: ServerMetric("memory", "gauge")})
        return round(sum(series.values())) if series else None
