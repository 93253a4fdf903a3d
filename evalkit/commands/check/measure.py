"""Runs the checks on an endpoint, and stores each of their requests as a row."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from random import Random

import msgspec

from ...config.build import Config
from ...config.settings import PerfSettings
from ...errors import EvalkitError, describe_crash
from ...load import oneshot
from ...load.conversation import NextTurn, PlannedTurns
from ...load.feeder import Pending, Prompt
from ...load.record import Record
from ...load.retries import past_rate_limit
from ...load.schedule import Load
from ...plugin import Check, Finding, Markers, Observed, Request, Turn
from ...report.terminal import Terminal, one_line
from ...results.runs import Runs
from ...run.invocation import conclude
from ...run.planners.base import each_step
from ...run.request_rows import RowMaker
from ...run.step import Step
from ...store.sqlite import Writer
from ...target.probe import Probe, ProbeRefusedError
from ...target.server import TargetServer
from ...workload.base import ListedWorkload
from ...workload.random_text import TextMaker
from ...workload.token_counter import TokenCounter
from ..base import Call
from .result import CheckedEndpoint, CheckResult

_PLAIN_CAP = 16


class StoredEndpoint:
    """An `Endpoint` whose every request becomes a row."""

    def __init__(self, target: TargetServer, maker: RowMaker, writer: Writer, *, only_streams: bool) -> None:
        self.only_streams, self._waits_for_limits = only_streams, True
        self._target, self._maker, self._writer = target, maker, writer
        self._text = TextMaker(TokenCounter(None, chat=True), Random())
        self.context_length = target.context_length
        self.label = ""  # of the rows: the check that is running
        self.sent = 0
        self._last_record: Record

    @cached_property
    def streams(self) -> bool:
        return self.only_streams or not self._send([Turn("Hello", _PLAIN_CAP, fields={"stream": True})])[0].refused

    def ask(self, turn: Turn, *, stream: bool = True) -> Observed:
        turn = replace(turn, fields={"stream": self.only_streams or (stream and self.streams), **turn.fields})
        attempts: list[Observed] = []

        def send() -> Record:
            attempts.extend(self._send([turn]))
            return self._last_record

        # A 429 says nothing about the feature. But once waiting has not helped, every request would wait in vain.
        last = past_rate_limit(send) if self._waits_for_limits else send()
        self._waits_for_limits &= last.http_status != 429
        return attempts[-1]

    def ask_together(self, turns: Sequence[Turn], concurrency: int) -> list[Observed]:
        turns = [
            turn if "stream" in turn.fields else replace(turn, fields={"stream": self.streams, **turn.fields})
            for turn in turns
        ]
        return self._send(turns, concurrency)

    def send_bytes(self, body: bytes) -> Observed:
        return self._send([Turn(body.decode(errors="replace"), 1, fields={"stream": False})], body=body)[0]

    def words(self, count: int) -> str:
        return self._text.words(count)

    def markers(self) -> Markers:
        return Markers(Random())

    def _send(self, turns: Sequence[Turn], concurrency: int = 1, body: bytes | None = None) -> list[Observed]:
        api, network = self._target.api, self._target.network
        requests = [self._target.request_for(turn) for turn in turns]
        requests = requests if body is None else [replace(request, body=body) for request in requests]
        timed = [(request, turn.abandon_after) for turn, request in zip(turns, requests, strict=True)]
        origin = time.time()
        records = oneshot.send_all(api, network, network.urls[0], timed, concurrency, repairs=False)
        return [self._keep(*exchange, origin) for exchange in zip(turns, requests, records, strict=True)]

    def _keep(self, turn: Turn, request: Request, record: Record, origin: float) -> Observed:
        turn, record.job = replace(turn, label=self.label), self.sent
        sent = Pending(Prompt(PlannedTurns([turn])), NextTurn(turn, turn), request, 0, 0, False, range(0), 0, self.sent)
        row = self._maker.row(sent, record, origin)
        self._writer.add(row)
        self.sent, self._last_record = self.sent + 1, record
        choice = record.choices[0] if record.choices else None
        return Observed(
            error=row.error if record.failure else None,
            http_status=record.http_status,
            text=choice.text if choice else "",
            reasoning=choice.reasoning if choice else "",
            tool_calls=choice.tool_calls if choice else (),
            finish_reason=choice.finish_reason if choice else None,
            usage=record.usage,
            pieces=choice.pieces if choice and record.streamed else (),
            seconds=record.ended - (record.written or record.due),
            buffered=bool(row.buffered),
            logprobs=record.logprobs,
            irregular_calls=record.extra.get("irregular_calls"),
        )


def run_checks(call: Call, config: Config[PerfSettings], checks: Mapping[str, Check]) -> Runs:
    """Run the checks on an endpoint, as one stored run, and return the result."""
    terminal, target = call.terminal, TargetServer(config.settings, config.api, config.key)
    if not config.api.is_chat(target.api_target()):
        raise EvalkitError("The checks need a chat endpoint. End --url in /v1.")
    with call.measuring(config, {}, None) as runner:
        Probe(target, config.given, config.redactor, terminal.note).find_model()
        only_streams, results = _probed_only_streaming(config, target, terminal), list[CheckResult]()

        def send(maker: RowMaker, writer: Writer) -> None:
            results.extend(_results(checks, StoredEndpoint(target, maker, writer, only_streams=only_streams), terminal))

        workload = ListedWorkload("checks", [Turn("Hello")], TokenCounter(None, chat=True))
        runner.follow(each_step([Step(target, workload, Load(1, None, None, None), kind="check", sender=send)], 1))
        findings = {"checks": [result.to_dict() for result in results]}
        return conclude(runner, CheckedEndpoint(runner.runs[0], results), findings=findings)


def _probed_only_streaming(config: Config[PerfSettings], target: TargetServer, terminal: Terminal) -> bool:
    """Probe without a stream, or else with one. Return whether it took the stream."""
    streaming, given, redactor = target.api, config.given, config.redactor
    target.api = streaming.build(streaming.changed() | {"stream": False})
    try:
        Probe(target, given, redactor, terminal.note).check(())
    except ProbeRefusedError:
        target.api = streaming
        target.adapted.clear()
        Probe(target, given, redactor, terminal.note).check(())
        return True
    return False


def _results(checks: Mapping[str, Check], endpoint: StoredEndpoint, terminal: Terminal) -> Iterator[CheckResult]:
    """Yield each check's result. A server that has died or is out of credit fails once, and not for each feature."""
    gone = False
    for name, check in checks.items():
        if gone:
            yield CheckResult(name, "skipped", "The server had stopped answering.", 0)
            continue
        result = _checked(name, check, endpoint, terminal)
        if result.result != "pass":
            result = msgspec.structs.replace(result, requests=result.requests + 1)  # with the plain request below
            if failure := endpoint.ask(Turn("Hello", _PLAIN_CAP), stream=False).error:
                gone, evidence = True, f"The server no longer answers a plain request: {failure[:200]}"
                result = CheckResult(name, "fail", evidence, result.requests)
        yield result


def _checked(name: str, check: Check, endpoint: StoredEndpoint, terminal: Terminal) -> CheckResult:
    endpoint.label, before = name, endpoint.sent
    if not terminal.quiet:
        show = terminal.draw if terminal.live else terminal.message
        show(f"Checking {one_line(name)}")
    try:
        finding = check.run(endpoint)
        if not (isinstance(finding, Finding) and finding.result in ("pass", "fail", "unsupported", "skipped")):
            raise TypeError("it must return a Finding of pass, fail, unsupported or skipped")
    except EvalkitError:
        raise
    except Exception as error:
        raise EvalkitError(
            f"The check {name} is broken: {describe_crash(error)}. Fix it, or give --skip {name}."
        ) from error
    finally:
        terminal.draw()
    evidence = finding.evidence + (" Unstreamed replies are unsupported." if endpoint.only_streams else "")
    return CheckResult(name, finding.result, terminal.redactor.error(evidence), endpoint.sent - before)
