"""The second pass: a judge grades stored replies. Each verdict is committed as it comes, so none is asked twice."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue

from ..redact import Redactor
from ..report.stored_prompts import as_dialogue
from ..report.terminal import Terminal
from ..results.summaries import store_summary
from ..store.rows import WAITING, RequestRow, ScoreRow
from ..store.store import Store
from .judge import Judge, JudgeError, Verdict
from .scoring import with_verdict

_Waiting = tuple[ScoreRow, RequestRow]


def judge_run(
    judge: Judge, store: Store, run_id: int, terminal: Terminal, redactor: Redactor, stopped: Callable[[], bool]
) -> None:
    waiting = [(score, request) for score, request in store.scored_requests(run_id) if score.unscored == WAITING]
    if not waiting:
        return
    terminal.status(f"Run {run_id}: {len(waiting):,} replies go to the judge, {judge.name}.")
    try:
        for done, (score, verdict) in enumerate(_verdicts(judge, waiting, stopped), 1):
            store.replace_scores([run_id], [with_verdict(score, verdict.grade, redactor.text(verdict.explanation))])
            if terminal.live and not terminal.quiet:
                terminal.draw(f"{done:,} of {len(waiting):,} judged")
    except JudgeError as error:
        terminal.message(f"The judge stopped answering: {error}")
    terminal.draw()
    store_summary(store, run_id)


def _verdicts(
    judge: Judge, waiting: Sequence[_Waiting], stopped: Callable[[], bool]
) -> Iterator[tuple[ScoreRow, Verdict]]:
    """After a failure nothing more is asked, but the verdicts that are under way are still yielded."""
    outcomes: SimpleQueue[tuple[ScoreRow, Verdict | Exception]] = SimpleQueue()

    def ask(score: ScoreRow, request: RequestRow) -> None:
        calls = json.dumps(request.tool_calls, ensure_ascii=False) if request.tool_calls else None
        reply = "\n".join(filter(None, [(request.output or "").strip(), calls]))
        try:
            outcomes.put((score, judge.verdict(as_dialogue(request.prompt or ""), score.reference or "", reply)))
        except Exception as error:
            outcomes.put((score, error))

    unasked, under_way, failure = iter(waiting), 0, None
    while not stopped():
        for pair in islice(unasked, 0 if failure else judge.concurrency - under_way):
            threading.Thread(target=ask, args=pair, daemon=True).start()  # so that Ctrl-C waits for no reply
            under_way += 1
        if not under_way:
            break
        with suppress(Empty):
            score, outcome = outcomes.get(timeout=0.1)
            under_way -= 1
            if isinstance(outcome, Exception):
                failure = outcome
            else:
                yield score, outcome
    if failure:
        raise failure
