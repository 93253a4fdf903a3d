"""The options that say which model judges an eval's replies, and by what rubric."""

from functools import partial

from ..plugin.options import Options, option
from .common import require

KEY_VARIABLE = "EVALKIT_JUDGE_API_KEY"

_judge = partial(option, None, group="judge")


class JudgeSettings(Options):
    judge_url: str | None = _judge(
        "A server with OpenAI's chat API, whose model grades the replies once all are in.",
        metavar="URL",
        roles=("resumable", "address"),
    )
    judge_model: str | None = _judge(
        "The judge's model. Default: the first that it lists.", metavar="NAME", roles=("resumable",)
    )
    judge_api_key: str | None = _judge(
        f"The judge's key. Default: ${KEY_VARIABLE}. The judge is never sent the server's key or headers.",
        metavar="KEY",
        secret=True,
        roles=("resumable", "local"),
    )
    judge_rubric: str | None = _judge(
        "What a good reply is. Default: one that is right, and agrees with the reference if there is one.",
        metavar="TEXT|@FILE",
        roles=("resumable", "prompt", "private", "verbatim"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "judge_url", by=["judge_model", "judge_api_key", "judge_rubric"])
