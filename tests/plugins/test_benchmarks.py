"""The named benchmarks, each from files in its published layout."""

import csv
import io
import json
import re
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.plugin import Answer, find_scorer
from evalkit.workload import tokenizer
from tests.support.hub import GATED, stand_in
from tests.support.processes import query, run
from tests.support.scripted import says
from tests.support.sources import exam, write_rows


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def table(rows):
    writer = csv.DictWriter(file := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue().encode()


def gpqa(number):
    wrong = {f"Incorrect Answer {place}": f"wrong {place}" for place in (1, 2, 3)}
    about = {"Explanation": "Because", "High-level domain": "Physics", "Question Writer": "Someone"}
    return {"Pre-Revision Question": "Old", "Question": f"Q{number}?", "Correct Answer": "right\n", **wrong, **about}


def mmlu_pro(question, worked=""):
    options = [*(f"wrong {place}" for place in range(9)), "right"]
    answer = {"answer": "J", "answer_index": 9, "cot_content": worked}
    return {"question_id": 1, "question": question, "options": options, **answer, "category": "law", "src": "ori_mmlu"}


def ceval(question):
    return [
        {"id": 0, "question": question, "A": "甲", "B": "right", "C": "丙", "D": "丁", "answer": "B", "explanation": ""}
    ]


SHARD = "00000-of-00001.parquet"
MATH = {
    "problem": "Half?",
    "solution": r"So \boxed{\frac12}",
    "answer": r"\frac{1}{2}",
    "subject": "Algebra",
    "level": 1,
}
AIME = {"id": 1, "problem": "Five squared?", "solution": "It is 25", "answer": "025", "url": "u", "year": "2024"}
HUB = {
    "TIGER-Lab/MMLU-Pro": {
        f"data/test-{SHARD}": parquet([mmlu_pro("Q?")]),
        f"data/validation-{SHARD}": parquet([mmlu_pro("Example?", "Worked. The answer is (J).")]),
    },
    "Idavidrein/gpqa": {"gpqa_diamond.csv": table([gpqa(0)]), "gpqa_main.csv": table([gpqa(1), gpqa(2)])},
    "ceval/ceval-exam": {
        f"{subject}/{split}-{SHARD}": parquet(ceval(f"{subject} {split}"))
        for subject in ("law", "logic")
        for split in ("val", "dev", "test")
    },
    "HuggingFaceH4/MATH-500": {"test.jsonl": json.dumps(MATH | {"unique_id": "test/1.json"}).encode()},
    "HuggingFaceH4/aime_2024": {f"data/train-{SHARD}": parquet([AIME])},
}


def knowing(seen):
    if letter := re.search(r"^(\w)\. right$", seen.prompt, re.MULTILINE):
        return says(f"答案：{letter[1]}" if "答案" in seen.prompt else f"I think so. The answer is ({letter[1]}).")
    return says(r"It is \boxed{0.5}." if "Half" in seen.prompt else r"\boxed{25}")


def test_five_from_the_hub_in_one_command(serve, monkeypatch, tmp_path):
    server, tasks = serve(knowing), ["mmlu_pro", "gpqa", "ceval", "math500", "aime"]
    with stand_in(HUB, monkeypatch, tmp_path / "cache"):
        done = run("eval", "--url", server.url, "--task", *tasks, "--quiet")
        runs = evalkit.show()
        run("eval", "--url", server.url, "--task", "ceval", "mmlu_pro", "--few-shot", 1, "--no-test-connection")
    assert done.stderr == ""
    assert not any(own.warns("prompts_reused") for own in runs)
    assert [(own.dataset, own.accuracy.correct) for own in runs] == list(zip(tasks, [1, 1, 2, 1, 1], strict=True))
    subsets = [[subset.name for subset in own.accuracy.by_subset] for own in runs]
    assert subsets == [["law"], ["Physics"], ["law", "logic"], ["Algebra"], []]
    assert re.search(r"^ +3 +ceval +1 +100\.0 ", done.stdout, re.MULTILINE)
    assert max(map(len, done.stdout.splitlines())) <= 80
    logic, law = ([message["content"] for message in seen.body["messages"]] for seen in server.seen[-2:])
    assert [text.split("\n")[0] for text in logic] == ["logic dev", "B", "logic val"]
    assert law[1] == "Worked. The answer is (J)."


def test_tasks_have_their_own_names_on_modelscope(serve, monkeypatch, tmp_path):
    following = {"key": 1, "prompt": "Hi", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    mirrors = {
        "AI-ModelScope/gpqa_diamond": {"train.jsonl": json.dumps(gpqa(0)).encode()},
        "evalscope/ceval": HUB["ceval/ceval-exam"],
        "AI-ModelScope/MATH-500": HUB["HuggingFaceH4/MATH-500"],
        "opencompass/ifeval": {"ifeval_input_data.jsonl": json.dumps(following).encode()},
    }
    tasks = ["gpqa", "ceval", "math500", "ifeval"]
    with stand_in(mirrors, monkeypatch, tmp_path / "cache"):
        run("eval", "--url", serve(knowing).url, "--task", *tasks, "--data-source", "modelscope")
    assert [made.accuracy.correct for made in evalkit.show()] == [1, 2, 1, 1]


def test_a_gated_set_is_called_that(server, monkeypatch, tmp_path):
    with stand_in({"Idavidrein/gpqa": {"gpqa_diamond.csv": GATED}}, monkeypatch, tmp_path / "cache"):
        done = run("eval", "--url", server.url, "--task", "gpqa", status=2)
    assert re.search("it is gated.*HF_TOKEN", done.stderr)


@pytest.mark.parametrize(("bad", "status"), [(2, 0), (4, 2)])
def test_only_a_few_bad_rows_of_a_downloaded_set_are_skipped(bad, status, serve, monkeypatch, tmp_path):
    good = [{"json_schema": json.dumps({"title": title})} for title in "ab"]
    broken = [{"json_schema": json.dumps(schema)} for schema in ({"type": 1}, {"$ref": "other.json"})] * (bad // 2)
    files = {"Github_easy": good[:1] + broken, "Snowplow": good[1:], "data": good + broken}
    published = {f"{folder}/test-{SHARD}": parquet(rows) for folder, rows in files.items()}
    with stand_in({"epfl-dlab/JSONSchemaBench": published}, monkeypatch, tmp_path / "cache"):
        done = run("eval", "--url", serve(says("{}")).url, "--task", "json_schema", status=status)
    if status:
        assert re.search("4 of 6 downloaded rows are bad.*--skip-bad-rows", done.stderr, re.DOTALL)
    else:
        assert "Skipped 2 bad rows of 4" in done.stderr
        assert [row["subset"] for row in query("select subset from scores")] == ["Github_easy"] * 2 + ["Snowplow"] * 2
    with pytest.raises(EvalkitError, match="line 3: its schema is not valid"):
        exam(task="json_schema", dataset_path=write_rows(good + broken))


def places(made):
    return {sample.question: sample.reference for sample in made.samples.values()}


def test_options_are_shuffled_by_the_seed_and_not_by_the_rows_order():
    rows = list(map(gpqa, range(200)))
    Path("gpqa.csv").write_bytes(table(rows))
    made = exam(task="gpqa", dataset_path="gpqa.csv")
    assert all(f"{own.reference}. right" in own.values["choices"] for own in made.samples.values())
    assert sorted(Counter(places(made).values())) == list("ABCD")
    assert max(Counter(places(made).values()).values()) < 70
    assert places(exam(task="gpqa", dataset_path=write_rows(rows[::-1]))) == places(made)
    assert places(exam(task="gpqa", dataset_path="gpqa.csv", seed=1)) != places(made)


def test_a_file_whose_right_option_is_always_first_is_shuffled(capsys):
    path = write_rows([{"question": f"Q{n}", "options": ["right", "b", "c"], "answer": "A"} for n in range(30)])
    made = exam(task="mmlu_pro", dataset_path=path)
    assert set(places(made).values()) == set("ABC")
    assert all(own.details["ABC".index(own.reference)] == "right" for own in made.samples.values())
    assert "shuffled" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reference", "reply", "value"),
    [
        (r"\frac{\sqrt{2}}{2}", r"\boxed{\frac{1}{\sqrt2}}", 1),
        (r"x^2+2x+1", r"So $\boxed{(x+1)^2}$.", 1),
        (r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(3,\pi/2)}", 1),
        (r"1.6\times10^{-19}", r"\boxed{3.2\times10^{-19}}", 0),
        (r"1.6\times10^{-19}", r"\boxed{16\cdot10^{-20}}", 1),
        (r"\frac{1}{2^{99}}", r"\boxed{\frac{1}{2^{98}}}", 0),
        (r"\frac{1}{20!}", r"\boxed{\frac{1}{21!}}", 0),
        (r"\sqrt{2}+\sqrt{3}", r"\boxed{\sqrt{5+2\sqrt{6}}}", 1),
        (r"52_8", r"\boxed{52_9}", 0),
        (r"4210_{5}", r"\boxed{4210_5}", 1),
        (r"15", r"\boxed{\text{not } 15}", 0),
        (r"113", "The answer is not 113.", 0),
        (r"(3,4)", r"\boxed{(4,3)}", 0),
        (r"[0,1)", r"\boxed{[0,1]}", 0),
        (r"1,-2", r"\boxed{-2} and \boxed{1}", 1),
        (r"\text{Evelyn}", r"\boxed{Evelyn}", 1),
        (r"90^\circ", r"\boxed{90}", 1),
        (r"10{,}000", r"\boxed{10000}", 1),
        (r"2\sqrt{3}", r"\boxed{2}", 0),
        (r"2", r"\boxed{2\sqrt{3}}", 0),
        (r"\frac{1}{3}", r"\boxed{0.333333}", 0),
        (r"\pi", r"\boxed{3.14159265}", 0),
        (r"025", r"First \boxed{7}. No: \boxed{25}", 1),
        (r"25", r"\boxed{25} or \boxed{26}", 0),
        (r"\sqrt{2}", r"\boxed{\sqrt{2", 0),
        (r"\sqrt{2}", r"\boxed{9^{9^{9^{9}}}}", 0),
    ],
)
def test_mathematical_equivalence(reference, reply, value):
    scorer = find_scorer("math")
    assert scorer.score(Answer(reply), reference, scorer.prepare([reference], {})).value == value


def test_a_reply_is_never_run_as_code():
    reply = r"\boxed{__import__('pathlib').Path('ran').touch()}"
    assert find_scorer("math").score(Answer(reply), "", ["x+1"]).value == 0
    assert not Path("ran").exists()


AGE = {
    "type": "object",
    "properties": {"age": {"$ref": "#/$defs/n"}},
    "required": ["age"],
    "$defs": {"n": {"minimum": 0}},
}


def test_schemas_are_asked_with_and_without_response_format(serve):
    free = {"a": '```json\n{"age": 1}\n```', "b": '{"age": -1}', "c": '{"age": NaN}'}
    held = {"a": '```json\n{"age": 1}\n```', "b": '{"age": 1}', "c": '{"age": 2}'}
    server = serve(lambda seen: says((held if "response_format" in seen.body else free)[seen.prompt[0]]))
    path = write_rows([{"prompt": name, "schema": AGE} for name in "abc"])
    usual = {"url": server.url, "task": "json_schema", "dataset_path": path, "no_test_connection": True}
    accuracy = evalkit.evaluate(**usual)[0].accuracy
    assert [(own.name, own.correct) for own in accuracy.by_variant] == [("prompt_only", 1), ("response_format", 2)]
    assert accuracy.other_scores["is JSON"].score == pytest.approx(4 / 6)
    assert server.seen[1].body["response_format"]["json_schema"] == {"name": "answer", "strict": True, "schema": AGE}
    assert json.dumps(AGE) in server.prompts[0]
    assert "at $.age: -1 is less than the minimum of 0" in run("show", "--wrong").stdout
    assert evalkit.evaluate(**usual, limit=1)[0].accuracy.total == 2
    assert evalkit.evaluate(**usual, subset="response_format")[0].accuracy.correct == 2


def test_a_schema_alone_is_a_row():
    made = exam(task="json_schema", dataset_path=write_rows([{"json_schema": json.dumps(AGE), "unique_id": "o1"}]))
    assert [turn.text.count('"$defs"') for turn in made.turns.values()] == [1, 1]


def test_no_reference_of_a_schema_is_fetched(server):
    for schema in ({"$ref": f"{server.url}/a"}, {"$id": f"{server.url}/a", "items": {"$ref": "b"}}):
        with pytest.raises(EvalkitError, match="nothing is fetched"):
            exam(task="json_schema", dataset_path=write_rows([{"schema": schema}]))
        details = {"schema": schema, "may_be_fenced": False}
        assert find_scorer("json_schema").score(Answer("[1]"), "", details)["fits the schema"].value == 0
    assert server.gets == []


@pytest.mark.parametrize("model", ["smol", "gpt2"])
@pytest.mark.slow
def test_a_needles_prompt_has_its_length_and_its_depth(model, request):
    folder = request.getfixturevalue(model)
    made = exam(task="needle", tokenizer_path=folder, input_tokens=[100, 333, 2048], trials=2)
    assert len(made.turns) == 30
    own = tokenizer.load(str(folder))
    for key, turn in made.turns.items():
        sample = made.samples[key]
        length, depth = map(int, re.findall(r"\d+", sample.subset))
        assert len(own.encode(own.template.render(turn.messages) if own.template else turn.text)) == length
        assert re.findall(r"\d+", turn.text) == [sample.reference]
        if length == 2048:
            assert turn.text.index(sample.reference) / len(turn.text) == pytest.approx(depth / 100, abs=0.03)
    assert made.samples.keys() == exam(task="needle", input_tokens=[100, 333, 2048], trials=2).samples.keys()


def test_needle_maps_what_a_server_forgets(serve):
    server = serve(lambda seen: says(" ".join(re.findall(r"\d+", " ".join(seen.prompt.split()[-300:]))) or "None."))
    done = run("eval", "--url", server.url, "--task", "needle", "--input-tokens", 200, 1000, "--no-test-connection")
    assert re.search(r"^200 tokens( +100\.0){5}\n1000 tokens( +0\.0){3}( +100\.0){2}$", done.stdout, re.MULTILINE)
    assert "too short" in run("eval", "--url", server.url, "--task", "needle", "--input-tokens", 5, status=2).stderr
