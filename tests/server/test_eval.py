"""`eval` against real models."""

from pathlib import Path

import pytest
import torch
import transformers

import evalkit
from evalkit_server import Engine
from tests.server.test_media import speak
from tests.support.processes import query, stored
from tests.support.sources import write_rows

pytestmark = pytest.mark.slow
REVIEWS = {
    "positive": ["I loved every minute.", "A wonderful, happy film.", "Great value, works well.", "Superb."],
    "negative": ["Terrible. I hated it.", "It broke, and I am angry.", "Awful, awful food.", "The worst day ever."],
}


def test_constrain_picks_what_a_forward_pass_ranks_highest(host, smol_model):
    rows = write_rows([{"text": text, "label": label} for label, texts in REVIEWS.items() for text in texts])
    template = "Sentiment of: {question}"
    with Engine(smol_model, device="cpu", slots=4, max_model_len=128) as engine:
        usual = {
            "url": str(host(engine).base_url),
            "tokenizer_path": smol_model,
            "parallel": 4,
            "prompt_template": template,
        }
        (made,) = evalkit.evaluate(task="classify", dataset_path=rows, constrain=True, **usual)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_model)
    model = transformers.AutoModelForCausalLM.from_pretrained(smol_model, dtype="float32")
    ids, best = tokenizer.convert_tokens_to_ids(list(REVIEWS)), []
    for row in stored():
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": row["prompt"]}], add_generation_prompt=True, return_tensors="pt"
        )
        with torch.no_grad():
            best.append(list(REVIEWS)[model(**chat).logits[0, -1, ids].argmax()])
    assert [row["prediction"] for row in query("select prediction from scores order by seq")] == best
    assert set(best) == set(REVIEWS)
    assert made.accuracy.cut_off == 0
    assert made.completion_tokens.max == 1


def test_the_word_error_rate_is_of_the_whole_set(host):
    Path("clips").mkdir()
    clip = speak("Thank you very much for your question.").read_bytes()
    for name, transcript in {
        "a": "Thank you, very much, for your question!",
        "b": "thank you much for my question",
    }.items():
        Path(f"clips/{name}.wav").write_bytes(clip)
        Path(f"clips/{name}.txt").write_text(transcript)
    Path("list.csv").write_text("file,transcript\nclips/b.wav,thank you much for my question\n")
    with Engine("openai/whisper-tiny", device="cpu") as engine:
        usual = {"url": str(host(engine).base_url), "task": "transcribe", "language": "en", "no_test_connection": True}
        (folder,), (listed,) = (evalkit.evaluate(dataset_path=path, **usual) for path in ("clips", "list.csv"))
    assert (folder.accuracy.error_rate, listed.accuracy.error_rate) == pytest.approx((2 / 13, 2 / 6))
    assert folder.accuracy.correct == 1
    assert folder.accuracy.metric == "1 - WER"
