import io
import json
import tarfile
import wave
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

import evalkit
from evalkit.config.layers import SCENARIOS
from evalkit.workload.token_counter import TokenCounter
from tests.support.hub import stand_in
from tests.support.processes import run, stored
from tests.support.sources import turns


def lines(*rows):
    return "\n".join(json.dumps(row) for row in rows).encode()


def picture(kind="JPEG"):
    file = io.BytesIO()
    PIL.Image.new("RGB", (8, 8)).save(file, kind)
    return file.getvalue()


def tar(files):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def parquet(*rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), file)
    return file.getvalue()


CHAT = lines(
    {"conversation": []}, {"conversation": [{"human": "hi", "assistant": "yes"}, {"human": "it", "assistant": "no"}]}
)
SHARE_GPT = ("shareAI/ShareGPT-Chinese-English-90k", "swift/sharegpt")
PUBLISHED = {
    "openqa": (
        ("Hello-SimpleAI/HC3-Chinese", "AI-ModelScope/HC3-Chinese"),
        {"open_qa.jsonl": lines({"question": "it"})},
    ),
    "longalpaca": (
        ("Yukang/LongAlpaca-12k", "AI-ModelScope/LongAlpaca-12k"),
        {"LongAlpaca-12k.json": b'[{"instruction": "it", "input": null, "output": "no"}]', "dataset_infos.json": b"{}"},
    ),
    "share_gpt_en": (
        SHARE_GPT,
        {"sharegpt_jsonl/common_en_70k.jsonl": CHAT, "sharegpt_jsonl/common_zh_70k.jsonl": b"x"},
    ),
    "share_gpt_zh": (SHARE_GPT, {"common_zh_70k.jsonl": CHAT}),
    "flickr8k": (
        ("clip-benchmark/wds_flickr8k",) * 2,
        {"test/0.tar": tar({"s0.jpg": picture(), "s0.txt": b"it"}), "test/nshards.txt": b"1", "train/0.tar": b"x"},
    ),
    "kontext_bench": (
        ("black-forest-labs/kontext-bench",) * 2,
        {
            "test/metadata.jsonl": lines({"file_name": "images/0.jpg", "instruction": "it"}),
            "test/images/0.jpg": picture(),
        },
    ),
    "hf:some/set": (
        ("some/set",) * 2,
        {"README.md": b"x", "data/test-0.parquet": b"x", "data/train-0.parquet": parquet({"ask": "it", "text": "no"})},
    ),
}


@pytest.mark.parametrize("source", ["huggingface", "modelscope", "local"])
@pytest.mark.parametrize("dataset", PUBLISHED)
def test_public_sets(server, monkeypatch, tmp_path, dataset, source):
    names, files = PUBLISHED[dataset]
    flags = ["--prompt-column", "ask"] * dataset.startswith("hf:")
    if source == "local":
        flags += ["--dataset-path", "copy"]
        for name, data in files.items():
            Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
            Path("copy", name).write_bytes(data)
    with stand_in({names[source == "modelscope"]: files} if source != "local" else {}, monkeypatch, tmp_path / "cache"):
        run(
            "perf",
            "--url",
            server.url,
            "--dataset",
            dataset,
            "--data-source",
            source,
            "-n",
            1,
            "--warmup-num",
            0,
            *flags,
        )
    prompt = server.prompts[-1]
    if dataset in ("flickr8k", "kontext_bench"):
        assert prompt[0] == {"type": "text", "text": "it"}
        assert prompt[1]["image_url"]["url"].startswith("data:image/jpeg;base64,/9j/")
    else:
        assert prompt == "it"
        assert len(server.seen[-1].body["messages"]) == (3 if "share" in dataset else 1)


def test_a_downloaded_set_serves_without_the_hub(server, monkeypatch, tmp_path):
    names, files = PUBLISHED["openqa"]
    for repositories in ({names[0]: files}, {}):
        with stand_in(repositories, monkeypatch, tmp_path):
            run("perf", "--url", server.url, "--dataset", "openqa", "-n", 1, "--no-test-connection")
    assert server.prompts[1::2] == ["it", "it"]


def test_share_gpt_turn_by_turn_in_either_layout():
    other = {
        "conversations": [{"from": "gpt", "value": "x"}, {"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    }
    Path("s.jsonl").write_bytes(CHAT + b"\n" + lines(other))
    assert [t.text for t in turns(2, dataset="share_gpt_en", dataset_path="s.jsonl", multi_turn=True)] == ["hi", "a"]


def test_folders_of_images_and_sounds(server, perf):
    Path("in/more").mkdir(parents=True)
    Path("in/more/a.JPG").write_bytes(picture("PNG"))
    Path("in/._a.jpg").write_bytes(b"a resource fork")
    with wave.open("in/b.wav", "wb") as sound:
        sound.setparams((2, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(48000))
    perf(server, dataset="images", dataset_path="in", number=1)
    perf(server, dataset="audio", dataset_path="in", audio_prompt="Who?", number=1)
    assert server.prompts[0][1]["image_url"]["url"].startswith("data:image/png")
    assert server.prompts[1][0]["text"] == "Who?"
    assert server.prompts[1][1]["input_audio"]["format"] == "wav"
    assert stored()[1]["audio_seconds"] == 1.5
    assert "sha256" in stored()[1]["prompt"]
    for dataset, name in (("images", "z.png"), ("audio", "z.wav")):
        Path("in", name).write_text("text")
        with pytest.raises(evalkit.EvalkitError, match=name):
            perf(server, dataset=dataset, dataset_path="in")
    assert len(server.seen) == 2


def test_speed_benchmark(server, perf, smol):
    (made,) = perf(server.url + "/v1/chat/completions", dataset="speed_benchmark", tokenizer_path=smol, max_tokens=2)
    assert {seen.path for seen in server.seen} == {"/v1/completions"}
    assert made.input_tokens is None
    assert [(group.prompt_tokens.mean, group.requests.ok) for group in made.by_label] == [
        (n, 2) for n in (1, 6144, 14336, 30720)
    ]
    with pytest.raises(evalkit.EvalkitError, match="has its own lengths"):
        perf(server, dataset="speed_benchmark", input_tokens=5)


@pytest.mark.parametrize(("shape", "skewed"), [("uniform", False), ("normal", False), ("lognormal", True)])
def test_length_distributions(shape, skewed):
    drawn = turns(3000, length_distribution=shape, input_tokens=100, input_stdev=25, output_tokens=40, output_stdev=10)
    assert all(len(turn.prompt.split()) == turn.tokens for turn in drawn)
    for values, mean in (([t.tokens for t in drawn], 100), ([t.max_tokens for t in drawn], 40)):
        scores = (np.array(values) - mean) / (mean / 4)
        assert abs(scores.mean()) < 0.06
        assert abs(scores.std() - 1) < 0.06
        assert ((scores**3).mean() > 0.4) == skewed
        assert (abs(scores).max() < 1.8) == (shape == "uniform")
    bounded = [
        turn.tokens for turn in turns(500, length_distribution=shape, min_prompt_length=50, max_prompt_length=60)
    ]
    assert min(bounded) >= 50
    assert max(bounded) <= 60
    assert len(set(bounded)) > 6


@pytest.mark.parametrize("scenario", ["chat", "rag", "summarize", "code", "reasoning"])
def test_scenarios_run_and_flags_win(server, scenario):
    assert (SCENARIOS / f"{scenario}.toml").exists()
    quick = ["--think-time", 0] if scenario == "chat" else []
    run("perf", "--url", server.url, "--scenario", scenario, "-n", 3, *quick)
    assert len({row["prompt_tokens"] for row in stored()}) > 2
    assert len({row["max_tokens"] for row in stored()}) > 1
    Path("again.json").write_text(run("show", "--config").stdout)
    run("perf", "--config", "again.json", "--min-prompt-length", 20, "--max-prompt-length", 5000, *quick)
    assert all(20 <= row["asked_prompt_tokens"] <= 5000 + 1024 for row in stored("run_id = 2 and turn = 0"))


def test_cut_prompts(smol):
    Path("p.txt").write_text("one two three four five\nshort\n" + "🙂" * 9)
    options = {"dataset_path": "p.txt", "tokenizer_path": str(smol), "cut_prompts": 3}
    assert [turn.text for turn in turns(3, **options)] == ["one two three", "short", "🙂"]
    assert "short" not in [turn.text for turn in turns(3, drop_short_prompts=True, **options)]


def dues(run_id=1):
    rows = stored(f"run_id = {run_id}")
    return [round(row["due_time"] - rows[0]["due_time"], 4) for row in rows]


def test_a_workload_trace(server, perf):
    def row(second, words, **more):
        body = {"model": "prod", "messages": [{"role": "user", "content": words}], "temperature": 0.5}
        return {"timestamp": f"2026-01-01T00:00:{second:06.3f}Z", "body": body, **more}

    headers = {"X-Tenant": "blue", "Authorization": "Bearer recorded", "X-Auth": "recorded", "Content-Length": "1"}
    rows = [row(1, "a", headers=headers, request_id="r1", completion_tokens=3), row(1.6, "c"), row(1.2, "b")]
    Path("t.jsonl").write_bytes(lines(*rows))
    trace = {"dataset": "workload_trace", "dataset_path": "t.jsonl", "max_tokens": 2}
    (made,) = perf(server, **trace, speed=2, model_mapping={"prod": "test"}, match_output_length=True)
    assert server.prompts == list("abc")
    assert dues() == [0, 0.1, 0.3]
    assert made.rate == 6.667
    assert made.warmup_requests == 0
    first = server.seen[0]
    assert [first.body[name] for name in ("model", "max_tokens", "ignore_eos", "temperature")] == ["test", 3, True, 0.5]
    assert first.headers["x-tenant"] == "blue"
    assert "recorded" not in str(first.headers)
    assert stored()[0]["prompt_id"] == "r1"
    assert made.by_model[0].name == "test"
    perf(server, **trace, number=2)
    perf(server, **trace, duration=0.1)
    assert dues(2) == [0, 0.2]
    assert dues(3) == [0]
    Path("again.json").write_text(run("show", 1, "--config").stdout)
    run("perf", "--config", "again.json")
    assert dues(4) == dues(1)
    with pytest.raises(evalkit.EvalkitError, match="its own times"):
        perf(server, **trace, rate=5)


def test_a_trace_runs_to_its_end(server, perf):
    Path("t.jsonl").write_bytes(lines(*({"timestamp": n, "input_length": 3, "output_length": 1} for n in range(1200))))
    assert perf(server, dataset="mooncake", dataset_path="t.jsonl", speed=2)[0].requests.ok == 1200
    assert dues()[-1] == 0.5995


def test_mooncakes_equal_ids_are_equal_blocks(smol):
    from evalkit.workload import tokenizer

    rows = [(1100, [0, 1, 2]), (1024, [0, 1]), (700, [0, 3]), (1200, [0, 1, 2]), (600, [4, 1])]
    Path("t.jsonl").write_bytes(
        lines(*({"timestamp": 0, "input_length": n, "output_length": 7, "hash_ids": ids} for n, ids in rows))
    )
    made = turns(5, dataset="mooncake", dataset_path="t.jsonl", tokenizer_path=str(smol))
    ids = list(map(TokenCounter(tokenizer.load(str(smol)), True).encode, made))
    assert [(len(tokens), turn.max_tokens) for tokens, turn in zip(ids, made, strict=True)] == [(n, 7) for n, _ in rows]
    common = [next(i for i, (a, b) in enumerate(zip(ids[0], other, strict=False)) if a != b) for other in ids[1:]]
    assert common == [1018, 506, 1094, 24]  # the template closes with 6 tokens, and opens with 24
    assert [turn.shared_tokens for turn in made] == [0, *(n - 24 for n in common)]
