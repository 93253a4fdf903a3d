"""Weights & Biases."""

import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from evalkit.plugin import EvalkitError, Tracker, option

from ..extras import require

# Left on, these record the command line, the console, the machine and the code.
_PRIVATE = {
    "console": "off",
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
}


def _library() -> Any:
    require("wandb", "wandb")
    return import_module("wandb")


class Wandb(Tracker):
    """Weights & Biases."""

    variable_prefixes = ("WANDB_",)

    wandb_project: str | None = option(None, "Default: $WANDB_PROJECT, or evalkit.", metavar="NAME")
    wandb_entity: str | None = option(None, "The team or user.", metavar="NAME")
    wandb_mode: Literal["online", "offline", "disabled"] | None = option(None, "Default: $WANDB_MODE, or online.")
    wandb_api_key: str | None = option(
        None, "Alone, it turns wandb on. Default: $WANDB_API_KEY.", metavar="KEY", secret=True
    )

    def environment(self) -> dict[str, str]:
        # By variable, since `wandb.login` would write the key to ~/.netrc.
        key = {"WANDB_API_KEY": self.wandb_api_key} if self.wandb_api_key else {}
        return key | {"WANDB_ERROR_REPORTING": os.environ.get("WANDB_ERROR_REPORTING", "false")}

    def start(self, name: str, config: Mapping[str, Any], folder: Path) -> None:
        wandb = _library()
        try:
            run = wandb.init(
                project=self.wandb_project or os.environ.get("WANDB_PROJECT") or "evalkit",
                entity=self.wandb_entity,
                mode=self.wandb_mode,
                name=name,
                config=dict(config),
                dir=folder,
                settings=wandb.Settings(**_PRIVATE, init_timeout=30),
            )
        except wandb.Error as error:
            raise EvalkitError(f"{str(error)[:250]} Check WANDB_API_KEY, or use --wandb-mode offline.") from error
        run.define_metric("live/*", summary="none")

    def live(self, values: Mapping[str, float]) -> None:
        _library().log({f"live/{name}": value for name, value in values.items()})

    def summary(self, values: Mapping[str, float], load: str) -> None:
        run = _library().run
        for name in values.keys() - {load}:
            run.define_metric(name, step_metric=load)
        run.log(dict(values))
        run.summary.update(dict(values))

    def finish(self, table: Sequence[Sequence[Any]], figures: Mapping[str, Path]) -> str:
        wandb = _library()
        run, images = wandb.run, {f"figures/{name}": wandb.Image(str(path)) for name, path in figures.items()}
        run.log({"percentiles": wandb.Table(columns=list(table[0]), data=[list(row) for row in table[1:]]), **images})
        where = str(Path(run.dir).parent if run.offline or run.disabled else run.url)
        run.finish()
        return where
