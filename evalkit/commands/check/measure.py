"""`check`, from its settings to its findings."""

from collections.abc import Iterator, Mapping

import msgspec

from ...config.build import Config
from ...config.settings import PerfSettings
from ...errors import EvalkitError, explain
from ...load.schedule import Load
from ...plugin import Check, Finding, Turn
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
from ...workload.token_counter import TokenCounter
from ..base import Call
from .endpoint import StoredEndpoint
from .result import CheckedEndpoint, CheckResult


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
