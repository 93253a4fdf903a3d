"""The command `evalkit serve`: its flags, its choice of backend, and its start and stop."""

import argparse
import asyncio
import gc
import json
import logging
import os
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from . import cgroup
from .engine_model import Profile
from .generation import Backend, StartError, lacks
from .prefixes import USUAL_CACHE_TOKENS
from .reply_parser import TOOL_FORMATS
from .simulator import BatchingSimulator, Behaviour, Simulator

log = logging.getLogger("evalkit_server")
_SIMULATED_CONTEXT = 2**21
_SLOTS = 256
_SIMULATED = [field.name for field in fields(Behaviour)]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"evalkit serve: {message}. See `evalkit serve --help`.\n")


def _between(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low:,} to {high:,}")
        return value

    return number


def json_object(text: str) -> dict[str, Any]:
    """Parse a flag's JSON object. argparse shows this function's name if that fails."""
    return dict(json.loads(text))


def parser() -> argparse.ArgumentParser:
    """Return the parser of `evalkit serve`'s flags."""
    made = _Parser(
        "evalkit serve",
        "%(prog)s --model MODEL [OPTIONS] | --simulate [OPTIONS]",
        "Serve a Hugging Face model, or a simulated one, with OpenAI's API.",
        allow_abbrev=False,
        add_help=False,
    )
    count, size = _between(int, 1, 10**8), _between(int, 0, 10**8)
    add = made.add_argument_group("common options").add_argument
    add("--model", help="A folder, or a name on Hugging Face or ModelScope.")
    add("--simulate", action="store_true", help="Serve a simulated model. It needs no torch.")
    add("--served-model-name", metavar="NAME", help="The name that requests use. Default: --model.")
    add("--host", default="127.0.0.1", help="Default: 127.0.0.1.")
    add("--port", type=_between(int, 0, 65535), default=8877, help="Default: 8877; 0 takes a free one.")
    add("--api-key", metavar="KEY", help="Require this key. Default: $EVALKIT_SERVER_API_KEY.")
    add = made.add_argument_group("capacity").add_argument
    add("--slots", type=count, metavar="N", help="The most sequences at once. Default: 256.")
    add("--max-queue", type=size, default=4096, metavar="N", help="Waiting sequences before a 429. Default: 4096.")
    add("--max-model-len", type=count, metavar="N", help="Tokens in and out. Default: the model's, memory allowing.")
    add("--kv-cache-tokens", type=count, metavar="N", help="The size of the KV cache. Default: what memory allows.")
    add(
        "--prefix-cache",
        action=argparse.BooleanOptionalAction,
        help="Reuse what prompts have in common. Default: on for a real model, off for a simulated one.",
    )
    add = made.add_argument_group("a real model").add_argument
    add("--device", choices=["auto", "cuda", "mps", "cpu"], default="auto", help="Default: a GPU if there is one.")
    dtypes = ["auto", "float32", "float16", "bfloat16"]
    add("--dtype", choices=dtypes, default="auto", help="Default: half precision on a GPU.")
    add(
        "--attn-implementation",
        metavar="NAME",
        help="sdpa and eager are batched; others are not. Default: sdpa, or on CUDA our own kernel.",
    )
    add("--prefill-chunk", type=count, metavar="N", help="Prompt tokens in a step. Default: 256, or 2048 on a GPU.")
    add("--threads", type=count, metavar="N", help="For torch on the CPU.")
    add("--tool-call-parser", choices=TOOL_FORMATS, help="Default: what the chat template shows.")
    add(
        "--processor-args",
        type=json_object,
        metavar="JSON",
        help="""For images, such as '{"do_image_splitting": false}'.""",
    )
    add("--data-source", choices=["huggingface", "modelscope", "local"], help="Default: each hub in turn.")
    add("--trust-remote-code", action="store_true", help="Let the model's repository run its own code.")
    add("--random-weights", action="store_true", help="Load no weights, and make them up: for measuring speed alone.")
    add = made.add_argument_group("a simulated model").add_argument
    add("--profile", type=Path, metavar="FILE", help="Batch as an engine does, at the costs in this file.")
    add_time = partial(add, type=_between(float, 0, 10**8), metavar="MS")
    add_time("--ttft-ms", help="From getting a slot to the first token. Default: 100.")
    add_time("--gap-ms", help="Between tokens. Default: 20.")
    add_time("--prefill-ms-per-token", help="Added to TTFT for each uncached token. Default: 0.")
    add_time("--gap-ms-per-request", help="Added to a gap for each other running request. Default: 0.")
    add("--failure-rate", type=_between(float, 0, 1), metavar="FRACTION", help="Requests that get a 500. Default: 0.")
    made.add_argument_group("other options").add_argument("-h", "--help", action="help", help="Show this help.")
    return made


def _read(words: Sequence[str]) -> argparse.Namespace:
    """Return the flags in a command line, or exit with what is wrong with them."""
    made = parser()
    given, stray = made.parse_known_args(words)
    # Only a flag's name is ever quoted, since any other stray word may be a key.
    if flag := next((match for word in stray if (match := re.match(r"(--[\w-]+|-[A-Za-z])(\s)?", word))), None):
        made.error(f"give {flag[1]} and its value as two arguments" if flag[2] else f"there is no flag {flag[1]}")
    if stray and not given.model:
        made.error("a model's name needs its flag: type `evalkit serve --model NAME`")
    if stray:
        made.error(f"{len(stray)} of the words belong to no flag; quote a value that holds spaces")
    fixed = [name for name in _SIMULATED if name != "failure_rate" and getattr(given, name) is not None]
    if given.profile and fixed:
        made.error(f"a --profile sets all the times, so leave out --{fixed[0].replace('_', '-')}")
    if given.simulate and given.kv_cache_tokens and not (given.prefix_cache or given.profile):
        made.error("with --simulate, --kv-cache-tokens sizes only the prefix cache, so add --prefix-cache")
    if not given.simulate:
        if not given.model:
            made.error("give --model, or --simulate")
        if unused := [name for name in ("profile", *_SIMULATED) if getattr(given, name) is not None]:
            made.error(f"--{unused[0].replace('_', '-')} goes with --simulate")
        if missing := [name for name in ("torch", "transformers") if not find_spec(name)]:
            made.exit(2, lacks(missing[0], "server") + "\n")
    return given


def _profile(given: argparse.Namespace) -> Profile:
    """Return the profile in the file, with the limits that flags override."""
    flags = {
        "max_sequences": given.slots,
        "kv_tokens": given.kv_cache_tokens,
        "prefill_chunk": given.prefill_chunk,
        "prefix_cache": given.prefix_cache,
    }
    overrides = {key: value for key, value in flags.items() if value is not None}
    return msgspec.structs.replace(Profile.read(given.profile), **overrides)


def _backend(given: argparse.Namespace) -> Backend:
    context = given.max_model_len or _SIMULATED_CONTEXT
    if given.profile:
        return BatchingSimulator(_profile(given), given.max_queue, context, given.failure_rate or 0.0)
    given.slots = given.slots or _SLOTS
    if given.simulate:
        behaviour = Behaviour(**{name: value for name in _SIMULATED if (value := getattr(given, name)) is not None})
        cache_tokens = (given.kv_cache_tokens or USUAL_CACHE_TOKENS) if given.prefix_cache else 0
        return Simulator(behaviour, given.slots, given.max_queue, context, cache_tokens)
    # Threads that spin while they wait are several times slower once any other program wants a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    import torch

    from .engine import loading
    from .engine.core import Engine
    from .engine.embedder import Embedder

    # torch counts the machine's cores, and threads beyond a container's quota would be throttled.
    torch.set_num_threads(given.threads or cgroup.within_cpu_quota(torch.get_num_threads()))
    checkpoint = loading.Checkpoint(given.model, given.data_source, given.trust_remote_code, given.random_weights)
    if loading.is_encoder(checkpoint):
        return Embedder(checkpoint, given.device, given.dtype, given.attn_implementation, given.max_model_len)
    given.prefix_cache = given.prefix_cache is not False
    return Engine(**{name: getattr(given, name) for name in signature(Engine).parameters})


async def _serve(given: argparse.Namespace) -> int:
    from aiohttp import web

    from .routes.app import create_app
    from .routes.service import Service

    loop = asyncio.get_running_loop()
    status: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, status.put_nowait, 130 if number == signal.SIGINT else 0)
    service = Service(given.served_model_name or given.model or "simulated", quick=given.simulate)
    app = create_app(service, given.api_key or os.environ.get("EVALKIT_SERVER_API_KEY"))
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, given.host, given.port, backlog=4096).start()
    except OSError as error:
        log.error(
            "Cannot listen on %s:%s (%s). Choose another --port or --host.", given.host, given.port, error.strerror
        )
        return 2
    host = f"[{given.host}]" if ":" in given.host else given.host

    def load() -> None:
        try:
            backend = _backend(given)
            # A full collection that walked torch's and transformers' objects would pause every stream.
            gc.collect()
            gc.freeze()
            service.loaded = backend
            log.info("Serving %s at http://%s:%s", service.model, host, runner.addresses[0][1])
        except Exception as error:
            log.error("%s", error, exc_info=not isinstance(error, StartError))
            loop.call_soon_threadsafe(status.put_nowait, 2)

    threading.Thread(target=load, daemon=True).start()  # /health answers 503 meanwhile
    code = await status.get()
    await runner.cleanup()
    return code


def main(words: Sequence[str]) -> NoReturn:
    """Serve until a signal comes, and then end the process."""
    given = _read(words)
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (10240, hard):  # macOS starts at 256, and refuses its own "unlimited"
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    import uvloop

    code = uvloop.run(_serve(given))
    sys.stderr.flush()
    os._exit(code)  # a thread may be deep in torch, which cannot be interrupted
