"""What follows a reply: the conversation's next turn, its sub-agents, another attempt, or nothing."""

import pickle
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..errors import EvalkitError, describe_crash
from ..plugin import Api, Message, Request, Target, ToolCall, ToolLoop, ToolResult, Turn
from .messages import Job
from .record import Choice, Record, is_json_object
from .retries import Retries
from .room import GrowingCap, Room

_NO_ANSWER, _NO_RESULT = "...", "Done."


class NextTurn(NamedTuple):
    """A turn that is about to be sent."""

    new: Turn  # what it adds to the conversation
    whole: Turn  # what is sent, including the history
    follows_history: bool = False  # whether the previous prompt and its reply come before the new messages


class PlannedTurns:
    """A conversation's script: its planned turns in order, and a round of tool results whenever a reply calls a tool.

    It is pickled, and runs in a worker.
    """

    def __init__(self, planned: Sequence[Turn]) -> None:
        self.planned = planned  # each has only its new messages, and the first opens the conversation
        self.may_continue = len(planned) > 1 or planned[0].tool_loop is not None
        self._sent, self._index = planned[0], 1
        self._rounds = 0  # unplanned tool rounds since the last planned turn
        self._before_fork: Choice | None = None

    def next_turn(self, reply: Choice | None) -> "NextTurn | list[PlannedTurns] | None":
        """Return what follows a reply: a turn, sub-agents that run concurrently, or None at the conversation's end.

        Once all the sub-agents have finished, it is called with no reply.
        """
        reply, self._before_fork = reply or self._before_fork, None
        new = self.planned[self._index] if self._index < len(self.planned) else None
        loop = self._sent.tool_loop
        is_recorded = new is not None and is_recorded_round(new)
        if reply and reply.tool_calls and loop and self._rounds < loop.rounds and not is_recorded:
            abandon_after = loop.abandon_after[self._rounds] if self._rounds < len(loop.abandon_after) else None
            self._rounds += 1
            return self._after(
                reply, replace(self._sent, prompt=[], think_time=loop.delay, abandon_after=abandon_after)
            )
        if new is None:
            return None
        if new.sub_agent != self.planned[0].sub_agent:
            self._before_fork = reply
            return self._fork()
        self._index, self._rounds = self._index + 1, 0
        if new.kept_characters is None:
            return self._after(reply, new)
        self._sent = replace(new, prompt=(self._sent.text or "")[: new.kept_characters] + (new.text or ""))
        return NextTurn(new, self._sent)

    def _after(self, reply: Choice | None, new: Turn) -> NextTurn:
        earlier = self._sent.messages
        answer, added = _continuation(reply, new, self._sent.tool_loop, len(earlier))
        self._sent = replace(new, prompt=[*earlier, answer, *added], tokens=None)
        return NextTurn(replace(new, prompt=added, tokens=None), self._sent, follows_history=True)

    def _fork(self) -> list["PlannedTurns"]:
        turns: dict[str, list[Turn]] = {}
        while self._index < len(self.planned) and (name := self.planned[self._index].sub_agent) is not None:
            turns.setdefault(name, []).append(self.planned[self._index])
            self._index += 1
        return [PlannedTurns(planned) for planned in turns.values()]


def is_recorded_round(turn: Turn) -> bool:
    """Return whether a turn opens with recorded tool calls, and so is a round of a tool loop."""
    messages = turn.messages
    return bool(messages and messages[0].role == "assistant" and messages[0].tool_calls)


def _continuation(reply: Choice | None, new: Turn, loop: ToolLoop | None, place: int) -> tuple[Message, list[Message]]:
    """Return the assistant's message for the history, and those after it. `place` counts the earlier messages.

    Servers reject empty messages, and tool calls without results, so both are filled in.
    """
    text = reply.text if reply and reply.text.strip() else None
    calls, added = _calls(reply, place) if reply else [], new.messages
    recorded: list[tuple[str, str]] = []
    if is_recorded_round(new):
        if not calls:  # use the recorded calls, so that the context grows as it did in the recording
            return Message("assistant", text or added[0].content, added[0].fields), added[1:]
        recorded, added = _recorded_results(added)
    if not calls:
        return Message("assistant", text or _NO_ANSWER), added
    results = _results(calls, recorded, loop.result if loop else _NO_RESULT)
    asking = Message("assistant", [*filter(None, [text]), *calls], reply.message_fields if reply else {})
    return asking, [Message("tool", results), *added]


def _calls(reply: Choice, place: int) -> list[ToolCall]:
    ids = reply.call_ids
    if not all(ids) or len(set(ids)) != len(reply.tool_calls):
        # Mistral's template takes only nine letters or digits.
        ids = [f"c{place % 10**4:04}{number:04}" for number in range(len(reply.tool_calls))]
    return [
        ToolCall(call_id, call["name"], call["arguments"] if is_json_object(call["arguments"]) else "{}", fields)
        for call_id, call, fields in zip(ids, reply.tool_calls, reply.call_fields, strict=True)
    ]


def _recorded_results(messages: list[Message]) -> tuple[list[tuple[str, str]], list[Message]]:
    """Return each recorded result with the name of its tool, and the messages after them."""
    calls, rest = messages[0].tool_calls, messages[1:]
    named_results = []
    while rest and (results := rest[0].tool_results):
        call = next((call for call in calls if call.id == results[0].call_id), calls[0] if calls else None)
        named_results.append((call.name if call else "", results[0].text))
        calls, rest = [other for other in calls if other is not call], rest[1:]
    return named_results, rest


def _results(calls: list[ToolCall], recorded: list[tuple[str, str]], synthetic: str) -> list[ToolResult]:
    """Give each call a recorded result of the same tool, or else any that is left, or else the synthetic one."""
    texts, left = {}, list(recorded)
    for call in calls:
        if same := next((result for result in left if result[0] == call.name), None):
            texts[call.id] = same[1]
            left.remove(same)
    for call in calls:
        if call.id not in texts:
            texts[call.id] = left.pop(0)[1] if left else synthetic
    return [ToolResult(call.id, texts[call.id]) for call in calls]


class Overrides(NamedTuple):
    """How the requests of one traffic class differ from the run's."""

    api_options: Mapping[str, Any] | None
    headers: Mapping[str, str]
    force_length: bool


def request_for(api: Api, turn: Turn, target: Target, overrides: Overrides | None = None) -> Request:
    """Return the request that an API plugin makes of a turn."""
    if overrides:
        class_api = api if overrides.api_options is None else api.build(overrides.api_options)
        request = request_for(class_api, turn, replace(target, force_length=overrides.force_length))
        return replace(request, headers={**request.headers, **overrides.headers})
    if turn.draw and target.seed is not None:  # with one seed, every repeat would get the same reply
        target = replace(target, seed=target.seed + turn.draw)
    try:
        request = api.request(turn, replace(target, model=turn.model) if turn.model else target)
    except EvalkitError:
        raise
    except Exception as error:
        raise EvalkitError(f"The API plugin {type(api).__name__} failed: {describe_crash(error)}") from error
    return replace(request, headers={**turn.headers, **request.headers}) if turn.headers else request


@dataclass
class _Conversation:
    """State shared by a conversation and its sub-agents."""

    target: Target
    overrides: Overrides | None
    turns: int = 1  # how many have started, or are about to
    agents: int = 1
    broken: bool = False  # a request has failed, so parents do not continue


class Dialogue:
    """The state of one job in a worker, or of one of its sub-agents. A job holds its slot until its last reply."""

    def __init__(self, api: Api, job: Job, warmup: bool, retries: int, room: Room) -> None:
        self.job, self.request, self.warmup, self.abandon_after = job, job.request, warmup, job.abandon_after
        self.turn = self.attempt = self.agent = 0
        self.sent: bytes | None = None  # for `Started.sent`
        self._api, self._most_retries, self._retries = api, retries, Retries(retries)
        self._script: PlannedTurns | None = None
        self._cap: GrowingCap | None = None
        self._parent: Dialogue | None = None
        self._running_children = 0
        if job.script and warmup == job.warmup:  # a job that the ramp-up turned into a warm-up ends at its first reply
            self._script, target, overrides = pickle.loads(job.script)
            self._conversation = _Conversation(target, overrides)
            if job.most_tokens and job.request.max_tokens:
                is_sampled = bool(getattr(api, "temperature", None))
                self._cap = GrowingCap(room, job.request, job.most_tokens, is_sampled=is_sampled)
                if self._cap.tokens != job.request.max_tokens:
                    self._ask_for(self._cap.tokens)

    def must_wait(self, record: Record) -> bool:
        """Return whether it is too early to `advance`, since its next cap depends on another job's reply."""
        return bool(self._cap and self._cap.must_wait(record))

    def advance(self, record: Record, answered: int) -> list[tuple["Dialogue", float]]:
        """Return the dialogues that send next, each with its delay in seconds. It also sets `record.last`.

        `answered` counts the worker's successful requests so far.
        """
        if (wait := self._wait_to_ask_again(record, answered)) is not None:
            self.attempt, record.last = self.attempt + 1, False
            return [(self, wait)]
        if self._script is None:
            record.completes = not (record.failure or self.job.script)
            return []
        self._conversation.broken |= record.failure is not None
        following = [] if record.failure else self._next_requests(record.choices[0] if record.choices else None)
        if not following and self._parent:
            self._parent._running_children -= 1
            if self._parent._running_children:
                record.last = False
                return []
            following = [] if self._conversation.broken else self._parent._next_requests(None)
        record.last = not following
        record.completes = record.last and not self._conversation.broken
        record.think_time = min((wait for _, wait in following), default=None)
        return following

    def _wait_to_ask_again(self, record: Record, answered: int) -> float | None:
        if self._cap and self._cap.changes(record):
            if record.failure:  # the cap was evalkit's own guess, so its refusal says nothing against the server
                record.failure.kind = "cancelled"
            self._ask_for(self._cap.tokens)
            return 0.0
        return self._retries.wait(record, answered) if record.failure else None

    def _ask_for(self, tokens: int) -> None:
        assert self._script
        turn = replace(self._script.planned[0], max_tokens=tokens)
        self._build(NextTurn(turn, turn))

    def _next_requests(self, reply: Choice | None) -> list[tuple["Dialogue", float]]:
        assert self._script
        following = self._script.next_turn(reply)
        if not isinstance(following, list):
            return [self._prepare(following)] if following else []
        self._running_children = len(following)
        return [self._begin_sub_agent(script) for script in following]

    def _begin_sub_agent(self, script: PlannedTurns) -> tuple["Dialogue", float]:
        child = copy(self)
        child._script, child._parent, child.agent = script, self, self._conversation.agents
        self._conversation.agents += 1
        return child._prepare(NextTurn(script.planned[0], script.planned[0]))

    def _prepare(self, following: NextTurn) -> tuple["Dialogue", float]:
        self.turn, self.attempt, self.abandon_after = self._conversation.turns, 0, following.new.abandon_after
        self._conversation.turns += 1
        self._retries = Retries(self._most_retries)
        self._build(following)
        return self, following.new.think_time or 0.0

    def _build(self, turn: NextTurn) -> None:
        self.request = request_for(self._api, turn.whole, self._conversation.target, self._conversation.overrides)
        self.sent = pickle.dumps((turn, replace(self.request, body=b"")))
