"""The options of `eval`: those of `perf` that apply, and its own."""

from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal

from .errors import EvalkitError
from .options import Option, option
from .settings import Settings, share

_task = partial(option, group="task")
PERF_ONLY = (
    *("model_mix", "number", "duration", "warmup_num", "ramp_up", "sweep", "search", "max_level"),
    *("scenario", "dataset", "prompt", "input_tokens", "min_prompt_length", "max_prompt_length"),
    *("cut_prompts", "drop_short_prompts", "batch_size", "tokenize_prompt"),
    *("multi_turn", "min_turns", "max_turns", "think_time"),
)
_REWORDED = {
    "output_tokens": "The same as --max-tokens, but a list is a sweep.",
    "max_tokens": "The output cap. Default: 2048.",
    "prompt_column": "The column or key that holds the question.",
    "seed": "Seeds --limit, the examples and arrivals, and is sent.",
    "store_text": "How much of prompts and outputs to keep. --rescore needs full.",
}


class EvalSettings(Settings):
    command: ClassVar[str] = "eval"

    task: str = _task("", "The task plugin, such as gsm8k or qa; see `evalkit plugins`.", metavar="NAME")
    limit: int | None = _task(None, "Ask a seeded sample of this many rows. Default: every row.", minimum=1)
    subset: tuple[str, ...] = _task((), "Ask only these subsets.", metavar="NAME")
    few_shot: int = _task(0, "Put this many solved examples before each question.", minimum=0)
    prompt_template: str | None = _task(
        None, "The last user message, with {question} and the task's other placeholders.", metavar="TEXT|@FILE"
    )
    constrain: bool = _task(False, "Ask for one token, with allowed_token_ids set to the labels' ids.")
    retries: int = _task(
        3, "More attempts after a 429, a server's error or a lost connection.", minimum=0, maximum=1000
    )
    min_score: float | None = _task(
        None, "Exit with status 1 below this score, such as 0.8 or 80%.", metavar="SHARE", parse=share, minimum=0
    )
    store_text: Literal["head", "full", "none"] = option("full", group="results")

    @classmethod
    def declared(cls) -> dict[str, Option]:
        found = [replace(o, help=_REWORDED.get(o.name, o.help)) for o in super().declared().values()]
        return {o.name: o for o in sorted(found, key=lambda o: o.group != "task") if o.name not in PERF_ONLY}

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.max_tokens) > 1:
            raise EvalkitError("--max-tokens takes one cap here. To try several, use --output-tokens.")
        if self.min_score is not None and self.min_score > 1:
            raise EvalkitError("--min-score takes a share such as 0.8 or 80%, of 100% at most.")

    @property
    def workload_name(self) -> str:
        return self.task
