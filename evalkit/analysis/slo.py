"""SLOs, as `--slo` gives them, and how many requests it takes to be sure of one."""

import math
import re
from dataclasses import dataclass

from ..errors import EvalkitError, suggest
from ..plugin.options import seconds
from .metrics import METRICS

_WITH_SLO = [metric.name for metric in METRICS.values() if metric.has_slo]
_OTHER_NAMES = {"itl": "max_itl", "itl_max": "max_itl", "max_gap": "max_itl", "longest_gap": "max_itl"}


@dataclass(frozen=True)
class Slo:
    """A limit in seconds on a metric: for each request, or on one of the run's statistics."""

    metric: str
    limit: float
    statistic: str | None = None  # mean or a percentile of the run; None is a limit for each request

    @classmethod
    def parse(cls, text: str) -> "Slo":
        """Read an SLO such as `ttft<=300ms` or `itl.p99<=50ms`."""
        match = re.fullmatch(r"\s*([\w.-]+)\s*<=?\s*([\d.]+)\s*(\w*)\s*", text)
        if not match:
            raise EvalkitError(f'An SLO is METRIC<=TIME, in quotes in a shell, such as "ttft<=300ms", not {text!r}.')
        metric, _, statistic = match[1].lower().replace("-", "_").partition(".")
        if statistic and not re.fullmatch(r"mean|p[1-9]\d?", statistic):
            raise EvalkitError(f"The SLO {text!r}: after the dot comes mean, or a percentile such as p99.")
        pooled = bool(statistic) and metric == "itl"
        metric = metric if pooled else _OTHER_NAMES.get(metric, metric)
        if turned := re.fullmatch(r"(p\d\d?|mean)_(\w+)|(\w+)_(p\d\d?|mean)", metric):
            raise EvalkitError(
                f"The SLO {text!r}: write {turned[2] or turned[3]}.{turned[1] or turned[4]}, with a dot."
            )
        if metric not in _WITH_SLO and not pooled:
            raise EvalkitError(f"The SLO {text!r}: the metrics are {', '.join(_WITH_SLO)}.{suggest(metric, _WITH_SLO)}")
        try:
            limit = seconds(match[2] + match[3]) if match[3] else 0.0
        except ValueError:
            limit = 0.0
        if limit <= 0:
            raise EvalkitError(f'The SLO {text!r} needs a time above zero with its unit, such as "300ms" or "2s".')
        return cls(metric, limit, statistic or None)

    @property
    def percentile(self) -> int | None:
        """The percentile that it limits, such as 99, if it limits one."""
        return int(self.statistic[1:]) if self.statistic and self.statistic != "mean" else None

    def __str__(self) -> str:
        name = f"{self.metric}.{self.statistic}" if self.statistic else self.metric
        return f"{name}<={self.limit:g}s" if self.limit >= 1 else f"{name}<={self.limit * 1e3:g}ms"


def allowed_misses(total: int, required: float) -> int:
    """Return how many of `total` requests may miss while the `required` fraction is still met."""
    return math.floor(total * (1 - required) + 1e-9)


def confidence(total: int, misses: int, required: float) -> float:
    """Return the chance that a server which only just attains `required` would miss more of these independent tries."""
    if required >= 1 or misses >= total:
        return 0.0
    miss, hit, whole = math.log1p(-required), math.log(required), math.lgamma(total + 1)
    terms = (
        whole - math.lgamma(k + 1) - math.lgamma(total - k + 1) + k * miss + (total - k) * hit
        for k in range(misses + 1)
    )
    return max(0.0, 1 - sum(map(math.exp, terms)))


def requests_to_confirm(required: float) -> int:
    """Return how many requests give 95% confidence if none misses: about 300 for 99%."""
    return 300 if required >= 1 else max(20, 10 * math.ceil(math.log(0.05) / math.log(required) / 10))
