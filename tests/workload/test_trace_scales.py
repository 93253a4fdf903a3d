"""A trace's prompts and replies, scaled apart. The truth is what the server was sent."""

import pytest

from evalkit.target.server import TargetServer
from tests.support.processes import run
from tests.support.sources import write_rows

REQUESTS = [(800, 40, [1, 2]), (1000, 20, [1, 3])]


def log():
    rows = [
        {"timestamp": 50 * at, "input_length": given, "output_length": made, "hash_ids": ids}
        for at, (given, made, ids) in enumerate(REQUESTS)
    ]
    return write_rows(rows)


def agent():
    requests = [{"in": given, "out": made, "hash_ids": ids} for given, made, ids in REQUESTS]
    return write_rows([{"block_size": 512, "requests": requests}])


@pytest.mark.parametrize("trace", [log, agent])
@pytest.mark.parametrize(
    ("scales", "prompts", "replies"),
    [
        ({"input_scale": 0.25}, 0.25, 1),
        ({"output_scale": 0.25}, 1, 0.25),
        ({"length_scale": 0.25, "output_scale": 0.5}, 0.25, 0.5),
        ({"length_scale": 0.25, "input_scale": 1}, 1, 0.25),
    ],
)
def test_each_scale_has_its_own_lengths(server, perf, trace, scales, prompts, replies):
    perf(server, dataset_path=trace(), **scales)
    seen = sorted(server.seen, key=lambda one: len(one.prompt))
    words = [one.prompt.split() for one in seen]
    assert list(map(len, words)) == [800 * prompts, 1000 * prompts]
    assert [one.body["max_tokens"] for one in seen] == [40 * replies, 20 * replies]
    shared = next(at for at, (one, other) in enumerate(zip(*words, strict=False)) if one != other)
    assert shared == pytest.approx(512 * prompts, abs=1)


def test_the_hash_follows_the_lengths_and_not_the_flags(server, perf):
    def hash_with(**scales):
        return perf(server, dataset_path=log(), **scales)[0].workload_hash

    plain, halved = hash_with(), hash_with(length_scale=0.5)
    assert hash_with(length_scale=0.5, input_scale=1, output_scale=1) == plain
    assert hash_with(input_scale=0.5, output_scale=0.5) == halved
    assert hash_with(length_scale=0.5, output_scale=1) == (short_prompts := hash_with(input_scale=0.5))
    assert len({plain, halved, short_prompts, hash_with(output_scale=0.5)}) == 4


@pytest.mark.parametrize("trace", [log, agent])
@pytest.mark.parametrize(
    ("flags", "longest", "advice"),
    [
        ([], "1,020", "--length-scale by 0.48"),
        (["--output-scale", 10], "1,200", "--length-scale and --output-scale by 0.41"),
        (["--input-scale", 0.5, "--output-scale", 10], "800", "--input-scale and --output-scale by 0.61"),
    ],
)
def test_the_advice_names_the_flags_that_are_in_force(server, monkeypatch, trace, flags, longest, advice):
    monkeypatch.setattr(TargetServer, "context_length", property(lambda _: 500, lambda *_: None), raising=False)
    told = " ".join(run("perf", "--url", server.url, "--dataset-path", trace(), *flags).stderr.split())
    assert f"longest request has {longest} tokens" in told
    assert f"multiply {advice} or less" in told
