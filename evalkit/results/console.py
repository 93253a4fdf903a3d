"""What a command prints of its runs."""

from ..report import dry_run, ranking, tables
from .runs import Runs


def as_text(runs: Runs, all_percentiles: bool = False) -> str:
    if runs.plan:
        return dry_run.as_text(runs.plan)
    if runs.tune:
        parts = [
            ranking.as_text(runs.tune),
            *tables.doubts([run for run in runs if run.id in runs.tune.deciding_runs], numbered=True),
        ]
    else:
        parts = [tables.summary(runs, runs.search, runs.under_load, all_percentiles)]
    return "\n".join([*parts, "", ranking.sizing_text(runs.sizing)] if runs.sizing else parts)
