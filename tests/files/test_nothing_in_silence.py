"""No field that changes the prompt is dropped in silence, no value is guessed at in silence, and advice works."""

import json
import zipfile
from datetime import datetime
from pathlib import Path

import openpyxl
import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.files import tables
from evalkit.plugin import Answer, Message
from tests.support.processes import run, stored
from tests.support.scripted import says
from tests.support.sources import exam, turns, write_rows


def written(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, "utf-8")
    return name


def references(**options):
    return {sample.question: sample.reference for sample in exam(**options).samples.values()}


ROW = {
    "system": "Answer in French.",
    "history": [["Hello", "Bonjour"]],
    "context": "England is a country.",
    "question": "Its capital?",
    "answer": "Londres",
    "label": "geography",
}
MESSAGES = [
    {"role": "system", "content": "Answer in French."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Bonjour"},
    {"role": "user", "content": "England is a country.\n\nIts capital?"},
]


def test_perf_sends_a_rows_system_history_and_context_and_stores_its_label(perf, server):
    perf(server, dataset_path=write_rows([ROW]), number=1)
    assert server.seen[0].body["messages"] == MESSAGES
    assert stored()[0]["label"] == "geography"


def test_eval_sends_them_too(server):
    evalkit.evaluate(url=server.url, task="qa", dataset_path=write_rows([ROW]), quiet=True)
    assert server.seen[-1].body["messages"] == MESSAGES


@pytest.mark.parametrize("command", [["perf", "-n", 1], ["eval", "--task", "qa"]])
def test_they_reach_a_completions_route_as_text(command, server):
    run(*command, "--url", f"{server.url}/v1/completions", "--dataset-path", write_rows([ROW]))
    for message in MESSAGES:
        assert message["content"] in server.seen[-1].body["prompt"]


def test_rows_that_differ_only_in_their_system_prompt_are_two_samples():
    made = exam(task="qa", dataset_path=write_rows([ROW, ROW | {"system": "Answer in Dutch."}]))
    assert {sample.history[0].text for sample in made.samples.values()} == {"Answer in French.", "Answer in Dutch."}


def test_a_batch_files_fields_are_sent(perf, server):
    body = {"model": "m", "messages": MESSAGES, "max_tokens": 7, "temperature": 0.5}
    perf(server, dataset_path=write_rows([{"custom_id": "a", "url": "/v1/chat/completions", "body": body}]), number=1)
    assert body.items() <= server.seen[0].body.items()


def test_a_field_that_is_not_used_is_named(capsys):
    turns(1, dataset_path=write_rows([{"id": "a1", "question": "Q", "background": "It is 1850."}]))
    assert "are not used: background." in capsys.readouterr().err
    (turn,) = turns(1, dataset_path=write_rows([{"id": "a1", "question": "Q", "context": "It is 1850."}]))
    assert turn.prompt == "It is 1850.\n\nQ"
    assert "not used" not in capsys.readouterr().err


OPEN_QUOTE = 'question,answer\n"To be is from?,Hamlet\nFrance?,Paris\nWho said I came",Caesar\nSpain?,Madrid\n'


def test_an_open_quote_in_a_tsv_merges_no_rows(capsys):
    found = references(task="qa", dataset_path=written("a.tsv", OPEN_QUOTE.replace(",", "\t")))
    assert sorted(found.values()) == ["Caesar", "Hamlet", "Madrid", "Paris"]
    assert "line 2, opens a quote" in capsys.readouterr().err


@pytest.mark.parametrize("text", [OPEN_QUOTE, OPEN_QUOTE.replace('came"', "came")])
def test_an_open_quote_in_a_csv_is_refused_by_its_line(text):
    with pytest.raises(EvalkitError, match="line 2: its quote"):
        exam(task="qa", dataset_path=written("a.csv", text))


def test_two_lines_that_could_be_one_row_are_named(capsys):
    exam(task="qa", dataset_path=written("a.csv", OPEN_QUOTE.replace("France?,Paris\n", "")))
    assert "lines 2 to 3, are read as one row" in capsys.readouterr().err


@pytest.mark.parametrize("cell", ["He has 1,000.\nShe has 2,000.\nThe sum?", "def f(a,b):\n    pass", "a,b\n\nc,d\ne"])
def test_a_quoted_cell_with_commas_and_lines_is_one_cell(cell):
    assert references(task="qa", dataset_path=written("a.csv", f'question,answer\n"{cell}",5\n')) == {cell: "5"}


@pytest.mark.parametrize(
    ("cells", "numbers", "note"),
    [
        (["2,5", "1,125", "0,125"], ["2.5", "1.125", "0.125"], "decimal commas"),
        (["2,5", "1.000"], ["2.5", "1000"], "1.000 is 1000"),
        (["2.5", "1,125"], ["2.5", "1125"], ""),
        (["3", "1,125"], ["3", "1125"], "1,125 is read as 1125"),
        (["1.250", "12.000"], ["1.25", "12"], "1.250 is read with a decimal point"),
    ],
)
def test_one_reading_of_commas_holds_for_a_column(cells, numbers, note, capsys):
    name = written("a.csv", "question;answer\n" + "".join(f"Q{n};{cell}\n" for n, cell in enumerate(cells)))
    assert references(task="gsm8k", dataset_path=name) == {f"Q{n}": number for n, number in enumerate(numbers)}
    assert note in capsys.readouterr().err


def test_a_column_with_both_readings_is_refused():
    with pytest.raises(EvalkitError, match="1,125 could be read in two ways"):
        exam(task="gsm8k", dataset_path=written("a.csv", "question;answer\nA;2,5\nB;2.5\nC;1,125\n"))


@pytest.mark.parametrize("task", [{"task": "gsm8k"}, {"task": "qa", "match": "number"}])
@pytest.mark.parametrize(("reply", "value"), [("1.125", 1), ("1,125", 1), ("1125", 0)])
def test_a_reply_to_a_file_with_decimal_commas(task, reply, value):
    made = exam(**task, dataset_path=written("a.csv", "question;answer\nA;2,5\nB;1,125\n"))
    (sample,) = (sample for sample in made.samples.values() if sample.question == "B")
    assert made.task.score(Answer(reply), sample.reference, sample.details).value == value


@pytest.mark.parametrize("dataset", ["workload_trace", "mooncake"])
@pytest.mark.parametrize(
    "stamps",
    [
        *([1_700_000_000 * size, 1_700_000_060 * size] for size in (1, 10**3, 10**6, 10**9)),
        ["2023-11-16 18:15:46.68", "2023-11-16 18:16:46.68"],
        ["2023-11-16T18:15:46Z", "2023-11-16T19:16:46+01:00"],
        [20231116181546, 20231116181646],
    ],
)
def test_a_minute_of_a_trace_is_a_minute(dataset, stamps, server):
    rows = [{"timestamp": at, "body": {"prompt": "a"}, "input_length": 20, "output_length": 2} for at in stamps]
    trace = {"dataset": dataset, "dataset_path": write_rows(rows), "speed": 200}
    evalkit.perf(url=server.url, no_test_connection=True, quiet=True, **trace)
    first, second = (row["due_time"] for row in stored())
    assert second - first == pytest.approx(60 / 200, abs=1e-3)


def test_a_spreadsheets_days_are_not_taken_for_seconds_in_silence(server):
    name = write_rows({"timestamp": 45246.75 + n / 1440, "body": {"prompt": "a"}} for n in range(2))
    done = run("perf", "--url", server.url, "--dataset", "workload_trace", "--dataset-path", name)
    assert "look like a spreadsheet's dates" in " ".join(done.stderr.split())


def test_a_column_that_a_trace_lacks_is_called_missing(server):
    name = written("a.csv", "TIMESTAMP,ContextTokens\n1,20\n")
    done = run("perf", "--url", server.url, "--dataset", "mooncake", "--dataset-path", name, status=2)
    assert "'input_length' is missing (its fields: timestamp, contexttokens)" in done.stderr


def test_yaml_is_read_as_the_command_line_is(server):
    written("a.yaml", "seed: 010\nname: 1.10\ntag: {cuda: 12.10, prod: no, day: 2026-01-02}\nignore_eos: yes\n")
    run("perf", "--url", server.url, "-n", 1, "--config", "a.yaml")
    settings = json.loads(run("show", "--config").stdout)
    assert settings["seed"] == 10
    assert settings["name"] == "1.10"
    assert settings["tag"] == {"cuda": "12.10", "prod": "no", "day": "2026-01-02"}
    assert settings["ignore_eos"] is True


@pytest.mark.parametrize(
    ("row", "message", "cure"),
    [
        ({"ask": "Q", "choices": ["x", "y"], "answer": "B"}, "its fields: ask, choices", {"prompt_column": "ask"}),
        ({"d": {"ask": "Q"}, "choices": ["x", "y"], "answer": "B"}, "fields: d.ask", {"prompt_column": "d.ask"}),
        ({"question": {"stem": "Q"}, "A": "x", "B": "y", "answer": "B"}, "stem", {"prompt_column": "question.stem"}),
        ({"question": "Q", "menu": ["x", "y"], "answer": "B"}, "'choices' is missing", {"choices_column": "menu"}),
        ({"question": "Q", "choices": ["x", "y"], "key": "B"}, "'answer' is missing", {"answer_column": "key"}),
    ],
)
def test_the_advice_works(row, message, cure):
    options = {"task": "multiple_choice", "dataset_path": write_rows([row])}
    with pytest.raises(EvalkitError, match=message) as refusal:
        exam(**options)
    assert f"--{next(iter(cure)).replace('_', '-')}" in str(refusal.value)
    assert references(**options, **cure) == {"Q": "B"}


def test_each_file_of_a_folder_is_a_subset(serve):
    written("set/law_test.csv", "Q1,a,b,c,d,A\nQ2,a,b,c,d,B\n")
    written("set/art_test.csv", "Q3,a,b,c,d,A\n")
    written("set/.hidden.csv", "x")
    server = serve(says("A"))
    (made,) = evalkit.evaluate(url=server.url, task="multiple_choice", dataset_path="set", quiet=True)
    assert [(s.name, s.correct, s.total) for s in made.accuracy.by_subset] == [("art", 1, 1), ("law", 1, 2)]


def test_a_workbooks_cells_are_read_by_their_values(capsys):
    book = openpyxl.Workbook()
    book.active.title = "Sums"
    book.active.append(["question", "answer"])
    cells = {"0.3": 0.1 + 0.2, "25%": 0.25, "007": 7, "true": True, "2026-01-02": datetime(2026, 1, 2)}
    for shown, value in cells.items():
        book.active.append([f"Q {shown}", value])
    book.active["B3"].number_format, book.active["B4"].number_format = "0%", "000"
    book.create_sheet("Notes").append(["Written in May"])
    book["Notes"].append(["by the team"])
    book.save("a.xlsx")
    assert references(task="qa", dataset_path="a.xlsx") == {f"Q {shown}": shown for shown in cells}
    assert "Left out a.xlsx, sheet Notes" in capsys.readouterr().err


def test_a_workbook_that_is_damaged_or_too_large_is_refused(monkeypatch):
    with pytest.raises(EvalkitError, match="not a readable workbook"):
        turns(1, dataset_path=written("a.xlsx", "question\nQ\n"))
    monkeypatch.setattr(tables, "MAX_UNPACKED", 2**20)
    with zipfile.ZipFile("b.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 2**21)
    with pytest.raises(EvalkitError, match="over the limit of 1 MiB"):
        turns(1, dataset_path="b.xlsx")


def test_sharegpt_keeps_its_system_prompt_and_earlier_turns():
    said = [("system", "Be brief."), ("human", "Hi"), ("gpt", "Hello"), ("human", "Bye"), ("gpt", "Goodbye")]
    (turn,) = turns(1, dataset_path=write_rows([{"conversations": [{"from": f, "value": v} for f, v in said]}]))
    roles = ["system", "user", "assistant", "user"]
    assert turn.prompt == [Message(role, text) for role, (_, text) in zip(roles, said, strict=False)]


@pytest.mark.parametrize(
    ("more", "name", "advice"),
    [
        ({"source": "The cat sat."}, "source", "Text that belongs"),
        ({"source": "cat", "target": "chat"}, "source", "Text that belongs"),
        ({"metadata": {"id": "a1", "context": "It is 1850."}}, "metadata.context", "Text that belongs"),
        ({"context": {"title": ["T"]}}, "context", "The field context is sent only if it is text"),
        ({"choices": ["x", "y"]}, "choices", "Options are sent by"),
        ({"temperature": 0.5}, "temperature", "\n"),
    ],
)
def test_a_field_that_is_left_out_gets_advice_that_fits_it(more, name, advice, capsys):
    exam(task="qa", dataset_path=write_rows([{"question": "Q", "answer": "a", **more}]))
    said = capsys.readouterr().err
    assert said.partition(f"are not used: {name}.")[2].lstrip(" ").startswith(advice)
    assert ("named context" in said) == (advice == "Text that belongs")


def test_fields_that_describe_a_row_or_are_read_get_no_note(capsys):
    row = {"question": "Q", "answer": "a", "source": "wiki/en", "metadata": {"id": "a1", "topic": "law"}}
    exam(task="qa", dataset_path=write_rows([row]), subset_column="metadata.topic")
    assert "not used" not in capsys.readouterr().err


def test_an_eval_names_the_settings_of_a_request_that_it_leaves_out(capsys):
    body = {"model": "m", "messages": MESSAGES, "response_format": {"type": "json_object"}, "seed": 0}
    exam(task="qa", dataset_path=write_rows([{"body": body, "answer": "a"}]))
    assert "are not used: request.response_format, request.seed. An eval takes" in capsys.readouterr().err


@pytest.mark.parametrize(
    "row",
    [
        {"conversation": [{"system": "Be brief.", "human": "Hi", "assistant": "Hello"}]},
        {"params": {"system": "Be brief.", "messages": [{"role": "user", "content": "Hi"}]}},
        {
            "params": {
                "system": [{"type": "text", "text": "Be brief."}],
                "messages": [{"role": "user", "content": "Hi"}],
            }
        },
    ],
)
def test_a_system_prompt_inside_a_layout_becomes_a_message(row):
    (turn,) = turns(1, dataset_path=write_rows([row]))
    assert turn.prompt == [Message("system", "Be brief."), Message("user", "Hi")]
    assert "system" not in turn.fields


def test_a_system_prompt_with_a_mark_for_the_cache_stays_as_it_is(capsys):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    (turn,) = turns(1, dataset_path=write_rows([{"params": {"system": system, "messages": MESSAGES[1:]}}]))
    assert turn.fields["system"] == system
    assert "--api anthropic" in capsys.readouterr().err


def test_a_folders_files_that_are_left_out_are_named(capsys):
    written("set/a.csv", "question,answer\nQ,1\n")
    written("set/b.txt", "Another")
    written("set/README.md", "About")
    exam(task="gsm8k", dataset_path="set")
    assert "Left out of set: b.txt. " in capsys.readouterr().err


def test_a_merged_cell_is_sent_with_each_of_its_rows():
    book = openpyxl.Workbook()
    for row in (["question", "answer", "context"], ["Q1", "a", "Shared"], ["Q2", "b"], [], ["Q3", "c"]):
        book.active.append(row)
    book.active.merge_cells("C2:C4")
    book.save("a.xlsx")
    samples = exam(task="qa", dataset_path="a.xlsx").samples.values()
    assert {s.question: s.values["context"] for s in samples} == {"Q1": "Shared", "Q2": "Shared", "Q3": ""}


@pytest.mark.parametrize(
    ("value", "form", "read", "is_noted"),
    [
        (10 / 3, "0.00", "3.33333333333333", True),
        (0.125, "0%", "12.5%", True),
        (2_500_000, '0.0,,"M"', "2500000", True),
        (datetime(2024, 3, 5), "d mmmm yyyy", "2024-03-05", True),
        (datetime(2024, 3, 5), "yyyy-mm-dd", "2024-03-05", False),
        (1234.5, "#,##0.00", "1234.5", False),
        (10 / 3, "General", "3.33333333333333", False),
    ],
)
def test_a_cell_that_the_sheet_shows_otherwise_is_noted(value, form, read, is_noted, capsys):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    book.active.append(["Q", value])
    book.active["B2"].number_format = form
    book.save("a.xlsx")
    assert references(task="qa", dataset_path="a.xlsx") == {"Q": read}
    assert (f"cell B2, is read as {read}" in capsys.readouterr().err) == is_noted


@pytest.mark.parametrize("first", ["geo_1", "geography"])
def test_a_table_with_no_header_and_a_name_in_front_is_refused(first):
    row = f"{first},Capital of Italy?,Paris,Rome,Oslo,Bern,B\n"
    with pytest.raises(EvalkitError, match="If it has no header, add one"):
        exam(task="multiple_choice", dataset_path=written("a.csv", row * 2 + row.replace("Italy", "it")))
    cured = written("b.csv", "id,question,A,B,C,D,answer\n" + row)
    assert references(task="multiple_choice", dataset_path=cured) == {"Capital of Italy?": "B"}


def test_options_are_ordered_by_their_letters_and_new_letters_are_noted(capsys):
    row = {"question": "Q", "options": {"D": "z", "A": "x", "C": "y"}, "answer": "D"}
    (sample,) = exam(task="multiple_choice", dataset_path=write_rows([row])).samples.values()
    assert sample.values["choices"] == "A. x\nB. y\nC. z"
    assert sample.reference == "C"
    assert "are A, C, D in the file, and are asked as A, B, C" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "target"), [("Q\nOptions:\n(A) x\n(B) y", "(B)"), ("Q\nOptions:\n- x\n- y", "y"), ("Q\nA. x\nB. y", "B")]
)
def test_options_at_the_end_of_a_question(text, target):
    name = written("a.json", json.dumps({"examples": [{"input": text, "target": target}]}))
    (sample,) = exam(task="multiple_choice", dataset_path=name).samples.values()
    assert sample.question == "Q"
    assert sample.values["choices"] == "A. x\nB. y"
    assert sample.reference == "B"


def test_squads_unanswerable_questions_are_called_so(capsys):
    asked = [{"question": "Q1", "answers": [{"text": "a"}]}, {"question": "Q2", "answers": [], "is_impossible": True}]
    name = written("a.json", json.dumps({"data": [{"paragraphs": [{"context": "C", "qas": asked}]}]}))
    with pytest.raises(EvalkitError, match="SQuAD 2's unanswerable"):
        exam(task="qa", dataset_path=name)
    assert references(task="qa", dataset_path=name, skip_bad_rows=True) == {"Q1": "a"}
    assert "covers only the questions that have an answer" in capsys.readouterr().err


def test_the_advice_for_sharegpts_tool_turns_works():
    said = [{"from": "human", "value": "Q"}, {"from": "function_call", "value": "{}"}]
    with pytest.raises(EvalkitError, match='in "messages" with "tool_calls"'):
        turns(1, dataset_path=write_rows([{"conversations": said}]))
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [MESSAGES[1], {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "42"}]
    (turn,) = turns(1, dataset_path=write_rows([{"messages": messages}]))
    assert [message.role for message in turn.prompt] == ["user", "assistant", "tool"]


def test_the_advice_for_an_input_that_is_a_list_works():
    with pytest.raises(EvalkitError, match="write it as one string"):
        turns(1, dataset_path=write_rows([{"instruction": "Sum", "input": [1, 2]}]))
    (turn,) = turns(1, dataset_path=write_rows([{"instruction": "Sum", "input": "[1, 2]"}]))
    assert turn.prompt == "Sum\n\n[1, 2]"


def table_of(rows, suffix):
    if suffix == "csv":
        return written("t.csv", "".join(",".join(row) + "\n" for row in rows))
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save("t.xlsx")
    return "t.xlsx"


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize("kinds", [["greeting", "question"], ["question", "remark"], ["question", "question"]])
def test_a_row_whose_kind_is_a_prompts_name_is_no_header(kinds, suffix):
    path = table_of([["utterance", "kind"], *([f"Line {n}", kind] for n, kind in enumerate(kinds))], suffix)
    with pytest.raises(EvalkitError, match=r"--prompt-column \(its fields: utterance, kind\)"):
        turns(1, dataset_path=path)
    assert [turn.prompt for turn in turns(2, dataset_path=path, prompt_column="utterance")] == ["Line 0", "Line 1"]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize("above", [[["Exported", "today"]], [["Exported", "today"], ["By", "us"]]])
def test_a_title_may_be_as_wide_as_the_header(above, suffix):
    path = table_of([*above, ["question", "kind"], ["Why?", "short"]], suffix)
    assert [turn.prompt for turn in turns(1, dataset_path=path)] == ["Why?"]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_kind_in_another_column_does_not_unseat_the_header(suffix):
    rows = [["Exported", "today", "by us"], ["question", "type", "answer"], ["1+1?", "code", ""], ["2+2?", "text", "4"]]
    assert [turn.prompt for turn in turns(2, dataset_path=table_of(rows, suffix))] == ["1+1?", "2+2?"]


def test_no_row_below_a_doubtful_header_takes_its_place():
    path = written("t.csv", "a,b,c\nNo.,question,type\n1,Why,\nx,How,text\ny,Who,math\n")
    with pytest.raises(EvalkitError, match="--prompt-column"):
        turns(1, dataset_path=path)
    assert [turn.prompt for turn in turns(2, dataset_path=path, prompt_column="question")] == ["Why", "How"]


def test_a_trace_whose_rows_are_of_the_kind_text_is_a_trace():
    path = written("log.csv", "time,kind,prompt_tokens,completion_tokens\n0,text,10,3\n1,text,20,4\n")
    assert [turn.max_tokens for turn in turns(2, dataset_path=path)] == [3, 4]


def test_the_fence_around_a_pasted_table_is_no_row():
    path = written("t.csv", "```csv\nquestion,kind\nWhy?,short\n```\n")
    assert [turn.prompt[-4:] for turn in turns(2, dataset_path=path)] == ["Why?", "Why?"]  # the file starts again
