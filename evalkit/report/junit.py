"""Verdicts as JUnit's XML, which CI systems show as tests."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from ..analysis.comparison.changes import Comparison
from ..analysis.comparison.judgement import checks, describe
from ..analysis.ranking import Ranking
from ..analysis.run import Run, Search, load_name
from ..files.output import replacing
from ..redact import Redactor
from . import slo_verdict
from .terminal import harmless


class Case(NamedTuple):
    group: str
    name: str
    outcome: Literal["failure", "skipped"] | None  # None has passed
    text: str


def of_comparison(comparison: Comparison) -> Iterator[Case]:
    """An inconclusive metric fails a strict gate, and is otherwise skipped. It never shows as passed."""
    inconclusive: Literal["failure", "skipped"] = "failure" if comparison.strict else "skipped"
    for check in checks(comparison):
        level, text = check.level, describe(check, comparison)
        lengths = f", {level.input_tokens} in and {level.output_tokens} out" if level.input_tokens else ""
        outcome = None if check.verdict == "pass" else "failure" if check.verdict == "fail" else inconclusive
        yield Case(level.name + lengths, check.name, outcome, text)
    if comparison.blockers:
        yield Case("comparison", "can be judged", "failure", " ".join(comparison.blockers))


def of_runs(runs: Sequence[Run], search: Search | None, problems: Sequence[str]) -> Iterator[Case]:
    """A search's probes are meant to fail, so only its answer counts."""
    if search:
        yield Case("search", "a load meets the SLO", "failure" if search.best is None else None, search.message)
    for run in [] if search else runs:
        results = {f"SLO of {name}": own.slo for name, own in run.by_class.items()} or {"SLO": run.slo}
        for name, result in results.items():
            if result:
                outcome: Literal["failure"] | None = None if result.passed and run.status == "complete" else "failure"
                yield Case(f"run {run.id}, {load_name(run)}", name, outcome, slo_verdict.reasons(result))
    failed = any(run.slo and not run.slo.passed for run in runs) and not search
    others = [problem for problem in problems if not (failed and problem.endswith("meet its SLO."))]
    others = [problem for problem in others if problem != "No load meets the SLO."]
    yield Case("runs", "have no other problem", "failure" if others else None, " ".join(others))


def of_tuning(ranking: Ranking) -> Iterator[Case]:
    """Its settings are meant to differ, so only the answer counts."""
    yield Case("tune", "a setting wins", None if ranking.winner else "failure", ranking.message)


def write(path: str, title: str, cases: Sequence[Case], redactor: Redactor) -> None:
    def clean(text: str) -> str:
        return harmless(redactor.text(text)).replace("\ufffe", "").replace("\uffff", "")  # XML has no such characters

    outcomes = [case.outcome for case in cases]
    counts = {
        "tests": len(cases),
        "failures": outcomes.count("failure"),
        "errors": 0,
        "skipped": outcomes.count("skipped"),
    }
    attributes = {"name": clean(title), **{name: str(count) for name, count in counts.items()}}
    root = ElementTree.Element("testsuites", attributes)
    suite = ElementTree.SubElement(root, "testsuite", attributes)
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=clean(case.group), name=clean(case.name))
        if case.outcome:
            ElementTree.SubElement(element, case.outcome, message=clean(case.text))
        else:
            ElementTree.SubElement(element, "system-out").text = clean(case.text)
    ElementTree.indent(root)
    with replacing(path) as draft:
        ElementTree.ElementTree(root).write(draft, "utf-8", xml_declaration=True)
