"""Which part of a reply is its answer. The replies and their right readings are model-labelled."""

import time
from fractions import Fraction
from pathlib import Path
from random import Random

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.plugin import Answer, find_scorer
from evalkit_plugins.scorers.choice import all_chosen
from evalkit_plugins.scorers.letters import chosen
from evalkit_plugins.scorers.numbers import final_number, lone_number, written
from evalkit_plugins.tasks.classify import label_in
from tests.support.processes import query
from tests.support.scripted import says
from tests.support.sources import exam, write_rows

COLOURS = ["red", "green", "black", "white"]


def value(scorer, reply, *right, cut_off=False):
    made = find_scorer(scorer)
    return made.score(Answer(reply, cut_off=cut_off), "", made.prepare(list(right), {})).value


@pytest.fixture
def scores(serve):
    """The scores of an eval, in which each row's `reply` is what the server says to its question."""

    def run(rows, **options):
        replies = {row["question"]: row["reply"] for row in rows}
        server = serve(lambda seen: says(replies[seen.prompt.partition("\n\n")[0]]))
        path = write_rows({name: cell for name, cell in row.items() if name != "reply"} for row in rows)
        (made,) = evalkit.evaluate(url=server.url, dataset_path=path, no_test_connection=True, quiet=True, **options)
        return [row["score"] for row in query(f"select score from scores where run_id = {made.id} order by seq")]

    return run


def table(*rows):
    return [dict(zip(("question", "answer", "reply"), row, strict=True)) for row in rows]


@pytest.mark.parametrize("match", ["exact", "contains", "f1"])
def test_an_announced_text_is_the_answer(scores, match):
    rows = table(
        ("True and False is", "False", "One side is False, so the whole cannot be True. So the answer is False."),
        ("Does Bo lie?", "No", "Ann lies, and she says that Bo lies. So the answer is No."),
        ("Capital of Norway?", "Oslo", "It is not Bergen.\nAnswer: Oslo"),
        ("not not False is", "False", "not False is True, and not True is True. So the answer is True."),
        ("Capital of Portugal?", "Lisbon", "It is either Lisbon or Porto.\nAnswer: Porto"),
    )
    assert scores(rows, task="qa", match=match) == [1, 1, 1, 0, 0]


ANNOUNCEMENTS = [
    *("So the answer is {}.", "Answer: {}", "**Answer:** {}", "**Answer**: {}", "The final answer is: **{}**."),
    *("**Final Answer: {}**", "### Answer\n{}", "**Final answer**\n\n{}", "ANSWER = {}", "\n#### {}", "\nA: {}"),
    *("The answer is {}, because it fits.", "The answer is {}. I hope that helps!", "The answer is {} (a sure thing)."),
    *(r"$\boxed{{\text{{{}}}}}$", "<answer>{}</answer>", "<answer>\n{}\n</answer>\nDone.", "<answer>{}"),
    *("<|begin_of_box|>{}<|end_of_box|>", "[ANSWER]{}[/ANSWER]", '{{"answer": "{}", "sure": true}}', "答案是{}。"),
    *("The answer to the question is {}.", "The answer is, therefore, {}.", "Answer:\n```\n{}\n```"),
    *("Answer: {}\n\nThis answer is based on the text.", "Answer: {}\nLet me see. Yes, the answer is correct."),
]


@pytest.mark.parametrize("scorer", ["exact", "contains"])
@pytest.mark.parametrize("form", ANNOUNCEMENTS)
def test_the_ways_to_announce(form, scorer):
    reply = "It is either New York or St. Louis.\n" + form
    for right, other in (("New York", "St. Louis"), ("St. Louis", "New York")):
        assert value(scorer, reply.format(right), right) == 1
        assert value(scorer, reply.format(other), right) == 0


@pytest.mark.parametrize(
    ("reply", "exact", "contains"),
    [
        ("The answer is Bergen, not Oslo.", 0, 0),
        ("The answer is not Oslo.", 0, 0),
        ("The answer is Oslo or Bergen.", 0, 0),
        ("The answer is Oslo (or Bergen).", 0, 0),
        ("Answer: Bergen\nOslo is larger.", 0, 0),
        ("The answer is the city of Oslo.", 0, 1),
        ("Answer: Norway is in the north. Its capital is Oslo.", 0, 1),
        ("The answer is simple. Oslo has been the capital since 1814.", 0, 1),
        ("The capital is Oslo. The answer is found in any atlas.", 0, 1),
        ("Here is the answer:\n\n1. Look at Norway.\n2. Find Oslo.", 0, 1),
        ("Answer: It is Bergen. Oslo is larger.", 0, 0),
        ("Answer: Oslo; Bergen", 0, 1),
        ("Oslo. Actually, I like it.", 0, 1),
        ("Answer: Oslo. Wait, Bergen?", 1, 1),
        ("Answer: Oslo. Actually, Bergen is smaller.", 1, 1),
    ],
)
def test_what_an_announcement_covers(reply, exact, contains):
    assert [value("exact", reply, "Oslo"), value("contains", reply, "Oslo")] == [exact, contains]


def test_tags_count_if_the_reference_has_them():
    assert [value("exact", reply, "<b>x</b>") for reply in ("<b>x</b>", "<i>x</i>", "x")] == [1, 0, 0]


def test_a_reference_whose_thousands_a_spreadsheet_has_spaced():
    assert value("exact", "1234", "1\xa0234") == 1


def test_a_lettered_answer_in_text():
    assert value("exact", "So the answer is (B) 12/25/1937.", "(B)") == 1
    assert value("exact", "So the answer is (B) (C).", "(B)") == value("contains", "Answer: (B) and (C)", "(B)") == 0


@pytest.mark.parametrize("right", ["The answer is 42", "Q: Why?\nA: So.\nQ: When?\nA: Now.", "<b>x</b>"])
def test_a_reference_that_looks_like_a_reply_matches_itself(right):
    assert value("exact", right, right) == value("contains", right, right) == value("f1", right, right) == 1


@pytest.mark.parametrize("tags", ["<answer>{}</answer>", "<output>\n{}\n</output>", "<p><b>{}</b></p>", "[R]{}[/R]"])
def test_tags_around_the_whole_answer(tags):
    for scorer, said, right in [
        *((scorer, "Oslo", "Oslo") for scorer in ("exact", "f1")),
        ("regex", "Oslo", "^Oslo$"),
        ("number", "-18", "-18"),
        ("math", "x+1", "1+x"),
    ]:
        assert value(scorer, tags.format(said), right) == 1, scorer
    assert chosen(tags.format("green"), COLOURS) == chosen(tags.format("b"), COLOURS) == "B"
    assert label_in(tags.format("spam"), ["spam", "answer", "output"]) == "spam"
    details = {"schema": {"type": "object"}, "may_be_fenced": True}
    assert find_scorer("json_schema").score(Answer(tags.format("{}")), "", details)["fits the schema"].value == 1


def test_a_reply_that_runs_on(scores):
    more = "\n\nQuestion: Bo has 3 hats and buys 4. How many has he?\nAnswer: 3 + 4 = 7\n#### 7"
    assert scores(table(("What is 7 plus 5?", 12, f"7 + 5 = 12\n#### 12{more}")), task="gsm8k") == [1]
    rows = table(
        ("Grass?", "B", "Answer: B\n\nQuestion: What colour is snow?\nA. red\nB. green\nC. black\nD. white\nAnswer: D"),
        ("Leaves?", "B", "Answer: B\n\nIf it were night, the answer would be C."),
    )
    assert scores([row | {"choices": COLOURS} for row in rows], task="multiple_choice") == [1, 1]


# Each kind of answer: two values, and whether a reply gives one.
KINDS = {
    "number": ("12", "7", lambda reply, right: final_number(reply) == int(right)),
    "letter": ("B", "D", lambda reply, right: chosen(reply, COLOURS) == right),
    "letters": ("A, C", "B, D", lambda reply, right: ", ".join(all_chosen(reply, COLOURS)) == right),
    "label": ("spam", "urgent", lambda reply, right: label_in(reply, ["spam", "urgent"]) == right),
    "exact": ("Oslo", "Bergen", lambda reply, right: value("exact", reply, right)),
    "contains": ("Oslo", "Bergen", lambda reply, right: value("contains", reply, right)),
    "math": ("$x+1$", "$2y$", lambda reply, right: value("math", reply, right.strip("$"))),
}
GIVEN = ["Answer: {0}", "It takes some thought.\nSo the answer is {0}.", "<answer>{0}</answer>", "{0}"]
RUNS_ON = [
    "\n\nQuestion: And the next one?\nAnswer: {1}",
    "\nQ: What of another?\nA: The answer is {1}.",
    "\n\n**Question 2:** Take another case.\n\n**Answer:** {1}",
    "\n\n### Problem\nTake another case.\n### Solution\nThe answer is {1}.",
    "\n\nUser: Thanks. One more.\nAssistant: The answer is {1}.",
    "\n\nText: Another one.\nAnswer: {1}",
    "<|im_end|>\n<|im_start|>user\nMore\n<|im_start|>assistant\nAnswer: {1}",
    "\n\n问题：下一个是什么？\n答案：{1}",
    "\n\nIf it were night, the answer would be {1}.",
    "\nNote: if the question had been about Bo, the answer would be {1}.",
    "\nHowever, had it rained, the answer would be {1}.",
    "\n(The answer would be {1} if it were night.)",
    "\nAt night the answer would be {1}.",
    "\nSome might say the answer is {1}.",
]
AFTER_AN_ANNOUNCEMENT = [
    "\n\nBo has a hat. What does he get?\nAnswer: {1}",
    "\n\nWhich of these is correct if I have a hat?\nAnswer: {1}",
    "\n\nNow try this: Bo has a hat.\nAnswer: {1}",
    "\nIf you count Bo, the answer is {1}.",
    "\nSuppose that it rained. Then the answer is {1}.",
    "\nFor example, with Bo the answer is {1}.",
]
CORRECTIONS = [
    "\nWait, actually it is {1}.",
    "\nSorry, I meant {1}.",
    "\n\nWait, I misread the question. The answer is {1}.",
    "\nWait, I forgot Bo. If we count him, the answer is {1}.",
    "\nIs that right? No. The answer is {1}.",
    "\nBut what about Bo?\nHe counts too, so the answer is {1}.",
    "\n\nProblem: I misread it.\nAnswer: {1}",
    "\nThat is wrong. The correct answer is {1}.",
    "\nIf Bo must count, the final answer is {1}.",
    "\nActually, if we count Bo, the answer is {1}.",
]
WORKINGS = [
    "Question: What is it?\nAnswer: {0}",
    "Sure!\nQuestion: What is it?\nAnswer: {0}",
    "**Given:** {1}\n**Question:** What is it?\n**Answer:** {0}",
    "We know of {1}.\n\nQuestion: What follows?\n\nThe answer is {0}.",
    "Question: What comes first?\nAnswer: {1}\nQuestion: And then?\nAnswer: {0}\nSo the final answer is {0}.",
    "Question 1: What comes first?\nAnswer: {1}\nQuestion 2: And then?\nAnswer: {0}",
    "If it were night, the answer would be {1}. It is day. If so, the answer is {0}.",
    "Let's think. If Bo counts, the answer is {0}.",
    "1. If it were night, we would get {1}.\n2. If it is day, the answer is {0}.",
]


def reads(kind, form, place):
    """Whether the reply is read as the value in that place, and not as the other."""
    *values, gives = KINDS[kind]
    reply = form.format(*values)
    return gives(reply, values[place]) and not gives(reply, values[1 - place])


@pytest.mark.parametrize("kind", KINDS)
def test_text_after_the_answer_does_not_replace_it(kind):
    forms = [given + more for given in GIVEN for more in RUNS_ON]
    forms += [given + more for given in GIVEN[:-1] for more in AFTER_AN_ANNOUNCEMENT]
    assert [form for form in forms if not reads(kind, form, 0)] == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_correction_replaces_the_answer(kind):
    assert [given + more for given in GIVEN for more in CORRECTIONS if not reads(kind, given + more, 1)] == []


@pytest.mark.parametrize("kind", KINDS)
def test_questions_and_suppositions_in_the_working_are_read_through(kind):
    assert [form for form in WORKINGS if not reads(kind, form, 0)] == []


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("7 + 5 = 12\nSo she has 12 hats.\n\nQuestion: Bo has 3 hats and buys 4. How many?\nHe has 7.", 12),
        ("The answer is 12. Question: Bo has 3 hats and buys 4. Answer: 7", 12),
        ("12\n\nIf she had 3 more, she would have 15.", 12),
        ("She has 9 eggs. If she sold them at $2, she would make $18.", 18),
        ("A: She has 9 eggs. If she sells them at $2, she makes $18.", 18),
        ("So she makes $18.\n\nIf she sold 10 instead, she would make $20.", 18),
        ("P: 5\nQ: 7\nTogether 12.", 12),
    ],
)
def test_a_number_without_a_marker(reply, number):
    assert final_number(reply) == number


def test_a_reply_that_is_cut_off_in_its_own_question_had_answered():
    assert final_number("She has 12.\n\nQuestion: Bo has 3 hats and", cut_off=True) == 12


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_asides_and_corrections(seed):
    random = Random(seed)
    form, place = random.choice(GIVEN[:-1]), random.randrange(2)
    form += "".join(random.sample(RUNS_ON[8:] + AFTER_AN_ANNOUNCEMENT[3:], 2))
    if place:
        form += random.choice([correction for correction in CORRECTIONS if "answer is" in correction])
    form += random.choice(RUNS_ON).replace("{1}", f"{{{1 - place}}}")
    assert [kind for kind in KINDS if not reads(kind, form, place)] == [], form


@pytest.mark.parametrize("seed", range(10))
def test_no_reply_raises(seed):
    random = Random(seed)
    pieces = [*'<>[]{}()*`$\\.?:,-#\n "。', "answer", "Answer:", "<answer>", "Q:", "If ", "A", "C", "1.500", "Wait, "]
    for _ in range(30):
        reply, right = ("".join(random.choices(pieces, k=random.randint(1, size))).strip() for size in (25, 4))
        for scorer in ("exact", "contains", "f1"):
            assert 0 <= value(scorer, reply, right or "x") <= 1
            assert value(scorer, right, right) == 1 or not right, (scorer, right)
        assert set(all_chosen(reply, COLOURS)) <= set("ABCD")
        assert chosen(reply, COLOURS) in (None, *"ABCD")
        assert label_in(reply, ["+", "-"]) in (None, "+", "-")


@pytest.mark.parametrize("form", ["{}", "So the answer is {}.", "Answer: `{}`"])
@pytest.mark.parametrize(
    ("right", "same", "other"),
    [
        ("] ]", "]]", "] )"),
        ("> ]", "> ]", "> }"),
        (")", ")", ") )"),
        ("( )", "()", "[ ]"),
        ("C++", "c++", "C#"),
        ("C", "c", "C#"),
        ("-5", "−5", "5"),
        ("x", "X", "-x"),
        ("AB-", "ab-", "AB"),
        ("[0, 1)", "[0,1)", "[0, 1]"),
        ("x/y", "x / y", "x*y"),
        ("a[0]", "a[0]", "a(0)"),
        ("5!", "5!", "5"),
        ("f'(x)", "f'(x)", "f(x)"),
        ("2-3", "2 – 3", "2*3"),
        ("ls -la", "ls -la", "ls la"),
        ("!=", "!=", "=="),
        ("--force", "--force", "force"),
        ("__init__", "__init__", "init"),
        ("?", "?", "!"),
        ("1e-400", "1e-400", "1e400"),
        ("rock-and-roll", "Rock and roll!", "rock"),
    ],
)
def test_punctuation_that_is_the_answer(right, same, other, form):
    for scorer in ("exact", "contains"):
        assert [value(scorer, form.format(said), right) for said in (same, other)] == [1, 0], scorer
    assert value("f1", form.format(other), right) < value("f1", form.format(same), right) == 1


@pytest.mark.parametrize("seed", range(10))
def test_brackets_are_right_only_if_all_are(seed):
    random = Random(seed)
    for _ in range(20):
        right, said = (" ".join(random.choices(")]}>", k=random.randint(1, 2))) for _ in range(2))
        reply = f'The stack is "( [ {{ <". So, we need "{right}". So the answer is {said}.'
        assert value("exact", reply, right) == value("contains", reply, right) == (said == right)


def test_labels_and_options_of_punctuation():
    assert [label_in(reply, ["+", "-"]) for reply in ("Label: -", "The answer is +.", "...")] == ["-", "+", None]
    assert chosen("Answer: [0, 1)", ["[0, 1]", "[0, 1)"]) == "B"


@pytest.mark.parametrize(
    ("right", "same", "other"),
    [
        ("1e-400", r"10^{-400}", "0"),
        ("1e-400", "0.1e-399", "2e-400"),
        (r"6.6 \times 10^{-70}", "6.6e-70", "6.7e-70"),
        (r"\sqrt{2} \times 10^{-40}", r"\sqrt{8} \times 10^{-40} / 2", "0"),
        (r"\sqrt{2} \times 10^{-400}", r"\sqrt{8} \times 10^{-400} / 2", r"\sqrt{3} \times 10^{-400}"),
        ("0", r"\sqrt{2}+\sqrt{3}-\sqrt{5+2\sqrt{6}}", r"\pi \times 10^{-40}"),
    ],
)
def test_tiny_numbers_differ(right, same, other):
    assert [value("number", rf"\boxed{{{said}}}", right) for said in (same, other)] == [1, 0]
    assert lone_number(written(lone_number(right))) == lone_number(right)


@pytest.mark.parametrize(
    ("right", "same", "other"),
    [
        (r"\frac{1}{2004!}", r"\frac{2005}{2005!}", r"\frac{1}{2006!}"),
        (r"2^{-2000}", r"\frac{1}{2^{2000}}", r"2^{-2001}"),
        (r"e^{-2000}", r"\frac{1}{e^{2000}}", r"e^{-2001}"),
        (r"(1, 2^{-2000})", r"(1, \frac{1}{2^{2000}})", r"(1, 2^{-2001})"),
        (r"\frac{x}{2^{2000}}", r"2^{-2000} x", r"\frac{x}{2^{2001}}"),
        ("1e-400", "1e-400", "2e-400"),
    ],
)
def test_tiny_formulas_differ(right, same, other):
    assert [value("math", rf"\boxed{{{said}}}", right) for said in (same, other)] == [1, 0]


def test_a_tiny_number_in_json_is_not_zero():
    for name, text in (("a.jsonl", "{}"), ("a.json", "[\n{}\n]")):
        Path(name).write_text(text.format('{"question": "Q", "answer": 1e-400}'))
        (sample,) = exam(task="gsm8k", dataset_path=name).samples.values()
        assert Fraction(sample.reference) == Fraction(1, 10**400)


@pytest.mark.parametrize("form", ["{}", "The answer is {}.", "She has 9.\n#### {}", r"\boxed{{\text{{{}}}}}"])
@pytest.mark.parametrize(
    "bound",
    [
        *("At least 15", "at most $15", "more than 15", "no fewer than 15", "over 15", "up to 15", "15 or more"),
        *("15 eggs or fewer", "15 at most", "15+", "≥ 15", "至少15个", "15以上", "greater than or equal to 15"),
    ],
)
def test_a_bound_is_not_its_number(bound, form):
    assert [value(scorer, form.format(bound), "15") for scorer in ("number", "math", "exact", "contains")] == [0] * 4


@pytest.mark.parametrize(
    "reply",
    [
        *("They add up to 15.", "So she needs at least 15 boxes.", "It is at least 9, and in fact 15."),
        *("She has left over 15 eggs.", "The answer is 15 more than before.", "It is at least 15.\n#### 15"),
    ],
)
def test_words_that_only_look_like_a_bound(reply):
    assert final_number(reply) == 15


@pytest.mark.parametrize("options", [{"task": "gsm8k"}, {"task": "qa", "match": "number"}, {"task": "math500"}])
def test_a_dot_groups_thousands_as_in_the_question(scores, options):
    rows = table(
        ("Ein Haus kostet 90.000 Euro. Wie viel ist die Hälfte?", "45000", "Das sind 45.000 Euro.\n#### 45.000"),
        ("Wie viel sind 3 mal 500 Euro?", "1500", "Die Antwort lautet 1.500 €."),
        ("Wie viel sind 1.200 plus 925?", "2125", "1.200 + 925 = 2.125\n#### 2.125"),
        ("Wie viele Kilometer sind 45.000 Meter?", "45", "Es sind 45.000 Kilometer.\n#### 45.000"),
        ("Wie viel sind 7 mal 1000?", "7000", "#### 7.000"),
        ("Wie viel sind 8 mal 1000?", "8000", "#### 8,000"),
    )
    assert scores(rows, **options) == [1, 1, 1, 0, 1, 1]
    assert evalkit.evaluate(rescore="latest", quiet=True)[0].accuracy.correct == 5


@pytest.mark.parametrize(
    ("question", "answer", "reply", "score"),
    [
        ("What is 2.125 times 8?", "17", "#### 17.000", 1),
        ("What is 5.000 + 7.000, to three places?", "12", "#### 12.000", 1),
        ("How many metres are 1.250 km?", "1250", "#### 1.250", 0),
        ("Mr. Das has 9 kg for 8 bags.", "1125", "Mr. Das puts 1.125 kg in each bag.", 0),
        ("Gas costs €1.859 a litre. 2 litres?", "3718", "The answer is €3.718.", 0),
        ("Ein Auto kostet 90 000 Euro. Die Hälfte?", "45000", "#### 45.000", 1),
        ("Wie viel ist 9 geteilt durch 8?", "1.125", "Die Antwort ist 1,125.", 1),
        ("What is half of 90,000?", "45000", "#### 45.000", 0),
        ("A town has 90.000 people. What is half?", "45000", "#### 45.000", 1),
        ("Un kilo cuesta 2,50. ¿Y mil?", "2500", "#### 2.500", 1),
        ("Half of two million and 2900?", "1450", "2.002.900 - 2.000.000 = 2.900\n#### 1.450", 1),
        ("Wie viele Kilometer sind 45.000 Meter?", "45", "45000 * 0.001 = 45.000", 1),
        ("Wie viel ist die Hälfte von 90.000?", "45000", "90.000 * 0.5 = 45.000", 1),
        ("Wie viel sind 17.000 durch 8.000?", "2.125", "#### 2.125", 1),
        ("Wie viel sind 17.000 durch 8.000?", "2.125", "#### 2,125", 1),
        ("Wie viel ist die Hälfte von 90.000?", "45.000", "#### 45000", 1),
        ("Wie viel ist die Hälfte von 90.000?", "45.000", "#### 45", 0),
    ],
)
def test_a_number_with_three_digits_after_a_dot(question, answer, reply, score):
    made = exam(task="gsm8k", dataset_path=write_rows([{"question": question, "answer": answer}]))
    (sample,) = made.samples.values()
    assert made.task.score(Answer(reply), sample.reference, sample.details).value == score


@pytest.mark.parametrize("several", ["AC", "A, C", "c;a", "A and C", "A C", ["A", "C"], "['A', 'C']", ["2", "4"]])
def test_several_right_options_are_a_set(serve, several):
    options = dict(zip("ABCD", "2345", strict=True))
    one = "3" if several == ["2", "4"] else "B"
    rows = [{"question": "Even?", **options, "answer": several}, {"question": "Three?", **options, "answer": one}]
    server = serve(says("Answer: C, A"))
    evalkit.evaluate(url=server.url, task="multiple_choice", dataset_path=write_rows(rows), no_test_connection=True)
    assert query("select reference, prediction, score from scores order by seq") == [
        {"reference": "A, C", "prediction": "A, C", "score": 1},
        {"reference": "B", "prediction": "A, C", "score": 0},
    ]
    assert ["letters of all" in prompt for prompt in server.prompts] == [True, True]
    assert evalkit.evaluate(rescore="latest", quiet=True)[0].accuracy.correct == 1


@pytest.mark.parametrize(
    "row",
    [
        {"choices": COLOURS, "answer": [0, 2]},
        {"choices": COLOURS, "answer": "red | black"},
        {"target_scores": dict(zip(COLOURS, [1, 0, 1, 0], strict=True))},
    ],
)
def test_the_ways_to_give_several_options(row):
    (sample,) = exam(task="mmlu_pro", dataset_path=write_rows([{"question": "Q", **row}])).samples.values()
    assert sample.reference == "A, C"


@pytest.mark.parametrize("answer", ["AA", "AE", "bad", [], ["A", "E"], [1, 0, 1, 0]])
def test_an_answer_that_is_no_set_of_options(answer):
    with pytest.raises(EvalkitError, match="names none of its 4 options"):
        exam(task="multiple_choice", dataset_path=write_rows([{"question": "Q", "choices": COLOURS, "answer": answer}]))


def test_one_token_cannot_be_several_options():
    path = write_rows([{"question": "Q", "choices": COLOURS, "answer": "AC"}])
    with pytest.raises(EvalkitError, match="Leave out --constrain"):
        exam(task="multiple_choice", dataset_path=path, constrain=True)


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        *((reply, "AC") for reply in ("AC", "A, C", "a, c", "C and A.", "(A), (C)", "**A** and **C**", '["A", "C"]')),
        *(
            (reply, "AC")
            for reply in ("A\nC", "A. red\nC. black", "- A) red\n- C) black", "red and black", "答案：A、C")
        ),
        *((reply, "AC") for reply in (r"\boxed{A, C}", r"\boxed{\text{A and C}}", "Both A and C are correct.")),
        ("B is dull. The correct options are A and C, since B is not.", "AC"),
        ("The answers are:\n\nA. red\nC. black\n\nB is green.", "AC"),
        ("Answer: A (red) and C (black)", "AC"),
        ("Answer: A. red, C. black", "AC"),
        ("Answer: A, C\nB is wrong.", "AC"),
        ("Answer: A, C, and B is wrong.", "AC"),
        ("A. red: correct\nB. green: incorrect\nC. black: correct\nD. white: wrong", "AC"),
        ("A is correct. B is wrong. C is also correct.", "AC"),
        ("Red fits, as does black.\n\nA, C", "AC"),
        ("A, C\n\nB is green, so it is out.", "AC"),
        ("I think it is A and C.", "AC"),
        ("A, B, and C", "ABC"),
        *((reply, "B") for reply in ("B", "B. green", "The answer is B because A is red.", "It must be green")),
        *((reply, "") for reply in ("A or C", "Answer: A or C", "NONE", "I do not know.", "")),
    ],
)
def test_the_chosen_set(reply, named):
    assert "".join(all_chosen(reply, COLOURS)) == named


@pytest.mark.parametrize(
    "reply",
    [
        "Janet has 16 eggs.\n\nQuestion: how much does she make?\n\n16-7=9 and 9*2=18.\n\n#### 18",
        "Janet has 16 eggs.\n\nQuestion: how much does she make?\n\n16-7=9 and 9*2=18.",
        "So she has 9 eggs.\n\n**Question:** How much does she make?\n\n**Answer: 18**",
        "We need to find the answer: how much she makes.\n\nProblem: She has 16 eggs.\nThe answer is 18.",
        "**Part 1**\nAnswer: 9 eggs\n\n**Part 2:** What does she earn?\n9*2 = 18\nAnswer: 18",
        "Step 1: eggs left. Answer: 9\nStep 2: How much does she earn? Answer: 18",
        "So there are 9 eggs left. If she sells each for $2, the answer would be 18.",
        "The answer is 20. Wait, I forgot the muffins. 9*2 = 18. So she makes $18.",
        "The answer is 20.\n\nHowever, I miscalculated; the correct total is 18.",
        "\\boxed{20}\n\nEdit: it should be 18.",
        "The answer is 18. Sorry, I forgot to say that she has 3 hens.",
        "She makes $18 a day.\n\nWould you like to see how much she makes in 7 days?",
        "She makes $18.\n\nHuman: What is 2+2?\n\nAssistant: The answer is 4.",
        '{"answer": 18, "check": "The answer is 9 times 2."}',
    ],
)
def test_the_working_is_not_taken_for_the_answer(reply):
    assert final_number(reply) == 18


@pytest.mark.parametrize("kind", KINDS)
def test_an_opening_never_beats_a_later_announcement(kind):
    forms = [
        "We could take {1} to start with.\n\nQuestion: What follows?\nAnswer: {0}",
        "Of course.\n\nQ: What is it?\nAnswer: {0}",
        "A first guess: the answer is {1}. Does that fit? No. So the answer is {0}.",
        "The answer is {1}. Hmm, that is wrong. It should be {0}.",
    ]
    assert [form for form in forms if not reads(kind, form, 0)] == []


@pytest.mark.parametrize(
    ("reply", "right", "other"),
    [
        ("**Answer:** Gold (Au), because Ag is silver.", "Au", "Ag"),
        ("Answer: Yes, it ended in 1945.", "1945", "No"),
        ("The answer is Oslo (Bergen is smaller).", "Oslo", "Bergen"),
        ("Answer: Oslo\n\nSorry, I forgot to cite it. So see any atlas.", "Oslo", "atlas"),
        ("Answer: Yes, no doubt.", "Yes", "No"),
        ("The answer is Mt. Everest. K2 is lower.", "Everest", "K2"),
        ("Answer: sodium chloride, or table salt.", "sodium chloride", "sugar"),
        ("Answer: Oslo, or Bergen.", "Oslo", "Bergen"),
        ("Answer: Sure. Jupiter is the largest.", "Jupiter", "Mars"),
        ("Answer: Oslo\n\nExplanation of the answer: Bergen is smaller.", "Oslo", "Bergen"),
        ("Answer: Oslo\nConfidence in answer: high", "Oslo", "high"),
        ("The capital is Oslo.\n\nIf my answer is unclear, let me know.", "Oslo", "Bergen"),
        ("Answer: Jupiter\n\nActually, by a wide margin.", "Jupiter", "margin"),
        ("**Short answer:** Oslo.\n\n**Long answer:** It overtook Bergen.", "Oslo", "Bergen"),
        ("Short answer: no.\n\nLong answer: The capital is Oslo.", "Oslo", "yes"),
        ("<answer>Oslo</answer>\n\nI used the <answer> tag as asked.", "Oslo", "tag"),
        ("You must be at least 18 years old to vote.", "18", "21"),
        ("Citizens aged 18 or over can vote.", "18", "21"),
    ],
)
def test_what_contains_looks_in(reply, right, other):
    assert [value("contains", reply, right), value("contains", reply, other)] == [1, 0]


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ('{"reasoning":"The answer is not Lyon.","final_answer":"Paris"}', "Paris"),
        ('{"answer": "Paris", "reason": "The answer is in the text."}', "Paris"),
        ("Final Answer: Paris</s>", "Paris"),
        ("**Answer: (B)** Bob is the tallest.", "(B)"),
        ("The answer is option (B).", "(B)"),
        ("The correct option is (B).", "(B)"),
        ("Answer: B) Bob", "(B)"),
        ("Answer: Option B", "Option B"),
    ],
)
def test_an_exact_answer_among_other_text(reply, right):
    assert value("exact", reply, right) == 1


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("Therefore, at least 15 buses are needed.", 15),
        ("So she has to sell at least 15 cakes to break even.", 15),
        ("The elevator holds at most 15 people.", 15),
        ("Her last score must be at least 15.", 15),
        ("So it will take at least **15** trips.", 15),
        ("Therefore, at least 15.", None),
        ("There are at least 15 eggs.", None),
        ("The answer must be at least 15.", None),
        ("She needs more than 15 eggs.", None),
        ("Answer: upwards of 15", None),
    ],
)
def test_a_limit_that_a_sentence_states_is_its_number(reply, number):
    assert final_number(reply) == number


@pytest.mark.parametrize(
    "reply",
    [
        "The correct options are:\n\n**A. red** - warm.\n\n**C. black** - dark.",
        "**A. red**\n\n**C. black**\n\nB is green.",
        r"$\boxed{A}$ and $\boxed{C}$",
        "Answer: A as well as C",
        "Answer: A|C",
        "The correct answers are:\n1. A\n2. C",
        "Answer:\nA) red - it is not cold\nC) black - it has no light",
        "A) red - fits\nB) green - not dark\nC) black - fits",
    ],
)
def test_a_set_is_read_whole(reply):
    assert all_chosen(reply, COLOURS) == ["A", "C"]


def test_a_verdict_on_another_option_takes_nothing_back():
    assert chosen("Answer: B\n\nA says red. This is incorrect.\nSo red does not fit grass.", COLOURS) == "B"


def test_a_set_is_not_read_in_part():
    assert all_chosen("Answer: A-C", COLOURS) == ["A", "B", "C"]
    assert all_chosen("Answer: A followed by C", COLOURS) == all_chosen(r"\boxed{A} or \boxed{C}", COLOURS) == []


@pytest.mark.parametrize("loop", ["\n", "A\n", "15 ", "答案是", "If so, the answer would be 4. ", "Q: Why?\nA: So.\n"])
def test_the_time_to_score_a_reply_grows_only_as_its_length(loop):
    def seconds(gives, right, length):
        reply, start = "So " + loop * (length // len(loop)) + "x", time.thread_time()
        gives(reply, right)
        return time.thread_time() - start

    for kind, (right, _, gives) in KINDS.items():
        short, long = (seconds(gives, right, length) for length in (8_000, 64_000))
        assert long < 24 * short + 0.1, kind  # as its square, it would be 64 times


@pytest.mark.parametrize(
    ("reply", "letter"),
    [("From B it moves to C.", None), ("I think B", "B"), ("The answer is B. It never moves to C.", "B")],
)
def test_a_letter_that_the_options_use_as_a_name_does_not_outweigh_a_quoted_option(reply, letter):
    assert chosen(reply, ["moves to C.", "moves to D.", "stays at B."]) == letter


@pytest.mark.parametrize("mark", "#♯♭°")
def test_a_chord_is_no_letter(mark):
    for reply in (f"It is a seventh (C{mark}7).", f"The answer is C{mark} minor."):
        assert chosen(reply, ["major", "augmented", "suspended"]) is None
    assert chosen(f"The answer is C{mark} minor.", ["major", f"C{mark} minor", "suspended"]) == "B"
