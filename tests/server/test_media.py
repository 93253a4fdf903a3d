"""Vision and audio, on pretrained models and on a small one of the same build."""

import base64
import io
import os
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import openai
import PIL.Image
import PIL.ImageDraw
import pytest
import soundfile
import torch
import transformers

import evalkit
from evalkit_server import Engine
from tests.server.test_routes import samples
from tests.support.processes import query, run, stored
from tests.support.sources import write_rows

pytestmark = pytest.mark.slow
VLM, WHOLE_IMAGE = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
QUESTION = "What colour is this?"


@pytest.fixture(scope="module")
def tiny_vlm(tmp_path_factory):
    """Return the folder of a model with SmolVLM's processor and architecture, and few, random weights."""
    config, folder = transformers.AutoConfig.from_pretrained(VLM), tmp_path_factory.mktemp("vlm")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config.vision_config.update(sizes | {"initializer_range": 0.2})
    config.text_config.update(sizes | {"initializer_range": 0.2, "num_key_value_heads": 1, "head_dim": 16})
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config, dtype="float32").save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(VLM).save_pretrained(folder)
    return folder


def ask(client, *colours, before=""):
    """Return the server's reply to a question about a picture of each colour."""
    content = [{"type": "text", "text": before}] if before else []
    for colour in colours:
        PIL.Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        content.append({"type": "image_url", "image_url": {"url": url}})
    messages = [{"role": "user", "content": [*content, {"type": "text", "text": QUESTION}]}]
    return client.chat.completions.create(
        model="m", messages=messages, temperature=0, max_tokens=6, extra_body={"return_token_ids": True}
    )


def ids_of(reply):
    return reply.prompt_token_ids + reply.choices[0].token_ids


@cache
def their_model(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    return processor, transformers.AutoModelForImageTextToText.from_pretrained(folder)


def their_ids(folder, *colours, before=""):
    """Return the prompt and the reply that transformers makes of the same question."""
    content = [{"type": "text", "text": before}] if before else []
    content += [*({"type": "image"} for _ in colours), {"type": "text", "text": QUESTION}]
    processor, model = their_model(folder)
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    pictures = [PIL.Image.new("RGB", (64, 64), colour) for colour in colours]
    given = processor(text=text, images=pictures, return_tensors="pt", **WHOLE_IMAGE)
    return model.generate(**given, max_new_tokens=6)[0].tolist()


def vision_engine(model, **more):
    arguments = WHOLE_IMAGE | more
    return Engine(model, device="cpu", processor_args=arguments, prefill_chunk=32, slots=2, max_model_len=256)


def remember(encoder, name):
    """Have an encoder compute its states once for each value of this input, since that takes most of a request."""
    forward, states = encoder.forward, {}

    def remembered(**inputs):
        if (key := inputs[name].numpy().tobytes()) not in states:
            states[key] = forward(**inputs)
        return states[key]

    encoder.forward = remembered


def test_a_model_that_sees_scores_far_higher_than_with_the_pictures_swapped(host):
    colours = ["red", "green", "blue"]
    for colour in colours:
        drawn = PIL.Image.new("RGB", (256, 256), "white")
        PIL.ImageDraw.Draw(drawn).ellipse((40, 40, 216, 216), colour)
        drawn.save(f"{colour}.png")
    # At half its usual side, a picture has a quarter of the tokens, and the model still tells the colour.
    with vision_engine(VLM, size={"longest_edge": 256}, max_image_size={"longest_edge": 256}) as engine:
        engine._prompts._processor.image_seq_len //= 4
        remember(engine._model.model.vision_model, "pixel_values")
        assert engine._scheduler.slots == 2
        usual = {"url": str(host(engine).base_url), "task": "qa", "match": "contains", "max_tokens": 8}
        for shown in (colours, [*colours[1:], colours[0]]):
            pairs = zip(shown, colours, strict=True)
            rows = [{"question": "What colour is the circle?", "image": f"{a}.png", "answer": b} for a, b in pairs]
            evalkit.evaluate(dataset_path=write_rows(rows), no_test_connection=True, **usual)
    right, swapped = (row["n"] for row in query("select sum(score) as n from scores group by run_id order by run_id"))
    assert (right, swapped) == (3, 0)


def test_unbatched_a_picture_gives_the_ids_that_generate_gives(host, tiny_vlm, monkeypatch):
    monkeypatch.setattr("evalkit_server.engine.paged_model._PLAIN_VISION", ())
    with vision_engine(tiny_vlm) as engine:
        assert engine._scheduler.slots == 1
        assert ids_of(ask(host(engine), "red")) == their_ids(tiny_vlm, "red")


def test_batched_it_gives_them_too_and_is_part_of_a_cached_prefix(host, tiny_vlm):
    before = "Look at this closely, and then tell me one thing. " * 2
    with vision_engine(tiny_vlm) as engine:
        client = host(engine)
        replies = [ask(client, *colours.split(), before=before) for colours in ("red", "blue", "red", "red blue")]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 16, 96, 80]
    red, blue, red_again, both = map(ids_of, replies)
    assert red == red_again != blue
    assert blue == their_ids(tiny_vlm, "blue", before=before)
    assert both == their_ids(tiny_vlm, "red", "blue", before=before)


WITHOUT_OPTIONAL_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["llguidance", "soundfile", "soxr", "compressed_tensors", "triton"]))
if "evalkit_server" in sys.orig_argv[:4]:
    open("server_lacked_them", "w").close()
"""


def test_perf_starts_a_server_for_a_vision_model_which_needs_no_optional_library(tiny_vlm, tmp_path, monkeypatch):
    """It is the one test in which a real model is served by a process of its own."""
    Path("sitecustomize.py").write_text(WITHOUT_OPTIONAL_LIBRARIES)
    monkeypatch.syspath_prepend(tmp_path)
    flags = """--processor-args '{"do_image_splitting": false}' --slots 2 --prefill-chunk 32 --max-model-len 256"""
    evalkit.perf(
        api="local",
        model=str(tiny_vlm),
        server_args=flags,
        dataset="random_vl",
        input_tokens=32,
        output_tokens=3,
        number=2,
        warmup_num=0,
        parallel=2,
    )
    assert [(row["status"], row["completion_tokens"]) for row in stored()] == [("ok", 3)] * 2
    assert all(32 + 64 <= row["prompt_tokens"] <= 32 + 70 for row in stored())
    assert Path("server_lacked_them").exists()


def speak(sentence, voice="en-us"):
    if not shutil.which("espeak-ng"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("espeak-ng is not installed")
    run("-v", voice, "-s", 140, "-w", f"{voice}.wav", sentence, program="espeak-ng")
    return Path(f"{voice}.wav")


@pytest.fixture(scope="module")
def whisper():
    with Engine("openai/whisper-tiny", device="cpu") as engine:
        remember(engine._model.get_encoder(), "input_features")
        yield engine


def test_whisper(host, whisper):
    spoken = speak("Thank you very much for your question.")
    audio = (client := host(whisper)).audio
    whole = audio.transcriptions.create(model="m", file=spoken)
    assert "thank you very much for your question" in whole.text.lower()
    *deltas, done = audio.transcriptions.create(model="m", file=spoken, stream=True)
    assert "".join(event.delta for event in deltas) == done.text == whole.text
    assert len(deltas) > 3
    assert done.usage.input_tokens == whole.usage.input_tokens > 50
    assert audio.transcriptions.create(model="m", file=spoken, language="en", response_format="text") == whole.text

    sound, rate = soundfile.read(spoken)
    twice = np.concatenate([sound, np.zeros(28 * rate), sound])
    soundfile.write("long.flac", np.stack([twice, twice], 1), rate)
    long = audio.transcriptions.create(model="m", file=Path("long.flac"), response_format="verbose_json")
    assert long.text.lower().count("question") == 2
    assert long.language == "english"
    assert long.duration == pytest.approx(len(twice) / rate, abs=0.01)
    # One for each request, though the language's token and each window are generated apart.
    assert [sample.value for sample in samples(client, "evalkit:time_to_first_token_seconds_count")] == [4]

    german = speak("Guten Morgen. Ich habe ein Haus und einen Hund.", "de")
    assert "I have" in audio.translations.create(model="m", file=german, extra_body={"language": "de"}).text

    for bad in (
        {"file": b"not audio"},
        {"file": spoken, "language": "xx"},
        {"file": spoken, "response_format": "srt"},
    ):
        with pytest.raises(openai.BadRequestError):
            audio.transcriptions.create(model="m", **bad)
    with pytest.raises(openai.BadRequestError, match="only transcribes"):
        client.completions.create(model="m", prompt="hi")


def test_perf_on_whisper(host, whisper):
    Path("clips").mkdir()
    seconds = soundfile.info(speak("Thank you very much for your question.").rename("clips/a.wav")).duration
    usual = {"url": str(host(whisper).base_url), "dataset_path": "clips", "language": "en", "number": 1}
    usual["warmup_num"] = 0
    (made,) = evalkit.perf(api="openai_transcription", **usual)
    evalkit.perf(api="openai_translation", stream=False, no_test_connection=True, **usual)
    streamed, whole = stored()
    for row in (streamed, whole):
        assert "thank you very much" in row["output"].lower()
        assert row["audio_seconds"] == pytest.approx(seconds)
        assert row["audio_tokens"] == row["prompt_tokens"] == np.ceil(50 * seconds)
        assert row["token_source"] == "usage"
    assert streamed["output_events"] > 3
    assert whole["ttft"] is None
    assert made.real_time_factor.p50 == pytest.approx(streamed["latency"] / seconds)


def test_the_word_error_rate_is_of_the_whole_set(host, whisper):
    Path("clips").mkdir()
    clip = speak("Thank you very much for your question.").read_bytes()
    for name, transcript in {
        "a": "Thank you, very much, for your question!",
        "b": "thank you much for my question",
    }.items():
        Path(f"clips/{name}.wav").write_bytes(clip)
        Path(f"clips/{name}.txt").write_text(transcript)
    Path("list.csv").write_text("file,transcript\nclips/b.wav,thank you much for my question\n")
    usual = {"url": str(host(whisper).base_url), "task": "transcribe", "language": "en", "no_test_connection": True}
    (folder,), (listed,) = (evalkit.evaluate(dataset_path=path, **usual) for path in ("clips", "list.csv"))
    assert (folder.accuracy.error_rate, listed.accuracy.error_rate) == pytest.approx((2 / 13, 2 / 6))
    assert folder.accuracy.correct == 1
    assert folder.accuracy.metric == "1 - WER"
