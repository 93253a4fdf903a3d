"""SwanLab."""

import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from evalkit.plugin import EvalkitError, Tracker, option

from ..extras import require

# Left on, these record the console, the command line and the git remote. Before 0.10.7 they had other names.
_PRIVATE = {
    "terminal": {"proxy_type": "none"},
    "probe": dict.fromkeys(["hardware", "runtime", "requirements", "git", "monitor"], False),
    "interactive": False,
}
_LEAST_VERSION = (0, 10, 7)


def _library() -> Any:
    require("swanlab", "swanlab")
    return import_module("swanlab")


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
        swanlab = _library()
        if tuple(int(part) for part in swanlab.__version__.split(".")[:3] if part.isdigit()) < _LEAST_VERSION:
            raise EvalkitError('Only swanlab 0.10.7 or later can keep secrets out. Run: pip install ".[swanlab]"')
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
                settings=swanlab.Settings(**_PRIVATE),
            )
        except Exception as error:
            raise EvalkitError(f"{str(error)[:250]} Check SWANLAB_API_KEY, or use --swanlab-mode offline.") from error

    def live(self, values: Mapping[str, float]) -> None:
        _library().log({f"live/{name}": value for name, value in values.items()})

    def summary(self, values: Mapping[str, float], load: str) -> None:
        swanlab = _library()
        # It keeps only the first value for each x, which would drop a repeat, so these are a second set.
        by_load = {
            f"by_{load}/{name}": value for name, value in values.items() if name.endswith(("p50", "p99", "_tokens"))
        }
        swanlab.define_metric(f"by_{load}/*", x_axis=load)
        swanlab.log({**values, **by_load})

    def finish(self, table: Sequence[Sequence[Any]], figures: Mapping[str, Path]) -> str:
        swanlab = _library()
        images = {f"figures/{name}": swanlab.Image(str(path)) for name, path in figures.items()}
        rows = [["" if cell is None else cell for cell in row] for row in table[1:]]
        swanlab.log({"percentiles": swanlab.echarts.Table().add(list(table[0]), rows), **images})
        run = swanlab.get_run()
        where = str(run.url if run.mode == "online" else run.dir)
        swanlab.finish()
        return where
