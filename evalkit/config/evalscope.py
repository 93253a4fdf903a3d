"""The flags of `evalscope perf`. Each is translated, ignored with a note, or rejected with an alternative."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from ..errors import EvalkitError
from ..files.text import read_text
from ..plugin.options import Option, Options, flag_of, option
from ..store.rows import Json
from .settings import Settings


class EvalscopeFlags(Options):
    """The options that only evalscope has. One with a help text is ignored, and that text says why."""

    open_loop: bool = False
    alias: str | None = None
    outputs_dir: str | None = None
    query_template: str | None = None
    dataset_args: dict[str, Any] = option({})
    multi_turn_args: dict[str, Any] = option({})
    sla_auto_tune: bool = False
    sla_params: str | None = None
    sla_variable: Literal["parallel", "rate"] = "parallel"
    sla_lower_bound: float | None = option(None, above=0)
    sla_upper_bound: float | None = option(None, above=0)
    sla_fixed_parallel: int | None = option(None, minimum=1)
    sla_num_runs: int | None = option(None, "the search confirms its answer with a longer run")
    sla_number_multiplier: float | None = option(None, "the search chooses the number of requests for each load")
    db_commit_interval: int | None = option(None, "rows are committed four times a second")
    queue_size_multiplier: int | None = option(None, "queues are sized automatically")
    in_flight_task_multiplier: int | None = option(None, "the buffer of prepared requests is sized automatically")
    num_workers: int | None = option(None, "prompts are built during the run; use --workers for more client processes")
    log_every_n_query: int | None = option(None, "progress is shown at intervals of time")
    dataset_offset: int | None = option(None, "random prompts never repeat, unless --seed is given")
    no_timestamp: bool = option(False, "all runs go into one database")
    exclude_warmup_overlap: bool = option(False, "the warm-up brings the server to the steady state that is measured")
    device_count: int | None = None
    enable_pd_metrics: bool = False
    enable_progress_tracker: bool = False


_REFUSED = {
    "device_count": "Give the GPUs of one replica as --gpus.",
    "enable_pd_metrics": (
        "Every inter-token latency is stored. For the first, use evalkit.open_results().gaps().query('position == 0')."
    ),
    "enable_progress_tracker": "`evalkit show --json -` gives the results of a run in progress.",
}
_APIS = {
    "responses": "openai_responses",
    "openai_response": "openai_responses",
    "embedding": "openai_embedding",
    "rerank": "openai_rerank",
}
_DATASETS: dict[str, Json] = {
    "custom_multi_turn": {"dataset": "custom", "multi_turn": True},
    "share_gpt_en_multi_turn": {"dataset": "share_gpt_en", "multi_turn": True},
    "share_gpt_zh_multi_turn": {"dataset": "share_gpt_zh", "multi_turn": True},
    "random_embedding": {"dataset": "random"},
    "random_embedding_batch": {"dataset": "random", "batch_size": 8},
    "embedding": {"dataset": "line_by_line"},
    "embedding_batch": {"dataset": "line_by_line", "batch_size": 8},
}
# Keys of --extra-args that evalscope's datasets read, and that are not meant for the server.
_IN_EXTRA_ARGS = {
    "random_embedding_batch": ("batch_size",),
    "embedding_batch": ("batch_size",),
    "random_rerank": ("num_documents", "document_length_ratio"),
}
_DATASET_ARGS = ("speed", "model_override", "model_mapping", "match_output_length")
_DATASET_ARGS_REFUSED = {
    **dict.fromkeys(["prefix_file", "prefix_role"], "--dataset random with --prefix-length gives a shared prefix"),
    **dict.fromkeys(
        ["first_turn_length", "subsequent_turn_length", "chars_per_token"],
        "--dataset random_multi_turn with --prefix-length and --input-tokens sets the turns' lengths",
    ),
}


def translated(values: Json, note: Callable[[str], None]) -> Json:
    """Return the options of a load test, with any of evalscope's turned into evalkit's."""
    values = renamed(values)
    if not isinstance(values.get("sla_params", ""), str):  # a config file or a keyword
        values = values | {"sla_params": json.dumps(values["sla_params"])}
    flags = EvalscopeFlags.build(values)
    given = [name for name in EvalscopeFlags.declared() if name in values and getattr(flags, name) is not False]
    values = {name: value for name, value in values.items() if name not in EvalscopeFlags.declared()}
    for name in given:
        if name in _REFUSED:
            raise EvalkitError(f"evalkit has no {flag_of(name)}. {_REFUSED[name]}")
        if why := EvalscopeFlags.declared()[name].help:
            note(f"{flag_of(name)} has no effect: {why}.")
        elif name.startswith("sla_") and not flags.sla_auto_tune:
            raise EvalkitError(f"{flag_of(name)} needs --sla-auto-tune.")
    _read_dataset_args(values, flags.multi_turn_args | flags.dataset_args)
    if flags.query_template:
        _apply_template(values, flags.query_template, note)
    if flags.alias:
        values["tag"] = Settings.declared()["tag"].convert(values.get("tag", {})) | {"alias": flags.alias}
    if flags.outputs_dir and "db" in values:
        note("--outputs-dir has no effect with --db.")
    elif flags.outputs_dir:
        values["db"] = str(Path(flags.outputs_dir, "evalkit.db"))
    if str(values.get("rate")).strip("[](),'") in ("-1", "-1.0"):  # evalscope's way to say no rate
        del values["rate"]
    if flags.sla_auto_tune:
        _search(values, flags, note)
    elif flags.open_loop:
        if values.pop("parallel", None):
            note("--parallel has no effect with --open-loop. Without --open-loop, it caps --rate.")
        if "rate" not in values and values.get("dataset") not in ("workload_trace", "mooncake"):
            raise EvalkitError("--open-loop needs --rate.")
    return values


def _object(name: str, value: object) -> Json:
    return dict(Option(name, dict[str, Any], {}).convert(value))


def renamed(values: Json) -> Json:
    """Return the options, with evalkit's names for the plugins."""
    values = dict(values)
    if "agentx" in str(values.get("scenario")):
        raise EvalkitError(
            "evalkit has no agentx scenario. Replay a trace with --dataset mooncake, or use --multi-turn."
        )
    if (api := str(values.get("api"))) in _APIS:
        values["api"] = _APIS[api]
    dataset = str(values.get("dataset"))
    if dataset in _IN_EXTRA_ARGS and "extra_args" in values:
        extra = values["extra_args"] = _object("extra_args", values["extra_args"])
        values |= {name: extra.pop(name) for name in _IN_EXTRA_ARGS[dataset] if name in extra}
    if dataset in _DATASETS:
        del values["dataset"]
        values = _DATASETS[dataset] | values
    return values


def _read_dataset_args(values: Json, args: Json) -> None:
    for key, value in args.items():
        if key in _DATASET_ARGS:
            values.setdefault(key, value)
        elif key == "target_input_len":
            values.setdefault("cut_prompts", value)
        elif key == "input_len_mode" and value in ("cap", "drop"):
            values.setdefault("drop_short_prompts", value == "drop")
        else:
            fix = _DATASET_ARGS_REFUSED.get(key, "`evalkit plugins` lists each dataset's own flags")
            raise EvalkitError(f"--dataset-args: evalkit does not support {key} as given; {fix}.")


def _apply_template(values: Json, template: str, note: Callable[[str], None]) -> None:
    """Turn `--query-template`, a request body whose fields the other flags override, into `--extra-args`."""
    text = read_text(Path(template[1:]).expanduser()) if template.startswith("@") else template
    body = _object("query_template", text)
    if not str(model := body.pop("model", "%")).startswith("%"):
        values.setdefault("model", model)
    if body.pop("messages", None) or body.pop("prompt", None):
        note("The messages of --query-template are replaced by the dataset's.")
    overridden = set(values)
    if "n_choices" in values:
        overridden.add("n")
    if "max_tokens" in values or "output_tokens" in values:
        overridden |= {"max_tokens", "max_completion_tokens"}
    kept = {name: value for name, value in body.items() if name not in overridden}
    values["extra_args"] = kept | _object("extra_args", values.get("extra_args", {}))


def _slo(name: str, condition: object) -> str:
    named = re.fullmatch(r"(avg|p\d\d)_(latency|ttft|tpot)", name)
    bound = re.fullmatch(r"\s*<=?\s*([\d.]+)\s*(ms|s)?\s*", str(condition))
    if not (named and bound):
        raise EvalkitError(
            f"--sla-params: evalkit cannot search for {name} {condition}. It takes upper limits on times, such as "
            '{"p99_ttft": "<=2s"}; --sweep finds the highest throughput.'
        )
    unit = bound[2] or ("s" if named[2] == "latency" else "ms")
    return f"{named[2]}.{named[1].replace('avg', 'mean')}<={bound[1]}{unit}"


def _search(values: Json, flags: EvalscopeFlags, note: Callable[[str], None]) -> None:
    try:
        groups = json.loads(flags.sla_params or "")
        (conditions,) = [groups] if isinstance(groups, dict) else groups
        conditions = dict(conditions)
    except (ValueError, TypeError, RecursionError):
        raise EvalkitError(
            """--sla-auto-tune needs --sla-params with one object, such as '[{"p99_ttft": "<=2s"}]'. """
            "For several searches, run a command for each."
        ) from None
    if values.pop("number", None):
        note("--number has no effect with --sla-auto-tune: the search chooses the number of requests for each load.")
    if flags.sla_upper_bound:
        values["max_level"] = flags.sla_upper_bound
    variable, by_rate = flags.sla_variable, flags.sla_variable == "rate"
    if conditions in ({"tps": "max"}, {"rps": "max"}) and not by_rate:
        note("Using --sweep to find the highest throughput. It doubles the concurrency, starting from 1.")
        values.pop("parallel", None)
        values["sweep"] = True
        return
    given_slos = Settings.declared()["slo"].convert(values.get("slo", ()))
    values |= {"search": variable, "slo": [*given_slos, *(_slo(*item) for item in conditions.items())]}
    values.setdefault("slo_attainment", 1.0)  # in evalscope, one failed request fails a run
    if flags.sla_lower_bound:
        start = max([flags.sla_lower_bound, *Settings.declared()[variable].convert(values.get(variable, ()))])
        values[variable] = start if by_rate else round(start)
        note("--sla-lower-bound is where the search starts. If that load fails, lower loads are tried.")
    if by_rate and values.pop("parallel", None):
        note("--parallel has no effect on a search for the rate; --sla-fixed-parallel caps the concurrency.")
    if flags.sla_fixed_parallel and by_rate:
        values["parallel"] = flags.sla_fixed_parallel
    elif flags.sla_fixed_parallel:
        note("--sla-fixed-parallel has no effect on a search for the concurrency.")
