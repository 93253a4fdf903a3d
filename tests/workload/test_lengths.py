"""Lengths, held against transformers' own count."""

import io
import json
import shutil
from functools import lru_cache
from pathlib import Path

import PIL.Image
import pytest

from evalkit import EvalkitError
from evalkit.plugin import Message
from evalkit.workload import tokenizer
from evalkit.workload.tokenizer import ChatTemplate
from tests.support.sources import turns


@lru_cache(maxsize=1)
def their_tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def counter(folder, chat):
    theirs = their_tokenizer(folder)
    if chat and theirs.chat_template:
        ask = {"add_generation_prompt": True, "return_dict": False}
        return lambda text: len(theirs.apply_chat_template([{"role": "user", "content": text}], **ask))
    return lambda text: len(theirs.encode(text))


@pytest.mark.slow
@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "google-t5/t5-small",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_random_prompts_are_exact(name, chat):
    from huggingface_hub import snapshot_download

    count = counter(snapshot_download(name, allow_patterns=["tokenizer*", "config.json", "special*"]), chat)
    made = turns(60, chat=chat, tokenizer_path=name, min_prompt_length=31, max_prompt_length=600, prefix_length=9)
    assert [count(turn.prompt) for turn in made] == [turn.tokens for turn in made]
    assert 40 <= min(turn.tokens for turn in made) < 100
    assert 550 < max(turn.tokens for turn in made) <= 609
    assert len({tuple(turn.prompt.split()[:9]) for turn in made}) == 1
    assert len({turn.prompt.split()[9] for turn in made}) == 60


@pytest.mark.parametrize("bound", ["min_prompt_length", "max_prompt_length", "input_tokens"])
def test_a_lone_bound_is_the_exact_length(bound):
    assert {len(turn.prompt.split()) for turn in turns(5, **{bound: 50})} == {50}


def test_without_a_tokenizer_each_word_is_one_token(smol, gpt2):
    prompts = [turn.prompt for turn in turns(2000, chat=False, input_tokens=3)]
    for folder in (smol, gpt2):
        assert set(map(counter(folder, chat=False), prompts)) == {3}


def test_too_short_for_the_template(smol):
    with pytest.raises(EvalkitError, match="minimum length is 31"):
        turns(1, tokenizer_path=smol, input_tokens=30)
    assert len(turns(1, tokenizer_path=smol, input_tokens=31)[0].prompt.split()) == 1


def test_a_vocabulary_of_letters():
    import tokenizers

    letters = {letter: index for index, letter in enumerate("abcdefghijklmnopqrstuvwxyz ")}
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [])).save("tokenizer.json")
    assert len(turns(1, tokenizer_path=".", input_tokens=77)[0].prompt) == 77


def test_output_caps_are_drawn_from_the_range():
    assert {turn.max_tokens for turn in turns(60, max_tokens=[3, 5])} == {3, 4, 5}


def test_images():
    (turn,) = turns(1, dataset="random_vl", image_width=100, image_height=30, image_num=2, image_format="L")
    words, *images = turn.prompt[0].content
    pictures = [PIL.Image.open(io.BytesIO(image.data)) for image in images]
    assert [(p.size, p.mode, p.format) for p in pictures] == [((100, 30), "L", "PNG")] * 2
    assert len(words.split()) == 128
    assert images[0].tokens == 8
    assert images[0].data != images[1].data


def test_a_file_is_filtered_in_tokens_inclusively(smol, capsys):
    Path("p.txt").write_text("\n".join(" ".join(["the"] * count) for count in range(1, 7)))
    kept = turns(4, dataset_path="p.txt", tokenizer_path=smol, min_prompt_length=32, max_prompt_length=34)
    assert [turn.prompt.count("the") for turn in kept] == [2, 3, 4, 2]
    assert "Dropped 3 of 6 prompts" in capsys.readouterr().err
    with pytest.raises(EvalkitError, match="6 were found, of 31 to 36"):
        turns(1, dataset_path="p.txt", tokenizer_path=smol, min_prompt_length=37)


def test_without_a_tokenizer_a_file_is_filtered_in_characters_and_says_so(capsys):
    Path("p.txt").write_text("a\nbb\nccc\n")
    assert [turn.prompt for turn in turns(2, dataset_path="p.txt", max_prompt_length=2)] == ["a", "bb"]
    assert "in characters" in capsys.readouterr().err


def test_a_template_runs_in_a_sandbox():
    with pytest.raises(EvalkitError, match="unsafe"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}).render([Message("user", "hi")])


def test_a_template_that_reads_only_parts():
    source = (
        "{{ bos_token }}{% for p in messages[0].content %}{% generation %}{{ p.text }}{% endgeneration %}{% endfor %}"
    )
    assert ChatTemplate(source, {"bos_token": "<s>"}).render([Message("user", "hi")]) == "<s>hi"


@pytest.mark.slow
def test_remote_code_runs_only_when_trusted(gpt2, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = Path("own")
    folder.mkdir()
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(gpt2 / name, folder)
    code = "from transformers import GPT2Tokenizer\nopen('ran', 'w').close()\nclass Own(GPT2Tokenizer): pass\n"
    (folder / "own.py").write_text(code)
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(EvalkitError, match="--trust-remote-code"):
        tokenizer.load("own")
    assert not Path("ran").exists()
    assert tokenizer.load("own", remote_code=True).encode("Hello world") == [15496, 995]
    assert Path("ran").exists()
