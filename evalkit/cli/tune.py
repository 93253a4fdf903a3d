"""`evalkit tune`."""

from collections.abc import Sequence

from ..config.settings import PerfSettings
from ..config.sizing import SizingSettings
from ..files.output import check_writable
from ..report.terminal import Terminal
from . import measuring
from .arguments import Parser

_DESCRIPTION = """\
Start a server with each setting of a grid, load it, and rank the settings by goodput for each GPU.

FILE is YAML, TOML or JSON. Any option of `evalkit perf` may stand beside these:
  command: llama-server -m {weights} -np {slots} --host 127.0.0.1 --port {port}
  grid: {weights: [q8.gguf, q4.gguf], slots: [1, 4, 8]}
  slo: ["ttft<=800ms"]
  max_kl: 0.01                      optional: against the first setting
  min_score: 0.8                    optional, with the next
  eval: {task: gsm8k, limit: 200}"""
_COMMON = ("name", "db", "junit", "dry_run", "quiet")


def parser() -> Parser:
    made, declared = Parser("tune", _DESCRIPTION, "FILE [OPTIONS]"), PerfSettings.declared()
    made.add_argument("config", metavar="FILE", help="The tuning. Flags win over it.")
    made.add_argument(
        "--resume",
        nargs="?",
        const="latest",
        metavar="NAME",
        help="Try only the settings that are left, or that failed.",
    )
    made.add_options([*(declared[name] for name in _COMMON), *SizingSettings.declared().values()], "options")
    made.add_hidden(own for name, own in declared.items() if name not in (*_COMMON, *SizingSettings.declared()))
    made.add_json()
    return made


def run(words: Sequence[str], terminal: Terminal) -> int:
    with measuring.reading(words, terminal, PerfSettings):
        given = parser().read(words)
        json_path, resume = given.pop("json"), given.pop("resume")

        from ..tuning.command import run_tune
        from ..tuning.plan import build_plan

        plan = build_plan(given, terminal.redactor, terminal.note)
    check_writable(json_path)
    return measuring.conclude(lambda: run_tune(plan, terminal, resume), terminal, json_path)
