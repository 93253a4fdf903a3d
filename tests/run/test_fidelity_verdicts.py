"""The verdicts of `fidelity`, on servers whose probabilities are scripted."""

import json
import signal
from pathlib import Path

import pytest

from tests.support.processes import run, started, wait_for
from tests.support.scripted import Reply, with_logprobs


@pytest.mark.parametrize(
    ("max_kl", "verdict", "status"), [(0.1, "pass", 0), (0.018, "inconclusive", 1), (0.001, "fail", 1)]
)
def test_only_an_interval_below_the_limit_passes(serve, max_kl, verdict, status):
    """Every second prompt has a KL of 0.9 ln(0.9 / 0.8) + 0.1 ln(0.1 / 0.2) = 0.0367, and the others have none."""
    reference = serve(with_logprobs(0.9))
    candidate = serve(lambda _: with_logprobs(0.8 if len(candidate.seen) % 2 else 0.9))
    flags = ("--number", 20, "--max-kl", max_kl, "--json", "-")
    found = json.loads(run("fidelity", reference.url, candidate.url, *flags, status=status).stdout)["fidelity"]
    assert found["kl"]["mean"] == pytest.approx(0.0367 / 2, rel=0.01)
    assert found["verdict"] == verdict
    assert found["message"].lower().startswith(verdict)


def test_an_interrupted_comparison_fails_in_junit(serve):
    reference = serve(with_logprobs(0.9))
    candidate = serve(lambda seen: Reply([60]) if len(candidate.seen) > 4 else with_logprobs(0.9))
    with started("fidelity", reference.url, candidate.url, "--number", 8, "--junit", "out.xml") as process:
        wait_for(lambda: len(candidate.seen) > 4)
        process.send_signal(signal.SIGINT)
        process.wait()
    assert '<failure message="Run 2 is unfinished (interrupted)."' in Path("out.xml").read_text()


@pytest.mark.parametrize(
    ("prompts", "flags", "sent", "said"),
    [
        (["a", "b", "c"], (), 3, []),
        (["a", "b", "a", "c", "b"], (), 3, ["Left out these prompts, which repeat earlier ones: 3, 5."]),
        (range(41), (), 40, ["The data's prompts after the first 40 are left out. To send more, give --number."]),
        (range(41), ("-n", 41), 41, []),
        (
            range(3),
            ("-n", 9),
            3,
            ["Each prompt is sent once, so --number 9 gives only 3. --dataset-path can give more."],
        ),
    ],
)
def test_it_says_which_prompts_are_left_out(serve, prompts, flags, sent, said):
    Path("prompts.txt").write_text("".join(f"Say {prompt}\n" for prompt in prompts))
    done = run("fidelity", serve(with_logprobs(0.9)).url, "--dataset-path", "prompts.txt", *flags, "--quiet")
    assert f"Recorded {sent} replies of " in done.stdout
    assert [line for line in done.stderr.splitlines() if "--number" in line or "left out" in line.lower()] == said


def test_a_candidate_does_not_fail_for_a_stored_prompt_that_cannot_be_sent(serve):
    url, key = serve(with_logprobs(0.9)).url, "sk-4f9c27a1b2c3d4e5"
    Path("prompts.txt").write_text(f"One\nTwo\nMy key is {key}\n")
    run("fidelity", url, "--dataset-path", "prompts.txt", "--api-key", key, "--name", "before")
    assert "1 of the 3 stored prompts have secrets masked" in run("fidelity", "before", url, status=2).stderr
