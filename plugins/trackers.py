"""The built-in trackers, which send a run's metrics to other services."""

import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from evalkit.plugin import EvalkitError, Tracker, how_to_install, option

from .extras import require

# Left on, these record the command line, the console, the machine and the code.
_WANDB_PRIVATE = {
    "console": "off",
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
}

# Left on, these record the console, the command line and the git remote. Before 0.10.7 they had other names.
_SWANLAB_PRIVATE = {
    "terminal": {"proxy_type": "none"},
    "probe": dict.fromkeys(["hardware", "runtime", "requirements", "git", "monitor"], False),
    "interactive": False,
}
_LEAST_SWANLAB = (0, 10, 7)


def _library(name: str) -> Any:
    require(name, name)
    return import_module(name)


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
        wandb = _library("wandb")
        try:
            run = wandb.init(
                project=self.wandb_project or os.environ.get("WANDB_PROJECT") or "evalkit",
                entity=self.wandb_entity,
                mode=self.wandb_mode,
                name=name,
                config=dict(config),
                dir=folder,
                settings=wandb.Settings(**_WANDB_PRIVATE, init_timeout=30),
            )
        except wandb.Error as error:
            raise EvalkitError(f"{str(error)[:250]} Check WANDB_API_KEY, or use --wandb-mode offline.") from error
        run.define_metric("live/*", summary="none")

    def live(self, values: Mapping[str, float]) -> None:
        _library("wandb").log({f"live/{name}": value for name, value in values.items()})

    def summary(self, values: Mapping[str, float], load: str) -> None:
        run = _library("wandb").run
        for name in values.keys() - {load}:
            run.define_metric(name, step_metric=load)
        run.log(dict(values))
        run.summary.update(dict(values))

    def finish(self, table: Sequence[Sequence[Any]], figures: Mapping[str, Path]) -> str:
        wandb = _library("wandb")
        run, images = wandb.run, {f"figures/{name}": wandb.Image(str(path)) for name, path in figures.items()}
        run.log({"percentiles": wandb.Table(columns=list(table[0]), data=[list(row) for row in table[1:]]), **images})
        where = str(Path(run.dir).parent if run.offline or run.disabled else run.url)
        run.finish()
        return where


class SwanLab(Tracker):
    """SwanLab."""

    variable_prefixes = ("SWANLAB_",)

    swanlab_project: str | None = option(None, "Default: $SWANLAB_PROJ_NAME, or evalkit.", metavar="NAME")
    swanlab_workspace: str | None = option(None, "Default: $SWANLAB_WORKSPACE.", metavar="NAME")
    swanlab_mode: Literal["online", "offline", "local", "disabled"] | None = option(
        None, "Default: $SWANLAB_MODE, or online."
    )
    swanlab_host: str | None = option(None, "A self-hosted server. Default: $SWANLAB_HOST.", metavar="URL")
    swanlab_api_key: str | None = option(
        None,
        "Alone, it turns swanlab on; `local` means local mode. Default: $SWANLAB_API_KEY.",
        metavar="KEY",
        secret=True,
    )

    def environment(self) -> dict[str, str]:
        key = self.swanlab_api_key or os.environ.get("SWANLAB_API_KEY")
        mode = self.swanlab_mode or ("local" if key == "local" else os.environ.get("SWANLAB_MODE"))
        given = {
            "SWANLAB_API_KEY": key != "local" and key,
            "SWANLAB_MODE": "online" if mode == "cloud" else mode,
            "SWANLAB_API_HOST": self.swanlab_host or os.environ.get("SWANLAB_HOST"),
        }
        return {name: value for name, value in given.items() if value}

    def start(self, name: str, config: Mapping[str, Any], folder: Path) -> None:
        swanlab = _library("swanlab")
        if tuple(int(part) for part in swanlab.__version__.split(".")[:3] if part.isdigit()) < _LEAST_SWANLAB:
            raise EvalkitError(f"Only swanlab 0.10.7 or later can keep secrets out. {how_to_install('swanlab')}")
        if os.environ.get("SWANLAB_MODE") == "local":
            require("swanboard", "swanlab", "Local mode needs the dashboard, but ")
        named = self.swanlab_project or os.environ.get("SWANLAB_PROJ_NAME") or os.environ.get("SWANLAB_PROJECT")
        try:
            swanlab.init(
                project=named or "evalkit",
                workspace=self.swanlab_workspace or os.environ.get("SWANLAB_WORKSPACE"),
                name=name,
                config=dict(config),
                log_dir=str(folder / "swanlog"),
                on_online_error="raise",
                settings=swanlab.Settings(**_SWANLAB_PRIVATE),
            )
        except Exception as error:
            raise EvalkitError(f"{str(error)[:250]} Check SWANLAB_API_KEY, or use --swanlab-mode offline.") from error

    def live(self, values: Mapping[str, float]) -> None:
        _library("swanlab").log({f"live/{name}": value for name, value in values.items()})

    def summary(self, values: Mapping[str, float], load: str) -> None:
        swanlab = _library("swanlab")
        # It keeps only the first value for each x, which would drop a repeat, so these are a second set.
        by_load = {
            f"by_{load}/{name}": value for name, value in values.items() if name.endswith(("p50", "p99", "_tokens"))
        }
        swanlab.define_metric(f"by_{load}/*", x_axis=load)
        swanlab.log({**values, **by_load})

    def finish(self, table: Sequence[Sequence[Any]], figures: Mapping[str, Path]) -> str:
        swanlab = _library("swanlab")
        images = {f"figures/{name}": swanlab.Image(str(path)) for name, path in figures.items()}
        rows = [["" if cell is None else cell for cell in row] for row in table[1:]]
        swanlab.log({"percentiles": swanlab.echarts.Table().add(list(table[0]), rows), **images})
        run = swanlab.get_run()
        where = str(run.url if run.mode == "online" else run.dir)
        swanlab.finish()
        return where
