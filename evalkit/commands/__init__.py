"""The commands. Each is a package or a module of its name, with a `COMMAND`, and is imported only when it runs."""

import importlib
import keyword
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .base import Command

TOPICS = {
    "Measure speed and capacity": {
        "perf": "Load-test a server, or find the highest load within an SLO",
        "explain": "Say why a stored run's slow requests were slow",
        "profile": "Fit a model of the engine to a server, for predict",
        "predict": "Predict a load test from a profile, with no server",
        "tune": "Find the server settings with the most goodput per GPU",
    },
    "Test correctness": {
        "eval": "Score a server's answers on a benchmark or your own data",
        "fidelity": "Test whether a server is still the same model",
        "check": "Test whether an endpoint follows OpenAI's chat API",
    },
    "Catch regressions": {
        "ab": "Compare two running servers, in alternating blocks",
        "compare": "Compare stored runs, and pass or fail the change",
        "history": "Show a benchmark over time, and where a change began",
    },
    "Read and share results": {
        "view": "Browse runs, from a percentile to the request behind it",
        "runs": "List or delete stored runs",
        "show": "Show a stored run's results or settings",
        "report": "Write an HTML report",
        "export": "Write runs to a table, a database or a tracker",
        "import": "Read runs from another database, another tool or a table",
    },
    "Other": {
        "serve": "Serve a Hugging Face model, or a simulated one",
        "plugins": "List the APIs, datasets, tasks, scorers, checks and trackers",
    },
}
COMMANDS = [name for commands in TOPICS.values() for name in commands]


def load(name: str) -> "Command":
    """Return the command of this name."""
    module = importlib.import_module(f"{__name__}.{name}_" if keyword.iskeyword(name) else f"{__name__}.{name}")
    command: Command = module.COMMAND(name)
    return command
