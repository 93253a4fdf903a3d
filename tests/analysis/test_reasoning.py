from random import Random

import pytest

from evalkit.load.repairs import split_reasoning

PAIRS = [
    *((f"<{name}>", f"</{name}>") for name in ("think", "thinking", "thought", "seed:think", "reasoning")),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("analysis", "assistantfinal"),
]


@pytest.mark.parametrize(("opening", "closing"), PAIRS)
def test_each_form_with_its_opening_without_it_and_cut_off(opening, closing):
    random = Random(opening)
    for _ in range(50):
        words = ["Yes", "A", "[1]", "x<y", "汉字", "Final\nanswer"]
        thought, answer = ("Hm " + " ".join(random.choices(words, k=random.randrange(1, 9))) for _ in range(2))
        for text in (opening + thought + closing + answer, thought + closing + answer):
            assert split_reasoning(text) == (answer, thought, len(text) - len(answer))
        assert split_reasoning(opening + thought) == ("", thought, len(opening + thought))


@pytest.mark.parametrize(
    "text",
    [
        "analysis",
        "analysis shows that",
        "The final analysis",
        "a < b [1]",
        "use <think>",
        "",
        "End with `</think>` so",
        "`<think>` opens",
    ],
)
def test_plain_text_is_all_answer(text):
    assert split_reasoning(text) == (text, "", 0)


def test_a_final_channel_ends_at_its_marker():
    assert split_reasoning("<|channel|>final <|constrain|>json<|message|>{}<|return|>").answer == "{}"
