"""Every command, through each of its verdicts: all outputs agree, at the time and afterwards."""

import html
import json
import re
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import evalkit
from evalkit.analysis.verdict import OPENINGS
from evalkit.commands.tune.trial import Trial
from evalkit.commands.view.pages import commands, result
from evalkit.plugin import registry
from tests.support import defective
from tests.support.charts import only_charts
from tests.support.processes import ROOT, query, run, started
from tests.support.scripted import DONE, Reply, delta, error, faithful, says, text, usage, whole, with_logprobs
from tests.support.sources import write_rows
from tests.support.viewing import in_process

LOAD = "--no-test-connection --warmup-num 0 --output-tokens 2 --number 24"
PERF = f"perf --url {{sound}} {LOAD}"
EVAL = "eval --task qa --dataset-path rows.jsonl --no-test-connection --url"
AB = "--no-test-connection --output-tokens 2 --number 80 --metric failure_share"
COMPARE = "--metric failure_share"
# No verdict here rests on the machine's speed: an SLO is a microsecond or a minute, and gates count failures.
CASES = [
    (None, 0, PERF),
    ("pass", 0, f"{PERF} --slo latency<=60s"),
    ("fail", 1, f"{PERF} --slo latency<=1us"),
    ("fail", 0, f"{PERF} --slo latency<=1us --no-fail-on-slo"),
    ("fail", 1, f"perf --url {{dead}} {LOAD}"),
    ("inconclusive", 1, f"perf --url {{cutting}} {LOAD} --slo latency<=60s"),
    ("inconclusive", 2, f"perf --url {{whole}} {LOAD} --no-stream --slo ttft<=60s"),
    ("pass", 0, f"perf --url {{small}} {LOAD} --slo latency<=60s --input-tokens 8 64"),
    ("fail", 1, f"perf --url {{small}} {LOAD} --slo latency<=60s --input-tokens 8 64 --fail-on-slo"),
    ("pass", 0, f"{PERF} --search parallel --max-level 1 --slo latency<=60s"),
    ("fail", 1, f"{PERF} --search parallel --max-level 1 --slo latency<=1us"),
    ("inconclusive", 1, f"perf --url {{cutting}} {LOAD} --search parallel --max-level 1 --slo latency<=60s"),
    ("pass", 0, f"{EVAL} {{knowing}} --min-score 50%"),
    ("fail", 1, f"{EVAL} {{mistaken}} --min-score 50%"),
    ("inconclusive", 1, f"{EVAL} {{halting}} --min-score 50% --max-tokens 2"),
    ("pass", 0, f"ab {{sound}} {{sound}} {AB}"),
    ("fail", 1, f"ab {{sound}} {{flaky}} {AB}"),
    ("inconclusive", 1, "ab {sound} {sound} --no-test-connection --output-tokens 2 --number 4"),
    ("inconclusive", 0, "ab {sound} {sound} --no-test-connection --output-tokens 2 --number 4 --no-strict"),
    ("pass", 0, f"compare sound {{sound}} {COMPARE}"),
    ("fail", 1, f"compare sound {{flaky}} {COMPARE}"),
    ("inconclusive", 1, f"compare sound {{terse}} {COMPARE}"),
    ("inconclusive", 2, f"compare sound {{terse}} {COMPARE} --fail-on-regression"),
    ("pass", 0, "fidelity {sure} {sure} --number 3"),
    ("fail", 1, "fidelity {sure} {unsure} --number 3"),
    ("inconclusive", 1, "fidelity {sure} {sure} --number 1"),
    ("pass", 0, "check --url {model} --only errors tools"),
    ("fail", 1, "check --url {crashing} --only errors max_tokens"),
    ("inconclusive", 1, "check --url {model} --only tools"),
    ("pass", 0, "tune tune.json"),
    ("fail", 1, "tune tune.json --slo latency<=1us"),
    ("inconclusive", 1, "tune two.json"),
]


class Servers(dict):
    """Each server's URL by its name. It is started when a case names it."""

    def __init__(self, serve):
        self.serve, self.sent = serve, 0

    def flaky(self, seen):
        self.sent += 1
        return error(500, "no") if self.sent % 2 else faithful(seen)

    def __missing__(self, name):
        answers = {
            "sound": faithful,
            "dead": error(500, "no"),
            "flaky": self.flaky,
            "cutting": Reply([text("w w") + delta("length") + usage(2, 8) + DONE]),
            "small": lambda seen: faithful(seen) if len(seen.prompt.split()) < 32 else self.flaky(seen),
            "whole": whole({"choices": [{"message": {"content": "w w"}, "finish_reason": "length"}]}),
            "terse": lambda seen: Reply([text("w") + delta("stop") + usage(1, len(seen.prompt.split())) + DONE]),
            "knowing": says("Paris"),
            "mistaken": says("Rome"),
            "halting": says("It is", "length"),
            "sure": with_logprobs(0.9),
            "unsure": with_logprobs(0.6),
            "model": defective.Model("refuses tools"),
            "crashing": defective.Model("errors: crash"),
        }
        self[name] = self.serve(answers[name]).url
        return self[name]


def words_of(line, servers):
    """Return a case's command line, after making what it reads."""
    write_rows([{"question": f"Question {n}", "answer": "Paris"} for n in range(6)])
    command = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "tests.support.tunable", "{port}", "{answer}"]
    tuning = {"command": command, "grid": {"answer": ["wrong"]}, "parallel": 1, "number": 2, "prompt": "Hi"}
    Path("tune.json").write_text(json.dumps(tuning | {"warmup_num": 0}))
    Path("two.json").write_text(json.dumps(tuning | {"warmup_num": 0, "grid": {"answer": ["wrong", "other"]}}))
    words = line.format_map(servers).split()
    if words[0] != "compare":
        return [*words, "--name", "it", "--quiet"]
    for name, url in (("before", servers["sound"]), ("after", words[2])):
        run("perf", "--url", url, *LOAD.split(), "--name", name, "--quiet")
    return ["compare", "before", "after", *words[3:]]


def only_the_first_setting(trial, run=Trial.run):
    if trial.values is not trial.plan.settings[0]:
        raise KeyboardInterrupt
    return run(trial)


def plain(text):
    return "".join(text.split())


def junit_of(path):
    """Return the verdict and the message in a JUnit file, and the number of its tests that fail."""
    suite = ElementTree.parse(path).find("testsuite")
    assert int(suite.get("failures")) == len(suite.findall("testcase/failure"))
    verdict, message = (entry.get("value") for entry in suite.iter("property"))
    return verdict or None, message, int(suite.get("failures"))


@pytest.mark.parametrize(("verdict", "status", "line"), CASES)
def test_all_outputs_agree(verdict, status, line, serve, monkeypatch):
    only_charts(monkeypatch)  # tests/report draws them
    words = words_of(line, Servers(serve))
    if (words[0], verdict) == ("tune", "inconclusive"):  # it is so while settings are left to try
        monkeypatch.setattr(Trial, "run", only_the_first_setting)
    console = run(*words, "--json", "out.json", "--junit", "out.xml", status=status).stdout
    document = json.loads(Path("out.json").read_text())
    message = document["message"]
    assert document["verdict"] == verdict
    assert message.startswith(OPENINGS[verdict]) if verdict else not message
    assert plain(console).startswith(plain(message))
    problems = [reason for reason in document["reasons"] if reason["verdict"] != "pass" and not reason["waived"]]
    assert junit_of("out.xml") == (verdict, message, len(problems))
    assert bool(problems) == bool(status)

    if words[0] == "compare":
        markdown = run(*words, "--markdown", status=status).stdout
        run("report", *words[1:])
        viewed = None  # the page compares by the default criteria
    else:
        assert json.loads(run("show", "it", "--json", "-", "--junit", "again.xml").stdout) == document
        assert Path("again.xml").read_text() == Path("out.xml").read_text()
        assert run("show", "it").stdout == console
        assert evalkit.show("it").verdict == verdict
        (command,) = query("select command, criteria, verdict from invocations")
        stored = command["command"], json.loads(command["criteria"]), json.loads(command["verdict"])["verdict"]
        assert stored == (words[0], document["criteria"], verdict)
        markdown = run("show", "it", "--markdown").stdout
        run("report", "it")
        viewed = in_process(result.page, run="c1")
        assert re.findall(r'class="badge (\w+)', in_process(commands.page)) == [verdict] * bool(verdict)
    ((style, answer),) = re.findall(r'<p class="answer( bad| doubt|)">(.*?)</p>', Path("report.html").read_text())
    assert not viewed or f'<p class="answer{style}">{answer}</p>' in viewed
    assert style == {"fail": " bad", "inconclusive": " doubt"}.get(verdict, "")
    if verdict:
        assert html.unescape(answer) == message
        assert html.unescape(markdown.replace("\\", "")).startswith(f"**{message}**")


def test_a_tuning_that_is_cut_short_is_inconclusive_everywhere(serve, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    words = words_of("tune tune.json", Servers(serve))
    monkeypatch.setattr("evalkit.commands.tune.trial.Trial.run", interrupt)
    console = run(*words, "--json", "out.json", "--junit", "out.xml", status=1).stdout
    assert console.startswith("Inconclusive")
    assert json.loads(Path("out.json").read_text())["verdict"] == junit_of("out.xml")[0] == "inconclusive"


def test_a_passed_check_warns_of_none_of_its_intended_errors(serve):
    run(*words_of("check --url {model} --only errors", Servers(serve)))
    assert "400" in run("show", "it").stdout
    assert "Warning" not in run("show", "it").stdout


@pytest.mark.parametrize("lose", [("runs", 2, "--delete", "--yes"), ("export", 1, "--output", "part.db")])
def test_a_command_that_lost_its_failing_run_does_not_pass(serve, lose):
    line = f"perf --url {{small}} {LOAD} --slo latency<=60s --input-tokens 8 64 --fail-on-slo"
    run(*words_of(line, Servers(serve)), status=1)
    run(*lose)
    assert evalkit.show("part.db" if "export" in lose else "it").verdict == "inconclusive"


def test_a_copy_is_judged_as_its_original_under_its_own_ids(serve, perf, server):
    run(*words_of(f"ab {{sound}} {{sound}} {AB} --threshold 20%", Servers(serve)))
    perf(server, number=1, repeat=3, db="other.db")
    run("export", "it", "--output", "other.db")
    copy = evalkit.show("it", db="other.db").judgement
    assert (copy.verdict, copy.threshold, copy.reasons[0].runs) == ("pass", 0.2, [5])
    stored = json.loads(query("select verdict from invocations", "other.db")[-1]["verdict"])
    assert stored == copy.without_sentences()


def test_scoring_again_or_resuming_stores_the_new_criteria(serve):
    run(*words_of(f"{EVAL} {{mistaken}}", Servers(serve)))
    assert evalkit.show("it").verdict is None
    run("eval", "--rescore", "it", "--min-score", "50%", "--junit", "out.xml", status=1)
    assert junit_of("out.xml")[0] == evalkit.show("it").verdict == "fail"
    run("eval", "--rescore", "it", status=1)
    assert json.loads(run("show", "it", "--config").stdout)["min_score"] == 0.5
    run("eval", "--resume", 1, "--min-score", 0)
    assert evalkit.show("it").verdict == "pass"


def test_a_tuning_is_not_resumed_under_another_min_score(serve):
    words = [*words_of("tune tune.json", Servers(serve)), "--eval", '{"task": "qa", "dataset_path": "rows.jsonl"}']
    run(*words, "--min-score", "95%", status=1)
    assert "min_score has changed" in run(*words, "--resume", "--min-score", "0%", status=2).stderr


def test_no_output_passes_after_a_command_that_made_no_run(serve, closed_port):
    words = [*words_of(f"{PERF} --slo latency<=60s", Servers(serve)), "--json", "out.json", "--junit", "out.xml"]
    run(*words)
    run("perf", "--url", f"http://127.0.0.1:{closed_port}", *words[-7:], status=2)
    assert not list(Path().glob("out.*"))
    assert (evalkit.show("it").verdict, evalkit.show(1).verdict) == ("inconclusive", "pass")
    run(*words, "--dry-run")
    assert not Path("out.xml").exists()
    for mistake in (["--slo", "bad"], ["--bogus"], ["--config", "absent.yaml"]):
        run(*words)
        run(*words, *mistake, status=2)
        assert not list(Path().glob("out.*"))
    run("perf", "--bogus", "--json", "rows.jsonl", status=2)
    assert Path("rows.jsonl").exists()


@pytest.mark.parametrize(("flag", "opening"), [("--json", '"verdict": null'), ("--junit", "<testsuites")])
def test_an_output_to_the_console_is_added_to_its_log(perf, server, flag, opening):
    perf(server, number=1)
    Path("log").write_text('{\n  "verdict": "earlier"}\n')
    with open("log", "a") as log, started("show", flag, "/dev/stdout", stdout=log.fileno()) as process:
        assert process.wait() == 0
    assert re.search(f"earlier.*Run 1: complete.*{opening}", Path("log").read_text(), re.DOTALL)


def test_a_class_passes_although_another_fails(perf, server):
    runs = perf(server, number=24, classes={"chat": {"slo": "latency<=60s"}, "batch": {"slo": "latency<=1us"}})
    assert (runs.verdict, [reason.verdict for reason in runs.judgement.reasons]) == ("fail", ["pass", "fail"])


@pytest.mark.parametrize("check", ["errors", "max_tokens"])
def test_an_interrupted_check_is_inconclusive_everywhere(serve, monkeypatch, check):
    words = words_of("check --url {model} --only errors max_tokens", Servers(serve))
    monkeypatch.setattr(registry.find("check", check), "run", lambda *_: signal.raise_signal(signal.SIGINT))
    console = run(*words, "--json", "out.json", "--junit", "out.xml", status=130).stdout
    assert console.startswith("Inconclusive")
    assert json.loads(Path("out.json").read_text())["verdict"] == junit_of("out.xml")[0] == "inconclusive"
    assert run("show", "it").stdout == console


def test_a_report_of_several_commands_opens_with_one_that_failed(serve, perf, server, monkeypatch):
    only_charts(monkeypatch)
    perf(server, name="fine", number=2, slo="latency<=60s")
    checks = evalkit.check(url=Servers(serve)["crashing"], only="errors", name="broken")
    assert (checks.verdict, checks.problems) == ("fail", [checks[0].evidence])
    run("report", "fine", "broken")
    assert '<p class="answer bad">broken: FAIL' in Path("report.html").read_text()
    perf(server, name="missed", number=2, slo="latency<=1us")
    perf(server, name="other", number=2)
    run("report", "fine", "other", "missed")
    assert '<p class="answer bad">missed: FAIL' in Path("report.html").read_text()
    assert "sizes a load test" in run("show", "broken", "--gpus", 2, status=2).stderr


def test_bad_data_is_called_by_its_keyword(server):
    with pytest.raises(evalkit.EvalkitError, match=r"^data, line 2"):
        evalkit.perf(url=server.url, data=[{"prompt": "a"}, {"prompt": None}])
