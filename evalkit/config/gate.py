"""The options of a gate, which `compare` and `ab` share."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..analysis.comparison.changes import NEGLIGIBLE_DROP
from ..plugin.options import Options, fraction, option

_gate = partial(option, group="gate")


class Criteria(NamedTuple):
    threshold: float = 0.05
    metrics: Sequence[str] = ()
    strict: bool = True
    max_drop: float = NEGLIGIBLE_DROP


class ThresholdSettings(Options):
    threshold: float = _gate(
        0.05,
        "The smallest change that matters, such as 5% or 0.05.",
        metavar="FRACTION",
        parse=fraction,
        minimum=0,
        maximum=100,
    )
    metric: tuple[str, ...] = _gate(
        (),
        "The metrics to judge, such as ttft.p99. Default: the median ttft, tpot and latency, the tails of ttft and "
        "itl, throughput.output_tokens and failure_share; for evals, accuracy.score.",
        metavar="NAME",
    )

    def criteria(self, given: Mapping[str, Any]) -> Criteria:
        """`given` are the options as they were written. A bare 5 is meant as a percentage."""
        is_bare = self.threshold >= 1 and "%" not in str(given["threshold"])
        metrics = [name for word in self.metric for name in word.split(",")]
        return Criteria(self.threshold / 100 if is_bare else self.threshold, metrics)


class GateSettings(ThresholdSettings):
    strict: bool | None = _gate(
        None, "Exit with status 1 unless the verdict is a pass, as by default. --no-strict lets inconclusive through."
    )
    max_drop: float = _gate(
        NEGLIGIBLE_DROP * 100,
        "The largest drop in an eval's score that passes, in points out of 100.",
        metavar="POINTS",
        parse=lambda text: float(text.removesuffix("%")),
        minimum=0,
        maximum=100,
    )
    fail_on_regression: bool = _gate(False, "Exit with status 1 only if a gated metric is shown to be worse.")
    markdown: bool = _gate(False, "Print Markdown, as for a pull request.")

    def criteria(self, given: Mapping[str, Any]) -> Criteria:
        strict = not self.fail_on_regression if self.strict is None else self.strict
        return super().criteria(given)._replace(strict=strict, max_drop=self.max_drop / 100)
