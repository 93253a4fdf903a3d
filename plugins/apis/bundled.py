"""The command that starts the bundled server."""

import sys
from importlib.util import find_spec

from evalkit.plugin import Launch, Server, missing_extra

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def bundled_server(launch: Launch, *flags: str, demo: str = DEMO_MODEL) -> Server:
    for library in ("torch", "transformers"):
        if not find_spec(library):
            raise missing_extra(f"Without --url, evalkit starts its own server, but {library}", "server")
    model = launch.model or demo
    command = [sys.executable, "-P", "-m", "evalkit_server", f"--model={model}", f"--port={launch.port}"]
    command += [f"--data-source={launch.data_source}"] * bool(launch.data_source)
    command += ["--trust-remote-code"] * launch.trust_remote_code
    return Server([*command, *flags], model, memory_gauge="evalkit:gpu_memory_peak_bytes")
