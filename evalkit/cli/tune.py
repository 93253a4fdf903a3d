"""`evalkit tune`."""

from collections.abc import Sequence

from ..config.settings import PerfSettings
from ..config.sizing import SizingSettings
from ..report.terminal import Terminal
from . import measuring
from .arguments import Parser

_DESCRIPTION = """\
Start a server with each setting of a grid, load-test it, and rank the settings
by goodput per GPU.

FILE is YAML, TOML or JSON. It takes the options of `evalkit perf`, and these:
  command: llama-server -m {weights} -np {slots} --host 127.0.0.1 --port {port}
  grid: {weights: [q8.gguf, q4.gguf], slots: [1, 4, 8]}
  slo: ["ttft<=800ms"]
  max_kl: 0.01                      optional: fidelity to the first setting
  min_score: 0.8                    optional: the lowest score on the eval below
  eval: {task: gsm8k, limit: 200}"""
_COMMON = ("dry_run", "resume", "name", "json")
_SHOWN = ("dry_run", "name", "db", "junit", "quiet")  # of the options of `perf`


def parser() -> Parser:
    made = Parser("tune", _DESCRIPTION, "FILE [OPTIONS]", _COMMON)
    made.add_argument("config", metavar="FILE", help="The command, the grid and the workload. Flags override it.")
    made.add_flag(
        "--resume",
        nargs="?",
        const="latest",
        metavar="NAME",
        help="Try only the settings that are left, or that failed.",
    )
    measuring.add_perf_options(made, _SHOWN)
    made.add_options(SizingSettings.declared().values())
    made.add_json()
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    with measuring.reading(words, terminal, PerfSettings):
        given = parser().read(words)
        json_path, resume = given.pop("json"), given.pop("resume")

        from ..commands.tune.measure import run_tune
        from ..commands.tune.plan import build_plan

        plan = build_plan(given, terminal.redactor, terminal.note, json_path)
    return measuring.conclude(lambda: run_tune(plan, terminal, resume), terminal, json_path)
