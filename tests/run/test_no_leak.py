"""A secret in every place that can hold one reaches no output, and no server but its own."""

import base64
import json
import os
import re
import sys
from pathlib import Path

import pytest

from evalkit.commands import COMMANDS, load
from evalkit.plugin import registry
from tests.support.processes import ROOT, run
from tests.support.scripted import STOP, Reply, error, says, text, usage, with_logprobs
from tests.support.sources import write_rows
from tests.support.trackers import everything
from tests.support.viewing import crawl, viewer

PLANTED = re.compile(r"CANARY_([a-z_]+?)_7f3a")
TRACKERS = registry.names("tracker", built_in_only=True)
# These have the shape of an option that could hold a secret, but only names or numbers are accepted or sent.
HOLD_NONE = {"model_mapping", "dataset_args", "multi_turn_args"}
VARIABLES = ["HF_TOKEN", "MODELSCOPE_API_TOKEN", "EVALKIT_API_KEY_A", "EVALKIT_API_KEY_B"]
VARIABLES += [f"{name}_API_KEY" for name in ("OPENAI", "ANTHROPIC", "EVALKIT_JUDGE", "WANDB", "SWANLAB")]


def canary(place):
    return f"CANARY_{place.lower()}_7f3a"


def with_login(url, place):
    return f"{url.replace('//', f'//me:{canary(place)}@')}?sig={canary(f'{place}_query')}"


def options_that_can_hold_a_secret():
    """Return the names of the declared options that are secret, or that take an address, flags or free keys."""
    plugins = [
        registry.find(kind, name) for kind in registry.KINDS for name in registry.names(kind, built_in_only=True)
    ]
    groups = [group.declared() for group in plugins] + [
        load(name).options() for name in ("perf", "eval", "ab", "tune", "fidelity", "check", "profile")
    ]
    return {
        name
        for group in groups
        for name, option in group.items()
        if option.secret
        or "address" in option.roles
        or option.metavar in ("URL", "ADDRESS", "FLAGS")
        or re.search(r"dict|Any", str(option.kind))
        or re.search(r"(^|_)(api_key|password|secret|url|host)(_|$)", name)
    }


def echoing(serve):
    """Return a server that quotes all that it was sent, in its replies and in every fifth error."""

    def answer(seen):
        said = json.dumps(received([seen]))
        if len(server.seen) % 5 == 0 and not seen.body.get("logprobs") and seen.body.get("max_tokens") == 7:
            return error(400, said)
        return with_logprobs(0.9) if seen.body.get("logprobs") else Reply([text(said), text("."), STOP, usage(2)])

    server = serve(answer)
    return server


def received(requests):
    """Return all that these requests carried, with their passwords decoded."""
    logins = [seen.headers.get("authorization", "").partition("Basic ")[2] for seen in requests]
    decoded = [base64.b64decode(login).decode() for login in logins]
    return [*decoded, *([seen.path, seen.headers, seen.body] for seen in requests)]


def canaries_at(server):
    """Return the places whose secrets a server has been sent since the last call."""
    places = set(PLANTED.findall(json.dumps(received([*server.seen, *server.gets]))))
    server.seen.clear()
    server.gets.clear()
    return places


@pytest.mark.slow
def test_no_secret_reaches_an_output_or_another_server(serve, monkeypatch, closed_port, tmp_path_factory):
    for name in VARIABLES:
        monkeypatch.setenv(name, canary(name))
    inputs, nowhere = tmp_path_factory.mktemp("inputs"), f"127.0.0.1:{closed_port}"
    offline = dict.fromkeys(["WANDB_MODE", "SWANLAB_MODE"], "offline")
    offline |= dict.fromkeys(["WANDB_BASE_URL", "SWANLAB_API_HOST"], f"http://{nowhere}")
    for name, value in {**offline, "HOME": os.getcwd(), "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}.items():
        monkeypatch.setenv(name, value)
    one, two, exporter = echoing(serve), echoing(serve), serve()
    judge = serve(lambda seen: says(f"{seen.path} {seen.headers}\nVERDICT: PASS"))
    rows = str(write_rows([{"question": f"Q{n}", "answer": "a"} for n in range(3)], inputs / "rows.jsonl"))
    printed, used, commands = [], set(), set()

    def evalkit(command, /, *words, status=0, **options):
        """Run a command with its options in a config file, and with every output that it has."""
        number = len(printed)
        if options:
            (file := inputs / f"{number}.json").write_text(json.dumps(options))
            words += (file,) if command == "tune" else ("--config", file)
            words += ("--json", f"{number}.json", "--junit", f"{number}.xml")
        done = run(command, *words, "--debug", status=status, apart=True)
        printed.append(done.stdout + done.stderr)
        used.update(options)
        commands.add(command)

    def secrets(*names):
        return {name: canary(name) for name in names}

    shared = {
        "headers": {"X-Team": canary("headers")},
        "extra_args": {"metadata": {"accessToken": canary("extra_args")}},
        "tag": {"api_key": canary("tag"), "dashboard": f"see https://me:{canary('tag_url')}@grafana/d/1"},
    }
    of_shared, load = {"headers", "extra_args"}, {"number": 6, "max_tokens": 7, "warmup_num": 0}
    target = shared | {"url": with_login(f"{one.url}/v1", "url")} | secrets("api_key")
    of_target = of_shared | {"url", "url_query"}  # a URL's login takes the key's place
    trackers = secrets(*(f"{name}_api_key" for name in TRACKERS)) | {
        "swanlab_host": with_login(f"http://{nowhere}", "swanlab_host")
    }

    classes = {"chat": {"headers": {"X-Class": canary("classes")}, "input_tokens": 4}}
    metrics = with_login(f"{exporter.url}/metrics", "server_metrics")
    evalkit("perf", **target, **load, **trackers, name="load", classes=classes, server_metrics=metrics)
    assert canaries_at(one) - {"api_key"} == of_target | {"classes"}
    assert canaries_at(exporter) == {"server_metrics", "server_metrics_query"}
    evalkit("perf", "--dry-run", **target, classes=classes, query_template=json.dumps({"auth": canary("template")}))
    local = {"api": "local", "model": "m", "server_args": f"--api-key a {canary('server_args')} -hft {canary('hft')}"}
    evalkit("perf", "--dry-run", **local)
    evalkit("perf", status=2, url=one.url, ray=f"ray://me:{canary('ray')}@{nowhere}")
    assert not canaries_at(one)
    evalkit("perf", status=2, url=one.url, **load, db=f"postgresql://me:{canary('db')}@{nowhere}/x")  # the copy fails
    assert canaries_at(one) == {"openai_api_key"}

    judged = {"task": "qa", "dataset_path": rows, "judge_url": f"{judge.url}?sig={canary('judge_url')}"}
    evalkit("eval", **shared, **judged, **secrets("api_key", "judge_api_key"), url=one.url, name="scores")
    assert canaries_at(one) == of_shared | {"api_key"}
    assert canaries_at(judge) == {"judge_url", "judge_api_key"}
    evalkit("check", **target, only="max_tokens", name="checks", status=1)
    assert canaries_at(one) - {"api_key"} == of_target

    evalkit("profile", **target, name="profiled", status=1)
    assert canaries_at(one) - {"api_key"} == of_target
    (engine := inputs / "engine.json").write_text('{"step_ms": 10}')
    evalkit("predict", engine, **target, classes=classes)

    sides = shared | secrets("api_key_a", "api_key_b")
    urls = [f"{server.url}?sig={canary(place)}" for server, place in ((one, "url_a"), (two, "url_b"))]
    evalkit("ab", *urls, "--markdown", status=1, **sides, **load, name="sides")
    evalkit("fidelity", *urls, **sides, number=2, name="same")
    used.update(["url_a", "url_b"])
    assert canaries_at(one) == of_shared | {"url_a", "api_key_a"}
    assert canaries_at(two) == of_shared | {"url_b", "api_key_b"}

    server = [sys.executable, "-m", "tests.support.tunable", "{port}", "{answer}", "{more}"]
    tuning = {
        "command": ["env", f"DB_PASS={canary('variable')}", *server, "--api-key", "k", canary("command")],
        "grid": {"answer": ["noisy", "broken"], "more": [["--cache", f"redis://:{canary('grid')}@cache"]]},
        "max_kl": 0.01,
        "fidelity": {"number": 2, "headers": [f"X-Gate={canary('fidelity')}"]},
        "min_score": 0,
        "eval": judged | {"judge-api-key": canary("eval"), "extra_args": json.dumps({"token": canary("eval_json")})},
    }
    tuning |= shared | load | secrets("api_key") | {"prompt": "Hi", "parallel": 1, "name": "tuning"}
    evalkit("tune", "--dry-run", **tuning)
    evalkit("tune", **tuning)
    Path("started.jsonl").unlink()  # the tuned server's own record of its arguments
    assert canaries_at(judge) == {"judge_url", "eval"}

    names = ("load", "scores", "checks", "profiled", "sides", "same", "tuning")
    for name in names:
        evalkit("show", name, "--config")
    evalkit("show", "scores", "--wrong", "--json", "wrong.json")
    evalkit("runs", "--json", "runs.json")
    evalkit("show", "load", "--slowest", 3, "--json", "slowest.json")
    evalkit("compare", 5, 6, "--markdown", "--json", "compared.json", "--junit", "compared.xml", status=1)
    evalkit("history", "load", "--output", "history.html", "--json", "history.json")
    evalkit("explain", *names, "--json", "explained.json")
    evalkit("report", *names)
    for table in ("runs", "requests", "scores", "windows"):
        evalkit("export", "evalkit.db", "--table", table, "--output", f"{table}.jsonl")
    evalkit("export", "tuning", "--visualizer", "wandb", "--wandb-api-key", canary("wandb_api_key"))
    evalkit("export", "evalkit.db", "--output", "copy.db")
    evalkit("import", "copy.db", "--db", "imported.db")
    database = f"postgresql://me:{canary('db')}@{nowhere}/x"
    for words in (("export", "-o"), ("report", "-o"), ("import",), ("runs", "--db"), ("show",), ("view", "--db")):
        evalkit(*words, database, status=2)
    with viewer() as address:
        printed += crawl(address, "(?!.*/time)").values()  # those are only numbers
    evalkit("plugins")

    assert options_that_can_hold_a_secret() - HOLD_NONE <= used
    assert set(COMMANDS) - commands == {"serve"}  # which takes none of these options, and stores nothing
    assert not [server for server in (one, two, judge, exporter) if canaries_at(server)]
    assert all(list(Path().glob(f"{folder}/*run-*")) for folder in ("wandb", "swanlog"))
    outputs = "".join([*printed, *map(str, Path().rglob("*"))]) + everything().decode("latin-1")
    assert re.findall(r"(?s).{0,60}CANARY.{0,30}", outputs) == []
    assert base64.b64encode(f"me:{canary('url')}".encode()).decode() not in outputs
