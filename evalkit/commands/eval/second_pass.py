"""Scoring that would disturb the timings, and so follows the last run: a slow scorer's, and the judge's."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from itertools import islice
from typing import TypeVar

from ...errors import EvalkitError
from ...load.threads import in_background
from ...report.terminal import Terminal
from ...results.summaries import store_summary
from ...run.signals import Signals
from ...store.rows import PENDING, WAITING, RequestRow, ScoreRow
from ...store.store import Store
from ...system import system
from .judge import Judge
from .scoring import RowScorer, is_whole, with_verdict

T = TypeVar("T")
R = TypeVar("R")
_MOST_THREADS = 16
_BYTES_FOR_A_THREAD = 2**30  # each may start a program, and one that the system kills would score as wrong


def scoring_threads() -> int:
    """Return how many replies a slow scorer gets at once."""
    return max(1, min(system.usable_cores(), _MOST_THREADS, system.free_memory() // _BYTES_FOR_A_THREAD))


def in_parallel(
    work: Callable[[T], R], items: Sequence[T], threads: int, stopped: Callable[[], bool] = lambda: False
) -> Iterator[R]:
    """Yield the items' results as they come. Ctrl-C waits for none.

    After an exception nothing more is begun, and it is raised once those under way have been yielded.
    """
    unbegun, under_way, failure = iter(items), set[Future[R]](), None
    while not stopped():
        for item in islice(unbegun, 0 if failure else threads - len(under_way)):
            under_way.add(in_background(partial(work, item), "score"))
        if not under_way:
            break
        ended, under_way = wait(under_way, 0.1, FIRST_COMPLETED)
        failure = failure or next(filter(None, map(Future.exception, ended)), None)
        yield from (future.result() for future in ended if not future.exception())
    if failure:
        raise failure


def second_pass(scorer: RowScorer, store: Store, run_id: int, terminal: Terminal, signals: Signals) -> None:
    """Score a run's replies that wait for a slow scorer, and then those that wait for the judge."""

    def store_each(work: Callable[[T], ScoreRow], items: Sequence[T], threads: int, how: str) -> None:
        """Commit each score as it comes, so that none is made twice. After an error, the rest wait for `--resume`."""
        try:
            for done, row in enumerate(in_parallel(work, items, threads, lambda: signals.received), 1):
                store.replace_scores([run_id], [row])
                if terminal.live and not terminal.quiet:
                    terminal.draw(f"{done:,} of {len(items):,} {how}")
        except EvalkitError as error:
            terminal.message(str(error))
        terminal.draw()
        store_summary(store, run_id)

    def waiting(state: str) -> list[tuple[ScoreRow, RequestRow]]:
        return [(score, request) for score, request in store.scored_requests(run_id) if score.unscored == state]

    cases = [
        held or case
        for score, case in scorer.stored_cases(store, waiting(PENDING))
        if (held := scorer.held.pop((run_id, score.sample_id), None)) or is_whole(score, scorer.settings)
    ]
    if cases:
        terminal.status(f"Run {run_id}: scoring {len(cases):,} replies, {scoring_threads()} at a time.")
        store_each(scorer.row, cases, scoring_threads(), "scored")
    if scorer.judge and (replies := waiting(WAITING)):
        terminal.status(f"Run {run_id}: {len(replies):,} replies go to the judge, {scorer.judge.name}.")
        store_each(partial(_judged, scorer.judge), replies, scorer.judge.concurrency, "judged")


def _judged(judge: Judge, reply: tuple[ScoreRow, RequestRow]) -> ScoreRow:
    score, request = reply
    return with_verdict(score, *judge.grade(request, score.reference or ""))
