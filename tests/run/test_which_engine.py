"""A run records its server's engine only where the server's own pages prove it."""

import json

import pytest

import evalkit
from evalkit.plugin import Launch
from evalkit_plugins.apis.local import LocalVllm
from tests.plugins.test_recorded import FOLDER
from tests.support.processes import run
from tests.support.scripted import whole


def owned_by(*owners):
    return {"/v1/models": {"data": [{"id": "m", "owned_by": owner} for owner in owners]}}


def recorded(server):
    return {"/v1/models": json.loads((FOLDER / server / "models.json").read_text())}


def measured(server, pages, **options):
    server.pages |= {path: lambda page=page: whole(page) for path, page in pages.items()}
    return evalkit.perf(url=server.url, number=1, warmup_num=0, quiet=True, **options)[0]


@pytest.mark.parametrize(
    ("pages", "engine"),
    [
        (recorded("vllm"), "vllm"),
        (recorded("llama.cpp"), "llama.cpp"),
        (recorded("ollama") | {"/api/version": {"version": "0.24.0"}}, "ollama"),
        (recorded("litellm"), None),
        (owned_by("sglang"), "sglang"),
        (owned_by("vllm", "sglang"), None),
        (owned_by(["vllm"]), None),
        ({"/version": {"version": "1.2.3"}}, None),
        ({"/version": {"version": "evalkit 0.2.0"}}, "evalkit"),
        ({"/props": {"build_info": "b1", "total_slots": 2}}, "llama.cpp"),
        ({"/server_info": {"version": "1.0.1", "mem_fraction_static": 0.8}}, "sglang"),
        ({"/api/version": {"version": "0.6.0", "deployment_id": ""}}, None),
    ],
)
def test_what_the_pages_prove(server, pages, engine):
    versions = measured(server, pages).versions
    assert versions.get("engine") == engine
    assert ("engine" in versions) == bool(engine)


def test_the_models_are_listed_for_it_only_if_the_server_told_a_version(server):
    given = {"model": "m", "output_tokens": 2}
    assert "engine" not in measured(server, owned_by("vllm"), **given).versions
    assert "/v1/models" not in [get.path for get in server.gets]
    assert measured(server, {"/version": {"version": "0.32.0"}}, **given).versions["engine"] == "vllm"


def test_a_run_with_classes_has_it(server):
    assert measured(server, owned_by("vllm"), model="m", classes={"a": {}, "b": {}}).versions["engine"] == "vllm"


def test_a_server_that_evalkit_starts_needs_no_page(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name, **_: name)
    assert LocalVllm().server(Launch("m", 1)).engine == "vllm"


def test_learning_the_engine_is_no_change_of_version(server):
    old = measured(server, {"/version": {"version": "0.32.0"}}, name="nightly")
    new = measured(server, owned_by("vllm"), name="nightly")
    assert (old.versions.get("engine"), new.versions["engine"]) == (None, "vllm")
    for shown in (run("compare", old.id, new.id, status=1).stdout, run("history", "nightly").stdout):
        assert shown
        assert "engine" not in shown
        assert "version" not in shown
