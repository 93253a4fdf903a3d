"""`--server-metrics`: samples a server's Prometheus page during a run. A missing page only gets a note."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from urllib.parse import parse_qs, urlsplit

from ..load import oneshot
from ..load.messages import Network
from ..plugin import Request, ServerMetric
from ..store.rows import ServerSampleRow

Key = tuple[str, tuple[tuple[str, str], ...]]  # a series: its Prometheus name and labels

_GPU_COUNT, _GPU_MEMORY = "DCGM_GPU_COUNT", "DCGM_FI_DEV_FB_USED"  # the count is evalkit's own series
_DCGM_SERIES = {  # each with the factor to watts, joules, bytes or a fraction
    "DCGM_FI_DEV_POWER_USAGE": (ServerMetric("gpu_power", "gauge"), 1.0),
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": (ServerMetric("gpu_energy", "counter"), 1e-3),
    _GPU_MEMORY: (ServerMetric("gpu_memory", "gauge"), 2.0**20),
    "DCGM_FI_DEV_GPU_UTIL": (ServerMetric("gpu_utilization", "share"), 1e-2),
    _GPU_COUNT: (ServerMetric("gpu_count", "gauge"), 1.0),
}
_DCGM_METRICS = {name: metric for name, (metric, _) in _DCGM_SERIES.items()}

_EVERY, _TIMEOUT = 1.0, 2.0
_FIRST_AFTER = 0.3  # so that a short run has a sample of its own


def _by_gpu(series: Mapping[Key, float], url: str) -> dict[Key, float]:
    """Return a page with each GPU once, though DCGM lists it for each MIG instance and each pod that shares it.

    A URL that ends in `#gpu=0,1` keeps only those GPUs.
    """
    chosen = [index for listed in parse_qs(urlsplit(url).fragment).get("gpu", ()) for index in listed.split(",")]
    devices: dict[Key, float] = {}
    for (name, pairs), value in series.items():
        labels = dict(pairs)
        if name not in _DCGM_SERIES:
            devices[name, pairs] = value
        elif not chosen or labels.get("gpu") in chosen:
            device = tuple((label, labels.get(label, "")) for label in ("Hostname", "gpu", "UUID"))
            instance = (("GPU_I_ID", labels.get("GPU_I_ID", "")),) if name == _GPU_MEMORY else ()
            devices[name, device + instance] = value * _DCGM_SERIES[name][1]
            devices[_GPU_COUNT, device] = 1.0
    return devices


def read_page(page: str, known: Mapping[str, ServerMetric]) -> dict[Key, float]:
    """Return the value of each known series on a Prometheus page."""
    from prometheus_client.parser import text_string_to_metric_families

    series = {}
    for line in page.splitlines():
        if line.startswith(tuple(known)):  # a whole page of histograms takes far longer to parse
            try:
                samples = [s for family in text_string_to_metric_families(line) for s in family.samples]
            except (ValueError, IndexError):
                continue
            for sample in samples:
                if sample.name in known and math.isfinite(sample.value):
                    series[sample.name, tuple(sorted(sample.labels.items()))] = float(sample.value)
    # A server may export one metric under its old name and its new, which must not be added up.
    present = {name for name, _ in series}
    preferred = {known[name]: name for name in reversed(list(known)) if name in present}.values()
    # With priority scheduling, SGLang's gauges give their total under an empty priority, beside its parts.
    totalled = {name for name, labels in series if ("priority", "") in labels and known[name].kind != "counter"}
    return {
        (name, labels): value
        for (name, labels), value in series.items()
        if name in preferred
        and not (name in totalled and dict(labels).get("priority"))
        and series.get((known[name].once_set or "", labels)) != 0
    }


class _Page:
    """The readings of one server's page, with each counter's increase since the first."""

    def __init__(self) -> None:
        self.values: dict[Key, float] = {}  # as of its latest answer
        self._last: dict[Key, float] | None = None
        self._risen: dict[Key, float] = {}

    def update(self, series: dict[Key, float], known: Mapping[str, ServerMetric]) -> None:
        last = series if self._last is None else self._last
        for key, value in series.items():
            if known[key[0]].kind == "counter":
                before = last.get(key, 0.0)
                increase = value - before if value >= before else value  # a counter that fell was reset by a restart
                self._risen[key] = self._risen.get(key, 0.0) + increase
        self._last, self.values = last | series, series | self._risen


class Scraper:
    """Samples the pages of one run: those of its servers, and those of NVIDIA's DCGM exporter."""

    def __init__(
        self,
        pages: Mapping[str, tuple[Network, Request]],
        known: Mapping[str, ServerMetric],
        note: Callable[[str], None],
    ) -> None:
        self._requests, self._pages = pages, {url: _Page() for url in pages}
        self._known, self._note = {**_DCGM_METRICS, **known}, note
        self._first = self._sample()  # before the connections are opened, since it may take a while

    @contextmanager
    def sampling(self, *consumers: Callable[[ServerSampleRow], None]) -> Iterator[None]:
        """Sample from a thread while the context lasts, and once more at its end."""
        stop = threading.Event()

        def run() -> None:
            samples, last, first_due = self._first, False, time.monotonic() + _FIRST_AFTER
            while True:
                for sample, consume in product(samples, consumers):
                    consume(sample)
                if last:
                    return
                last = stop.wait((first_due - time.monotonic()) % _EVERY)  # on a fixed beat, so each window has one
                samples = self._sample()

        thread = threading.Thread(target=run, name="evalkit-scraper", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
        thread.join()

    def _sample(self) -> list[ServerSampleRow]:
        """Read each metric, over all replicas."""
        answered: set[str] = set()  # a page that answers must not make the last reading of a silent one look new
        for url, (network, request) in self._requests.items():
            record, body = oneshot.fetch(network, url, request, connect_timeout=_TIMEOUT, total_timeout=_TIMEOUT)
            series = _by_gpu(read_page(body.decode(), self._known), url)
            if not record.failure:  # an empty page counts too: some series appear only with the first request
                self._pages[url].update(series, self._known)
                answered.update(name for name, _ in self._pages[url].values)
            if not series:
                status = record.http_status
                why = {None: "no reply", 200: "no metric that evalkit knows"}.get(status, f"status {status}")
                self._note(f"The metrics page at {urlsplit(url).hostname} gave {why}. The run goes on.")
        groups: dict[tuple[str, str], list[float]] = {}
        for page in self._pages.values():
            for (name, labels), value in page.values.items():
                if name in answered:
                    metric = self._known[name]
                    suffix = f"_{dict(labels).get(metric.by, 'other')[:40]}" if metric.by else ""
                    groups.setdefault((metric.name + suffix, metric.kind), []).append(value)
        now = time.time()
        return [
            ServerSampleRow(metric=name, kind=kind, time=now, value=sum(parts) / (len(parts) if kind == "share" else 1))
            for (name, kind), parts in groups.items()
        ]
