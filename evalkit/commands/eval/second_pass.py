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
from ...store.rows import PENDING
from ...store.store import Store
from ...system import system
from .scoring import RowScorer, is_whole, stored_answer, stored_case

T = TypeVar("T")
R = TypeVar("R")
_MOST_THREADS = 16
_BYTES_FOR_A_THREAD = 2**30  # each may start a program, and one that the system kills would score as wrong


def scoring_threads() -> int:
    """Return how many replies a slow scorer gets at once."""
    return max(1, min(system.usable_cores(), _MOST_THREADS, system.free_memory() // _BYTES_FOR_A_THREAD))


def in_parallel(
    work: Callable[[T], R], items: Sequence[T], threads: int, stopped: Callable[[], bool] = lambda: False
) -> Iterator[tuple[T, R]]:
    """Yield each item with its result, as they come. Ctrl-C waits for none.

    After an exception nothing more is begun, and it is raised once those under way have been yielded.
    """
    unbegun, under_way, failure = iter(items), dict[Future[R], T](), None
    while not stopped():
        for item in islice(unbegun, 0 if failure else threads - len(under_way)):
            under_way[in_background(partial(work, item), "score")] = item
        if not under_way:
            break
        for done in wait(under_way, 0.1, FIRST_COMPLETED).done:
            item, failure = under_way.pop(done), failure or done.exception()
            if not done.exception():
                yield item, done.result()
    if failure:
        raise failure


def score_run(scorer: RowScorer, store: Store, run_id: int, terminal: Terminal, stopped: Callable[[], bool]) -> None:
    """Score a run's replies that wait for a slow scorer. Each score is committed as it comes."""
    cases = [
        held or stored_case(score, stored_answer(request))
        for score, request in store.scored_requests(run_id)
        if score.unscored == PENDING
        and ((held := scorer.held.pop((run_id, score.sample_id), None)) or is_whole(score, scorer.settings))
    ]
    if not cases:
        return
    terminal.status(f"Run {run_id}: scoring {len(cases):,} replies, {scoring_threads()} at a time.")
    try:
        for done, (_, row) in enumerate(in_parallel(scorer.row, cases, scoring_threads(), stopped), 1):
            store.replace_scores([run_id], [row])
            if terminal.live and not terminal.quiet:
                terminal.draw(f"{done:,} of {len(cases):,} scored")
    except EvalkitError as error:
        terminal.message(str(error))
    terminal.draw()
    store_summary(store, run_id)
