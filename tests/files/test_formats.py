"""The same prompts from every form of file, and a clear refusal of what is wrong."""

import csv
import gzip
import io
import json
import lzma
import resource
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from evalkit import EvalkitError
from evalkit.files import json_rows
from evalkit.plugin import Message, Turn
from tests.support.processes import run
from tests.support.sources import turns

PROMPTS = ['Café, "au lait"; s\'il vous plaît?', "汉字 and\u2028more", "[INST] {name} | tab", "42"]
LINES = "\n".join(PROMPTS) + "\n"


def jsonl(key="question", **more):
    return "".join(json.dumps({**more, key: prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS)


def table(separator=",", header=("id", "question", "note"), above=""):
    file = io.StringIO()
    rows = [[{"id": str(i), "note": "a, b"}.get(name, prompt) for name in header] for i, prompt in enumerate(PROMPTS)]
    csv.writer(file, delimiter=separator).writerows([header, *rows])
    return above + file.getvalue()


def parquet():
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"Id": range(4), "Question": PROMPTS}), file)
    return file.getvalue()


ARRAY = [{"question": prompt} for prompt in PROMPTS]
FORMS = {
    "plain.txt": LINES,
    "no_extension": LINES,
    "marked.txt": "\ufeff" + LINES,
    "utf16.txt": LINES.encode("utf-16"),
    "utf16be.jsonl": ("\ufeff" + jsonl()).encode("utf-16-be"),
    "utf32.txt": LINES.encode("utf-32"),
    "crlf.txt": LINES.replace("\n", "\r\n"),
    "cr.jsonl": jsonl().replace("\n", "\r"),
    "blank_lines.txt": "\n \n" + LINES.replace("\n", "\n\n"),
    "no_final_newline.jsonl": jsonl().strip(),
    "joined_with_marks.jsonl": "".join("\ufeff" + line + "\n" for line in jsonl().split("\n")[:-1]),
    "upper_case.jsonl": jsonl("QUESTION"),
    "other_columns.jsonl": jsonl("prompt", id=1),
    "lines.json": jsonl(),
    "lines.txt": jsonl(),
    "lines.csv": jsonl(),
    "strings.jsonl": "\n".join(map(json.dumps, PROMPTS)),
    "array.jsonl": json.dumps(ARRAY),
    "pretty.txt": json.dumps(ARRAY, indent=2),
    "array_of_strings.json": json.dumps(PROMPTS),
    "pretty_objects.jsonl": "\n".join(json.dumps(item, indent=2) for item in ARRAY),
    "packed.jsonl.gz": gzip.compress(jsonl().encode()),
    "packed_unnamed.txt": gzip.compress(LINES.encode("utf-16")),
    "commas.csv": table(),
    "packed.CSV.gz": gzip.compress(table().encode()),
    "excel.csv": ("\ufeff" + table(";") + ";;\r\n").encode(),
    "stated.csv": table(";", above="sep=;\r\n"),
    "pipes.csv": table("|"),
    "tabs.tsv": table("\t").encode("utf-16"),
    "unquoted.tsv": "question\tnote\n" + "".join(f'{prompt}\t"a" b\n' for prompt in PROMPTS),
    "one_column.csv": table(header=["Prompt"]),
    "titled.csv": table(above="Questions\r\nExported today, by us\r\n,,\r\n"),
    "columns.parquet": parquet(),
}


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def prompts(name, count=4, **options):
    return [turn.prompt for turn in turns(count, dataset_path=name, **options)]


@pytest.mark.parametrize("dataset", ["line_by_line", "openqa"])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_prompts(name, dataset):
    assert prompts(write(name, FORMS[name]), 8, dataset=dataset) == [
        *PROMPTS,
        *(f"[3000] {prompt}" for prompt in PROMPTS),
    ]


def test_every_form_sends_the_same_prompts(perf, server):
    for name, content in FORMS.items():
        perf(server, dataset_path=write(name, content), number=4, max_tokens=1)
    assert server.prompts == PROMPTS * len(FORMS)


def test_an_array_is_read_across_any_chunk_boundary(monkeypatch):
    write("a.json", json.dumps([{"question": prompt, "n": 12345.5, "ok": True} for prompt in PROMPTS], indent=1))
    for size in range(1, 40):
        monkeypatch.setattr(json_rows, "_CHUNK", size)
        assert prompts("a.json") == PROMPTS


def test_a_file_is_a_table_only_by_its_extension_or_the_flag():
    write("t.txt", "id,Ask\n1,hello\n")
    assert prompts("t.txt", 2) == ["id,Ask", "1,hello"]
    assert prompts("t.txt", 2, prompt_column="ask") == ["hello", "[3000] hello"]
    assert prompts(write("j.jsonl", jsonl("Ask")), prompt_column="ask") == PROMPTS


def test_a_cell_keeps_its_lines():
    assert prompts(write("t.csv", 'prompt\r\n"one \r\n\r\ntwo"\r\n'), 1) == ["one \n\ntwo"]


def test_a_legacy_encoding_is_refused_until_it_is_named():
    write("old.csv", "prompt\nplain\nCafé\n".encode("cp1252"))
    with pytest.raises(EvalkitError, match=r"old.csv, line 3.*--encoding"):
        prompts("old.csv", skip_bad_rows=True)
    assert prompts("old.csv", 2, encoding="cp1252") == ["plain", "Café"]


def test_a_mark_overrides_the_named_encoding_and_a_guess_does_not():
    assert prompts(write("marked.txt", "\ufeffCafé"), 1, encoding="cp1252") == ["Café"]
    assert prompts(write("bare.txt", "一二".encode("utf-16-le")), 1, encoding="utf-16-le") == ["一二"]


MESSAGES = [{"role": "system", "content": "Be brief"}, {"Role": "user", "Content": [{"type": "text", "text": "hi"}]}]
AS_TURN = [Message("system", "Be brief"), Message("user", ["hi"])]


def test_a_line_is_text_or_messages_or_a_body():
    body = {"messages": MESSAGES, "max_tokens": 3, "tools": []}
    write("mixed.txt", f"{json.dumps(MESSAGES)}\nplain\n{json.dumps(body)}\n" + '{"prompt": [1, 2], "model": "x"}')
    assert [replace(turn, think_time=None) for turn in turns(4, dataset_path="mixed.txt")] == [
        Turn(AS_TURN, 2048),
        Turn("plain", 2048),
        Turn(AS_TURN, 2048, fields={"max_tokens": 3, "tools": []}),
        Turn([1, 2], 2048, model="x"),
    ]


@pytest.mark.parametrize("content", [json.dumps(MESSAGES), json.dumps(MESSAGES, indent=1), json.dumps([MESSAGES] * 2)])
def test_a_list_of_messages_is_one_prompt(content):
    assert prompts(write("one.json", content), 1) == [AS_TURN]
    assert len(prompts("one.json", 2)[1]) == len(AS_TURN)


GOOD = '{"question": "fine"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '\n{"question": "cut', "line 3: it is not valid JSON"),
        ("a.jsonl", GOOD + '{"answer": 1}', "line 2: 'prompt' is missing"),
        ("a.jsonl", GOOD + '{"question": null}', "line 2: its 'question' is empty"),
        ("a.jsonl", GOOD + '{"question": {"a": 1}}', "line 2: its prompt is neither"),
        ("a.jsonl", GOOD + '[{"role": "user"}]', "line 2: each message needs"),
        ("a.jsonl", GOOD + '{"question": "\\ud83d"}', "line 2: it has an unpaired Unicode surrogate"),
        ("a.jsonl", GOOD + '{"question": ' + "[" * 150 + "]" * 150 + "}", "line 2: its JSON is nested"),
        ("a.jsonl", GOOD + '{"question": ' + "[" * 10**5 + "]" * 10**5 + "}", "line 2: its JSON is nested"),
        ("a.json", f'[\n{GOOD},\n{{"question": ""}}]', "line 4: its 'question' is empty"),
        ("a.csv", "prompt\nfine\none, two\n", "line 3: it has more cells"),
        ("a.csv", 'id,prompt\n1,fine\n2,"open\n3,more\n', "line 3: its quotes"),
        ("a.csv", "id,prompt\n1,fine\n2\n", "line 3: its 'prompt' is empty"),
    ],
    ids=lambda value: value[-28:],
)
def test_a_bad_row_is_named_or_skipped(name, content, message, capsys):
    with pytest.raises(EvalkitError, match=f"{name}, {message}(?s:.*)--skip-bad-rows"):
        prompts(write(name, content), 1)
    assert prompts(name, 2, skip_bad_rows=True) == ["fine", "[3000] fine"]
    assert "Skipped 1 bad row of 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n\n", "It is empty"),
        ("a.csv", "", "It is empty"),
        ("a.json", "[]", "It is empty"),
        ("a.json", f"[\n{GOOD}{GOOD}]", "line 3: this is not valid JSON"),
        ("a.json", f"[\n{GOOD},", "this is not valid JSON"),
        ("a.csv", "left,right\n1,2\n", r"--prompt-column \(its fields: left, right\)"),
        ("a.csv", "text,input\n1,2\n", "--prompt-column"),
        ("a.txt", "hi".encode("utf-16-le"), "NUL character.*--encoding"),
        ("a.txt", parquet(), r"not UTF-8 text.*must be named \.xlsx or \.parquet"),
        ("a.jsonl.xz", lzma.compress(LINES.encode()), "not UTF-8 text.*Only gzip is unpacked"),
        ("a.rtf", r"{\rtf1 hi}", "formatted document"),
        ("a.xlsx", b"PK\x03\x04", "not a readable workbook"),
        ("a.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "damaged gzip"),
        ("a.parquet", b"PAR1", "not a readable Parquet"),
    ],
)
def test_a_bad_file_is_refused(name, content, message):
    with pytest.raises(EvalkitError, match=message):
        prompts(write(name, content))


def test_text_among_json_is_a_bad_question():
    with pytest.raises(EvalkitError, match="line 2: it is not JSON"):
        prompts(write("a.jsonl", GOOD + "oops"), dataset="openqa")


def test_the_last_row_is_checked_before_anything_is_sent(server):
    write("a.jsonl", GOOD * 50_000 + "{oops\n")
    assert "a.jsonl, line 50001" in run("perf", "--url", server.url, "--dataset-path", "a.jsonl", status=2).stderr
    assert server.seen == []


ROW = json.dumps({"question": "word " * 2000}).encode()


@pytest.mark.parametrize(
    ("name", "start", "row", "end", "status"),
    [
        ("lines.jsonl", b"", ROW + b"\n", b"", 0),
        ("array.json", b"[", ROW + b",", ROW + b"]", 0),
        ("one_line.txt", b"", b"x" * len(ROW), b"", 2),
        ("one_string.json", b'["', b"x" * len(ROW), b'"]', 2),
    ],
    ids=["lines", "array", "one_line", "one_string"],
)
def test_a_file_larger_than_the_memory_cap(server, name, start, row, end, status):
    cap = 400 * 2**20
    write(name, gzip.compress(start) + gzip.compress(row * 1000) * (cap // len(row) // 1000 + 5) + gzip.compress(end))
    done = run(
        *("perf", "--url", server.url, "--dataset-path", name, "-n", 2, "--max-tokens", 1),
        status=status,
        limits={resource.RLIMIT_DATA: (cap, cap)},
    )
    assert ("line 1: one row is over the limit" in done.stderr) == (status == 2)


def test_text_among_json_is_sent_with_a_note(capsys):
    assert prompts(write("a.txt", "// exported today\n" + GOOD), 2) == ["// exported today", "fine"]
    assert "line 1, is not JSON" in capsys.readouterr().err


def test_a_bad_line_beside_one_object_of_rows_is_named_or_skipped():
    write("a.jsonl", '{"examples": [{"question": "one"}, {"question": "two"}]}\n{"examples": [')
    with pytest.raises(EvalkitError, match="line 2: it is not valid JSON"):
        prompts("a.jsonl")
    assert prompts("a.jsonl", 2, skip_bad_rows=True) == ["one", "two"]
