"""Tasks that a file declares, scorer plugins, and several tasks in one command."""

import json
import re
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from tests.support.processes import query, run
from tests.support.scripted import error, says
from tests.support.sources import exam, write_rows

TOML = """\
dataset_path = "capitals.csv"
answer_column = "Capital"
subset_column = "Region"
prompt_template = "What is the capital of {Country}? {hint}"
scorers = ["exact", "f1"]
max_tokens = 12
"""
YAML = """\
dataset-path: capitals.csv
answer-column: Capital
subset-column: Region
prompt-template: What is the capital of {Country}? {hint}
scorers: [exact, f1]
max-tokens: 12
"""
SCORER = """
from evalkit.plugin import Score, Scorer, option, register

@register("brief")
class Brief(Scorer):
    needs_reference = False
    words: int = option(1)

    def score(self, answer, reference, details):
        count = len(answer.text.split())
        return Score(answer.text, count <= self.words, explanation=f"it has {count} words")
"""


@pytest.fixture
def capitals(serve):
    Path("own").mkdir()
    Path("own/capitals.csv").write_text("Country,Capital,Region,hint\nPeru,Lima,America,\nIndia,New Delhi,Asia,{x}\n")
    Path("own/task.toml").write_text(TOML)
    return serve(lambda seen: says("Lima" if "Peru" in seen.prompt else "Old Delhi"))


def evaluate(server, **options):
    return evalkit.evaluate(**{"url": server.url, "no_test_connection": True, "quiet": True} | options)


@pytest.mark.parametrize(("name", "text"), [("task.toml", TOML), ("task.yaml", YAML)])
def test_a_task_from_a_short_file(capitals, name, text, capsys):
    Path("own", name).write_text(text)
    (made,) = evaluate(capitals, task=Path("own", name))
    assert capitals.prompts == ["What is the capital of Peru? ", "What is the capital of India? {x}"]
    assert capitals.seen[0].body["max_tokens"] == 12
    assert (made.dataset, made.accuracy.metric, made.accuracy.score) == (name, "exact", 0.5)
    assert made.accuracy.other_scores["f1"].score == 0.75
    assert [own.name for own in made.accuracy.by_subset] == ["America", "Asia"]
    assert capsys.readouterr().err == ""
    assert "f1 is 0.50: it has 1 of the answer's 2 words" in run("show", "--wrong").stdout


def test_flags_beat_the_file_and_a_resume_keeps_them(capitals):
    Path("own/task.toml").write_text(TOML + "temperature = 0.5")
    answer, capitals.answer = capitals.answer, error(400, "no")
    evaluate(capitals, task="own/task.toml", temperature=0, max_tokens=5)
    capitals.answer = answer
    assert evalkit.evaluate(resume="latest", task="./own/task.toml")[0].accuracy.correct == 1
    assert (capitals.seen[-1].body["temperature"], capitals.seen[-1].body["max_tokens"]) == (0, 5)


def test_a_scorer_plugin_with_an_option_and_a_rescore_by_it(capitals):
    Path("brief.py").write_text(SCORER)
    Path("own/task.toml").write_text(TOML.replace('"exact", "f1"', '"brief"'))
    flags = ("--url", capitals.url, "--task", "own/task.toml", "--plugin", "brief.py")
    run("eval", *flags)
    assert "it has 2 words" in run("show", "--wrong").stdout
    Path("own/task.toml").write_text(TOML.replace('"exact", "f1"', '{name = "brief", words = 2}'))
    run("eval", *flags)
    assert "The scorers differ" in run("compare", 1, 2, status=1).stdout
    assert "1 of 2 scores changed" in run("eval", "--rescore", 1, "--plugin", "brief.py").stderr
    Path("own/task.toml").write_text(TOML)
    assert "Give --dataset-path" in run("eval", "--rescore", 1, status=2).stderr
    run("eval", "--rescore", 1, "--dataset-path", "own/capitals.csv")
    assert evalkit.show(1)[0].accuracy.metric == "exact"
    compared = " ".join(run("compare", 1, 2, status=1).stdout.split())
    assert "scored by different metrics (exact and accuracy); --rescore one of them" in compared
    assert "Send more requests" not in compared


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scorers", "scorer", "no key scorer. Did you mean scorers"),
        ("max_tokens = 12", 'url = "http://127.0.0.1:1"', "no key url"),
        ("max_tokens = 12", 'plugin = "x.py"', "no key plugin"),
        ('"f1"', '"f2"', "no scorer f2"),
        ('"f1"', '{name = "f1", beta = 2}', "no option beta"),
        ('"f1"', '"letter"', "goes with no other"),
        ('"exact", "f1"', '"letter"', "needs {choices}"),
        ('scorers = ["exact", "f1"]', "", "needs its scorers"),
        ("{hint}", "{hnit}", "'hnit' is missing"),
        ("{Country}", "{Cuontry}", "That flag defaults to {Cuontry} in the task's prompt_template."),
        ("{hint}", "{capital}", "would show the model the answer"),
        ("{Country}? {hint}", "it?", "needs {question}"),
        ("capitals.csv", "absent.csv", "absent.csv"),
        ("= 12", "= ", "cannot be read as a task's file"),
        ("= 12", '= "many"', "whole number"),
    ],
)
def test_a_mistake_in_the_file_is_named(capitals, old, new, message):
    Path("own/task.toml").write_text(TOML.replace(old, new))
    with pytest.raises(EvalkitError, match=re.escape(message)):
        evaluate(capitals, task="own/task.toml")
    assert capitals.seen == []


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{question} \\boxed{answer}", "P\n\nQ \\boxed{answer}"),
        ("{question} in {passage}", "Q in P"),
        ("{question}{context}", "QP"),
    ],
)
def test_a_passage_is_sent_once(template, prompt):
    write_rows([{"question": "Q", "passage": "P", "answer": "A"}])
    Path("t.toml").write_text(f"dataset_path = 'rows.jsonl'\nscorers = 'exact'\nprompt_template = '{template}'")
    assert [turn.text for turn in exam(task="t.toml").turns.values()] == [prompt]


def test_the_number_scorer_reads_decimal_commas_as_qa_does(serve):
    write_rows([{"question": "Half of 5?", "answer": "2,5"}, {"question": "9 / 8?", "answer": "1,125"}])
    Path("t.toml").write_text("dataset_path = 'rows.jsonl'\nscorers = 'number'")
    server = serve(lambda seen: says("2.5" if "Half" in seen.prompt else "1.125"))
    assert evaluate(server, task="t.toml")[0].accuracy.score == 1


@pytest.mark.usefixtures("undrawn")
def test_several_tasks_each_have_their_own_data_and_options(capitals):
    Path("data").mkdir()
    write_rows([{"question": "Peru?", "answer": "It is Lima"}], "data/qa.jsonl")
    write_rows([{"question": "1 + 1?", "answer": 2}], "data/gsm8k.jsonl")
    options = {"task": "qa,gsm8k,own/task.toml", "dataset_path": "data", "match": "f1", "parallel": [1, 2]}
    runs = evaluate(capitals, **options, name="suite")
    assert [(own.dataset, own.accuracy.score) for own in runs[::2]] == [("qa", 0.5), ("gsm8k", 0), ("task.toml", 0.5)]
    assert [level.task for level in runs.under_load.levels] == ["qa", "gsm8k", "task.toml"]
    assert [seen.body["max_tokens"] for seen in capitals.seen] == [2048] * 4 + [12] * 4
    assert json.loads(run("show", 3, "--config").stdout)["task"] == ["gsm8k"]
    run("runs", "--delete", 5, 6, "--yes")
    assert [own.accuracy.total for own in evalkit.evaluate(resume="suite")] == [1, 1, 1, 1, 2, 2]
    assert len(capitals.seen) == 12
    assert evalkit.evaluate(rescore="suite", match="exact")[0].accuracy.score == 0
    assert [row["config"].count("match") for row in query("select config from runs")] == [0] * 6
    run("report", "suite")


@pytest.mark.usefixtures("undrawn")
def test_suites_are_compared_task_by_task(serve):
    def suite(name, reply):
        rows = write_rows([{"question": f"Question {n}?", "answer": 7} for n in range(10)])
        Path("t.toml").write_text("scorers = 'number'\nprompt_template = 'Mine: {question}'")
        evaluate(serve(lambda seen: says(reply(seen.prompt))), task=["qa", "t.toml"], dataset_path=rows, name=name)

    suite("before", lambda _: "7")
    suite("after", lambda prompt: "It must be <b>8</b>." if "Mine" in prompt else "7")
    done = run("compare", "before", "after", "--fail-on-regression", "--json", "out.json", status=1)
    levels = json.loads(Path("out.json").read_text())["levels"]
    assert [(level["task"], level["accuracy"]["verdict"]) for level in levels] == [("qa", "same"), ("t.toml", "worse")]
    assert re.search(r"Question +Mine: Question 0\?\nReference +7\nBaseline +7\nCandidate +It must", done.stdout)
    run("report", "before", "after", "--output", "report.html")
    assert "It must be &lt;b&gt;8" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": ["qa", "qa"]}, "qa twice"),
        ({"task": ["gsm8k", "mmlu"], "dataset_path": "rows.jsonl"}, "has its own data"),
        ({"task": ["qa", "transcribe"], "dataset_path": "rows.jsonl"}, "different APIs"),
        ({"task": "absent.toml"}, "no such file"),
    ],
)
def test_tasks_that_do_not_go_together(server, options, message):
    with pytest.raises(EvalkitError, match=message):
        evaluate(server, **options)


def test_media_is_read_when_it_is_asked():
    Path("lazy.py").write_text(
        "from evalkit.plugin import *\n"
        "from pathlib import Path\n"
        "@register('lazy')\n"
        "class Lazy(Task):\n"
        "    def load(self, context):\n"
        "        yield Sample('What?', 'x', media=[lambda: Image(Path('image').read_bytes()), 'Look.'])\n"
        "@register('eager')\n"
        "class Eager(Task):\n"
        "    def load(self, context):\n"
        "        yield Sample('What?', 'x', media=[Image(b'one'), 'Look.'])\n"
    )
    Path("image").write_bytes(b"one")
    lazy, eager = (exam(task=name, plugin="lazy.py") for name in ("lazy", "eager"))
    assert lazy.fingerprint == eager.fingerprint
    Path("image").write_bytes(b"two")
    question, image, text = lazy.with_media(*lazy.samples).messages[0].parts
    assert (question, image.data, text) == ("What?", b"two", "Look.")
