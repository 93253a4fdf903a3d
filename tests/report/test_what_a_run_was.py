"""A run is shown as what it was, and with nothing that it did not measure."""

import re
from pathlib import Path

import pytest

from evalkit.commands.view.pages import result
from tests.support.processes import run
from tests.support.scripted import whole
from tests.support.sources import write_rows
from tests.support.viewing import in_process, words_of


def greedy(text):
    """A server that replies with the letters of `text`, and scores a prompt that ends in "abc"."""
    tops = [[{"token": token, "logprob": -0.1}, {"token": "z", "logprob": -2.4}] for token in text]
    logprobs = {"content": [top[0] | {"top_logprobs": top} for top in tops]}
    choices = [{"message": {"content": text}, "logprobs": logprobs, "finish_reason": "length"}]
    scored = [None, *({str(ord(token)): {"logprob": -0.1, "decoded_token": token}} for token in "?abc")]

    def answer(seen):
        tokens_in, tokens_out = (5, 1) if "prompt_logprobs" in seen.body else (2, 3)
        usage = {"prompt_tokens": tokens_in, "completion_tokens": tokens_out}
        return whole({"choices": choices, "prompt_logprobs": scored, "usage": usage})

    return answer


@pytest.mark.usefixtures("undrawn")
def test_a_scoring_pass_is_not_shown_as_a_load(serve):
    run("fidelity", serve(greedy("abc")).url, serve(greedy("xyw")).url, "--number", 4, status=1)
    for shown in (run("show", 3).stdout, words_of(in_process(result.page, run="3"))):
        assert "a scoring pass of `fidelity`" in shown
        assert "4 ok" in shown
        assert not re.search("concurrency|tokens/s|p99", shown)
    assert "concurrency 1" in run("show", 2).stdout
    assert run("runs", 3).stdout.split()[-5:] == ["scoring", "-", "4/4", "-", "-"]
    command = words_of(in_process(result.page, run="c3"))
    assert "3 scoring scoring pass" in command
    assert "2 tokens in and 3 tokens out on average" in command
    run("report")
    before, _, scoring = Path("report.html").read_text().partition("Run 3: scoring pass")
    assert "p99" in before
    assert "4 ok" in scoring
    assert "p99" not in scoring


@pytest.mark.usefixtures("undrawn")
def test_a_table_of_several_runs_has_no_load_or_server_to_show():
    row = {"ttft": 0.1, "latency": 0.5, "prompt_tokens": 10, "completion_tokens": 5}
    rows = [row | {"run_id": key, "start_time": 1000 * key + 0.51 * n / key} for key in (1, 2) for n in range(300)]
    run("import", write_rows(rows), "--name", "log")
    judged = run("show", "log", "--slo", "ttft<=1s").stdout
    assert judged.startswith("Pass.")
    assert '"subject": "an unknown model"' in run("show", "log", "--json", "-").stdout
    run("report", "log")
    assert "None" not in judged + Path("report.html").read_text() + words_of(in_process(result.page, run="c1"))


def test_the_list_of_runs_marks_a_throughput_that_was_not_steady():
    row = {"ttft": 0.1, "latency": 1.0, "completion_tokens": 10}
    run("import", write_rows([row | {"start_time": 1 + n / 100} for n in range(4)]))
    assert "this is too low" in " ".join(run("show").stdout.split())
    assert run("runs").stdout.split()[-2].startswith("~")
