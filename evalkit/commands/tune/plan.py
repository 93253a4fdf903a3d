"""A tuning's file, as the options of `perf`, `fidelity` and `eval` for each setting."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from ...config.build import Config, build_config
from ...config.layers import as_keywords, overlay
from ...config.output import RunSettings
from ...config.settings import EvalSettings, PerfSettings, Settings, TuneSettings
from ...config.sides import share_a_host
from ...config.stored import declared_anywhere, redact_option, without_prompt
from ...config.target import ConnectionSettings
from ...errors import EvalkitError
from ...plugin import registry
from ...redact import Redactor
from ...report.terminal import Terminal
from ...target.server import full_url
from .. import load
from ..base import Call
from ..fidelity import FidelityPlan, plan_fidelity
from ..fidelity.recording import Unstored
from . import TuneFileSettings, grid
from .grid import PORT, Values

# These describe the server, so they may differ between settings. The workload may not.
_MAY_VARY = ("url", "model", "gpus", "tokenizer_path", "server_metrics")
_SHARED_WITH_GATES = (
    *(ConnectionSettings.declared().keys() - {"wait"}),
    *RunSettings.declared(),
    *("url", "store_text", "plugin", "tokenizer_path", "data_source"),
)
_CHOOSE_LOADS = ("search", "sweep", "parallel", "rate", "speed")
ANY_PORT = 8000  # stands for the one that each setting will be given


@dataclass(frozen=True)
class Plan:
    """A tuning: its command, the settings of its grid, and what each is asked."""

    words: list[str]
    settings: list[Values]
    gates: TuneSettings
    options: Mapping[str, Any]  # of `perf`, with their placeholders
    redactor: Redactor
    unstored: Unstored = field(default_factory=dict)  # the fidelity gate's rows, under `store_text: none`

    @cached_property
    def first(self) -> Config[PerfSettings]:
        """The first setting's load test, which stands for all in whatever does not vary."""
        return self.perf(self.settings[0], self.options.get("port") or ANY_PORT)

    def command(self, values: Values, port: int) -> list[str]:
        words = grid.arguments(self.words, values | {PORT: port})
        return [os.path.expanduser(word) if word.startswith("~/") else word for word in words]

    def _filled(self, values: Values, port: int) -> dict[str, Any]:
        options = {"url": "http://127.0.0.1:{port}", **({"gpus": "{gpus}"} if "gpus" in values else {}), **self.options}
        for name in options.keys() & _MAY_VARY:
            filled = [grid.fill(w, values | {PORT: port}) if type(w) is str else w for w in _listed(options[name])]
            options[name] = filled if isinstance(options[name], list | tuple) else filled[0]
        return options

    def perf(self, values: Values, port: int) -> Config[PerfSettings]:
        return build_config(self._filled(values, port), self.redactor, PerfSettings)

    def shown_command(self, words: Sequence[str]) -> list[str]:
        """Return a command without its secrets, which the redactor learns."""
        grid_values = {text for setting in self.settings for text in grid.tags_of(setting).values()}
        return self.redactor.command(words, grid_values)

    def _gate_options(self, values: Values, port: int, gate: Mapping[str, Any]) -> dict[str, Any]:
        shared = {name: value for name, value in self._filled(values, port).items() if name in _SHARED_WITH_GATES}
        return overlay(shared, as_keywords(gate))

    def fidelity(self, values: Values, port: int, reference: int | None) -> FidelityPlan:
        """Return a setting's fidelity test, against the run of a `reference`; or without one, its recording."""
        options, config = self._gate_options(values, port, self.gates.fidelity), self.perf(values, port)
        options.pop("url")
        store_text = "none" if options.pop("store_text", None) == "none" else "full"
        # Both sides are the tuned server, so the variables that hold two other servers' keys are not for it.
        keys = dict.fromkeys(["api_key_a", "api_key_b"], options.get("api_key", config.key or ""))
        url = full_url(config.settings.url[0])
        sides = {"reference": reference or url, "candidate": url if reference else None, "max_kl": self.gates.max_kl}
        return plan_fidelity(Call(load("fidelity"), keys | options | sides, Terminal(self.redactor)), store_text)

    def evaluation(self, values: Values, port: int) -> Config[EvalSettings]:
        options = self._gate_options(values, port, self.gates.eval) | self.gates.eval_limits
        config = build_config(options, self.redactor, EvalSettings)
        if not _servers(config.settings.url) <= _servers(self.perf(values, port).settings.url):
            raise EvalkitError("The url under eval is not the tuned server's, so it would score another. Leave it out.")
        return config

    def stored(self) -> dict[str, Any]:
        """Return the file's options without their secrets, and under `store_text: none` without their prompts."""
        first, declared = self.first.redacted, PerfSettings.declared()
        stored = {name: value for name, value in first.items() if name not in _MAY_VARY}
        for name in self.options.keys() & _MAY_VARY:
            is_template = any(grid.PLACEHOLDER.search(str(word)) for word in _listed(self.options[name]))
            stored[name] = (
                redact_option(declared[name], self.options[name], self.redactor) if is_template else first.get(name)
            )
        stored["grid"] = {name: _distinct([values[name] for values in self.settings]) for name in self.settings[0]}
        stored["command"] = self.shown_command(self.words)
        for name, value in self.gates.changed().items():
            stored[name] = self._stored_gate(value) if isinstance(value, dict) else value
        return {name: self.redactor.values(value) for name, value in stored.items() if value is not None}

    def _stored_gate(self, gate: Mapping[str, Any]) -> dict[str, Any]:
        stored: dict[str, Any] = self.redactor.fields(self.redactor.assignments(gate))
        keeps_text = as_keywords(gate).get("store_text", self.options.get("store_text")) != "none"
        for key, name in zip(gate, as_keywords(gate), strict=False):
            if gate[key] is None or not (option := declared_anywhere(name)):
                continue
            is_object = option.kind == dict[str, Any]  # which may have been written as JSON text
            stored[key] = redact_option(option, option.convert(gate[key]) if is_object else gate[key], self.redactor)
            if not keeps_text:
                stored[key] = without_prompt(option, stored[key])
        return stored


def _servers(urls: Sequence[str]) -> set[tuple[str | None, int | None]]:
    parts = (urlsplit(full_url(url).replace("//localhost", "//127.0.0.1")) for url in urls)
    return {(url.hostname, url.port) for url in parts}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _distinct(values: list[Any]) -> list[Any]:
    return [value for place, value in enumerate(values) if value not in values[:place]]


def _unquoted_placeholder(value: Any) -> Any:
    """Return a placeholder as text. YAML reads a bare {name} as a mapping."""
    if isinstance(value, Mapping) and list(value.values()) == [None]:
        return f"{{{next(iter(value))}}}"
    return value


def _check_gates(gates: TuneSettings) -> None:
    if (gates.min_score is None and gates.max_perplexity is None) != (not gates.eval):
        raise EvalkitError(
            "min_score and eval go together, as in `min_score: 0.8` and `eval: {task: gsm8k}`. So do max_perplexity "
            "and `eval: {task: perplexity}`."
        )
    if gates.fidelity and gates.max_kl is None:
        raise EvalkitError("The options under fidelity are for max_kl. Add `max_kl: 0.01`.")


def _perf_options(values: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: _unquoted_placeholder(value) for name, value in values.items()}
    if "ray" in options or registry.find("api", str(options.get("api", "openai"))).starts_server:
        raise EvalkitError("tune starts the command on this machine. Leave out ray, and any api that starts a server.")
    if options.keys().isdisjoint(_CHOOSE_LOADS):
        has_slo = "slo" in options or any("slo" in spec for spec in dict(options.get("classes") or {}).values())
        options |= {"search": "parallel"} if has_slo else {"sweep": True}
    return options


def build_plan(call: Call) -> Plan:
    """Return a tuning's plan. Everything that could be refused is tried here, before any server is started."""
    values, redactor = dict(call.values), call.redactor
    for limit in TuneSettings().eval_limits:
        if isinstance(values.get("eval"), Mapping) and limit in values["eval"]:
            values["eval"] = dict(values["eval"])
            values.setdefault(limit, values["eval"].pop(limit))
    settings, words = grid.settings_of(values.get("grid")), grid.words_of(values.get("command"))
    gates = TuneSettings.build({name: value for name, value in values.items() if name not in ("command", "grid")})
    options = _perf_options(call.without(TuneSettings, TuneFileSettings))
    _check_gates(gates)
    plan = Plan(words, settings, gates, options, redactor)
    varied = [str(word) for name in _MAY_VARY for word in _listed(options.get(name, ""))]
    used = grid.placeholders([*words, *varied], settings[0])
    if unused := [name for name in settings[0] if name not in (*used, "gpus")]:
        raise EvalkitError(f"The command has no {{{unused[0]}}}, so its values would change nothing. Put it in.")
    if not (
        PORT in grid.placeholders(words, settings[0]) or "port" in options or ("url" in options and PORT not in used)
    ):
        raise EvalkitError("The command has no {port}. Put it where the server takes its port, or give `port: N`.")
    commands = [plan.command(setting, ANY_PORT) for setting in settings]
    for command in commands:
        plan.shown_command(command)
    if len({grid.name_of(redactor.values(setting)) for setting in settings}) < len(settings):
        raise EvalkitError("Two settings differ only in a secret, so no ranking could tell them apart. Use one.")
    if not share_a_host(url for setting in settings for url in plan.perf(setting, ANY_PORT).settings.url[:1]):
        plan = replace(plan, options={"api_key": ""} | options)  # nothing says which the environment's key is for
    configs: list[Config[Settings]] = [plan.perf(setting, ANY_PORT) for setting in settings]
    if any(len(config.settings.lengths) > 1 for config in configs):
        raise EvalkitError("Settings are ranked on one workload. Give one value for each length.")
    if gates.max_kl is not None:
        configs.append(plan.fidelity(settings[0], ANY_PORT, None).configs[0])
    if gates.eval:
        configs.append(plan.evaluation(settings[0], ANY_PORT))
    call.protect(configs, command=commands)
    return plan
