import json
import os
import re
import resource
import sys
from pathlib import Path

import pytest

from evalkit.cli import COMMANDS, main
from tests.support.processes import EVALKIT, query, run
from tests.support.scripted import error, faithful
from tests.support.sources import byte_tokenizer


def test_help_imports_nothing_heavy():
    for words in (["--help"], ["perf", "--help"], ["tune", "--help"], ["serve", "--help"]):
        done = run("-X", "importtime", "-m", "evalkit", *words, program=sys.executable)
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
        assert not imported & {"torch", "numpy", "sqlalchemy", "aiohttp", "tokenizers", "PIL", "huggingface_hub"}
        assert done.stdout.startswith("usage: evalkit")


def test_the_probe_waits_for_no_library_that_it_does_not_need(server):
    watching = """
import os, sys
def tell(): os.write(1, " ".join(sys.modules).encode()), os._exit(0)
sys.addaudithook(lambda event, _: event == "socket.connect" and tell())
from evalkit.cli import main
from evalkit.target import probe
probe._HEAD_START = 60
main(sys.argv[1:])
"""
    words = ("perf", "--url", server.url, "--tokenizer-path", byte_tokenizer())
    imported = set(run("-c", watching, *words, program=sys.executable).stdout.split())
    assert "httptools" in imported
    assert not imported & {
        "numpy",
        "sqlalchemy",
        "aiohttp",
        "tokenizers",
        "jinja2",
        "psutil",
        "huggingface_hub",
    }


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ex", {"explain", "export"}),
        ("perf --paral", {"--parallel "}),
        ("perf --url u --transport ", {"direct", "aiohttp"}),
        ("eval --task gsm", {"gsm8k "}),
        ("serve --device c", {"cpu", "cuda"}),
        ("perf --dataset-path pro", {"prompts.jsonl "}),
    ],
)
def test_bash_completes_commands_flags_and_values(line, expected):
    Path("prompts.jsonl").touch()
    script = run("--completion", "bash").stdout + '_python_argcomplete evalkit; printf "%s\\n" "${COMPREPLY[@]}"'
    typed = {"COMP_LINE": f"evalkit {line}", "COMP_POINT": str(len(f"evalkit {line}"))}
    environment = os.environ | typed | {"PATH": f"{Path(EVALKIT).parent}:{os.environ['PATH']}"}
    assert set(run("-c", script, program="bash", env=environment).stdout.splitlines()) == expected


def test_completion_names_the_shells():
    assert "bash, zsh, fish" in run("--completion", "csh", status=2).stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_opens_with_a_few_common_options(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "82")
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    first = next(section for section in text.split("\n\n") if re.search(r"^  -", section, re.MULTILINE))
    assert first.startswith("common options:")
    assert len(re.findall(r"^  -", first, re.MULTILINE)) <= 14
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--number -1", "--number must be at least 1"),
        ("--parallel two", "--parallel takes a whole number"),
        ("--number 1,000", "without a comma"),
        ("--rate 0", "--rate must be above 0"),
        ("--rate nan", "finite"),
        ("--duration soon", "--duration takes a number"),
        ("--min-prompt-length 9 --max-prompt-length 3", "Swap them"),
        ("--max-tokens 9 3", "the least and then the greatest"),
        ("--parallel 1 2 3 --number 1 2", "2 values for 3 loads"),
        ("--dataset randon", "Did you mean random?"),
        ("--api opnai", "Did you mean openai?"),
        ("--paralel 2", "Did you mean --parallel?"),
        ("--image-num 2", "an option of --dataset random_vl"),
        ("--input-scale 0.5", "an option of --dataset agent_trace or "),
        ("--arrival poison --rate 1", "Did you mean poisson?"),
        ("--arrival constant", "Add --rate"),
        ("--slo ttft<=300", "with its unit"),
        ("--slo tftt<=3s", "Did you mean ttft?"),
        ("--search parallel", "needs --slo"),
        ("--extra-args [1]", "takes a JSON object"),
        ("--headers a", "NAME=VALUE"),
        ("--url ftp://x", "an address such as"),
        ("--url http://x:port", "an address such as"),
        ("--dataset line_by_line", "--dataset-path"),
        ("--dataset random --dataset-path x", "reads no file"),
        ("--dataset-path nowhere.txt", "does not exist"),
        ("--prompt @nowhere.txt", "cannot be read"),
        ("--tokenizer-path ./nowhere", "no such folder"),
        ("--tokenize-prompt", "needs a tokenizer"),
        ("--plugin nowhere.py", "no such file"),
        ("--api local", "starts its own server"),
        ("--json /proc/x.json", "cannot be written"),
        ("--slo-attainment 150%", "at most 100%"),
        pytest.param(
            '--output-tokens 5 9 --extra-args {"max_tokens":2} --tokenizer-path {gpt2}',
            "at every step",
            marks=pytest.mark.slow,
        ),
        ("--concurrency 4", "Use --parallel"),
        ("--num-prompts 4", "Use --number"),
        ("--quiet http://127.0.0.1:1", "put --url before it"),
        ("--dataset mine.csv", "--dataset-path mine.csv"),
        ("--dataset mine", "--plugin FILE.py"),
        ("--slo p99_ttft<=3s", "write ttft.p99"),
        ("--workers 0", "or auto"),
        ("--name 12", "with a letter"),
    ],
)
def test_nonsense_is_refused_with_a_suggestion(server, capsys, words, message, request):
    if "{gpt2}" in words:
        words = words.replace("{gpt2}", str(request.getfixturevalue("gpt2")))
    assert main(["perf", "--url", server.url, "--no-test-connection", *words.split()]) == 2
    out, err = capsys.readouterr()
    assert message in err, err
    assert len(err.splitlines()) <= 2, err
    assert out == "", err
    assert server.seen == [], err


def test_streams_against_the_limit_on_open_files(server):
    def limit(soft, hard):
        return {"limits": {resource.RLIMIT_NOFILE: (soft, hard)}}

    flags = ("perf", "--url", server.url, "--parallel", 200, "-n", 200)
    assert "ulimit" in run(*flags, status=2, **limit(100, 100)).stderr
    assert "200 ok" in run(*flags, **limit(100, 1000)).stdout


def test_the_json_and_the_summary(serve):
    server = serve(lambda seen: error(500, "long " * 99) if len(server.seen) == 4 else faithful(seen, 0.01))
    flags = ("perf", "--url", server.url, "--name", "first", "--tag", "gpu=a=b", "-n", 8, "--slo", "ttft<=9s")
    flags += ("--no-fail-on-slo",)
    done = run(*flags, "--json", "-")
    (made,) = json.loads(done.stdout)["runs"]
    counts = {"sent": 8, "ok": 7, "failed": 1, "cancelled": 0, "abandoned": 0, "empty": 0}
    assert made["requests"] == counts | {"filtered": 0, "looped": 7, "replayed": 0}
    assert list(made["ttft"]) == [
        "count",
        "mean",
        "min",
        "max",
        *(f"p{p}" for p in (10, 25, 50, 66, 75, 80, 90, 95, 98, 99)),
    ]
    assert made["name"] == "first"
    assert made["tags"] == {"gpu": "a=b"}
    assert made["concurrency"] == 1
    assert made["rate"] is None
    assert run("show", "first", "--json", "-").stdout == done.stdout
    shown = run("show", 1).stdout
    assert shown in done.stderr
    assert "1 failed (12.5%)" in shown
    sweep = run(*flags, "--parallel", 1, 2, "--rate", 500, "--input-tokens", 10, 20000, "--warmup-num", 0).stdout
    assert max(map(len, (shown + sweep + run("runs").stdout + run("plugins").stdout).splitlines())) <= 80
    assert "Did you mean first?" in run("show", "frist", status=2).stderr


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.yaml", "number: 3\nmax-tokens: [2, 2]\nextra_args: {a: 1}\nstream: false\nheaders: {X-A: 1}"),
        ("c.toml", "number = 3\nmax_tokens = 2\nstream = false\nheaders = ['X-A=1']\n[extra_args]\na = 1"),
        (
            "c.json",
            '\ufeff{"number": 3, "max_tokens": 2, "extra_args": {"a": 1}, "stream": false, "headers": {"X-A": "1"}}',
        ),
    ],
)
def test_a_config_file_under_flags(server, name, content):
    Path(name).write_text(content)
    run("perf", "--config", name, "--url", server.url, "--no-test-connection", "--output-tokens", 5)
    sent = [(s.body["max_tokens"], s.body["a"], s.body["stream"], s.headers["x-a"]) for s in server.seen]
    assert sent == [(5, 1, False, "1")] * (1 + 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("paralel: 2", "Did you mean parallel?"),
        ("a: [", "not valid YAML"),
        ("- 1", "must map"),
        ("api_key: '***'", "Fill it in"),
    ],
)
def test_a_bad_config_file(content, message, capsys):
    Path("c.yaml").write_text(content)
    assert main(["perf", "--config", "c.yaml", "--url", "http://127.0.0.1", "--dry-run"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("which", "levels"), [("latest", [1, 2]), (2, [2])])
def test_a_shown_config_repeats_the_run(server, which, levels):
    run(
        "perf", "--url", server.url, "--parallel", 1, 2, "-n", 3, "--top-p", 0.5, "--prefix-length", 4, "--api-key", "k"
    )
    Path("again.yaml").write_text(run("show", which, "--config").stdout)
    run("perf", "--config", "again.yaml")
    runs = query("select concurrency, workload_hash, text_seed from runs")
    assert [made["concurrency"] for made in runs[2:]] == levels
    assert len({made["workload_hash"] for made in runs}) == 1
    assert runs[0]["text_seed"] != runs[2]["text_seed"]


def test_a_dry_run_sends_and_writes_nothing(server):
    done = run("perf", "--url", server.url, "--dry-run", "--parallel", 1, 10, "--input-tokens", 100, "--json", "-")
    steps = json.loads(done.stdout)["plan"]["steps"]
    assert [(step["input_tokens"], step["output_tokens"]) for step in steps] == [
        (2100, 21 * 64),
        (11_000, (20 + 80 + 10) * 64),
    ]
    assert f"POST {server.url}/v1/chat/completions" in done.stderr
    assert "13,100" in done.stderr
    assert server.sockets == []
    assert list(Path().iterdir()) == []
