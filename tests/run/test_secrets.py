import base64
import json
import os
from pathlib import Path
from urllib.parse import quote

import pytest
from PIL import Image

import evalkit
from evalkit.redact import Redactor
from tests.support.processes import run, stored
from tests.support.scripted import STOP, Reply, delta, error, event, text
from tests.support.sources import write_rows

ENVIRONMENT = ("HF_TOKEN", "MODELSCOPE_API_TOKEN", "WANDB_API_KEY", "SWANLAB_API_KEY", "OPENAI_API_KEY")


def canary(place):
    return f"{place}-CANARY/7f+3a"


def echoing(seen, count):
    basic = seen.headers.get("authorization", "").removeprefix("Basic ")
    decoded = base64.b64decode(basic).decode() if " " not in basic else ""
    said = json.dumps([seen.path, seen.headers, seen.body, decoded, *(os.environ[name] for name in ENVIRONMENT)])
    return [
        error(401, said),
        Reply([text("a"), event({"error": said})]),
        Reply([b"data: " + said.encode()[1:] + b"\n\n"]),
        Reply(
            [
                event({"id": said}),
                text(said),
                delta(tool_calls=[{"function": {"name": said, "arguments": said}}]),
                delta(said),
            ]
        ),
        Reply([], 302, headers={"Location": seen.path}),
        Reply([text("." * 1985 + seen.headers["x-team"]), STOP]),
        Reply([b"." * 1975 + seen.headers["x-team"].encode()], 500),
    ][(count - 1) % 7]


@pytest.mark.parametrize("password", [True, False])
def test_no_canary_is_printed_or_written(serve, monkeypatch, transport, password, capfd):
    for name in ENVIRONMENT:
        monkeypatch.setenv(name, canary(name))
    server = serve(lambda seen: echoing(seen, len(server.seen)))
    url = server.url.replace("//", f"//me:{quote(canary('password'), safe='')}@") if password else server.url
    extra = {"api_key": canary("field"), "metadata": {"accessToken": canary("nested")}, "max_tokens": 5}
    flags = (
        *("perf", "--url", f"{url}/v1?sig={quote(canary('query'), safe='')}", "--api-key", canary("key"), "--debug"),
        *("--headers", f"X-Team={canary('header')}", f"Cookie: a={canary('cookie')}; b=c", "--transport", transport),
        *("--extra-args", json.dumps(extra), "--prompt", "hi", "--json", "out.json"),
    )
    done = [
        run(*flags, status=2),
        run(*flags, "--no-test-connection", "-n", 14),
        run(*flags, "--dry-run"),
        run(*flags, "--api-kye", canary("slip"), status=2),
        run(*flags, "--headers", canary("unnamed"), status=2),
        run("show", "--json", "shown.json"),
        run("show", "--config"),
        run("runs"),
    ]
    assert canary("header") in str(server.seen[0].headers)
    assert canary("field") in str(server.seen[0].body)
    printed = "".join([*(d.stdout + d.stderr for d in done), *capfd.readouterr()])  # a worker has its own stderr
    everything = printed.encode() + b"".join(p.read_bytes() for p in Path().iterdir())
    assert b"CANARY" not in everything
    assert b"header-C" not in everything
    assert base64.b64encode(f"me:{canary('password')}".encode()) not in everything
    assert json.loads(done[-2].stdout)["extra_args"] == {
        "api_key": "***",
        "metadata": {"accessToken": "***"},
        "max_tokens": 5,
    }


def test_innocent_things_are_left_alone():
    redactor = Redactor()
    for short in ("x", "test", "ab12c"):
        redactor.add(short)
    fields = {"max_tokens": 5, "stop_token_ids": [1234], "eos_token": "</s>", "keyword": "a", "monkey": "b"}
    assert redactor.fields(fields) == fields
    assert redactor.text("max x: a test, then ab12c") == "max x: a test, then ***"
    assert (
        redactor.error("Bearer x is wrong, expected max; got 'test'") == "Bearer *** is wrong, expected max; got '***'"
    )


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://h:1/v1", "http://h:1/v1"),
        ("https://me:p@ss@h/v1?a=1&b=&token", "https://me:***@h/v1?a=***&b=&***"),
        ("token@h:1", "***@h:1"),
    ],
)
def test_urls(url, shown):
    assert Redactor().url(url) == shown


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
def test_a_servers_text_cannot_control_or_crash_the_console(serve, encoding):
    hostile = "\x1b]0;title\x07\x9b2J\r\u202e汉字"
    flags = ("perf", "--url", serve(error(500, hostile), models=[hostile]).url, "-n", 1)
    options = {"encoding": encoding}
    done = [
        run(*flags, status=2, **options),
        run(*flags, "--no-test-connection", status=1, **options),
        run("runs", **options),
    ]
    printed = "".join(d.stdout + d.stderr for d in done)
    assert "title" in printed
    assert not set(printed) & set("\x1b\x07\x9b\u202e")


def test_secrets_under_other_names():
    given = {"server_args": "--slots 8 --api-key sk-1 --hf-token='hf_2' --max-tokens 9", "note": "Bearer abc"}
    assert Redactor().fields(given | {"aws_access_key_id": "a", "secretkey": "b"}) == {
        "server_args": "--slots 8 --api-key *** --hf-token=*** --max-tokens 9",
        **dict.fromkeys(["note", "aws_access_key_id", "secretkey"], "***"),
    }


def test_a_name_that_is_also_a_headers_value_stays_a_name(perf, server):
    (made,) = perf(server, number=1, model="llama-3-8b", name="production", headers=["A=llama-3-8b", "B=production"])
    assert made.model == "llama-3-8b"
    assert made.name == "production"


@pytest.mark.parametrize(
    "written",
    [
        "pretrained=x,token={}",
        "--opts api_key={} -v",
        '{{"password": "{}"}}',
        "Authorization: Bearer {}",
        "a=secret={}",
    ],
)
def test_a_secret_inside_a_string(perf, serve, written):
    secret, field = "hf_dummy12345678", written.format("hf_dummy12345678")
    perf(serve(error(400, f"Bad value {secret}")), number=1, extra_args={"model_args": field, "note": "max_tokens=5"})
    assert secret.encode() not in Path("evalkit.db").read_bytes()
    assert json.loads(run("show", "--config").stdout)["extra_args"] == {
        "model_args": written.format("***"),
        "note": "max_tokens=5",
    }


def test_a_traces_own_headers_are_masked_where_echoed(perf, serve):
    def answer(seen):
        said = f"Tenant {seen.headers['x-tenant']}"
        return error(403, said) if len(server.seen) == 1 else Reply([text(said), STOP])

    server = serve(answer)
    rows = [
        {"timestamp": n / 10, "headers": {"X-Tenant": f"CANARY-tenant-{n}"}, "body": {"prompt": "Hi"}} for n in (0, 1)
    ]
    perf(server, dataset="workload_trace", dataset_path=write_rows(rows))
    assert [row["error"] or row["output"] for row in stored()] == ["HTTP 403: Tenant ***", "Tenant ***"]


def test_store_text_none_keeps_no_prompt_in_the_settings(perf, server):
    perf(server, prompt="A CANARY of a prompt", number=1, store_text="none")
    assert b"CANARY" not in Path("evalkit.db").read_bytes()
    Path("again.json").write_text(run("show", "--config").stdout)
    assert "give --prompt" in run("perf", "--config", "again.json", status=2).stderr


def test_store_text_none_keeps_no_prompt_from_a_field_or_an_error(perf, serve):
    server = serve(lambda seen: error(400, f"Refused: {json.dumps(seen.prompt)[:30]}... is not allowed"))
    usual = {"number": 1, "store_text": "none"}
    perf(server, prompt='A "CANARY" of a prompt, and a long one', extra_args={"system": "CANARY"}, **usual)
    Image.new("RGB", (8, 8)).save("a.png")
    perf(server, dataset="images", dataset_path=".", image_prompt="A CANARY of an image's prompt", **usual)
    perf(server, dataset="random_audio", audio_seconds=0.1, audio_prompt="A CANARY of a clip's prompt", **usual)
    assert b"CANARY" not in Path("evalkit.db").read_bytes()
    assert evalkit.show(1)[0].failures[0].example.endswith("... is not allowed")
