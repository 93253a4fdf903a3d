"""`check`, from its settings to its findings."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from ...analysis.run import JsonStruct
from ...config.check import CheckConfig
from ...config.results import local_database
from ...errors import EvalkitError, explain
from ...files.output import clear_junit
from ...load.schedule import Load
from ...plugin import Check, Finding, Turn
from ...report import junit
from ...report.terminal import Terminal, one_line
from ...results.summaries import finish_run
from ...run.request_rows import RowMaker
from ...run.runner import describe_run
from ...run.step import Step
from ...store.store import Store
from ...target.probe import Probe, ProbeRefusedError
from ...target.server import TargetServer
from ...workload.base import ListedWorkload
from ...workload.token_counter import TokenCounter
from .endpoint import StoredEndpoint


class CheckResult(JsonStruct, frozen=True):
    name: str
    result: str  # pass, fail, unsupported or skipped
    evidence: str
    requests: int


class Checked(NamedTuple):
    checks: list[CheckResult]
    run_id: int

    def to_dict(self) -> dict[str, Any]:
        return {"checks": [check.to_dict() for check in self.checks], "run_id": self.run_id}


def run_checks(config: CheckConfig, terminal: Terminal) -> Checked:
    own, settings, redactor = config.target, config.target.settings, config.target.redactor
    clear_junit(settings.junit)
    target, counter = TargetServer(settings, own.api, own.key), TokenCounter(None, chat=True)
    if not own.api.is_chat(target.api_target()):
        raise EvalkitError("The checks need a chat endpoint. End --url in /v1.")
    with Store(local_database(settings.db), create=True, note=terminal.note) as store:
        invocation_id = store.add_invocation(own.redacted)
        Probe(target, own.given, redactor, terminal.note).find_model()
        only_streams = _probed_only_streaming(config, target, terminal)
        step = Step(target, ListedWorkload("checks", [Turn("Hello")], counter), Load(1, None, None, None), kind="check")
        run = describe_run(step, settings, own.redacted, redactor)
        run = store.begin_run(msgspec.structs.replace(run, invocation_id=invocation_id))
        writer, run.status = store.writer(run.id), "interrupted"
        endpoint = StoredEndpoint(target, RowMaker(counter, redactor, "head"), writer, only_streams=only_streams)
        try:
            results = list(_results(config, endpoint, terminal))
            run.status = "complete"
            store.set_findings(invocation_id, {"checks": [result.to_dict() for result in results]})
        finally:
            writer.close()
            finish_run(store, run, terminal.note)
    if settings.junit:
        outcomes: dict[str, Any] = {"pass": None, "fail": "failure"}
        cases = [junit.Case("check", r.name, outcomes.get(r.result, "skipped"), r.evidence) for r in results]
        junit.write(settings.junit, "evalkit check", cases, redactor)
    return Checked(results, run.id)


def _probed_only_streaming(config: CheckConfig, target: TargetServer, terminal: Terminal) -> bool:
    """Probe without a stream, or else with one. Return whether it took the stream."""
    streaming, given, redactor = target.api, config.target.given, config.target.redactor
    target.api = streaming.build(streaming.changed() | {"stream": False})
    try:
        Probe(target, given, redactor, terminal.note).check(())
    except ProbeRefusedError:
        target.api = streaming
        target.adapted.clear()
        Probe(target, given, redactor, terminal.note).check(())
        return True
    return False


def _results(config: CheckConfig, endpoint: StoredEndpoint, terminal: Terminal) -> Iterator[CheckResult]:
    """A server that has died, or run out of credit, fails once. It must not read as refusing each feature."""
    gone = False
    for name, check in config.checks.items():
        if gone:
            yield CheckResult(name, "skipped", "The server had stopped answering.", 0)
            continue
        result = _checked(name, check, endpoint, terminal)
        if result.result != "pass":
            result = msgspec.structs.replace(result, requests=result.requests + 1)  # with the plain request below
            if failure := endpoint.plain_failure():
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
        raise EvalkitError(f"The check {name} is broken: {explain(error)}. Fix it, or give --skip {name}.") from error
    finally:
        terminal.draw()
    evidence = finding.evidence + (" Unstreamed replies are unsupported." if endpoint.only_streams else "")
    return CheckResult(name, finding.result, terminal.redactor.error(evidence), endpoint.sent - before)
