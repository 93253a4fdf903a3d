"""`evalkit compare`."""

from collections.abc import Sequence

from ..config.results import database_path
from ..errors import EvalkitError
from ..plugin.options import Options, fraction, option
from ..report.terminal import Terminal
from .arguments import Parser, check_writable, write_json


class _Flags(Options):
    threshold: float = option(
        0.05,
        "The least change that matters, such as 5% or 0.05.",
        metavar="FRACTION",
        parse=fraction,
        minimum=0,
        maximum=100,
    )
    metric: tuple[str, ...] = option(
        (),
        "The gated metrics, such as ttft.p99. Default: the median ttft, tpot and latency, "
        "throughput.output_tokens and failure_share; for evals, accuracy.score.",
        metavar="NAME",
    )
    fail_on_regression: bool = option(False, "Exit with status 1 if a gated metric is worse.")
    markdown: bool = option(False, "Print Markdown, as for a pull request.")


def parser() -> Parser:
    made = Parser(
        "compare", "Say whether the difference between two sets of runs is real.", "BASELINE CANDIDATE [OPTIONS]"
    )
    for name in ("baseline", "candidate"):
        made.add_argument(name, metavar=name.upper(), help="An id, a --name, or latest.")
    made.add_options(_Flags.declared().values())
    made.add_json()
    made.add_db()
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    given = parser().read(words)
    flags = _Flags.build(given)
    check_writable(given["json"])

    from ..report import comparison
    from ..results import selection
    from ..store.store import Store

    # A bare 5 is meant as a percentage.
    threshold = flags.threshold / 100 if flags.threshold >= 1 and "%" not in given["threshold"] else flags.threshold
    with Store(database_path(given["db"]), note=terminal.note) as store:
        sides = {which: selection.load_data(store, which) for which in (given["baseline"], given["candidate"])}
        gated = [name for word in flags.metric for name in word.split(",")]
        found = selection.compare_named(store, sides, given["baseline"], given["candidate"], threshold, gated)
    say = terminal.message if given["json"] == "-" else terminal.result
    say(comparison.as_markdown(found) if flags.markdown else comparison.as_text(found))
    if given["json"]:
        write_json(found.to_dict(), given["json"])
    if flags.fail_on_regression and found.blockers and not found.regressions:
        raise EvalkitError(f"The gate cannot pass. {' '.join(found.blockers)}")
    return int(flags.fail_on_regression and bool(found.regressions))
