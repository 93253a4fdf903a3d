"""No output replaces an input, the database or another output."""

import json
import os
import shlex
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.cli import main
from tests.support.scripted import says

EVAL = "eval --url URL --task qa --dataset-path q.csv"
TUNING = {
    "command": "server -m {weights}.gguf --template=chat.txt {port}",
    "grid": {"weights": ["q8"]},
    "min_score": 0.5,
    "eval": {"task": "task.toml"},
}
FILES = {
    "q.csv": "question,answer\nQ,a\n",
    "data/rows.jsonl": '{"question": "Q", "answer": "a"}\n',
    "chat.txt": "Say {question}",
    "tools.json": '[{"type": "function", "function": {"name": "f"}}]',
    "tokenizer/tokenizer.json": "{}",
    "options.yaml": "quiet: true",
    "mix.yaml": "classes: {chat: {dataset_path: q.csv}}",
    "task.toml": 'dataset_path = "q.csv"\nscorers = ["exact"]',
    "tuning.json": json.dumps(TUNING),
    "q8.gguf": "weights",
    "clip.wav": "RIFF\0\0",
}


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def server(serve):
    for name, content in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    os.symlink("q.csv", "soft")
    os.link("q.csv", "hard")
    os.link("data/rows.jsonl", "hard-row")
    os.symlink("new.db", "dangling")
    os.symlink(".", "here")
    return serve(says("a"))


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"{EVAL} {flag} {path}"
            for flag in ("--json", "--junit")
            for path in ("q.csv", "./data/../q.csv", "here/q.csv", "soft", "hard", "~/q.csv", "clip.wav")
        ),
        *(f"{EVAL} --db new.db --json {path}" for path in ("new.db", "here/new.db-wal", "dangling", "new.db/x.json")),
        f"{EVAL} --junit evalkit.db-shm",
        f"{EVAL} --json out --junit ./out",
        f"{EVAL} --config options.yaml --json options.yaml",
        f"{EVAL} --prompt-template @chat.txt --junit chat.txt",
        f"{EVAL} --tools tools.json --json tools.json",
        f"{EVAL} --tokenizer-path tokenizer --json tokenizer/tokenizer.json",
        "eval --url URL --task qa --dataset-path data --json data/rows.jsonl",
        "eval --url URL --task qa --dataset-path data --json hard-row",
        "eval --url URL --task task.toml --json task.toml",
        "eval --url URL --task gsm8k task.toml --junit q.csv",
        "perf --url URL --config mix.yaml --json q.csv",
        "perf --url URL --prompt @chat.txt --dry-run --json chat.txt",
        "ab URL URL --dataset-path q.csv --junit q.csv",
        "fidelity URL URL --dataset-path q.csv --json q.csv",
        "check --url URL --config options.yaml --junit options.yaml",
        *(f"tune tuning.json --json {path}" for path in ("tuning.json", "task.toml", "q.csv", "q8.gguf", "chat.txt")),
        "compare 1 2 --json out --junit out",
        "history nightly --json out.html --output out.html",
        "report --output evalkit.db-wal",
        "export --format csv --output evalkit.db",
    ],
)
def test_a_clash_is_refused_before_anything_is_sent_or_written(server, line, capsys, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    before = everything()
    assert main(shlex.split(line.replace("URL", server.url))) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert everything() == before
    assert server.seen == server.gets == []


def test_python_is_refused_too(server):
    data, config = {"dataset_path": Path("q.csv"), "junit": Path("soft")}, Path("options.yaml")
    calls = [
        lambda: evalkit.perf(url=server.url, **data),
        lambda: evalkit.evaluate(url=server.url, task="qa", **data),
        lambda: evalkit.ab(server.url, server.url, **data),
        lambda: evalkit.fidelity(server.url, server.url, **data),
        lambda: evalkit.check(url=server.url, config=config, junit=config),
        lambda: evalkit.tune("tuning.json", junit="tuning.json"),
        lambda: evalkit.perf(url=server.url, db="new.db", junit="new.db"),
    ]
    before = everything()
    for call in calls:
        with pytest.raises(EvalkitError, match="would overwrite"):
            call()
    assert everything() == before


def test_a_stored_runs_inputs_and_a_databases_log_are_kept(server, capsys):
    evalkit.evaluate(url=server.url, task="qa", dataset_path="q.csv")
    assert main(["export", "--output", "copy.db"]) == 0
    before = everything()
    for line in (
        "eval --resume 1 --junit q.csv",
        "eval --rescore 1 --config options.yaml --json options.yaml",
        "show copy.db --json copy.db-wal",
        "import copy.db --db copy.db-wal",
        "import copy.db --db here/copy.db",
        "export 1 copy.db --output copy.db",
    ):
        assert main(line.split()) == 2, line
    assert everything() == before


def test_earlier_outputs_are_replaced(server):
    line = f"eval --url {server.url} --task qa --dataset-path data --stop . --name out.json --json out.json"
    for _ in range(2):
        assert main([*line.split(), "--junit", "data/out.xml", "--db", "data/.runs.db"]) == 0
    assert json.loads(Path("out.json").read_text())["runs"][0]["id"] == 2
    assert main([*line.split()[:-1], os.devnull, "--junit", os.devnull]) == 0


@pytest.mark.parametrize(
    "url", ["postgresql://me:s3cr3t@{}/x", "mysql://me:s3cr3t@{}/x", "https://me:s3cr3t@{}/x.html"]
)
def test_a_url_is_no_file(server, perf, url, capsys, closed_port):
    url = url.format(f"127.0.0.1:{closed_port}")
    perf(server, number=1, name="n")
    before = set(everything())
    lines = ["report -o", "history n -o", "show --json", "compare 1 1 --junit", "export --format csv -o"]
    lines += [f"perf --url {server.url} {flag}" for flag in ("--json", "--junit", "--db", "--outputs-dir")]
    for line in lines:
        assert main([*line.split(), url]) == 2, line
    with pytest.raises(EvalkitError) as refusal:
        perf(server, junit=Path(url))
    assert "s3cr3t" not in "".join(capsys.readouterr()) + str(refusal.value)
    assert set(everything()) == before


@pytest.mark.parametrize("command", ["export --output", "compare 1 1 --junit", "show --json"])
def test_no_output_replaces_the_data_of_a_stored_run(server, capsys, command):
    evalkit.evaluate(url=server.url, task="qa", dataset_path="q.csv", quiet=True)
    assert main([*command.split(), "q.csv"]) == 2
    assert "--dataset-path of run 1" in " ".join(capsys.readouterr().err.split())
    assert Path("q.csv").read_text() == FILES["q.csv"]


def test_results_may_go_to_a_folder_that_is_named_after_a_remote_model(server):
    for _ in range(2):
        assert main(["perf", "--url", server.url, "--model", "m", "-n", "1", "--json", "m/perf.json"]) == 0
