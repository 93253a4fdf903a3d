"""SGLang's own /generate."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import msgspec

from evalkit.plugin import Deltas, EvalkitError, Parser, Reply, Request, Target, Turn, option

from .json_api import Generating, output_format, whole_number
from .json_events import Count, Event, JsonParser, NoError, leading, message_of, section

_SURE_AFTER = 3  # events that extend the previous text before it counts as cumulative; "a", "ab" may be chance


class _MetaInfo(msgspec.Struct, gc=False):
    completion_tokens: Count
    finish_reason: None = None


class _Step(NoError):
    """Every event but the last is one of these."""

    meta_info: _MetaInfo
    text: str = ""
    output_ids: list[Count] = []
    type: None = None


_decode_step = msgspec.json.Decoder(_Step).decode


def _read_times(reply: Reply, meta: Event) -> None:
    """Report SGLang's times. Its queue time is left out after a preemption, since it then covers the later waits."""
    scheduled, prefilled = meta.get("forward_entry_time"), meta.get("prefill_finished_time")
    if isinstance(scheduled, float):  # without it, a queue time of 0 is only a default
        reply.server_times(
            queue=None if meta.get("num_retractions") else meta.get("queue_time"),
            prefill=prefilled - scheduled if isinstance(prefilled, float) else None,
        )


class _Parser(JsonParser):
    """Text and ids are each cumulative or incremental, by the server's version and flags. No field says which."""

    def __init__(self, reply: Reply, seen: dict[str, bool]) -> None:
        """`seen` is what the server's earlier replies showed, since a short one such as "2", "25" cannot tell."""
        super().__init__(reply)
        self._text, self._seen, self._incremental = "", seen, seen.get("incremental", False)
        self._growths = 0 if seen.get("incremental", True) else _SURE_AFTER
        self._ids = 0

    def deltas(self, events: Iterable[bytes], name: str) -> Deltas:
        # The last is left to `streamed`, which reads the rest of the usage.
        steps = [] if name else leading(_decode_step, events)[:-1]
        texts, ids, totals = [], [], [step.meta_info.completion_tokens for step in steps]
        for step, total in zip(steps, totals, strict=True):
            ids.append(self._new_ids(step.output_ids, total))
            texts.append(self._new_text(step.text))
        return Deltas(texts, (), ids if any(ids) else (), totals)

    def _new_ids(self, ids: list[int], total: int | None) -> list[int]:
        if self._ids and len(ids) == total:  # the ids are cumulative, so the text is too
            ids, self._growths = ids[self._ids :], _SURE_AFTER
        self._ids += len(ids)
        return ids

    def streamed(self, event: Event, kind: str) -> None:
        meta = section(event, "meta_info")
        total = meta.get("completion_tokens")
        ids = self._new_ids(event.get("output_ids") or [], total)
        self.reply.text(self._new_text(event.get("text") or ""))
        if ids:
            self.reply.token_ids(ids)
        self.reply.usage(
            prompt=meta.get("prompt_tokens"),
            completion=total,
            cached=meta.get("cached_tokens"),
            reasoning=meta.get("reasoning_tokens") or None,
        )
        if reason := meta.get("finish_reason"):
            name = str(reason.get("type") if isinstance(reason, dict) else reason)
            self.reply.identify(str(meta.get("id") or ""))
            _read_times(self.reply, meta)
            if name == "abort":
                self.reply.fail(f"the request was aborted: {message_of(reason)}")
            self.reply.finish(name)

    def _new_text(self, text: str) -> str:
        before = self._text
        if self._growths < _SURE_AFTER and before and not text.startswith(before):
            self._incremental = self._seen["incremental"] = True
        elif self._growths >= _SURE_AFTER:
            self._seen["incremental"] = False
        if self._incremental or not text:
            return text
        if text == before and not self._growths:  # likelier a repeated token than half a character
            return text
        self._text, self._growths = text, self._growths + bool(before and len(text) > len(before))
        return text[len(before) :]

    def done(self) -> None:
        self.reply.end()

    def complete(self, reply: Any) -> bool:
        if known := isinstance(reply, dict) and "meta_info" in reply:
            self.streamed(reply, "")
        return known


class SGLang(Generating):
    """SGLang's own /generate, with text or token ids."""

    key_variable = None
    chat = False
    routes = ("/generate",)
    neutral = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}

    top_k: int | None = option(None, "Top-k sampling. Sent only if given.", minimum=-1)
    min_tokens: int | None = option(None, "The minimum number of output tokens.", minimum=0)
    stop: tuple[str, ...] = option((), "Stop strings.", metavar="TEXT", roles=("private", "verbatim"))
    stop_token_ids: tuple[int, ...] = option((), "Stop token ids.", metavar="ID", minimum=0)
    incremental: bool | None = option(
        None, "Whether each event holds only new text. Default: detected from the replies."
    )

    @cached_property
    def _seen(self) -> dict[str, bool]:
        return {} if self.incremental is None else {"incremental": self.incremental}

    def base(self, target: Target) -> str:
        return super().base(target).removesuffix("/v1") + "/v1"

    def request(self, turn: Turn, target: Target) -> Request:
        if turn.tools or (turn.text is None and not turn.token_ids):
            raise EvalkitError("--api sglang takes plain text or ids. For messages, add --tokenize-prompt.")
        if turn.model:
            raise EvalkitError(
                "--api sglang cannot choose a model per request. "
                "For a mix of adapters, use --api openai with BASE:ADAPTER."
            )
        turn, wanted = output_format(turn)
        sampling = self.sampling(target) | {
            "json_schema": wanted and msgspec.json.encode(wanted.get("schema", {"type": "object"})).decode(),
            "max_new_tokens": turn.max_tokens,
            "min_new_tokens": self.min_tokens,
            "top_k": self.top_k,
            "stop": self.stop or None,
            "stop_token_ids": self.stop_token_ids or None,
            "sampling_seed": target.seed,
        }
        sampling |= section(self.extra_args, "sampling_params") | section(dict(turn.fields), "sampling_params")
        sampling = {name: value for name, value in sampling.items() if value is not None}
        if sampling.get("n", 1) != 1:
            raise EvalkitError("--api sglang reads one choice. For more, use --api openai with --n-choices.")
        prompt = {"input_ids": turn.token_ids} if turn.token_ids else {"text": turn.text}
        body = self.overlaid({**prompt, "stream": self.stream}, turn) | {"sampling_params": sampling}
        cap = whole_number(sampling.get("max_new_tokens"))
        forced = sampling.get("ignore_eos") and not (sampling.get("stop") or sampling.get("stop_token_ids"))
        least = cap if forced else whole_number(sampling.get("min_new_tokens"))
        return self.post(body, target, self.base(target)[:-3] + "/generate", max_tokens=cap, min_tokens=least)

    def probe(self, turn: Turn, target: Target) -> Request:
        one = {"max_new_tokens": 1, "min_new_tokens": None}
        return self.request(Turn(turn.prompt, fields={"sampling_params": one}), target)

    def parser(self, reply: Reply) -> Parser:
        return _Parser(reply, self._seen)
