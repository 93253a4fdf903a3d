"""Is the difference between two sets of runs real?

The runs are paired by load. The gated metrics' intervals hold together, by Bonferroni's correction.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ...errors import EvalkitError, suggest
from ...store.rows import prompt_of, question_of, same_setting
from ..accuracy import Scores
from ..grouping import grouped
from ..load_names import id_list
from ..paired_scores import paired
from ..run import PERCENTILES, SUMMARIZED, Run
from ..run_data import RunData
from . import Comparison, Criteria, LoadChanges, gate
from .estimates import Estimator, scored
from .gate import FAILURES, SCORES, score_name
from .judgement import concluded
from .sides import AMOUNTS

GATED = ("ttft.p50", "tpot.p50", "latency.p50", "throughput.output_tokens", FAILURES)
_GATED_WITHOUT_OUTPUT = ("latency.p50", "throughput.requests", FAILURES)
_SHOWN = (
    *("ttft.p50", "ttft.p90", "ttft.p99", "tpot.p50", "tpot.p90", "tpot.p99", "itl.p50", "itl.p99"),
    *("latency.p50", "latency.p90", "latency.p99", "throughput.requests", "throughput.output_tokens", FAILURES),
)
_STATS = ("mean", *(f"p{percentile}" for percentile in PERCENTILES))
KNOWN = (
    *(f"{metric.name}.{stat}" for metric in SUMMARIZED if metric.better for stat in _STATS),
    *(f"throughput.{name}" for name in AMOUNTS),
    FAILURES,
    *SCORES,
)
_LIKE_CHUNKS = 1.25  # the factor between their tokens
_FALSE_ALARMS = 0.05  # for all the gated metrics together


class _Pair(NamedTuple):
    """The two sides at one load."""

    baseline: list[RunData]
    candidate: list[RunData]

    @property
    def every(self) -> list[RunData]:
        return self.baseline + self.candidate

    @property
    def scores(self) -> list[Scores]:
        return [[row for stored in side for row in stored.scores] for side in self]


def _scored_questions(scores: Scores) -> set[str]:
    return {question_of(row.sample_id) for row in scores if not row.unscored}


def _scoring_doubts(sides: Sequence[Scores]) -> Iterator[str]:
    """Yield each way in which two sides were not scored alike."""
    one, other = ({row.sample_id: row for row in side} for side in sides)
    both, (before, after) = one.keys() & other.keys(), map(_scored_questions, sides)
    if alone := len(before ^ after):
        yield f"The scores are those of the {len(before & after):,} samples on both sides; {alone:,} are on one only."
    cure = "so a change may not be the server's. --rescore makes them alike"
    if any(one[key].scorer != other[key].scorer for key in both):
        scorers = (" and ".join(sorted({row.scorer for row in side})).replace("/", " version ") for side in sides)
        yield f"The scorers differ ({' against '.join(scorers)}), {cure}."
    if any(one[key].judge != other[key].judge for key in both):
        yield f"The judges differ ({' against '.join(side[0].judge or 'none' for side in sides)}), {cure}."
    if any(len({one[key].reference, other[key].reference} - {None}) > 1 for key in both):
        yield f"The references differ, {cure}."


def _by_load(runs: Sequence[RunData], by_lengths: bool, by_task: bool) -> dict[tuple[Any, ...], list[RunData]]:
    """Group the runs by load. Where a search tried a load twice, the later step stands for it."""
    groups: dict[tuple[Any, ...], list[RunData]] = {}
    for stored in runs:
        run = stored.run
        key = (
            run.dataset if by_task else None,
            run.concurrency,
            run.rate,
            run.rate and run.rate_unit,
            run.rate_stages,
            None if run.rate else run.speed or 1.0,
            *((run.input_tokens, run.output_tokens) if by_lengths else ()),
        )
        earlier = groups.get(key, [])
        kept = [one for one in earlier if one.run.step == run.step or one.run.invocation_id != run.invocation_id]
        groups[key] = [*kept, stored]
    return groups


def _unlike(pairs: Sequence[_Pair], evals: bool) -> Iterator[str]:
    """Yield each way in which the candidate was asked something else than the baseline, or less."""
    for pair in pairs:
        (before, after), rows = pair, pair.scores
        asked = [{prompt_of(row.sample_id) for row in side} for side in rows]
        if missing := len(asked[0] - asked[1]):
            alike = "text, tokenizer and --window" if before[-1].run.perplexity else "data"
            yield f"The candidate was not asked {missing:,} of the baseline's samples. Give both the same {alike}."
        elif unscored := len(_scored_questions(rows[0]) - _scored_questions(rows[1])):
            cure = "--rescore with --judge-url" if rows[1][0].judge else "--resume it"
            yield f"The candidate has no verdict on {unscored:,} of the baseline's samples. {cure}."
        if not evals and not before[-1].same_workload(after[0]):
            unlike = _unlike_workloads(before[-1].run, after[0].run)
            yield f"{unlike}. Run both with the same options; `evalkit show RUN --config` gives them."


def _unlike_workloads(one: Run, other: Run) -> str:
    """Say what two different hashes show. Another version of evalkit may hash the same workload differently."""
    if one.versions.get("evalkit") == other.versions.get("evalkit"):
        return "The workloads differ"
    return "The workloads differ, or cannot be shown to be the same, since two versions of evalkit stored them"


def _with_its_classes(pair: _Pair) -> list[tuple[str | None, _Pair]]:
    """Return a pair, and each of its classes apart: a rare one can get far worse without moving the medians of all."""
    names = [name for name in pair.baseline[0].run.by_class if all(name in data.run.by_class for data in pair.every)]
    classes = [(name, _Pair(*([data.of_class(name) for data in side] for side in pair))) for name in names]
    return [(None, pair), *(classes if len(classes) > 1 else [])]


def _doubts(pairs: Sequence[_Pair], every: Sequence[RunData]) -> Iterator[str]:
    """Yield each reason to doubt that a change is the server's, or that the comparison is whole."""

    def differ(value_of: Callable[[RunData], object]) -> bool:
        return any(value_of(before[0]) != value_of(after[0]) for before, after in pairs)

    if unlike := [(one.run, b[0].run) for a, b in pairs for one in a if not one.same_workload(b[0])]:
        yield f"{_unlike_workloads(*unlike[0])}, so a change may not be the server's."
    if differ(lambda data: (data.run.concurrency, data.run.rate)):
        yield "The loads differ, so the timings are not alike."
    if differ(lambda data: data.run.kind == "imported"):
        yield "One side is imported, and its tool defines TTFT and the gaps differently."
    elif differ(lambda data: data.config.get("tool")):
        yield "The two sides come from different tools, which define TTFT and the gaps differently."
    if any(_chunks_differ(a[0].run, b[0].run) for a, b in pairs):
        yield "The two sides put different numbers of tokens in a chunk, so their ITLs differ. Go by TPOT."
    used = {id(stored): stored.run for pair in pairs for stored in pair.every}
    if left_out := [str(stored.run.id) for stored in every if id(stored) not in used]:
        yield f"Left out, as on one side only or as tried again later: run {', '.join(left_out)}."
    runs = {run.id: run for run in used.values()}.values()
    yield from (f"Run {run.id} misses its SLO." for run in runs if run.slo and run.slo.missed)
    for codes, alike in grouped(filter(_warning_codes, runs), _warning_codes).items():
        who = f"Run {alike[0].id} has" if len(alike) == 1 else f"Runs {id_list(run.id for run in alike)} have"
        yield f"{who} warnings: {codes}. See `evalkit show {alike[0].id}`."


def _warning_codes(run: Run) -> str:
    return ", ".join([run.status] * (run.status != "complete") + [warning.code for warning in run.warnings])


def require_known(metrics: Sequence[str]) -> None:
    """Raise an error for a metric that cannot be compared."""
    for name in metrics:
        if name not in KNOWN:
            hint = suggest(name, (*GATED, *KNOWN)) or f" Some are {', '.join(GATED)}."
            raise EvalkitError(f"There is no metric {name} to compare.{hint}")


def _separate_tests(gated: Sequence[str], runs: Sequence[RunData]) -> int:
    """Return how many chances of a false alarm the gated metrics are.

    Latency and throughput follow from TTFT and TPOT. Only one side of an interval raises an alarm, which leaves room
    for those two and for the tails. And where no request has failed, failures can raise none.
    """
    free = [] if any(stored.run.requests.failed for stored in runs) else [FAILURES]
    if {"ttft.p50", "tpot.p50"} <= set(gated):
        free += ["latency.p50", "throughput.output_tokens"]
    return max(1, len({name in SCORES or name for name in gated if name not in free}))  # a load has only one score


def _chunks_differ(one: Run, other: Run) -> bool:
    sizes = [run.tokens_per_chunk or 1.0 for run in (one, other)]
    return max(sizes) > _LIKE_CHUNKS * min(sizes)


def _tails(baseline: Run, candidate: Run) -> list[str]:
    """Return the tails that are gated by default. Gaps between chunks of different sizes cannot be compared."""
    if not baseline.ttft:
        return ["latency.p90", "latency.p99"]
    return ["ttft.p90", "ttft.p99", "tpot.p90" if _chunks_differ(baseline, candidate) else "itl.p99"]


def _is_eval(baseline: Sequence[RunData], candidate: Sequence[RunData]) -> bool:
    return baseline[0].run.kind == candidate[0].run.kind == "eval"


def _pair_by_load(
    baseline: Sequence[RunData], candidate: Sequence[RunData], by_task: bool
) -> tuple[list[_Pair], list[Run]]:
    """Return the two sides at each load that both have, and a baseline run for each load that the candidate lacks."""
    sides, evals = (baseline, candidate), _is_eval(baseline, candidate)
    by_lengths = any(len({(s.run.input_tokens, s.run.output_tokens) for s in side}) > 1 for side in sides)
    before, after = (_by_load(side, by_lengths, by_task) for side in sides)
    pairs = [_Pair(before[key], after[key]) for key in before if key in after]
    tasks = [{key[0]: runs for key, runs in side.items()} for side in (before, after)]
    # Where each side ran each task at one load, the scores can be paired even if those loads differ.
    if evals and (len(before), len(after)) == tuple(map(len, tasks)):
        pairs = [_Pair(runs, tasks[1][task]) for task, runs in tasks[0].items() if task in tasks[1]]
    if not pairs:
        if by_task:
            raise EvalkitError("The two sides have no task and load in common. Compare evals with the same --task.")
        if not evals and "eval" in (baseline[0].run.kind, candidate[0].run.kind):
            raise EvalkitError(
                "One side is an eval and the other is not. Compare runs of the same kind; `evalkit runs` lists them."
            )
        flag = "--stages" if baseline[0].run.stages or candidate[0].run.stages else "--rate"
        raise EvalkitError(f"The two sides have no load in common. Compare runs with the same --parallel and {flag}.")
    paired_ids = {runs[0].run.id for runs, _ in pairs}
    return pairs, [runs[0].run for runs in before.values() if runs[0].run.id not in paired_ids]


def _changes(
    pair: _Pair, gated: Sequence[str], threshold: float, confidence: float, traffic_class: str | None, by_task: bool
) -> LoadChanges:
    run, estimator = pair.baseline[0].run, Estimator(*pair, threshold, confidence)
    before, after = pair.scores
    accuracy = paired(before, after, confidence)
    changes = {score_name(run): scored(accuracy, pair.every, confidence) if _is_eval(*pair) else None}
    for name in dict.fromkeys([*_SHOWN, *gated]):
        if name not in SCORES:
            changes[name] = estimator.failures() if name == FAILURES else estimator.timed(name)
    return LoadChanges(
        concurrency=run.concurrency,
        rate=run.rate,
        input_tokens=run.input_tokens,
        output_tokens=run.output_tokens,
        basis=estimator.basis,
        covers_drift=estimator.covers_drift,
        baseline_runs=[stored.run.id for stored in pair.baseline],
        candidate_runs=[stored.run.id for stored in pair.candidate],
        metrics={name: change for name, change in changes.items() if change},
        accuracy=accuracy,
        rate_unit=run.rate_unit,
        requests=min(sum(stored.run.requests.sent for stored in side) for side in pair),
        traffic_class=traffic_class,
        task=run.dataset if by_task else None,
        stages=list(map(str, run.rate_stages)),
    )


def _settings(stored: RunData) -> dict[str, Any]:
    return {**stored.config, "adapted": stored.run.adapted or None, "server_version": stored.run.versions.get("server")}


def _differing_settings(pairs: Sequence[_Pair], incidental: Collection[str]) -> dict[str, dict[str, Any]]:
    differences = {}
    for pair in pairs:
        one, other = (_settings(side[-1]) for side in pair)
        for name in sorted({*one, *other} - {*incidental}):
            if not same_setting(one.get(name), other.get(name)):
                differences[name] = {"baseline": one.get(name), "candidate": other.get(name)}
    return differences


def compare(
    baseline: Sequence[RunData],
    candidate: Sequence[RunData],
    criteria: Criteria = Criteria(),  # noqa: B008
    blockers: Sequence[str] = (),
    every_load: bool = True,
    incidental: Collection[str] = (),
) -> Comparison:
    """Compare two sides load by load, and return the verdict.

    `blockers` are known reasons not to pass. With `every_load`, no load may be missing. The `incidental` options are
    not listed as differences.
    """
    threshold, named, strict = criteria.threshold, list(criteria.metrics), criteria.strict
    require_known(named)
    evals, every = _is_eval(baseline, candidate), [*baseline, *candidate]
    timings = GATED if baseline[0].run.generates else _GATED_WITHOUT_OUTPUT
    usual = [score_name(stored.run) for stored in baseline] if evals else timings
    tails = [] if named or evals else _tails(baseline[0].run, candidate[0].run)
    central = list(dict.fromkeys(named or usual))
    gated = central + tails
    by_task = evals and any(len({stored.run.dataset for stored in side}) > 1 for side in (baseline, candidate))
    pairs, lacking = _pair_by_load(baseline, candidate, by_task)
    parts = [part for pair in pairs for part in _with_its_classes(pair)]
    confidence = 1 - _FALSE_ALARMS / (_separate_tests(central, every) * len(parts))
    loads = [_changes(pair, gated, threshold, confidence, traffic_class, by_task) for traffic_class, pair in parts]
    doubts = list(_doubts(pairs, every))
    if evals:
        doubts += dict.fromkeys(doubt for pair in pairs for doubt in _scoring_doubts(pair.scores))
    whole = [load for load in loads if load.traffic_class is None]
    if unjudged := [name for name in central if any(gate.lacks_verdict(load, name, central) for load in whole)]:
        doubts.append(f"These gated metrics have no verdict: {', '.join(unjudged)}.")
    worse = [n for n in gated if any(n in load.metrics and load.metrics[n].verdict == "worse" for load in loads)]
    judged = [([stored.run for stored in one], [stored.run for stored in other]) for one, other in pairs]
    blocking = [
        *blockers,
        *gate.of_runs(judged, lacking if every_load else [], [s.run for s in candidate]),
        *(reason for pair in pairs for reason in gate.of_replies(*pair)),
        *(gate.less_work(judged, threshold) if not set(gated) <= set(SCORES) else ()),
        *(_unlike(pairs, evals) if strict else ()),
        *gate.of_metrics(judged, whole, central if worse else gated, named, threshold),
    ]
    comparison = Comparison(
        strict=strict,
        criteria=criteria._asdict() | {"metrics": named},
        max_drop=criteria.max_drop,
        levels=loads,
        threshold=threshold,
        confidence=confidence,
        gated=gated,
        tails=tails,
        regressions=worse,
        settings=_differing_settings(pairs, incidental),
        warnings=doubts,
        blockers=list(dict.fromkeys(blocking)),
    )
    return concluded(comparison, criteria)
