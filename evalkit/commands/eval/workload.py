"""An eval's samples as the workload of a run: questions to answer, or continuations for the server to score."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ...config.workload import Lengths
from ...errors import EvalkitError
from ...load.conversation import PlannedTurns
from ...load.feeder import Prompt
from ...load.record import Record
from ...load.room import MOST_TOKENS
from ...plugin import Tokenizer, Turn, Window
from ...workload.base import Workload, WorkloadFacts
from ...workload.token_counter import fitted_cap
from .samples import SampleSet

_IMPOSSIBLE = -9999  # what servers and parsers write for a probability that is missing, or is no number


class Continuation(NamedTuple):
    """One of a sample's continuations, with the request that scores it."""

    place: int
    context: str
    text: str
    tokens: int  # how many of the request's last ones are its own
    turn: Turn


def require_tokenizer(tokenizer: Tokenizer | None) -> Tokenizer:
    """Return the tokenizer, without which nothing tells where a continuation's tokens begin."""
    if tokenizer is None:
        raise EvalkitError("Scoring a text needs the model's tokenizer, and none was found. Give --tokenizer-path.")
    return tokenizer


def scoring_turn(ids: Sequence[int], sample_id: str | None = None) -> Turn:
    """Return the turn that has the server score these tokens."""
    return Turn(list(ids), 1, len(ids), id=sample_id, score_prompt=True)


def _tokenized(asked: Turn, texts: Sequence[str | Window], tokenizer: Tokenizer) -> Iterator[Continuation]:
    """Yield the continuations of a prompt. Each is tokenized with it, since a token may begin with a space."""
    prompt = asked.text or ""
    context, plain = prompt.rstrip(), tokenizer.encode("a")
    marked = tokenizer.encode("a", special_tokens=True)
    opening, given = marked[: marked.index(plain[0])], tokenizer.encode(context)  # a BOS, but no EOS
    if not (opening or given or tokenizer.start_token is None):
        opening = [tokenizer.start_token]  # the first token of a request gets no probability
    for place, text in enumerate(texts):
        if isinstance(text, Window):
            yield Continuation(place, prompt, text.text, text.scored, scoring_turn(text.ids, asked.id))
        else:
            ending = tokenizer.encode(prompt + text)[len(given) :] or tokenizer.encode(text)
            yield Continuation(place, prompt, text, len(ending), scoring_turn([*opening, *given, *ending], asked.id))


def fault_in(record: Record, turn: Turn) -> str | None:
    """Return why a reply does not score just the tokens that were sent, or None if it does."""
    scored, ids = record.prompt_logprobs, turn.token_ids
    if not scored:
        return "the server gave no log probabilities for the prompt"
    pairs = zip(scored[1:], ids[1:], strict=False)
    if len(scored) != len(ids) or any(token.id not in (None, sent) for token, sent in pairs):
        return f"the server scored {len(scored):,} tokens, which are not the {len(ids):,} that were sent"
    if not all(_IMPOSSIBLE < token.logprob < 1e-3 for token in scored[1:]) or not any(t.logprob for t in scored[1:]):
        return "the server's log probabilities for the prompt are missing or impossible, as after an overflow"
    return None


class EvalWorkload(Workload):
    """An eval's samples as a run's workload. It asks each once, except those that are `done`."""

    def __init__(self, sample_set: SampleSet, lengths: Lengths, done: Collection[str] = ()) -> None:
        self.sample_set, self.lengths, self._inputs = sample_set, lengths, sample_set.inputs
        # The samples that are left, each with the texts that the server is to score, if any.
        self.left = {key: sample_set.continuations(key) for key in sample_set.samples if key not in done}
        self.asked = [key for key, texts in self.left.items() for _ in texts or [key]]  # by job
        self.continuations: dict[int, Continuation] = {}  # by job, while each is under way
        self.counter = self._inputs.counter

    def first(self) -> Prompt:
        prompt = next(self._prompts(asked_before=False))
        self._inputs.require_file_used()
        if prompt.turns[0].allowed_token_ids and self.lengths.max_output not in (None, 1):
            self._inputs.note("--constrain asks for one token, whatever the output cap.")
        return prompt

    def prompts(self, run_index: int) -> Iterator[Prompt]:
        self.sample_set.asked_in.add(run_index)
        return self._prompts(asked_before=run_index > min(self.sample_set.asked_in))

    def _prompts(self, *, asked_before: bool) -> Iterator[Prompt]:
        finish = self._inputs.finisher(self.lengths)
        for turn in self._turns():
            script, most_tokens = PlannedTurns(finish((turn,))), self._most_tokens(turn)
            yield Prompt(script, reused=asked_before or turn.draw > 0, most_tokens=most_tokens)

    def _turns(self) -> Iterator[Turn]:
        sample_set = self.sample_set
        if not sample_set.task.scores_prompts:
            yield from map(sample_set.with_media, self.left)
            return
        tokenizer = require_tokenizer(self.counter.tokenizer)
        by_sample = (_tokenized(sample_set.turns[key], texts, tokenizer) for key, texts in self.left.items())
        for job, continuation in enumerate(chain.from_iterable(by_sample)):
            self.continuations[job] = continuation
            yield continuation.turn

    def _most_tokens(self, turn: Turn) -> int | None:
        """Return how far a question's output cap may grow. Only the default one does."""
        if self.lengths.max_output or turn.max_tokens:
            return None
        context = self._inputs.context_length
        return fitted_cap(MOST_TOKENS, [turn], self.counter, context) if context else MOST_TOKENS

    def facts(self) -> WorkloadFacts:
        has_other_caps = next(iter(self.sample_set.turns.values())).max_tokens is not None
        facts = self._inputs.facts(self.lengths, fixed=False, has_other_caps=has_other_caps)
        return facts._replace(samples=len(self.sample_set.samples))

    def identity(self) -> dict[str, Any]:
        return self._inputs.identity(self.lengths) | {"dataset": self.sample_set.fingerprint}
