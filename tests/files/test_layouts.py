"""A table of questions gives the same requests and the same score in every layout."""

import csv
import json
from pathlib import Path
from random import Random
from typing import NamedTuple

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

import evalkit
from evalkit.plugin import Answer
from tests.support.scripted import says
from tests.support.sources import exam, turns, write_rows

PIECES = [
    *("river", "Café", "汉字", "what", "1,125", "010", "1.10", "no", "a, b", "x; y", '"quoted"', "it's", "{name}"),
    *("[INST]", "back\\slash", "<b>", "50%", "🙂", "tab\there", "two\nlines", "pipe|", "NaN", "null"),
]
LETTERS = "ABCD"


class Question(NamedTuple):
    passage: str
    text: str
    options: list[str]
    right: int

    @property
    def whole(self):
        return f"{self.passage}\n\n{self.text}"

    @property
    def answer(self):
        return self.options[self.right]

    @property
    def letter(self):
        return LETTERS[self.right]


def questions(seed):
    random = Random(seed)

    def phrase(first):
        return " ".join([first, *random.choices(PIECES, k=random.randint(0, 5))])

    return [
        Question(phrase(f"Read{n}"), phrase(f"Ask{n}x"), [phrase(f"pick{k}") for k in range(4)], random.randrange(4))
        for n in range(random.randint(6, 30))
    ]


def as_json(value, name="rows.json"):
    Path(name).write_text(json.dumps(value, ensure_ascii=False, indent=1), "utf-8")
    return name


def as_csv(rows, name="rows.csv", separator=",", encoding="utf-8"):
    with open(name, "w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return name


def as_workbook(rows, name="rows.xlsx"):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(name)
    return name


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    return "rows.parquet"


def as_folder(rows):
    Path("set").mkdir()
    write_rows(rows[:2], "set/a.jsonl")
    as_json(rows[2:4], "set/b.json")
    as_csv([list(rows[0]), *(row.values() for row in rows[4:])], "set/c.csv")
    Path("set/README.md").write_text("About the set.")
    return "set"


def plain(table):
    return [{"question": q.whole, "answer": q.answer} for q in table]


def cells(table):
    return [["Question", "Answer"], *([q.whole, q.answer] for q in table)]


def chat(q):
    return [{"role": "user", "content": q.whole}]


def sharegpt(q):
    return [{"from": "human", "value": q.whole}, {"from": "gpt", "value": q.answer}]


def squad(table):
    def paragraph(q):
        answers = [{"text": q.answer, "answer_start": 0}]
        return {"context": q.passage, "qas": [{"id": q.passage[:6], "question": q.text, "answers": answers}]}

    return {"version": "1.1", "data": [{"title": "All", "paragraphs": [paragraph(q) for q in table]}]}


def batch(q):
    body = {"model": "m", "messages": chat(q)}
    return {"custom_id": q.text[:6], "method": "POST", "url": "/v1/chat/completions", "body": body, "answer": q.answer}


# Each writes the table, and returns the file's name, or that and the options which it needs.
OPEN_LAYOUTS = {
    "lines": lambda t: write_rows(plain(t)),
    "array": lambda t: as_json(plain(t)),
    "csv": lambda t: as_csv(cells(t)),
    "csv from Excel": lambda t: as_csv(cells(t), separator=";", encoding="utf-8-sig"),
    "tsv": lambda t: as_csv(cells(t), "rows.tsv", "\t", "utf-16"),
    "xlsx": lambda t: as_workbook(cells(t)),
    "xlsx under a title": lambda t: as_workbook([["Our questions"], [], *cells(t)]),
    "parquet": lambda t: as_parquet(plain(t)),
    "folder": lambda t: as_folder(plain(t)),
    "with a context": lambda t: write_rows({"context": q.passage, "question": q.text, "answer": q.answer} for q in t),
    "alpaca": lambda t: as_json([{"instruction": q.passage, "input": q.text, "output": q.answer} for q in t]),
    "alpaca with no input": lambda t: as_json([{"instruction": q.whole, "input": "", "output": q.answer} for q in t]),
    "alpaca as csv": lambda t: as_csv([["instruction", "input", "output"], *([*q[:2], q.answer] for q in t)]),
    "sharegpt": lambda t: as_json([{"id": n, "conversations": sharegpt(q)} for n, q in enumerate(t)]),
    "sharegpt as parquet": lambda t: as_parquet([{"conversations": sharegpt(q)} for q in t]),
    "messages": lambda t: write_rows({"messages": chat(q), "answer": q.answer} for q in t),
    "batch": lambda t: write_rows(map(batch, t)),
    "squad": lambda t: as_json(squad(t)),
    "wrapped": lambda t: as_json({"canary": "x", "examples": [{"input": q.whole, "target": q.answer} for q in t]}),
    "by id": lambda t: as_json({f"q{n}": row for n, row in enumerate(plain(t))}),
    "by column": lambda t: as_json({"question": [q.whole for q in t], "answer": [q.answer for q in t]}),
    "dotted": lambda t: (
        write_rows({"id": n, "data": {"ask": q.whole}, "gold": [{"text": q.answer}]} for n, q in enumerate(t)),
        {"prompt_column": "data.ask", "answer_column": "gold.0.text"},
    ),
}


def listed(table, key="choices", options=list, answer=lambda q: q.right):
    return [{"question": q.whole, key: options(q.options), "answer": answer(q)} for q in table]


def by_letter(options):
    return dict(zip(LETTERS, options, strict=True))


def mmlu(table):
    return [[q.whole, *q.options, q.letter] for q in table]


def marks(q):
    return [int(place == q.right) for place in range(4)]


CHOICE_LAYOUTS = {
    "list": lambda t: write_rows(listed(t, answer=lambda q: q.letter)),
    "list with an index": lambda t: (write_rows(listed(t)), {"answer_format": "index"}),
    "list with the text": lambda t: as_parquet(listed(t, "options", answer=lambda q: q.answer)),
    "mapping": lambda t: write_rows(listed(t, "options", by_letter, lambda q: q.letter)),
    "another name": lambda t: (write_rows(listed(t, "menu", answer=lambda q: q.letter)), {"choices_column": "menu"}),
    "nested mapping": lambda t: (
        write_rows(listed(t, "data", lambda options: {"menu": by_letter(options)}, lambda q: q.letter)),
        {"choices_column": "data.menu"},
    ),
    "arc": lambda t: write_rows(
        {"question": q.whole, "choices": {"text": q.options, "label": list(LETTERS)}, "answerKey": q.letter} for q in t
    ),
    "truthfulqa": lambda t: write_rows(
        {"question": q.whole, "mc1_targets": {"choices": q.options, "labels": marks(q)}} for q in t
    ),
    "big-bench": lambda t: as_json(
        {"examples": [{"input": q.whole, "target_scores": dict(zip(q.options, marks(q), strict=True))} for q in t]}
    ),
    "columns": lambda t: as_csv([["question", *LETTERS, "answer"], *mmlu(t)]),
    "mmlu": lambda t: as_csv(mmlu(t)),
    "mmlu with row numbers": lambda t: as_csv([[n, *row] for n, row in enumerate(mmlu(t))]),
    "mmlu with empty columns": lambda t: as_csv([[*row, "", ""] for row in mmlu(t)]),
    "mmlu as xlsx": lambda t: as_workbook(mmlu(t)),
    "xlsx": lambda t: as_workbook([["Question", *(f"Option {letter}" for letter in LETTERS), "Answer"], *mmlu(t)]),
    "folder": lambda t: as_folder([dict(zip(["question", *LETTERS, "answer"], row, strict=True)) for row in mmlu(t)]),
}
EVERY = [*(("qa", name) for name in OPEN_LAYOUTS), *(("multiple_choice", name) for name in CHOICE_LAYOUTS)]


def options_for(task, layout, table):
    written = (OPEN_LAYOUTS if task == "qa" else CHOICE_LAYOUTS)[layout](table)
    name, more = written if isinstance(written, tuple) else (written, {})
    return {"task": task, "dataset_path": name, **more}


def prompt(task, q):
    if task == "qa":
        return q.whole
    options = "\n".join(f"{letter}. {option}" for letter, option in by_letter(q.options).items())
    return f"{q.whole}\n\n{options}\n\nAnswer with the letter of the right option."


def always_the_second(task, table):
    """A model's reply to each prompt, and how many of them are right."""
    replies = {prompt(task, q): q.options[1] if task == "qa" else "B" for q in table}
    return replies, sum(q.right == 1 for q in table)


def text_of(turn):
    if isinstance(turn.prompt, str):
        return turn.prompt
    (message,) = turn.prompt
    assert message.role == "user"
    return message.text


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("task", "layout"), EVERY)
def test_the_same_prompts_and_score(task, layout, seed):
    table = questions(seed)
    replies, right = always_the_second(task, table)
    made = exam(**options_for(task, layout, table))
    prompts = {key: text_of(made.turns[key]) for key in made.samples}
    assert sorted(prompts.values()) == sorted(replies)
    scores = [made.task.score(Answer(replies[prompts[key]]), s.reference, s.details) for key, s in made.samples.items()]
    assert sum(score.value for score in scores) == right


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", OPEN_LAYOUTS)
def test_perf_sends_what_eval_does(layout, seed):
    table = questions(seed)
    options = options_for("qa", layout, table)
    drawn = turns(len(table), dataset_path=options["dataset_path"], prompt_column=options.get("prompt_column"))
    assert sorted(map(text_of, drawn)) == sorted(q.whole for q in table)


@pytest.mark.parametrize(("task", "layout"), EVERY)
def test_the_same_requests_reach_a_server(task, layout, serve):
    table = questions(99)
    replies, right = always_the_second(task, table)
    server = serve(lambda seen: says(replies[seen.prompt]))
    options = options_for(task, layout, table)
    (made,) = evalkit.evaluate(url=server.url, no_test_connection=True, quiet=True, **options)
    sent = sorted((seen.body for seen in server.seen), key=lambda body: body["messages"][0]["content"])
    usual = {"model": "m", "max_tokens": 2048, "temperature": 0, "stream": True}
    usual["stream_options"] = {"include_usage": True}
    assert sent == [usual | {"messages": [{"role": "user", "content": text}]} for text in sorted(replies)]
    assert made.accuracy.correct == right
    assert made.accuracy.total == len(table)
