"""The hashes that stored runs are matched by. Each value here is what release 0.1.0 gave, and must stay."""

import shutil

import pytest

import evalkit
from tests.support.processes import ROOT, query
from tests.support.scripted import says
from tests.support.sources import exam, write_rows

RELEASED = ROOT / "tests/store/released"
QUESTIONS = [{"question": f"What is {n} + 1?", "answer": n + 1, "subset": "ab"[n % 2]} for n in range(8)]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]

PERF = {
    "defaults": ({}, "0287aeffdf8b57f8"),
    "lengths": ({"input_tokens": 16, "output_tokens": 4, "ignore_eos": True, "seed": 3}, "e68390114253aa45"),
    "ranges": ({"min_prompt_length": 8, "max_prompt_length": 32, "max_tokens": [2, 6]}, "02e49a731dd46161"),
    "rate": ({"rate": 50, "burstiness": 0.5, "temperature": 0.7, "extra_args": {"top_k": 5}}, "51cab7192d169c9f"),
    "scenario": ({"scenario": "chat", "think_time": 0}, "d77ce53eff451c40"),
    "prompt": ({"prompt": "Is key=value a pair?", "api": "openai_responses"}, "2669063c61a758e5"),
    "file": ({"dataset_path": "rows.jsonl", "prompt_column": "question", "tools": "tools.jsonl"}, "3383bd23fff4f0da"),
}
EVALS = {
    "plain": ({"task": "gsm8k"}, "b831452b29e47a42"),
    "shaped": (
        {"task": "qa", "few_shot": 2, "limit": 3, "max_tokens": 9, "prompt_template": "Q: {question}"},
        "88faa67d31a0c5bc",
    ),
}


@pytest.fixture(autouse=True)
def files():
    write_rows(QUESTIONS)
    write_rows(TOOLS, "tools.jsonl")


@pytest.mark.parametrize("name", PERF)
def test_the_workload_hash_of_perf(perf, serve, name):
    options, expected = PERF[name]
    assert perf(serve(says("a")), number=1, **options)[0].workload_hash == expected


@pytest.mark.parametrize("name", EVALS)
def test_the_workload_hash_of_an_eval(serve, name):
    options, expected = EVALS[name]
    assert evalkit.evaluate(url=serve(says("a")).url, dataset_path="rows.jsonl", **options)[0].workload_hash == expected


@pytest.mark.parametrize(
    ("task", "row", "expected"),
    [
        ("gsm8k", QUESTIONS[0], "b685f06f5aa6a757"),
        ("qa", {"question": "Où?", "context": "汉字", "answer": "ici"}, "8c827d8bf414b962"),
        ("multiple_choice", {"question": "Which?", "choices": ["x", "y"], "answer": "B"}, "00be60c163547a2e"),
        ("classify", {"text": "good", "label": "positive"}, "4b95da75abcfc684"),
        (
            "tool_call",
            {"question": "Call", "tools": TOOLS, "answer": {"name": "f", "arguments": {}}},
            "430eadaf6b2609dd",
        ),
    ],
)
def test_sample_ids(task, row, expected):
    options = {"labels": ["positive", "negative"]} if task == "classify" else {}
    made = exam(task=task, dataset_path=write_rows([row, row]), **options)
    assert list(made.samples) == [expected, f"{expected}-2"]


def test_an_eval_that_the_release_left_interrupted_resumes(serve):
    """The release answered three of the first level's eight questions, rightly, and never began the second level."""
    shutil.copy(RELEASED / "interrupted_eval.db", "evalkit.db")
    before = query("select * from scores order by seq")
    server = serve(says("#### 0"))
    first, second = evalkit.evaluate(resume="stopped", url=server.url, no_test_connection=True)
    assert first.id == 1
    assert first.status == "complete"
    assert first.accuracy.total == 8
    assert first.accuracy.correct == 3
    assert second.concurrency == 2
    assert second.accuracy.total == 8
    assert second.workload_hash == first.workload_hash
    assert len(server.seen) == 5 + 8
    assert [row["sample_id"] for row in query("select * from scores order by run_id, seq")[:3]] == [
        row["sample_id"] for row in before
    ]
