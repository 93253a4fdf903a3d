import json
import re
import runpy
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import evalkit
from evalkit.store import schema
from tests.support import defective, hub, reference
from tests.support.processes import EVALKIT, ROOT, query, run
from tests.support.scripted import error, says, streaming, with_logprobs
from tests.support.sources import write_rows
from tests.support.tool_server import ToolCaller

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_command_reference_is_current():
    assert (ROOT / "docs/commands.md").read_text() == reference.page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text, known = page.read_text(), reference.page()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor
    for line in re.findall(r"^evalkit .*", text, re.MULTILINE):
        assert "--plugin" in line or all(flag in known for flag in re.findall(r" (--[\w-]+)", line)), line


def run_line(line):
    """Run a line of shell that calls evalkit. An operator that it fails to quote reaches evalkit, which refuses it."""
    command, _, output = line.partition(" > ")
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    done = run(*list(lexer)[1:])
    if output:
        Path(output).write_text(done.stdout)


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/load-tests.md"])
@pytest.mark.usefixtures("undrawn")
def test_the_commands_and_the_code_run(page, serve, tmp_path, monkeypatch):
    """As written, but for the ports, the sizes of some runs, and a stand-in for the `llama-server` that is tuned.

    `view` never ends, and has tests of its own.
    """
    line, sound = "", defective.Model()
    # `ab` goes on until it is sure. `compare` cannot, so its baseline is slower by far more than a machine's noise.
    slowest, slow, fast = streaming(0.25, gap=0.03), streaming(0.05, gap=0.015), streaming(0.005, gap=0.003)

    def answer(seen):
        if line.startswith("evalkit check"):
            return sound(seen)
        if line.startswith("evalkit fidelity"):
            return with_logprobs(0.9)
        return (slowest if line.endswith("--name before") else slow if line.startswith("evalkit ab") else fast)(seen)

    server = sound.server = serve(answer)
    monkeypatch.delenv("EVALKIT_DB")
    problems = "".join(json.dumps({"question": f"Problem {n}", "answer": "#### 1"}) + "\n" for n in range(100))
    text, stand_in = (ROOT / page).read_text(), f"{sys.executable} -m tests.support.tunable {{port}} streaming"
    for written, here in {
        "http://127.0.0.1:8000": server.url,
        "http://127.0.0.1:8001": serve(fast).url,
        "threads: [2, 1]": "threads: [2]",
        "duration: 24": "number: 4\nwarmup_num: 0\nmax_level: 2",
        "--search rate --slo": "--search rate --rate 50 --max-level 50 --number 50 --slo",
        "command: llama-server": f"command: env PYTHONPATH={ROOT} {stand_in}",
    }.items():
        text = text.replace(written, here)
    for name, language, block in re.findall(r"(?:`([\w.]+)`:\n\n)?```(sh|python|csv|yaml)\n(.*?)```", text, re.DOTALL):
        if language in ("csv", "yaml"):
            Path(name).write_text(block)
        elif language == "python":
            assert run("-c", block, program=sys.executable).stdout
        for line in re.findall(r"^evalkit (?!view).*", block, re.MULTILINE) if language == "sh" else ():
            with ExitStack() as stack:
                if "gsm8k" in line:
                    published = {"openai/gsm8k": {"main/test-0.jsonl": problems.encode()}}
                    patch = stack.enter_context(monkeypatch.context())
                    stack.enter_context(hub.stand_in(published, patch, tmp_path / "hub"))
                run_line(line)
    assert {made["status"] for made in query("select status from runs", "results/evalkit.db")} == {"complete"}


def test_every_column_is_described():
    page = (ROOT / "docs/database.md").read_text()
    names = [item.name for table in schema.metadata.tables.values() for item in (table, *table.columns)]
    assert [name for name in names if not re.search(rf"`{name}`", page)] == []


def test_the_queries_run(perf, server):
    perf(server, number=3)
    evalkit.evaluate(url=server.url, task="qa", dataset_path=write_rows([{"question": "Q", "answer": "A"}]))
    for sql in blocks("docs/database.md", "sql"):
        assert query(sql)


def test_the_plugin_examples_work(server, tmp_path):
    (tmp_path / "mine.py").write_text("\n".join(blocks("docs/plugins.md", "python")))
    flags = ("perf", "--url", server.url, "--plugin", "mine.py", "--dataset", "sums", "--largest", 5, "-n", 3)
    run(*flags)
    assert server.prompts[-1].startswith("What is ")
    assert '"num_predict": 2048' in run(*flags, "--api", "ollama", "--dry-run").stdout
    assert "0 of 3 right" in run("eval", "--url", server.url, "--plugin", "mine.py", "--task", "reverse").stdout
    run(*flags[:5], "-n", 1, "--dataset", "personas", "--dataset-path", write_rows([{"Persona": "P", "Question": "Q"}]))
    assert [message["content"] for message in server.seen[-1].body["messages"]] == ["P", "Q"]
    assert "status 200" in run("check", *flags[1:5], "--only", "n_choices", status=1).stdout
    runpy.run_path("mine.py")["test_ollama"]()


def test_the_examples_of_a_task_file_and_a_scorer_work(serve):
    Path("mine.py").write_text("\n".join(blocks("docs/plugins.md", "python")))
    Path("capitals.toml").write_text(blocks("docs/tasks.md", "toml")[0].replace('"exact"', '"exact", "brief"'))
    Path("capitals.csv").write_text("country,capital,continent\nPeru,Lima,America\n")
    (made,) = evalkit.evaluate(url=serve(says("It is Lima.")).url, task="capitals.toml", plugin="mine.py")
    assert made.accuracy.score == 1
    assert {name: mean.score for name, mean in made.accuracy.other_scores.items()} == {"exact": 0, "brief": 1}


def test_the_plugin_example_of_traffic_works(serve, perf):
    caller = ToolCaller(rounds=2)
    server = serve(lambda seen: caller(seen) if "tools" in seen.body else says("Hello."))
    Path("mine.py").write_text("\n".join(blocks("docs/plugins.md", "python")))
    Path("sessions.csv").write_text("Start,Kind,Size\n0,chat,5\n0.2,agent,9\n0.4,chat,7\n")
    (made,) = perf(server, plugin="mine.py", dataset="sessions", dataset_path="sessions.csv", speed=2)
    assert {name: own.requests.ok for name, own in made.by_class.items()} == {"agent": 6, "chat": 2}
    assert made.slo.targets == ["agent: ttft<=2s", "chat: ttft<=500ms"]
    assert made.rate == 10


@pytest.fixture
def extended(tmp_path, monkeypatch):
    """A copy of the source with the additions that docs/architecture.md shows, which new processes import."""
    shutil.copytree(ROOT / "evalkit", "copy/evalkit", ignore=shutil.ignore_patterns("*.pyc.*"))  # being written
    page = (ROOT / "docs/architecture.md").read_text()
    edits = re.findall(r"In (?:`(\w+)` of )?`([\w/.]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL)
    assert len(edits) == 8
    ends = {"Run": "    resumes: list[Resume]\n", "_PLANNERS": "    (lambda settings: settings.sweep, sweep),\n"}
    ends |= {"usual_stop_rules": "        ServerGone,\n", "_DECLARED": "_DECLARED = (\n"}
    ends |= {"TOPICS": '    "Test correctness": {\n'}
    added = ""
    for place, name, code in edits:
        file = Path("copy", name)
        if place:
            file.write_text(added + file.read_text().replace(ends[place], f"{ends[place]}    {code}"))
            added = ""
        else:
            file.parent.mkdir(exist_ok=True)
            file.write_text(code)
            added = "" if file.stem == "__init__" else f"from .{file.stem} import *\n"
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "copy"))


def test_a_command_with_a_verdict_is_one_folder_and_one_line(extended, serve):
    flags = ("readable", "--url", serve(streaming(0.002)).url, "--quiet")
    assert run(*flags, "--least", 0.001, "--markdown", program=EVALKIT).stdout.startswith("**Pass. A user gets ")
    done = run(*flags, "--least", 1e15, "--json", "out.json", "--junit", "out.xml", status=1, program=EVALKIT)
    written = json.loads(Path("out.json").read_text())
    assert (written["verdict"], written["criteria"]) == ("fail", {"least": 1e15})
    assert done.stdout.startswith(written["message"][:60])
    assert f'<failure message="{written["reasons"][0]["text"]}"' in Path("out.xml").read_text()
    assert json.loads(run("show", "--json", "-", program=EVALKIT).stdout) == written
    run("report", program=EVALKIT)
    assert f'<p class="answer bad">{written["message"]}</p>' in Path("report.html").read_text()


def test_the_ways_to_add_a_planner_a_stop_rule_and_a_metric_work(extended, serve):
    flags = ("perf", "--url", serve(streaming(0.002, tokens=64)).url, "--parallel", 4, "-n", 400, "--json", "-")
    done = run(*flags, "--slo", "decode<=60s", program=EVALKIT)
    (made,) = json.loads(done.stdout)["runs"]
    assert made["stop_reason"] == "it used up its budget of tokens"
    assert made["decode"]["mean"] == pytest.approx(made["latency"]["mean"] - made["ttft"]["mean"])
    assert made["slo"]["attainment"] == 1
    assert "Decode" in done.stderr
    assert "decode.p50 ms" in run("compare", 1, 1, "--metric", "decode.p50", status=1, program=EVALKIT).stdout
    assert "decode.p50" in run("export", program=EVALKIT).stdout

    flags = ("perf", "--url", serve(error(503, "no")).url, "--no-test-connection", "-n", 2, "--parallel", 1, 2)
    assert "Run 2 had failures" in run(*flags, "--tag", "plan=cautious", status=1, program=EVALKIT).stderr
