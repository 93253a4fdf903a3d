"""Servers that evalkit starts for the run."""

import os
import shlex
import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise

from evalkit.plugin import EvalkitError, Launch, Server, option

from .openai import OpenAI


class _Started(OpenAI):
    starts_server = True

    dtype: str | None = option(None, "The model's dtype, such as bfloat16.", metavar="NAME", group="server")
    max_model_len: int | None = option(None, "The server's context length, in tokens.", minimum=1, group="server")
    server_args: str = option(
        "", "Extra flags for the server, as in --server-args=--slots=8.", metavar="FLAGS", group="server"
    )

    def _flags(self, *names: str) -> list[str]:
        given = {name: getattr(self, name) for name in ("dtype", "max_model_len", *names)}
        try:
            more = shlex.split(self.server_args)
        except ValueError as error:
            raise EvalkitError(f"--server-args: {error}. Write them as for a shell.") from None
        # evalkit would wait for a server that listens elsewhere.
        for flag, value in pairwise(part for word in more for part in word.split("=", 1)):
            if flag == "--port":
                raise EvalkitError("--server-args cannot set the port. Give evalkit's own --port instead.")
            if flag == "--host" and value not in ("127.0.0.1", "localhost", "0.0.0.0"):
                raise EvalkitError("evalkit reaches its server at 127.0.0.1, so leave --host out of --server-args.")
        return [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None] + more


class Local(_Started):
    """The bundled server, started on --model for the run."""

    device: str | None = option(None, "The device: auto, cuda, mps or cpu.", metavar="NAME", group="server")
    attn_implementation: str | None = option(
        None, "The attention backend, such as sdpa or eager.", metavar="NAME", group="server"
    )

    def server(self, launch: Launch) -> Server | None:
        flags, server = self._flags("device", "attn_implementation"), super().server(launch)
        return server and replace(server, command=[*server.command, *flags])


class LocalVllm(_Started):
    """`vllm serve`, started on --model for the run."""

    def server(self, launch: Launch) -> Server:
        program = shutil.which("vllm") or shutil.which("vllm", path=os.path.dirname(sys.executable))
        if program is None:
            raise EvalkitError("vllm is not installed. Run `pip install vllm`, or use --api local.")
        if launch.model is None:
            raise EvalkitError("--api local_vllm needs --model.")
        command = [program, "serve", launch.model, "--host", "127.0.0.1", "--port", str(launch.port)]
        if launch.data_source == "modelscope":
            # A vLLM outside evalkit's environment reports a missing package in its log.
            if os.path.dirname(program) == os.path.dirname(sys.executable) and not find_spec("modelscope"):
                raise EvalkitError(
                    "vLLM downloads from ModelScope with the package modelscope. Run `pip install modelscope`."
                )
            command = ["env", "VLLM_USE_MODELSCOPE=true", *command]
        if launch.trust_remote_code:
            command.append("--trust-remote-code")
        flags = self._flags()
        if not any("prompt-tokens-details" in flag.replace("_", "-") for flag in flags):
            command.append("--enable-prompt-tokens-details")  # or it does not report its cache hits
        return Server(command + flags, launch.model, engine="vllm")
