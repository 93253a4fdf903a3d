"""The matplotlib charts. Those with `narrow` can also be drawn for a phone."""

from .canvas import as_svg
from .changes import changes, history
from .loads import accuracy, pareto, sweep
from .requests import distributions, over_time, requests

__all__ = ["accuracy", "as_svg", "changes", "distributions", "history", "over_time", "pareto", "requests", "sweep"]
