"""Command lines written for `evalscope perf` 1.14.1."""

import json
import shlex
from pathlib import Path

import pytest

import evalkit
from evalkit.cli import main
from evalkit.cli.parser import read_words
from evalkit.commands import load
from evalkit.commands.base import Call
from evalkit.config.build import build_config
from evalkit.config.settings import PerfSettings
from evalkit.redact import Redactor
from evalkit.report.terminal import Terminal
from tests.support.processes import ROOT, query, run
from tests.support.scripted import faithful, whole

SLA = """--sla-auto-tune --sla-params '[{"p99_ttft": "<=2s"}]'"""
# Every flag, as the words that it needs beside it, and then itself.
ALONE = """
--model m|--api sglang|--tokenizer-path t|--url u|--port 9|--headers a=b c=d|--api-key k|--connect-timeout 5|
--read-timeout 5|--total-timeout 5|--no-test-connection|--number 5|-n 5|--parallel 2|--rate 2|--warmup-num 0.1|
--sleep-interval 5|--duration 5|--visualizer wandb|--wandb-api-key k|--swanlab-api-key k|--name n|--alias a|
--max-prompt-length 9|--min-prompt-length 9|--prefix-length 9|--prompt hi|--no-apply-chat-template|
--apply-chat-template|--outputs-dir out|--dataset longalpaca|--dataset-path p|--data-source local|
--frequency-penalty 1|--repetition-penalty 1|--logprobs|--max-tokens 1 9|--min-tokens 1|--n-choices 2|--seed 1|
--stop a b|--stop-token-ids 1 2|--no-stream|--temperature 1|--top-p 0.5|--top-k 5|--tokenize-prompt|--multi-turn|
--extra-args '{"a": 1}'|--query-template '{"a": 1}'
"""
WORKS = [
    *(("", flag.strip()) for flag in ALONE.split("|")),
    ("--extra-args '{\"stream\": true}' --no-stream", "--stream"),
    ("--api local", "--attn-implementation eager"),
    ("--rate 2 --parallel 3", "--open-loop"),
    ("--visualizer swanlab", "--swanlab-host http://127.0.0.1:1"),
    ("--prefix-length 9", "--prefix-count 2"),
    *(
        ("--dataset random_vl", f"--image-{flag}")
        for flag in ("width 9", "height 9", "format L", "num 2", "patch-size 9")
    ),
    *(("--multi-turn", flag) for flag in ("--min-turns 2", "--max-turns 2")),
    *(("--dataset workload_trace", f"""--{name}-args '{{"speed": 2}}'""") for name in ("dataset", "multi-turn")),
    ("", SLA),
    *((SLA, f"--sla-{flag}") for flag in ("variable rate", "upper-bound 9", "lower-bound 2")),
    (f"{SLA} --sla-variable rate", "--sla-fixed-parallel 9"),
]
NOTED = [
    "--exclude-warmup-overlap",
    *("--db-commit-interval 5", "--queue-size-multiplier 5", "--in-flight-task-multiplier 5", "--num-workers 0"),
    *("--log-every-n-query 5", "--no-timestamp", "--dataset-offset 0", "--sla-num-runs 1", "--sla-number-multiplier 2"),
]
REFUSED = {
    "--scenario agentx": "mooncake",
    "--device-count 2": "--gpus",
    "--enable-pd-metrics": "gaps()",
    "--enable-progress-tracker": "evalkit show",
    "--visualizer clearml": "swanlab, wandb",
    "--open-loop": "--rate",
    "--sla-upper-bound 5": "needs --sla-auto-tune",
    """--dataset-args '{"prefix_file": "f"}'""": "--prefix-length",
    """--dataset-args '{"sped": 2}'""": "evalkit plugins",
    """--sla-auto-tune --sla-params '[{"rps": ">=5"}]'""": "--sweep",
    """--sla-auto-tune --sla-params '[{"p99_ttft": "<1"}, {"p99_ttft": "<2"}]'""": "a command for each",
}


def built(line, note=print):
    given, terminal = read_words(load("perf"), shlex.split(line)), Terminal(Redactor())
    terminal.note = note
    return build_config(Call(load("perf"), given, terminal).without(), Redactor(), PerfSettings)


def test_the_walk_covers_every_flag_and_the_manual_names_each():
    walked = {word for line in [*map(" ".join, WORKS), *NOTED, *REFUSED] for word in line.split() if word[:2] == "--"}
    assert len(walked - {"--no-stream", "--no-apply-chat-template"} | {"--debug"}) == 82
    page = (ROOT / "docs/other-tools.md").read_text()
    assert [flag for flag in walked if f"`{flag}" not in page] == []


@pytest.mark.parametrize(("beside", "flag"), WORKS)
def test_it_has_an_effect(beside, flag):
    before, after = built(beside), built(f"{beside} {flag}")
    assert (after.redacted, list(after.trackers)) != (before.redacted, list(before.trackers))


@pytest.mark.parametrize("flag", NOTED)
def test_it_is_noted(flag):
    notes = []
    built(f"{SLA} {flag}", notes.append)
    (note,) = notes
    assert note.startswith(f"{flag.split()[0]} has no effect: ")


@pytest.mark.parametrize(("flag", "cure"), REFUSED.items())
def test_it_is_refused_with_a_cure(flag, cure):
    with pytest.raises(evalkit.EvalkitError) as caught:
        built(flag)
    assert cure in str(caught.value)


def test_they_stay_out_of_the_help():
    shown = run("perf", "--help").stdout
    assert "--sla" not in shown
    assert "--outputs-dir" not in shown


def test_bare_numbers_have_evalscopes_units():
    targets = built("""--sla-auto-tune --sla-params '[{"avg_latency": "<=2", "p90_tpot": "<50"}]'""").settings.slos
    assert [str(slo) for slo in targets] == ["latency.mean<=2s", "tpot.p90<=50ms"]


def test_flags_beat_the_template():
    config = built("""--query-template '{"model": "t", "messages": [1], "top_p": 1, "n": 2, "x": 3}' --top-p 0.5""")
    assert config.settings.model == "t"
    assert config.api.top_p == 0.5
    assert config.api.extra_args == {"n": 2, "x": 3}


CHAT = "--url {url}/v1/chat/completions --model m --api openai"
TRACE = [
    {"timestamp": n / 10, "body": {"model": "p", "messages": [{"role": "user", "content": "hi"}]}} for n in range(3)
]
LINES = [
    (
        f"--parallel 1 10 --number 10 20 {CHAT} --dataset random --max-tokens 64 --min-tokens 64 --prefix-length 0 "
        """--min-prompt-length 64 --max-prompt-length 64 --tokenizer-path {smol} --extra-args '{"ignore_eos": true}'""",
        [10, 20],
    ),
    (f"{CHAT} --parallel 2 --number 6 --dataset openqa --dataset-path qa.jsonl --stream --log-every-n-query 5", [6]),
    (
        f"{CHAT} --log-every-n-query 10 --read-timeout 120 --connect-timeout 120 --parallel 2 -n 4 --max-tokens 128 "
        "--temperature 0.01 --stop '<|im_end|>' --prompt '写一个科幻小说' --headers 'X-Team=a' --debug",
        [4],
    ),
    (
        f"{CHAT} --number 3 --dataset line_by_line --dataset-path qa.jsonl --outputs-dir {{db}} "
        "--no-timestamp --rate -1 "
        """--query-template '{"model": "%m", "messages": [{"role": "user", "content": "%p"}], "max_tokens": 9}'""",
        [3],
    ),
    (f"{CHAT} --parallel 1 --max-tokens 8 --min-tokens 8 --dataset speed_benchmark --api-key EMPTY", [8]),
    (f"{CHAT} --dataset random --open-loop --rate 50 100 --number 5 10 --max-tokens 8 --sleep-interval 0", [5, 10]),
    (
        f"{CHAT} --dataset random_multi_turn --multi-turn --min-turns 2 --max-turns 2 --number 3 --parallel 2 "
        "--min-prompt-length 64 --max-prompt-length 128 --max-tokens 16 --tokenizer-path {smol}",
        [6],
    ),
    (
        f"{CHAT} --dataset random_vl --image-width 64 --image-height 64 --image-format RGB --image-num 2 --number 2 "
        "--min-prompt-length 100 --max-prompt-length 100 --tokenizer-path {smol}",
        [2],
    ),
    (
        "--url {url}/v1/chat/completions --dataset workload_trace --dataset-path trace.jsonl --open-loop "
        """--dataset-args '{"speed": 2.0, "model_override": "m"}'""",
        [3],
    ),
    (
        "--url {url}/v1/embeddings --model m --api openai_embedding --dataset random_embedding_batch --number 4 "
        """--parallel 2 --min-prompt-length 16 --max-prompt-length 16 --extra-args '{"batch_size": 3}'""",
        [4],
    ),
    (
        f"{CHAT} --dataset random --max-tokens 4 --sla-auto-tune --sla-variable parallel --parallel 2 "
        """--sla-params '[{"p99_latency": "<=60", "avg_ttft": "<=30s"}]' --sla-upper-bound 4""",
        [10, 16, 300],
    ),
]


@pytest.mark.parametrize(("line", "counts"), LINES)
def test_a_command_line_runs(serve, smol, tmp_path, line, counts):
    def answer(seen):
        return whole({"data": [{"embedding": [1.5]}] * 3}) if "input" in seen.body else faithful(seen)

    server = serve(answer)
    Path("qa.jsonl").write_text('{"question": "Why?"}')
    Path("trace.jsonl").write_text("\n".join(map(json.dumps, TRACE)))
    line = line.replace("{url}", server.url).replace("{smol}", str(smol)).replace("{db}", str(tmp_path))
    assert main(["perf", *shlex.split(line)]) == 0
    assert [run.requests.ok for run in evalkit.show()] == counts
    assert not query("select 1 from requests where status != 'ok'")
    assert all("batch_size" not in seen.body for seen in server.seen)


def test_a_search_on_a_statistic(serve, perf):
    server = serve(lambda seen: faithful(seen, 0.9 if server.peak > 2 else 0.02))
    found = perf(server, sla_auto_tune=True, sla_params=[{"avg_latency": "<=0.3"}], duration=0.5, output_tokens=1)
    assert found.search.best == 2
    assert found.search.confidence is None
    assert found[-1].slo.statistics_missed == ["latency.mean<=300ms"]


def test_an_slo_applies_beside_the_sla():
    assert [str(slo) for slo in built(f"{SLA} --slo tpot<=50ms").settings.slos] == ["tpot<=50ms", "ttft.p99<=2s"]
