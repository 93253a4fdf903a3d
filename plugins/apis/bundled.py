"""The command that starts the bundled server."""

import sys

from evalkit.plugin import Launch, Server

from ..extras import require

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def bundled_server(launch: Launch, *flags: str, demo: str = DEMO_MODEL) -> Server:
    for library in ("torch", "transformers"):
        require(library, "server", "Without --url, evalkit starts its own server, but ")
    model = launch.model or demo
    command = [sys.executable, "-P", "-m", "evalkit_server", f"--model={model}", f"--port={launch.port}"]
    if launch.data_source:
        command.append(f"--data-source={launch.data_source}")
    if launch.trust_remote_code:
        command.append("--trust-remote-code")
    return Server([*command, *flags], model, memory_gauge="evalkit:gpu_memory_peak_bytes")
