"""Production logs: their layouts, their windows and their faults. The truth is what the server was sent."""

import json
from datetime import datetime, timedelta
from pathlib import Path
from random import Random

import pytest

import evalkit
from evalkit import EvalkitError
from tests.support.processes import current_run, run, stored
from tests.support.scripted import error, faithful, says
from tests.support.sources import turns, write_rows

ROWS = [(0.0, 30, 4), (0.1, 12, 9), (0.25, 51, 2)]
START = datetime(2023, 11, 16, 18, 15, 46)


def table(header, stamp, rows=ROWS, between=","):
    lines = [header, *(between.join(map(str, (stamp(at), given, made))) for at, given, made in rows)]
    Path("log.csv").write_text("\n".join(lines) + "\n")
    return "log.csv"


def dated(at):
    return f"{START + timedelta(seconds=at):%Y-%m-%d %H:%M:%S.%f}0"


def replayed(server):
    """When each request was due, and the lengths that the server saw."""
    rows, caps = stored(), {seen.prompt: seen.body["max_tokens"] for seen in server.seen}
    assert len(caps) == len(server.seen) == len(rows)
    lengths = [next((len(p.split()), cap) for p, cap in caps.items() if p[:2000] == row["prompt"]) for row in rows]
    return [
        (round(row["due_time"] - rows[0]["due_time"], 3), *length) for row, length in zip(rows, lengths, strict=True)
    ]


LAYOUTS = {
    "azure": lambda: table("TIMESTAMP,ContextTokens,GeneratedTokens", dated),
    "azure 2024": lambda: table("TIMESTAMP,ContextTokens,GeneratedTokens", lambda at: dated(at)[:-1] + "+00:00"),
    "burstgpt": lambda: table("Timestamp,Model,Request tokens,Response tokens", lambda at: f"{5 + at},GPT-4"),
    "mooncake": lambda: write_rows(
        {"timestamp": int(at * 1000), "input_length": given, "output_length": made, "hash_ids": [given]}
        for at, given, made in ROWS
    ),
    "unix milliseconds": lambda: table("ts,prompt_tokens,completion_tokens", lambda at: int(17e11 + at * 1e3)),
    "unit in its name": lambda: table("TimestampMs,isl,osl", lambda at: at * 1000),
    "decimal commas": lambda: table("time;input_tokens;output_tokens", lambda at: f"{at}".replace(".", ","), ROWS, ";"),
    "out of order": lambda: table("timestamp,input_tokens,output_tokens", str, ROWS[::-1]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_known_layout_needs_no_flag(server, perf, layout):
    (made,) = perf(server, dataset_path=LAYOUTS[layout]())
    assert made.dataset == "trace"
    assert replayed(server) == ROWS
    assert all(seen.body["ignore_eos"] for seen in server.seen)


def test_other_columns_are_named(server, perf):
    path = write_rows({"when": at * 1e6, "usage": {"In": given, "Out": made}} for at, given, made in ROWS)
    with pytest.raises(EvalkitError, match=r"--time-column.*when, usage"):
        perf(server, dataset="trace", dataset_path=path)
    names = {"time_column": "When", "input_column": "usage.in", "output_column": "usage.out"}
    perf(server, dataset_path=path, time_unit="us", **names)
    assert replayed(server) == ROWS


def test_rows_without_tokens_are_skipped_and_counted(server):
    path = table("Timestamp,Request tokens,Response tokens", str, [*ROWS, (0.3, 0, 0), (0.4, 9, 0), (0.5, "", 3)])
    told = run("perf", "--url", server.url, "--no-test-connection", "--dataset-path", path).stderr
    assert "Skipped 3 of 6 rows" in told
    assert replayed(server) == ROWS


@pytest.mark.parametrize("start", ["10m", "600", "2023-11-16 18:25:46", "2023-11-16T19:25:46+01:00"])
def test_a_window_at_a_speed_and_a_scale(server, perf, start):
    rows = [(0, 5, 5), (599, 5, 5), *((600 + 10 * at, 2 * given, 2 * made) for at, given, made in ROWS), (620, 5, 5)]
    path = table("TIMESTAMP,ContextTokens,GeneratedTokens", dated, rows)
    perf(server, dataset_path=path, trace_start=start, duration=0.5, speed=10, length_scale=0.5)
    assert replayed(server) == ROWS


def test_a_list_of_speeds_is_a_sweep_with_new_text(server, perf):
    runs = perf(server, dataset_path=LAYOUTS["azure"](), speed=[1, 5])
    assert [(made.speed, made.rate) for made in runs] == [(1, 8), (5, 40)]
    assert runs[0].workload_hash == runs[1].workload_hash
    assert len(set(server.prompts)) == 6


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (("soon", 1, 1), r"line 5.*'timestamp' is neither a number nor a date"),
        ((17e11, 1, 1), r"line 5.*not of the same kind"),
        ((dated(1), -4, 1), r"line 5.*'contexttokens' is not a whole number"),
        ((dated(1), 4, 1.5), r"line 5.*'generatedtokens' is not a whole number"),
        ((dated(1), 10**9, 1), r"line 5.*10,000,000"),
    ],
)
def test_a_bad_row_is_named_before_any_load(server, perf, last, message):
    path = table("TIMESTAMP,ContextTokens,GeneratedTokens", str, [*((dated(at), *rest) for at, *rest in ROWS), last])
    with pytest.raises(EvalkitError, match=message):
        perf(server, dataset_path=path)
    assert not server.seen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trace_start": "1h"}, "after the end of the trace"),
        ({"trace_start": "noon"}, "takes a time such as"),
        ({"input_column": "size"}, "has no column 'size'"),
        ({"rate": 3}, "its own times"),
        ({"search": "rate", "slo": "ttft<=1s"}, "Use --search speed"),
        ({"search": "speed", "slo": "ttft<=1s", "speed": [1, 2]}, "one value for --speed"),
        ({"speed": 0}, "--speed"),
    ],
)
def test_options_that_cannot_be_met(server, perf, options, message):
    with pytest.raises(EvalkitError, match=message):
        perf(server, dataset_path=LAYOUTS["azure"](), **options)
    assert not server.seen


def test_a_search_on_speed_needs_times(server, perf):
    with pytest.raises(EvalkitError, match="needs a trace"):
        perf(server, search="speed", slo="ttft<=1s")


def test_a_file_with_prompts_is_no_trace(server, perf):
    path = write_rows([{"prompt": "hello", "timestamp": 0, "input_tokens": 7, "output_tokens": 3}])
    perf(server, dataset_path=path, number=1)
    assert server.prompts == ["hello"]


def test_a_server_that_refuses_ignore_eos_is_still_measured(serve):
    server = serve(lambda seen: error(400, "Unknown parameter: ignore_eos") if "ignore_eos" in seen.body else says("a"))
    (made,) = evalkit.perf(url=server.url, dataset_path=LAYOUTS["azure"](), quiet=True)
    assert made.requests.ok == 3


@pytest.fixture(scope="module")
def tokenizer(smol):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(smol)


@pytest.mark.parametrize("seed", range(5))
def test_lengths_are_exact_with_a_real_tokenizer(smol, tokenizer, seed):
    random, scale = Random(seed), [1, 0.5, 0.1, 2, 0.37][seed]
    sizes = [random.randint(400, 1500) for _ in range(6)]
    rows = [
        {"timestamp": at, "input_length": size, "output_length": 1, "hash_ids": list(range(size // 512))}
        for at, size in enumerate(sizes)
    ]
    made = turns(6, dataset_path=write_rows(rows), tokenizer_path=smol, length_scale=scale)
    chats = [[{"role": "user", "content": turn.text}] for turn in made]
    counted = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert list(map(len, counted)) == [round(size * scale) for size in sizes]


def test_a_search_finds_how_many_times_the_traffic_a_server_can_take(serve):
    """The server is too slow above 41 requests a second, which is just over four times the trace."""
    path = table("timestamp,input_tokens,output_tokens", str, [(at / 10, 20, 6) for at in range(10)])
    url = serve(lambda seen: faithful(seen, 0.6 if current_run()["rate"] > 41 else 0)).url
    words = ["--dataset-path", path, "--search", "speed", "--slo", "ttft<=550ms", "--number", 10]
    search = json.loads(run("perf", "--url", url, "--no-test-connection", *words, "--json", "-").stdout)["search"]
    assert search["variable"] == "speed"
    assert 3.5 < search["best"] <= 4.1
    assert search["request_rate"] == pytest.approx(10 * search["best"])
    assert "times the trace's speed" in search["message"]
