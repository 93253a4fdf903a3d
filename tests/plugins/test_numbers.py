"""An expression has its own value, or none. No number is lifted out of it."""

import json
import sys
from fractions import Fraction
from random import Random

import pytest

from evalkit.plugin import Answer
from evalkit_plugins.scorers import latex
from evalkit_plugins.scorers.numbers import final_number, lone_number, score_number, written

EXPRESSIONS = {
    r"2\sqrt{3}": "3.46410161513775",
    r"2^{10}": "1024",
    "2^10": "1024",
    "2**10": "1024",
    "2¹⁰": "1024",
    "2^{-2}": "0.25",
    "-2^2": "-4",
    r"5\pi": "15.707963267949",
    "5π": "15.707963267949",
    r"\frac{\sqrt{3}}{2}": "0.866025403784439",
    r"\sqrt{2}\sqrt{8}": "4",
    r"\sqrt[3]{27}": "3",
    "√16": "4",
    "sqrt(16)": "4",
    r"\frac34": "0.75",
    r"\dfrac{1.5}{3}": "0.5",
    r"\frac{1{,}000}{8}": "125",
    r"\frac{\frac12}{4}": "0.125",
    r"-\frac{1}{3}": "-1/3",
    "2½": "2.5",
    r"1.5\times10^{3}": "1500",
    "1.5 x 10^3": "1500",
    "1.5×10⁻³": "0.0015",
    r"3 \cdot 4": "12",
    "2(3 + 4)": "14",
    "(2)(3)": "6",
    "(1 + 2) * 3": "9",
    "0.1 + 0.2": "0.3",
    "1,000 + 1": "1001",
    "16-7": "9",
    "8/2^2": "2",
    r"\binom{5}{2}": "10",
    r"\log_2 8": "3",
    r"2\sin 30^\circ": "1",
    "3 times 4": "12",
    "5 squared": "25",
    "$1.2 million": "1200000",
    r"\$1.2 \text{ million}": "1200000",
    "1/2 million": "500000",
    "2 hundred thousand": "200000",
    "$5m": "5000000",
    "1.5k": "1500",
    "3 lakh": "300000",
    "3万": "30000",
    "３万": "30000",
    "1.2亿": "120000000",
    "1億2000万": "120000000",
    "3万5千": "35000",
    "3千万": "30000000",
    "3千米": "3",
    "5 m": "5",
    "25 m²": "25",
    r"25\text{ cm}^2": "25",
    r"90^\circ": "90",
    r"25\%": "25",
    "0,125": "0.125",
    "1.234,5": "1234.5",
    **dict.fromkeys(["2x", "2x + 1", "x + 3", "x^2 - 4", "n/2", "3 + 2i", r"2 \pm 1", "(2, 3)", "3:30", "x > 3"]),
    **dict.fromkeys([r"8 \times 50\%", r"0.\overline{3}", r"\frac{1}{0}", r"\sqrt{-4}", "3万5", "10^{999}", "5 to 7"]),
    "2 hours 30 minutes": None,
    **dict.fromkeys(["负5", "マイナス5", "零下5度"], "-5"),
    **dict.fromkeys(["4分之3", "4分の3"], "0.75"),
    **dict.fromkeys(["2的10次方", "2の10乗", "2<sup>10</sup>"], "1024"),
    **dict.fromkeys(["2 and 1/2", "2又1/2", "2又2分之1", r"2 and \frac{1}{2}"], "2.5"),
    "负4分之3": "-0.75",
    "2的负2次方": "0.25",
    "2根号3": "3.46410161513775",
    **dict.fromkeys(["5 dollars and 50 cents", "$5 and 50 cents", "2小时30分钟", "3 years, 2 months", "3个半小时"]),
    **dict.fromkeys(["20% of 50", "1/2 of 50", "50的20%", "9的平方根", "8の3乗根", "正负5"]),
    **dict.fromkeys(["(3,4)", "(-3,4)", "[0,1]", "[2, 3]"]),
    **dict.fromkeys(["$2$ or $3$", "**2** or **3**", "2或3", "2个或者3个", "2か3", "2 eggs or 3 eggs", "2% or 3%"]),
    **dict.fromkeys(["between 5 and 7", "between $5 and $7", "5到7", "5～7", "5和7之间", "**5** to **7**"]),
}


@pytest.mark.parametrize("form", [r"So $\boxed{{{}}}$ in 7 steps.", "The answer is {}.", "#### {}", "We get {}"])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression(expression, form):
    assert score_number(Answer(form.format(expression)), ["0"]).prediction == EXPRESSIONS[expression]


@pytest.mark.parametrize(
    ("inside", "number"),
    [("5!", "120"), ("3 - 10", "-7"), (r"\frac13 \approx 0.33", "1/3"), ("3a", None), ("2, 3", None), ("3 4", None)],
)
def test_a_box_is_evaluated_whole(inside, number):
    assert score_number(Answer(rf"First 2. \boxed{{{inside}}} of 9"), ["0"]).prediction == number


def test_a_hedge_is_no_answer():
    assert final_number("The answer is 2 or 3") is None
    assert final_number("The answer is 0.5 or 1/2") == Fraction(1, 2)


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("The answer is $1.2$ million.", "1200000"),
        (r"So it is \(\boxed{1.2}\) million dollars.", "1200000"),
        ("So it is **$1.2** million.", "1200000"),
        ("Answer: She makes **$1.2** million from 9 shops.", "1200000"),
        ("It is <b>1.2</b> million", "1200000"),
        (r"$\boxed{\frac{1}{2}}$ million", "500000"),
        (r"答案是 $\boxed{3}$ 万元", "30000"),
        ("答案是**3**万元", "30000"),
        ("答案是**1**亿**2000**万", "120000000"),
        ("答案是**3**千米", "3"),
        (r"\boxed{1.5} \times 10^3", "1500"),
        (r"\boxed{2}\sqrt{4}", "4"),
        (r"\boxed{3} + 4 = 7", "3"),
        ("答案是-5", "-5"),
        ("答案是2又1/2小时", "2.5"),
        ("答案是百分之20", "20"),
        (r"$\boxed{2}$ or $\boxed{3}$", None),
        (r"x = \boxed{2} or x = \boxed{3}", None),
        (r"between \boxed{5} and \boxed{7}", None),
        ("Answer: 2 or 3\nShe has 9.", None),
        (r"$\boxed{0.5}$ or $\boxed{\frac12}$", "0.5"),
        ("It takes 120 minutes, or 2 hours.", "2"),
        ("The chance is 0.25 or 25%.", "25"),
        ("The answer is 18 of 30 pupils.", "18"),
        ("The gap between 20 and 38 is 18.", "18"),
        ("20% of 50 = 10", "10"),
        ("12 floors + 6 floors = 18 floors", "18"),
        ("A: 20\nB: 38\nThe difference is 18 dollars.", "18"),
        ("A: 20\nB: 38\nA: 18", "18"),
        ("#### <18>", "18"),
        ("#### <18", None),
    ],
)
def test_what_stands_around_a_number(reply, number):
    assert score_number(Answer(reply), ["0"]).prediction == number


def test_a_reference_may_be_an_expression():
    assert lone_number("2 million") == 2_000_000
    assert score_number(Answer(r"\boxed{\sqrt{12}}"), [written(lone_number(r"$2\sqrt{3}$"))]).value == 1


@pytest.mark.parametrize("seed", range(25))
def test_random_formulas_against_fractions(seed):
    random = Random(seed)

    def formula(depth):
        if not depth:
            number = Fraction(random.randint(1, 9999), random.choice([1, 1, 10]))
            return written(number), number
        (left, a), (right, b) = formula(depth - 1), formula(random.randrange(depth))
        return random.choice(
            [
                (rf"\frac{{{left}}}{{{right}}}", a / b),
                (rf"({left}) \times ({right})", a * b),
                (f"({left})({right})", a * b),
                (f"{left} + {right}", a + b),
                (f"({left})^{{2}}", a**2),
            ]
        )

    text, value = formula(2)
    assert final_number(rf"\boxed{{{text}}}") == value


def test_a_formula_past_a_limit_has_no_value_and_harms_no_other():
    assert latex.value("9^{9^{9^{9}}}") is None
    assert latex.value("1+" * 200 + "1") is None
    assert latex.value("7+8") == 15


def test_no_text_of_a_reply_is_compiled(monkeypatch, tmp_path):
    """`sympify` and `eval` both compile what they are given."""
    from evalkit_plugins.scorers import latex_worker

    asked, compiled = [], []
    monkeypatch.setattr(latex._WORKER, "ask", lambda line: asked.append(line) or "")
    for inside in (r"4711 \times \sqrt{4712}", f"4711+__import__('os').mkdir('{tmp_path}/4711')"):
        final_number(rf"\boxed{{{inside}}}")
    (line,) = asked
    sys.addaudithook(lambda event, args: event == "compile" and asked and compiled.append(str(args[0])))
    assert latex_worker.evaluate(*json.loads(line)) == f"{4711 * 4712**0.5:.15g}"
    asked.clear()  # a hook cannot be removed
    assert not any("471" in source and len(source) < 200 for source in compiled)
