"""NVIDIA's DCGM exporter, whose page may be scraped along with any server's."""

from collections.abc import Mapping
from urllib.parse import parse_qs, urlsplit

from ..plugin import ServerMetric

Key = tuple[str, tuple[tuple[str, str], ...]]  # a series: its Prometheus name and labels

_COUNT, _MEMORY = "DCGM_GPU_COUNT", "DCGM_FI_DEV_FB_USED"  # the count is evalkit's own series
_SERIES = {  # each with the factor to watts, joules, bytes or a fraction
    "DCGM_FI_DEV_POWER_USAGE": (ServerMetric("gpu_power", "gauge"), 1.0),
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": (ServerMetric("gpu_energy", "counter"), 1e-3),
    _MEMORY: (ServerMetric("gpu_memory", "gauge"), 2.0**20),
    "DCGM_FI_DEV_GPU_UTIL": (ServerMetric("gpu_utilization", "share"), 1e-2),
    _COUNT: (ServerMetric("gpu_count", "gauge"), 1.0),
}
METRICS = {name: metric for name, (metric, _) in _SERIES.items()}


def by_gpu(series: Mapping[Key, float], url: str) -> dict[Key, float]:
    """The page with each GPU once, though it is listed for each of its MIG instances and each pod that shares it.

    A URL that ends in `#gpu=0,1` keeps only those GPUs.
    """
    chosen = [index for listed in parse_qs(urlsplit(url).fragment).get("gpu", ()) for index in listed.split(",")]
    found: dict[Key, float] = {}
    for (name, pairs), value in series.items():
        labels = dict(pairs)
        if name not in _SERIES:
            found[name, pairs] = value
        elif not chosen or labels.get("gpu") in chosen:
            device = tuple((label, labels.get(label, "")) for label in ("Hostname", "gpu", "UUID"))
            instance = (("GPU_I_ID", labels.get("GPU_I_ID", "")),) if name == _MEMORY else ()
            found[name, device + instance] = value * _SERIES[name][1]
            found[_COUNT, device] = 1.0
    return found
