"""Each of IFEval's instructions, with a reply that follows it and one that does not."""

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit_plugins.scorers.ifeval import CHECKS, problems
from evalkit_plugins.scorers.words import count_sentences
from tests.support.processes import run
from tests.support.scripted import error, says
from tests.support.sources import exam, write_rows

ENGLISH = "the weather is very nice today and we are going for a walk in the park"
GERMAN = "Das Wetter ist heute sehr schön, und wir gehen im Park spazieren."
CASES = {
    "keywords:existence": ({"keywords": ["fox", "Dog"]}, "A dog and a FOX", "A fox"),
    "keywords:frequency": ({"keyword": "cat", "relation": "at least", "frequency": 2}, "Cat, cats", "A cat"),
    "keywords:forbidden_words": ({"forbidden_words": ["cat"]}, "A category", "A Cat."),
    "keywords:letter_frequency": ({"letter": "#", "let_relation": "less than", "let_frequency": 2}, "#a", "#a #b"),
    "language:response_language": ({"language": "de"}, GERMAN, ENGLISH),
    "length_constraints:number_sentences": ({"relation": "less than", "num_sentences": 2}, "Dr. No left.", "Go. Now!"),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb", "a\n***\n***\nb"),
    "length_constraints:number_words": ({"relation": "at least", "num_words": 3}, "It's fine", "Quite fine"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "then"},
        'One.\n\n"Then, two."',
        "Then one.\n\nTwo.",
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[name] at [place]", "[name]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Bye\np.s. again", "Bye\nPS again"),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "**Bold**\n* a\n- b", "* a\n* b\n* c"),
    "detectable_format:constrained_response": ({}, "My answer is maybe.", "Maybe."),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* and **b**", "*a* and ** **"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part", "num_sections": 2},
        "Part 1 a Part 2",
        "Part 1",
    ),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', 'Here: {"a": 1}'),
    "detectable_format:title": ({}, "<<Rain>>\nIt falls.", "<< >>"),
    "combination:two_responses": ({}, "a\n******\nb", "a\n******\na"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi."}, "say hi. Hi!", "Hi! Say hi."),
    "startend:end_checker": ({"end_phrase": "Any questions?"}, '"Done. any questions?"', "Any questions? Bye"),
    "startend:quotation": ({}, '"a\nb"', '"'),
    "change_case:capital_word_frequency": ({"capital_relation": "at least", "capital_frequency": 2}, "GO NOW", "GO-ON"),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH.title()),
    "change_case:english_lowercase": ({}, ENGLISH, GERMAN.lower()),
    "punctuation:no_comma": ({}, "No pause", "Well, no"),
}


@pytest.mark.parametrize("kind", CHECKS)
def test_each_of_the_kinds(kind):
    arguments, following, breaking = CASES[kind]
    assert len(CHECKS) == 25
    assert problems(following, [[kind, arguments]], loose=False) == [None]
    assert problems(breaking, [[kind, arguments]], loose=False)[0].startswith(kind)
    assert problems(" ", [[kind, arguments]], loose=True) == [f"{kind}: it is empty"]


@pytest.mark.parametrize(
    ("text", "count"),
    [("It costs 3.50 in the U.S. today.", 1), ("Really?! Yes.\nNo", 3), ('He said "Go." She left.', 2), ("", 0)],
)
def test_sentences(text, count):
    assert count_sentences(text) == count


def row(prompt, *kinds):
    """As on the hub, where every instruction has the arguments of all kinds."""
    nulls = {name: None for arguments, *_ in CASES.values() for name in arguments}
    return {"key": 1, "prompt": prompt, "instruction_id_list": kinds, "kwargs": [nulls | CASES[k][0] for k in kinds]}


def test_the_four_scores(serve):
    comma, quoted, title = "punctuation:no_comma", "startend:quotation", "detectable_format:title"
    rows = [row("all", comma), row("loosely", comma, quoted), row("partly", comma, quoted, title), row("fails", comma)]
    replies = {"all": says("Fine"), "loosely": says('Here it is:\n"Fine"'), "partly": says("Fine")}
    server = serve(lambda seen: replies.get(seen.prompt) or error(400, "no"))
    (made,) = evalkit.evaluate(url=server.url, task="ifeval", dataset_path=write_rows(rows), no_test_connection=True)
    assert (made.accuracy.metric, made.accuracy.score) == ("strict by prompt", 1 / 4)
    assert {name: mean.score for name, mean in made.accuracy.other_scores.items()} == pytest.approx(
        {"strict by instruction": 3 / 7, "loose by prompt": 2 / 4, "loose by instruction": 4 / 7}
    )
    assert "detectable_format:title: it has no <<title>>" in run("show", "--wrong").stdout
    assert "0 of 4 scores changed" in run("eval", "--rescore", "latest").stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"instruction_id_list": ["keywords:rhyme"]}, "not one of IFEval's 25"),
        ({"kwargs": [{}]}, "'keywords' of its instruction"),
        ({"kwargs": []}, "an object for each instruction"),
    ],
)
def test_a_row_that_cannot_be_checked_is_refused(changes, message):
    with pytest.raises(EvalkitError, match=message):
        exam(task="ifeval", dataset_path=write_rows([row("Hi", "keywords:existence") | changes]))
