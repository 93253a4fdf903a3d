"""What `compare` and `ab` share: the way from a comparison to their output and their exit status."""

from ..analysis.comparison.changes import Comparison
from ..config.gate import GateSettings
from ..errors import EvalkitError
from ..report import comparison
from ..report.terminal import Terminal


def show(found: Comparison, gate: GateSettings, terminal: Terminal, json_path: str | None) -> None:
    say = terminal.message if json_path == "-" else terminal.result
    say(comparison.as_markdown(found) if gate.markdown else comparison.as_text(found))
    if "max_drop" in gate.changed() and not found.strict:
        terminal.message("--max-drop allows a drop only in a strict gate.")
    if gate.fail_on_regression and found.regressions and found.verdict != "fail":
        terminal.message("The drop is within --max-drop, but it is real, so --fail-on-regression exits with 1.")


def exit_status(found: Comparison, gate: GateSettings) -> int:
    is_stopped = found.verdict == "fail" or (found.strict and found.verdict != "pass")
    if is_stopped or (gate.fail_on_regression and found.regressions):
        return 1
    if gate.fail_on_regression and found.blockers:
        raise EvalkitError(f"The gate cannot pass. {' '.join(found.blockers)}")
    return 0
