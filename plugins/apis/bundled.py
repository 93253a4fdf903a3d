"""The command that starts the bundled server."""

import sys
from importlib.util import find_spec

from evalkit.plugin import Server, missing_extra

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def bundled_server(model: str | None, port: int, *flags: str) -> Server:
    for library in ("torch", "transformers"):
        if not find_spec(library):
            raise missing_extra(f"Without --url, evalkit starts its own server, but {library}", "server")
    model = model or DEMO_MODEL
    return Server([sys.executable, "-P", "-m", "evalkit_server", f"--model={model}", f"--port={port}", *flags], model)
