"""A verdict as JUnit's XML, which CI systems show as tests."""

from xml.etree import ElementTree

from ..analysis.verdict import Reason, Verdict
from ..files.output import replacing
from ..redact import Redactor
from .terminal import harmless


def write_junit(path: str, title: str, verdict: Verdict, redactor: Redactor) -> None:
    """Write a test for each reason. It fails exactly if it makes the command fail, and passes only if it passed."""

    def clean(text: str) -> str:
        return harmless(redactor.text(text)).replace("\ufffe", "").replace("\uffff", "")  # XML has no such characters

    reasons = verdict.reasons or [Reason("completed", "pass", "There was nothing to judge, and nothing went wrong.")]
    failures, passes = sum(r.is_problem for r in reasons), sum(r.verdict == "pass" for r in reasons)
    counts = {"tests": len(reasons), "failures": failures, "errors": 0, "skipped": len(reasons) - failures - passes}
    attributes = {"name": clean(title), **{name: str(count) for name, count in counts.items()}}
    root = ElementTree.Element("testsuites", attributes)
    suite = ElementTree.SubElement(root, "testsuite", attributes)
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in {"verdict": verdict.verdict or "", "message": verdict.message}.items():
        ElementTree.SubElement(properties, "property", name=name, value=clean(value))
    for reason in reasons:
        test = ElementTree.SubElement(
            suite, "testcase", classname=clean(reason.where or title), name=clean(reason.name)
        )
        if reason.verdict == "pass":
            ElementTree.SubElement(test, "system-out").text = clean(reason.text)
        else:
            ElementTree.SubElement(test, "failure" if reason.is_problem else "skipped", message=clean(reason.text))
    ElementTree.indent(root)
    with replacing(path) as draft:
        ElementTree.ElementTree(root).write(draft, "utf-8", xml_declaration=True)
