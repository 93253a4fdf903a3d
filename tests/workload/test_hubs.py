import pytest

from tests.support.hub import stand_in
from tests.support.processes import SMOL, query, run


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["--data-source", "huggingface"], "Hello-SimpleAI/HC3-Chinese"),
        (["--data-source", "modelscope"], "AI-ModelScope/HC3-Chinese"),
        ([], "AI-ModelScope/HC3-Chinese"),
    ],
)
def test_openqa_downloads_its_set(server, monkeypatch, tmp_path, flags, name):
    rows = '{"question": "为什么?", "human_answers": ["因为"], "chatgpt_answers": []}\n'.encode()
    with stand_in({name: {"open_qa.jsonl": rows}}, monkeypatch, tmp_path):
        run("perf", "--url", server.url, "--dataset", "openqa", "-n", 1, "--no-test-connection", *flags)
    assert server.prompts[1:] == ["为什么?"]


def test_a_failed_download_names_the_cure(server, monkeypatch, tmp_path):
    with stand_in({}, monkeypatch, tmp_path):
        done = run("perf", "--url", server.url, "--dataset", "openqa", status=2)
    assert "--dataset-path" in done.stderr
    assert len(done.stderr.splitlines()) == 2


def test_a_tokenizer_from_modelscope(server, smol, monkeypatch, tmp_path):
    files = {name: (smol / name).read_bytes() for name in ("tokenizer.json", "tokenizer_config.json")}
    with stand_in({"some/model": files}, monkeypatch, tmp_path):
        flags = ("--tokenizer-path", "some/model", "--data-source", "modelscope", "--no-test-connection")
        run("perf", "--url", server.url, *flags, "-n", 1)
    assert len(server.prompts[-1].split()) == 128 - 30


def test_the_tokenizer_is_found_by_the_name_that_the_server_lists(serve, smol):
    run("perf", "--url", serve(models=[SMOL]).url, "-n", 1)
    assert query("select model, tokenizer from runs") == [{"model": SMOL, "tokenizer": SMOL}]


def test_an_unknown_model_still_runs(serve, monkeypatch, tmp_path):
    with stand_in({}, monkeypatch, tmp_path):
        flags = ("perf", "--url", serve(models=["our/own"]).url, "-n", 1)
        assert "No tokenizer was found" not in run(*flags).stderr  # the server counts the prompts
        assert "No tokenizer was found" not in run(*flags, "--dry-run").stderr
        assert "No tokenizer was found" in run(*flags, "--model", "our/own", "--no-test-connection").stderr
