"""An eval's steps: each asks every sample once, and hands its rows to a scorer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from ..config.settings import EvalSettings
from ..load.schedule import Load
from ..run.step import Step
from ..run.stop_rules import usual_stop_rules
from ..target.server import TargetServer
from .scoring import Scorer, ScoringSink
from .workload import EvalWorkload


def eval_loads(settings: EvalSettings) -> list[Load]:
    return [
        Load(
            parallel or (None if rate else 1),
            rate,
            None,
            None,
            burstiness=settings.arrival_shape,
            retries=settings.retries,
        )
        for parallel, rate in product(settings.parallel or [None], settings.rate or [None])
    ]


def asking(step: Step, workload: EvalWorkload, scorer: Scorer) -> Step:
    load = replace(step.load, number=len(workload.asked))
    return replace(step, workload=workload, load=load, keeper=partial(ScoringSink, scorer, workload))


def eval_steps(
    settings: EvalSettings, target: TargetServer, workloads: Sequence[EvalWorkload], scorer: Scorer
) -> list[tuple[Step, EvalWorkload]]:
    rules, pairs = usual_stop_rules(settings), product(workloads, eval_loads(settings))
    return [
        (asking(Step(target, workload, load, rules, index=index), workload, scorer), workload)
        for index, (workload, load) in enumerate(pairs)
    ]
