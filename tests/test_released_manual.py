"""A program that follows the released manual keeps working.

tests/released/ has that manual in brief: its examples as they were written, and the names that it shows.
"""

import json
import pkgutil
import re
import shlex
import shutil
import sys
import tomllib
import urllib.error
import urllib.request
from pathlib import Path

import msgspec
import pytest
import tokenizers

import evalkit
from evalkit import cli, plugin
from evalkit.analysis import warnings
from evalkit.plugin import registry
from evalkit.store import schema
from evalkit_plugins.tasks import declared
from tests.support import defective, reference
from tests.support.charts import each_chart_once
from tests.support.processes import ROOT, SMOL, query, served
from tests.support.scripted import Reply, says, streaming, with_logprobs
from tests.support.sources import write_rows

NAMES = tomllib.loads((ROOT / "tests/released/names.toml").read_text())
PAGES = dict(re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", (ROOT / "tests/released/examples.md").read_text(), re.M | re.S))
# tests/test_docs.py runs these as they are written.
RUN_ELSEWHERE = {
    line
    for page in ("README.md", "docs/guide.md", "docs/load-tests.md")
    for line in re.findall(r"^evalkit .*", (ROOT / page).read_text(), re.M)
}
# These need a model, vLLM, a tracker or PostgreSQL, and only their flags are checked here.
NOT_RUN = re.compile(r"evalkit serve|local_vllm|postgresql://|export .*--visualizer")
# So few requests may give any verdict.
HAS_A_VERDICT = re.compile(r"evalkit (ab|compare|check|fidelity|tune)|--slo|--search|--min-score|--isolation|sessions")


def blocks(page, language):
    """Return the page's blocks of code, each with the name of its file if it has one."""
    return re.findall(rf"```{language} ?(\S*)\n(.*?)```", PAGES[page], re.S)


def write_inputs():
    """Write the files that the manual shows, and small ones for those that it only names."""
    for page in PAGES:
        for name, text in blocks(page, "(?:csv|yaml|toml)"):
            Path(name).write_text(text)
    Path("mine.py").write_text("\n".join(code for _, code in blocks("docs/plugins.md", "python")))
    tuning = Path("tune.yaml").read_text().replace("duration: 24", "number: 4\nwarmup_num: 0\nmax_level: 1")
    stand_in = f"env PYTHONPATH={ROOT} {sys.executable} -m tests.support.tunable {{port}} streaming"
    Path("tune.yaml").write_text(
        tuning.replace("llama-server", stand_in).replace(", q4_0.gguf", "").replace("[2, 1]", "[2]")
    )
    Path("capitals.csv").write_text("country,capital,continent\nPeru,Lima,America\n")
    Path("sessions.csv").write_text("Start,Kind,Size\n0,chat,5\n0.01,agent,9\n")
    Path("support.csv").write_text("question\nHow do I log in?\n")
    Path("rubric.txt").write_text("It is polite.")
    Path("tasks.txt").write_text("Find the file.\n")
    arrivals = "".join(f"2023-11-16 18:{minute:02}:00.{n},8,2\n" for minute in (0, 10) for n in range(4))
    Path("azure.csv").write_text(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{arrivals}")
    function = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
    Path("tools.json").write_text(json.dumps([{"type": "function", "function": function}]))
    for folder in ("agents", "data", SMOL):
        Path(folder).mkdir(parents=True)
    turn = {"t": 0, "in": 128, "out": 100, "hash_ids": [1, 2]}
    write_rows([{"block_size": 64, "requests": [turn]}], "agents/one.json")
    write_rows([{"question": "1 + 1?", "answer": "#### 2"}], "data/gsm8k.jsonl")
    write_rows([{"prompt": "Hi", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}], "data/ifeval.jsonl")
    call = {"id": "simple_0", "question": [[{"role": "user", "content": "Call"}]], "ground_truth": [{"f": {}}]}
    write_rows([call | {"function": [function]}], "data/bfcl.jsonl")
    letters = {chr(code): code for code in range(128)}
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [])).save(f"{SMOL}/tokenizer.json")
    shutil.copytree(ROOT / "tests/support/evalscope", "outputs/one")


def made_small(line):
    """Return the flags that make an example quick, and keep it on this machine. They replace the line's own."""
    wanted = {
        r"evalkit perf(?!.*(--config|sessions.csv))": "--number 4",
        r"evalkit perf.*mix.yaml": "--number 10 --think-time 0",
        r"evalkit perf(?!.*--config baseline)": "--warmup-num 0",
        r"--search (parallel|speed)": "--max-level 2",
        r"--search rate": "--rate 50 --max-level 50",
        r"evalkit ab": "--max-duration 1",
        r"evalkit fidelity": "--number 3",
        r"--task gsm8k": "--dataset-path data/gsm8k.jsonl",
        r"--task ifeval": "--dataset-path data",
        r"--task needle": "--trials 1 --depths 50",
        r"--scenario agent": "--think-time 0 --tool-delay 0",
        r"--api (local|ollama)|--visualizer": "--dry-run",
        r"--delete": "--yes",
    }
    return " ".join(flags for pattern, flags in wanted.items() if re.search(pattern, line)).split()


def key_paths(value, path=""):
    """Return the dotted path of every key in a JSON value. The items of a list share its path."""
    if isinstance(value, list):
        return {inner for item in value for inner in key_paths(item, path)}
    items = value.items() if isinstance(value, dict) else ()
    return {inner for key, item in items for inner in (path + key, *key_paths(item, f"{path}{key}."))}


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.usefixtures("undrawn", "unarranged")
def test_the_examples_run(page, serve, perf, monkeypatch, capsys):
    line, sound = "", defective.Model()

    def answer(seen):
        if line.startswith("evalkit check"):
            return sound(seen)
        if line.startswith("evalkit fidelity"):
            return with_logprobs(0.9)
        return says("VERDICT: PASS") if "VERDICT" in str(seen.body) else streaming(0.002)(seen)

    server = sound.server = serve(answer)
    other = serve(answer)
    server.pages["/metrics"] = other.pages["/metrics"] = lambda: Reply([b"vllm:num_requests_running 1\n"])
    monkeypatch.setenv("EVALKIT_DB", "results/evalkit.db")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("SWANLAB_MODE", "disabled")
    each_chart_once(monkeypatch)
    write_inputs()
    for name in NAMES["runs_assumed"].get(page, ()):
        perf(server, name=name, number=4, slo="ttft<=60s")

    def here(text):
        text = re.sub(r"http://127.0.0.1:(8000|11434)|\bURL(_A)?\b", server.url, text.replace("NAME", "smol"))
        return re.sub(r"http://127.0.0.1:(8001|9400)|\bURL_B\b", other.url, text)

    for line in (line for _, block in blocks(page, "sh") for line in block.splitlines()):
        keys = NAMES["json"].get(line)
        is_needed_here = keys is not None or "--name" in line  # later examples use its runs
        if NOT_RUN.search(line) or (line in RUN_ELSEWHERE and not is_needed_here):
            continue
        command, _, output = re.sub(r" --(duration|number) \w+", "", here(line)).partition(" > ")
        words = [*shlex.split(command)[1:], *made_small(line), *(["--json", "out.json"] if keys is not None else [])]
        status, said = cli.main(words), capsys.readouterr()
        assert status in ((0, 1) if HAS_A_VERDICT.search(line) else (0,)), (line, said.err)
        assert "evalkit: unexpected" not in said.err, line
        if output:
            Path(output).write_text(said.out)
        if keys is not None:
            assert set(keys.split()) - key_paths(json.loads(Path("out.json").read_text())) == set(), line
    for _, sql in blocks(page, "sql"):
        evalkit.evaluate(url=server.url, task="capitals.toml", quiet=True)
        assert query(sql)
    if page == "docs/plugins.md":
        registry.load_file("mine.py").test_ollama()
        assert plugin.find_scorer("brief", words=1).score(plugin.Answer("Yes"), "", None).value == 1
    elif page != "docs/server.md":
        for _, code in blocks(page, "python"):
            if code not in (ROOT / page).read_text():
                exec(here(code), {})


@pytest.mark.slow
def test_the_example_of_the_engine_runs(smol_model, capsys):
    ((_, code),) = blocks("docs/server.md", "python")
    exec(code.replace(SMOL, str(smol_model)), names := {})
    assert all(hasattr(names["engine"], name) for name in ("encode", "decode", "reset_prefix_cache", "close"))
    assert "Paris" in capsys.readouterr().out


def flags_by_command(page):
    """Return each command's flags in docs/commands.md, in every form of names.toml that is true of them."""
    flags = {}
    for command, section in re.findall(r"^## evalkit (\w+)\n(.*?)(?=^## |\Z)", page, re.M | re.S):
        shared = re.findall(r"`(--[\w-]+)`", "".join(re.findall(r"^As for .*", section, re.M | re.S)))
        flags[command] = {form for form in flags.get("perf", ()) if re.match(r"[\w-]+", form)[0] in shared}
        for names, value in re.findall(r"^\| `(-[\w-]+(?:, -[\w-]+)*) ?([^`]*)`", section, re.M):
            choices = value.split(r"\|") if value.islower() and r"\|" in value else ()
            forms = ["", *(["="] if value else []), *(["..."] if value.endswith("...") else [])]
            flags[command] |= {
                name + form for name in names.split(", ") for form in [*forms, *map("={}".format, choices)]
            }
    return flags


def test_the_flags_exist():
    offered = flags_by_command(reference.page())
    missing = {command: sorted(set(flags.split()) - offered[command]) for command, flags in NAMES["flags"].items()}
    assert {command: flags for command, flags in missing.items() if flags} == {}


def has(owner, name):
    return hasattr(owner, name) or any(name in getattr(base, "__annotations__", ()) for base in owner.__mro__)


def test_the_python_names_exist():
    for path, names in NAMES["python"].items():
        owner = pkgutil.resolve_name(path)
        offered = set(getattr(owner, "__all__", ())) or {name for name in names.split() if has(owner, name)}
        assert set(names.split()) - offered == set(), path


def test_the_plugins_exist():
    for kind, names in NAMES["plugins"].items():
        assert set(names.split()) - set(registry.names(kind, built_in_only=True)) == set(), kind


def test_the_keys_of_a_run_exist():
    def paths(kind, path=""):
        if isinstance(kind, msgspec.inspect.StructType):
            return {own for f in kind.fields for own in (path + f.name, *paths(f.type, f"{path}{f.name}."))}
        inner = [getattr(kind, name) for name in ("item_type", "value_type") if hasattr(kind, name)]
        return {own for member in getattr(kind, "types", inner) for own in paths(member, path)}

    assert set(NAMES["run"].split()) - paths(msgspec.inspect.type_info(evalkit.Run)) == set()
    assert set(NAMES["warnings"].split()) - {check.__name__ for check in warnings._CHECKS} == set()


def test_the_columns_and_the_keys_of_a_task_file_exist():
    for table, names in NAMES["columns"].items():
        assert set(names.split()) - set(schema.metadata.tables[table].columns.keys()) == set(), table
    assert set(NAMES["task_file"].split()) - {*declared.Declaration.declared(), *declared._FLAGS} == set()


def test_the_routes_exist():
    (line,) = re.findall(r"^evalkit (serve --simulate .*)", PAGES["docs/server.md"], re.M)
    with served(*line.split()) as url:
        for route in NAMES["routes"]:
            method, path = route.split()
            request = urllib.request.Request(url + path, b"{}" if method == "POST" else None)
            try:
                urllib.request.urlopen(request).close()
            except urllib.error.HTTPError as refusal:
                assert refusal.code not in (404, 405), route  # noqa: PT017
