"""The error for an option that does not exist, with what the user probably meant."""

from collections.abc import Mapping

from ..errors import EvalkitError, suggest
from ..plugin import registry
from ..plugin.options import Option, flag_of
from .settings import EvalSettings, PerfSettings, Settings

# What people know these options as from other tools. The nearest spelling would mislead them.
_OTHER_TOOLS = {
    **dict.fromkeys(["concurrency", "max_concurrency", "streams", "users", "batch"], "parallel"),
    **dict.fromkeys(["num_prompts", "num_requests", "max_requests", "request_count", "requests"], "number"),
    **dict.fromkeys(["request_rate", "qps", "rps"], "rate"),
    **dict.fromkeys(["base_url", "target", "endpoint", "host", "api_url"], "url"),
    **dict.fromkeys(["random_input_len", "isl"], "input_tokens"),
    **dict.fromkeys(["random_output_len", "osl"], "output_tokens"),
    **dict.fromkeys(["max_seconds", "max_duration", "time"], "duration"),
    **dict.fromkeys(["num_fewshot", "shots"], "few_shot"),
}


def unknown_option(
    name: str, settings: type[Settings], declared: Mapping[str, Option], *, as_flag: bool
) -> EvalkitError:
    spell = flag_of if as_flag else str
    given, name = f"--{name}" if as_flag else name, name.replace("-", "_")
    if name not in settings.declared() and name in PerfSettings.declared():
        instead = {"number": " Use --limit.", "dataset": " Use --task."}.get(name, "")
        return EvalkitError(f"{given} is an option of `evalkit perf`, not of eval.{instead}")
    if name not in settings.declared() and name in EvalSettings.declared():
        return EvalkitError(f"{given} is an option of `evalkit eval`, not of perf.")
    if name in ("command", "grid"):
        return EvalkitError(f"{given} belongs to a tuning. Only `evalkit tune FILE` starts a file's command.")
    for kind in registry.KINDS:
        for plugin in registry.names(kind, built_in_only=True):
            if name not in declared and name in registry.find(kind, plugin).declared():
                return EvalkitError(
                    f"{given} is an option of {registry.FLAGS[kind]} {plugin}, which this run does not use."
                )
    if (ours := _OTHER_TOOLS.get(name, "")) in declared:
        return EvalkitError(f"There is no option {given}. Use {spell(ours)}.")
    hint = suggest(spell(name), map(spell, declared)) or f" See `evalkit {settings.command} --help`."
    return EvalkitError(f"There is no option {given}.{hint}")
