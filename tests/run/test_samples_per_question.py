"""`--samples`: the mean, pass@k and the vote, with intervals over questions."""

from itertools import combinations
from random import Random
from statistics import fmean

import pytest

import evalkit
from evalkit.analysis.accuracy import Mark, mean_of
from tests.support.processes import run
from tests.support.scripted import error, says
from tests.support.sources import write_rows

REPLIES = {"sure": "1111", "mostly": "1121", "tied": "1212", "outvoted": "2221", "silent": "?1??", "never": "2345"}


def evaluate(server, **options):
    path = write_rows([{"question": name, "answer": 1} for name in REPLIES])
    usual = {"url": server.url, "task": "qa", "match": "number", "dataset_path": path, "no_test_connection": True}
    return evalkit.evaluate(**usual | {"samples": 4, "seed": 10, "temperature": 1} | options)[0]


def drawn(seen):
    return says(REPLIES[seen.prompt.split()[0]][seen.body["seed"] - 10])


def test_the_scores_equal_a_count_of_every_case(serve):
    made = evaluate(serve(drawn))
    accuracy, found = made.accuracy, made.accuracy.sampling
    assert (accuracy.correct, accuracy.total, found.questions, found.samples) == (11, 24, 6, 4)
    assert list(found.pass_at) == ["1", "2", "4"]
    for k, mean in found.pass_at.items():
        counted = fmean("1" in taken for replies in REPLIES.values() for taken in combinations(replies, int(k)))
        assert mean.score == pytest.approx(counted)
    assert found.majority.score == pytest.approx(3.5 / 6)
    assert not made.warns("identical_samples")
    assert "majority of 4" in run("show").stdout


def test_spellings_of_one_answer_vote_together(serve):
    server = serve(lambda seen: says(["Paris", "paris.", "The PARIS", "Lyon", "Lyon"][seen.body["seed"] - 10]))
    path = write_rows([{"question": "Q", "answer": "Paris"}], "paris.jsonl")
    assert evaluate(server, dataset_path=path, match="exact", samples=5).accuracy.sampling.majority.score == 1


def test_a_resume_asks_only_the_missing_draws(serve):
    server = serve(lambda seen: error(400, "no") if seen.body["seed"] == 12 else drawn(seen))
    evaluate(server)
    server.answer, before = drawn, len(server.seen)
    assert evalkit.evaluate(resume="latest")[0].accuracy.correct == 11
    assert [seen.body["seed"] for seen in server.seen[before:]] == [12] * 6
    assert evalkit.evaluate(rescore="latest", dataset_path="rows.jsonl")[0].accuracy.correct == 11


def test_copies_of_one_reply_do_not_narrow_the_interval(serve, capsys):
    server = serve(lambda seen: says(REPLIES[seen.prompt.split()[0]][0]))
    once, often = evaluate(server, samples=1), evaluate(server, samples=20, temperature=0)
    assert (often.accuracy.low, often.accuracy.high) == (once.accuracy.low, once.accuracy.high)
    assert often.warns("identical_samples")
    assert "--temperature" in capsys.readouterr().err
    assert evalkit.open_results().compare(once.id, often.id).levels[0].accuracy.samples == 6


def test_there_is_no_vote_without_the_answers(serve):
    assert evaluate(serve(drawn), store_text="none").accuracy.sampling.majority is None


@pytest.mark.parametrize("chances", [[0.1, 0.5, 0.9], [0.0] + [0.99] * 19, [0.0] * 9 + [0.6]])
def test_the_interval_holds_the_true_score(chances):
    random, held = Random(0), 0
    for _ in range(300):
        questions = enumerate(random.choices(chances, k=30))
        mean = mean_of(Mark(f"{at}#{n}", random.random() < chance) for at, chance in questions for n in range(8))
        held += mean.low <= fmean(chances) <= mean.high
    assert held >= 0.93 * 300
