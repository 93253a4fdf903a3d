"""One side's prompts and replies. Its rows hold enough to ask the same again on another machine."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from ...errors import EvalkitError
from ...plugin import Logprob, Message, Turn
from ...run.request_rows import describe
from ...store.rows import SCORING, RequestRow, RunRow, unpack_logprobs
from ...store.store import Store
from ...workload.base import Workload
from .judgement import Greedy

ALTERNATIVES = 10  # the likeliest tokens that are asked for at each position
_MOST_READ = 100  # times --number, in a search for prompts that differ
_MOST_NAMED = 10
Unstored = dict[int, list[RequestRow]]  # by run: its rows with their texts, where the database may not have those


@dataclass
class Recording:
    """One side's runs: one at each load, and any in which it scored the reference's replies."""

    store: Store
    runs: list[RunRow]
    unstored: Unstored = field(default_factory=dict)

    @property
    def load_runs(self) -> list[RunRow]:
        return [run for run in self.runs if run.kind != SCORING]

    def rows(self, run: RunRow) -> Iterable[RequestRow]:
        return self.unstored.get(run.id) or self.store.requests([run.id])

    def answered(self, run: RunRow) -> list[RequestRow]:
        """Return the rows that have a reply, though some may lack its log probabilities."""
        return [row for row in self.rows(run) if row.status == "ok" and (row.logprobs or row.output or row.reasoning)]

    def replies(self, run: RunRow) -> dict[str, Greedy]:
        return replies(self.answered(run))

    def scores(self) -> dict[str, list[Logprob]]:
        rows = (row for run in self.runs if run.kind == SCORING for row in self.rows(run))
        return {row.prompt_id or "": unpack_logprobs(row.logprobs) for row in rows if row.logprobs}


def replies(rows: Sequence[RequestRow]) -> dict[str, Greedy]:
    """Return the replies in some rows, by the id of their prompt."""
    return {
        row.prompt_id or "": Greedy(
            row.prompt or "",
            row.prompt_tokens if row.prompt_token_source == "usage" else None,
            (row.reasoning or "") + (row.output or ""),
            unpack_logprobs(row.logprobs),
            row.completion_tokens if row.token_source == "usage" else None,
        )
        for row in rows
    }


def _asked(turn: Turn, max_tokens: int | None) -> Turn:
    plain = Turn(turn.text if turn.text is not None else turn.prompt, max_tokens, tools=turn.tools)
    identity = hashlib.sha256(json.dumps([describe(plain), plain.tools]).encode()).hexdigest()[:16]
    return replace(plain, id=identity, top_logprobs=ALTERNATIVES)


def prompts_of_workload(
    workload: Workload, number: int, cap: int, note: Callable[[str], None], *, is_number_given: bool
) -> list[Turn]:
    """Return the workload's first `number` distinct prompts, and say which are left out.

    None is sent twice, since a repeat would narrow the interval and add no evidence.
    """
    turns: dict[str | None, Turn] = {}
    repeats, has_more = [], False
    for place, prompt in enumerate(islice(workload.prompts(0), _MOST_READ * number), 1):
        turn = prompt.turns[0]
        if prompt.is_repeat or len(turns) == number:
            has_more = not prompt.is_repeat
            break
        if turn.media or not turn.messages:
            raise EvalkitError("fidelity takes only text prompts. Leave out rows with images, audio or token ids.")
        if turn.fields.keys() - {"tools"}:
            note("The rows' own settings are left out, since both sides must decode greedily.")
        asked = _asked(replace(turn, tools=turn.fields.get("tools") or turn.tools), cap)
        if turns.setdefault(asked.id, asked) is not asked:
            repeats.append(str(place))
    if repeats:
        more = f", and {len(repeats) - _MOST_NAMED:,} more" if len(repeats) > _MOST_NAMED else ""
        note(f"Left out these prompts, which repeat earlier ones: {', '.join(repeats[:_MOST_NAMED])}{more}.")
    if has_more and not is_number_given:
        note(f"The data's prompts after the first {number + len(repeats):,} are left out. To send more, give --number.")
    if len(turns) < number and is_number_given:
        note(f"Each prompt is sent once, so --number {number} gives only {len(turns):,}. --dataset-path can give more.")
    return list(turns.values())


def how_to_ask_again(turn: Turn) -> dict[str, object]:
    """Return what a row's `extra` needs, beside its `prompt`, for the turn to be asked again."""
    return {"is_text": turn.text is not None, "tools": list(turn.tools)}


def prompts_of_rows(rows: Iterable[RequestRow]) -> list[Turn]:
    """Return the prompts of stored rows, except those in which a secret was masked."""
    turns = []
    for row in rows:
        extra, text = row.extra or {}, row.prompt or ""
        messages = [] if extra.get("is_text", True) else json.loads(text)
        prompt = [Message(message.pop("role"), message.pop("content") or None, message) for message in messages] or text
        turn = _asked(Turn(prompt, tools=extra.get("tools", ())), row.max_tokens)
        if turn.id == row.prompt_id:
            turns.append(turn)
    return turns
