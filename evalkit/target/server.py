"""The server that is measured: how to reach it, how to start it, and what the probe has learnt about it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from ..config.settings import Settings
from ..config.target import DEFAULT_PORT
from ..errors import EvalkitError
from ..load import oneshot
from ..load.conversation import request_for
from ..load.messages import Network
from ..load.pool import run_module
from ..load.record import Record
from ..load.retries import past_rate_limit
from ..load.transports import Destination
from ..plugin import Api, Launch, Request, ServerMetric, Target, Turn
from ..redact import Redactor
from . import launch
from .scraper import read_page


def full_url(url: str, flag: str = "--url") -> str:
    """Return a URL with its scheme, or refuse one that is no HTTP address."""
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0:
            return url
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
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip(" []"), strict=False):
                return None
    if proxy.startswith("socks"):
        raise EvalkitError(
            "The proxy in the environment is a SOCKS proxy. Use an HTTP one, or add the host to NO_PROXY."
        )
    return proxy if "://" in proxy else f"http://{proxy}"


def _network_for(settings: Settings, urls: tuple[str, ...], is_direct: bool) -> Network:
    proxies = {} if is_direct else {url: proxy for url in urls if (proxy := _proxy_for(url))}
    if settings.transport == "direct" and proxies:
        raise EvalkitError("--transport direct cannot use a proxy. Leave it out, or add the host to NO_PROXY.")
    network = Network(
        urls,
        settings.transport or ("aiohttp" if proxies else "direct"),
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
        Destination(network, url)  # reads the certificates, or says why not
    return network


class Traffic(NamedTuple):
    """What will be sent, as far as the target must know."""

    model_mix: Sequence[str] = ()
    token_ids: bool = False
    synthetic: bool = False  # its prompts have set lengths
    holds_output_lengths: bool = False
    is_sent: bool = True  # and not only predicted


_PLAIN = Traffic()


class TargetServer:
    """The server that a run measures: a URL with its replicas or, if `server` is set, one that evalkit starts."""

    def __init__(
        self, settings: Settings, api: Api, key: str | None, traffic: Traffic = _PLAIN, key_cure: str | None = None
    ) -> None:
        """`key_cure` says what to do if the server refuses the key, where that is not to give --api-key."""
        self.settings, self.api, self.key, self.traffic = settings, api, key, traffic
        variable = f" or {api.key_variable}" if api.key_variable else ""
        self.key_cure = key_cure or f"{'Check' if key else 'Give'} --api-key{variable}."
        self.flag_prefix = "--"  # of the flags that give its URL and its model
        model_mix = traffic.model_mix
        if api.starts_server and settings.url:
            raise EvalkitError(f"--api {settings.api} starts its own server. Leave out --url, or choose another --api.")
        port, self.server = settings.port or DEFAULT_PORT, None
        unspecified = not (settings.url or settings.model or model_mix)
        if api.starts_server or (unspecified and not settings.wait and not launch.is_listening(port)):
            if settings.port and launch.is_listening(port):
                raise EvalkitError(f"Port {port} is taken. Choose another --port, or leave it out.")
            new_port = settings.port or launch.free_port()
            if server := api.server(Launch(settings.model, new_port, settings.data_source, settings.trust_remote_code)):
                port, self.server = new_port, server
        if self.server and settings.ray:
            raise EvalkitError("Workers on --ray cannot reach a server on this machine's loopback. Give a --url.")
        self.demonstration = self.server is not None and unspecified
        urls = tuple(map(full_url, settings.url)) or (f"http://127.0.0.1:{port}",)
        self.network = _network_for(settings, urls, is_direct=self.server is not None or not traffic.is_sent)
        self.model = self.server.model if self.server else settings.model or next(iter(model_mix), None)
        self.context_length: int | None = None
        self.version: str | None = None
        self.engine = self.server.engine if self.server else None
        self.adapted: dict[str, str | None] = {}  # fields that the server refuses, each with the name sent instead
        self.aliases: dict[str, str] = {}  # the names that its replies give to models that were asked for by another
        self.probe_ids: list[str] = []  # of the probes' replies
        # A score must be the weights' own. A load test leaves the server as its users have it.
        self.neutral_penalties = settings.run_kind == "eval"
        self.metrics_pages = self._metrics_pages()

    @contextmanager
    def running(self, note: Callable[[str], None]) -> Iterator[None]:
        """Keep the server running while the context lasts, if it is one that evalkit starts."""
        if (server := self.server) is None:
            yield
            return
        whose = "evalkit's own demo server, not yours (give --url for that)" if self.demonstration else "a local server"
        note(f"Measuring {whose}. Starting it with {server.model}, which is downloaded if need be.")
        _, environment = run_module("evalkit")  # with the same import path as this process
        process = launch.Process(server.command, environment, server.health_path, f"The server for {server.model}")
        try:
            with process.started(self.network, self.settings.wait):
                yield
        except launch.NotStartedError as error:
            tail = "\n".join(process.log.splitlines()[-12:])
            raise EvalkitError(f"{error} Its log ends:\n{tail}") from None

    def api_target(self, replica: int = 0) -> Target:
        """Return what an API plugin is told of a replica."""
        path = urlsplit(self.network.urls[replica]).path.rstrip("/")
        traffic, refused = self.traffic, tuple(self.adapted)
        seed, forced = self.settings.seed, self._forces_length()
        neutral = self.neutral_penalties and not self.settings.no_test_connection  # only the probe can tell
        return Target(path, self.model or "", self.key, seed, traffic.token_ids, forced, refused, neutral)

    def request_for(self, turn: Turn) -> Request:
        """Return a turn's request to the first replica."""
        return request_for(self.api, turn, self.api_target())

    def send(self, turn: Turn) -> Record:
        """Send one turn to the first replica, outside any run, and wait for its record."""
        return oneshot.send(self.api, self.network, self.network.urls[0], self.request_for(turn))

    def try_out(self, turn: Turn) -> Record:
        """Send one turn to learn what the server can do. A limit on the rate is waited out, as it tells nothing."""
        return past_rate_limit(lambda: self.send(turn))

    def _forces_length(self) -> bool:
        """Return whether replies should run to their cap. Where a model stops after random words means nothing."""
        asked, settings = self.api.changed(), self.settings
        if asked.get("ignore_eos") is False:
            return False
        if self.traffic.holds_output_lengths or self.server:
            return self.traffic.holds_output_lengths or self.traffic.synthetic
        is_taken = not (settings.no_test_connection or "ignore_eos" in self.adapted)  # only the probe can tell
        must_end = settings.tools or "response_format" in asked.get("extra_args", {})  # a call or a JSON value
        return self.traffic.synthetic and is_taken and not must_end

    def for_class(self, settings: Settings, api: Api, traffic: Traffic) -> "TargetServer":
        """Return the same server as one class of traffic reaches it. The copy shares `adapted` with the original."""
        view = copy(self)
        view.settings, view.api, view.traffic = settings, api, traffic
        view.model = settings.model if settings.model != self.settings.model else self.model
        view.model = view.model or next(iter(traffic.model_mix), None)
        view.network = msgspec.structs.replace(self.network, headers=settings.headers)
        return view

    def shown_urls(self, redactor: Redactor) -> str:
        return " ".join(map(redactor.url, self.network.urls))

    def _metrics_pages(self) -> dict[str, tuple[Network, Request]]:
        """Return how to ask for each metrics page. Credentials go only to a server that they were given for."""
        settings, pages = self.settings, {}
        servers = {urlsplit(url)[:2]: replica for replica, url in enumerate(self.network.urls)}
        urls = [full_url(word, "--server-metrics") for word in settings.server_metrics if word != "auto"]
        if "auto" in settings.server_metrics:
            urls += [f"{scheme}://{authority}/metrics" for scheme, authority in servers]
        for url in urls:
            replica = servers.get(urlsplit(url)[:2])
            listing = None if replica is None else self.api.list_models(self.api_target(replica))
            network = _network_for(settings, (url,), is_direct=self.server is not None and replica is not None)
            page = Request(urlsplit(url).path or "/metrics", b"", listing.headers if listing else {}, "GET")
            pages[url] = (msgspec.structs.replace(network, headers={}) if replica is None else network, page)
        return pages

    def peak_gpu_memory(self) -> int | None:
        """Return the most GPU memory that the server has used, if evalkit started it."""
        if not (self.server and self.server.memory_gauge):
            return None
        page = oneshot.fetch(self.network, self.network.urls[0], Request("/metrics", method="GET"), total_timeout=2)[1]
        series = read_page(page.decode(), {self.server.memory_gauge: ServerMetric("memory", "gauge")})
        return round(sum(series.values())) if series else None
