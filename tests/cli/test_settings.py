"""Flags, config files and keywords are the same settings, and a command takes only those that it uses."""

import inspect
import json
import sys
from datetime import date
from pathlib import Path
from random import Random

import pandas as pd
import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.commands import COMMANDS, load
from tests.support import stub
from tests.support.processes import ROOT, run, stored
from tests.support.scripted import says

OPTIONS = {name: option for command in ("perf", "eval", "compare") for name, option in load(command).options().items()}
FRACTIONS = [name for name, option in OPTIONS.items() if option.fraction == "decimal"]


def test_every_fraction_is_read_by_the_one_type():
    options = [option for name in COMMANDS if name != "serve" for option in load(name).options().values()]
    assert all(option.fraction for option in options if option.metavar in ("FRACTION", "POINTS"))
    assert sorted(FRACTIONS) == ["abandon", "min_score", "precision", "slo_attainment", "threshold"]


@pytest.mark.parametrize("name", FRACTIONS)
def test_a_fraction_means_the_same_for_every_option(name):
    convert = OPTIONS[name].convert
    assert [convert(value) for value in ("5%", " 5 %", "0.05", 0.05, "1%")] == [0.05, 0.05, 0.05, 0.05, 0.01]
    for value in (5, "5", 5.0, 1, "1"):
        with pytest.raises(EvalkitError, match=rf"(could mean|Write) {float(value):g}% or "):
            convert(value)
    for value in ("nan", "inf%", "-5%", "five", True, "5%%"):
        with pytest.raises(EvalkitError, match=name.replace("_", "-")):
            convert(value)


def test_all_is_1_point_0_only_where_nothing_more_is_allowed():
    assert OPTIONS["slo_attainment"].convert(1.0) == OPTIONS["min_score"].convert("1.0") == 1
    with pytest.raises(EvalkitError, match="could mean 1% or 100%"):
        OPTIONS["threshold"].convert(1.0)
    with pytest.raises(EvalkitError, match="at most 100%, not 101%"):
        OPTIONS["min_score"].convert("101%")


def test_a_drop_is_in_points():
    convert = OPTIONS["max_drop"].convert
    assert [convert(value) for value in (2, "5", "2%", "0.5%", 0, 1.5)] == [0.02, 0.05, 0.02, 0.005, 0, 0.015]
    with pytest.raises(EvalkitError, match=r"could mean 0\.02% or 2%"):
        convert(0.02)


@pytest.mark.parametrize("name", [*FRACTIONS, "max_drop"])
def test_a_stored_fraction_reads_back_the_same(name):
    option, random = OPTIONS[name], Random(0)
    for value in (min(float(option.maximum), 10 ** random.uniform(-6, 1)) for _ in range(200)):
        assert option.convert(json.loads(json.dumps(option.written(value)))) == pytest.approx(value, rel=1e-11)


def test_python_reads_a_threshold_as_the_command_line_does(perf, server):
    perf(server, number=2, repeat=2)
    results = evalkit.open_results()
    for call in (results.compare, lambda *_, **options: results.history(1, **options)):
        with pytest.raises(EvalkitError, match="5% or 500%"):
            call(1, 2, threshold=5)
    with pytest.raises(EvalkitError, match="5% or 500%"):
        evalkit.ab(server.url, server.url, threshold=5)
    printed = run("compare", 1, 2, "--threshold", "7%", "--metric", "ttft.p50,tpot.p50", "--json", "-", status=1).stdout
    assert results.compare(1, 2, threshold="7%", metric="ttft.p50,tpot.p50").to_dict() == json.loads(printed)


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        *((("ab", "A", "B"), *pair) for pair in [("max_drop", 2), ("gpus", 2), ("repeat", 2), ("precision", "2%")]),
        *((("ab", "A", "B"), name, True) for name in ("all_percentiles", "fail_on_slo", "sweep")),
        *((("tune", "t.json"), name, True) for name in ("all_percentiles", "fail_on_slo")),
        (("fidelity", "A"), "rate", 1),
        (("check",), "parallel", 2),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(words, name, value):
    Path("t.json").write_text("{}")
    flag = "--" + name.replace("_", "-")
    assert flag in run(*words, flag, *([] if value is True else [value]), status=2).stderr
    with pytest.raises(EvalkitError, match=name):
        getattr(evalkit, words[0])(*words[1:], **{name: value})


def test_keywords_write_the_same_outputs(perf, server, capsys):
    runs = perf(server, number=2, json="out.json", junit="out.xml", markdown=True)
    assert json.loads(Path("out.json").read_text()) == runs.to_dict()
    assert Path("out.xml").exists()
    assert "| p50 |" in capsys.readouterr().out


def test_dir_lists_the_api_and_nothing_else():
    assert dir(evalkit) == sorted(evalkit.__all__)
    assert all(inspect.getdoc(getattr(evalkit, name)) for name in dir(evalkit))


def test_editors_and_notebooks_see_the_keywords():
    assert (ROOT / "evalkit/__init__.pyi").read_text() == stub.text(), "run `make docs`"
    parameter = inspect.signature(evalkit.ab).parameters["threshold"]
    assert (parameter.default, parameter.annotation) == (0.05, float)


@pytest.mark.slow
def test_a_type_checker_takes_right_keywords_and_refuses_wrong_ones(monkeypatch):
    lines = [
        "import evalkit",
        "evalkit.perf(url='u', parallel=[1, 8], duration='2m', temperature=0, tag={'a': 'b'}, mine=1)[0].ttft",
        "evalkit.ab('a', 'b', threshold='5%', parallel=8).levels",
        "evalkit.perf(multi_turn='yes')",
        "evalkit.evaluate(limit=[1])",
    ]
    Path("use.py").write_text("\n".join(lines))
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    words = ("-m", "mypy", "use.py", "--follow-imports=silent", "--cache-dir", ROOT / ".mypy_cache/stub")
    errors = run(*words, "--no-site-packages", "--ignore-missing-imports", program=sys.executable, status=1).stdout
    assert [line.split(":")[1] for line in errors.splitlines() if ": error" in line] == ["4", "5"]


@pytest.mark.parametrize(
    "data",
    [
        ["one", "两"],
        [{"prompt": "one"}, {"prompt": "两"}],
        pd.DataFrame({"prompt": ["one", "两"]}),
        pd.Series(["one", "两"]),
    ],
    ids=["texts", "rows", "frame", "series"],
)
def test_prompts_can_be_a_list_or_a_frame(perf, server, data):
    perf(server, data=data, number=2, max_tokens=1)
    assert sorted(server.prompts) == ["one", "两"]


def test_samples_can_be_a_frame_whose_whole_numbers_stay_whole(serve):
    frame = pd.DataFrame({"question": ["1 + 2?", "2 + 1?", "What?"], "answer": [3, 3, None]})
    options = {"url": serve(says("3")).url, "task": "qa", "quiet": True}
    with pytest.raises(EvalkitError, match="line 3"):
        evalkit.evaluate(data=frame, **options)
    (made,) = evalkit.evaluate(data=frame, skip_bad_rows=True, **options)
    assert (made.accuracy.correct, made.accuracy.total, len(stored())) == (2, 2, 2)
    assert list(evalkit.open_results().scores().reference) == ["3", "3"]


def test_a_frame_may_hold_arrows_lists(serve):
    pd.DataFrame({"question": ["Which?"], "choices": [["x", "y"]], "answer": ["y"]}).to_parquet("rows.parquet")
    frame, url = pd.read_parquet("rows.parquet", dtype_backend="pyarrow"), serve(says("y")).url
    assert evalkit.evaluate(url=url, task="multiple_choice", data=frame, quiet=True)[0].accuracy.score == 1


def test_a_float32_or_a_date_is_the_answer_that_it_shows(serve):
    frame = pd.DataFrame({"question": ["A?", "B?"], "answer": pd.array([0.1, 0.1], "float32")}).set_axis([7, 7])
    frame.to_parquet("rows.parquet", index=False)
    for given, answer in (
        ({"data": frame}, "0.1"),
        ({"dataset_path": "rows.parquet"}, "0.1"),
        ({"data": frame.assign(answer=date(2020, 1, 2))}, "2020-01-02"),
    ):
        assert evalkit.evaluate(url=serve(says(answer)).url, task="qa", quiet=True, **given)[0].accuracy.score == 1


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"prompts": ["a"]}, "Give that as data"),
        ({"dataset_path": pd.DataFrame({"prompt": ["a"]})}, "Give that as data"),
        ({"data": "file.csv"}, "dataset_path"),
        ({"data": ["a"], "dataset_path": "file.csv"}, "Leave one out"),
        ({"data": [{"prompt": object()}]}, "Convert"),
    ],
)
def test_rows_in_the_wrong_place_get_a_cure(perf, server, options, cure):
    with pytest.raises(EvalkitError, match=cure):
        perf(server, **options)


def test_turning_the_sweep_off_keeps_a_files_load(server):
    Path("load.yaml").write_text("parallel: 3")
    assert evalkit.perf(url=server.url, config="load.yaml", sweep=False, number=3)[0].concurrency == 3
