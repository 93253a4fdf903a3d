"""The options that say which server to measure, and how to reach it."""

import os
import re
from functools import partial

from ..errors import EvalkitError
from ..plugin.options import Options, option
from ..redact import Redactor
from .common import COUNT, HEADER_NAME, TIME, require

DEFAULT_PORT = 8877

_target = partial(option, group="target", roles=("resumable",))
_network = partial(option, group="network", roles=("resumable",))


def key_from(given: str | None, variable: str | None, redactor: Redactor) -> str | None:
    """Return the key that was given, or else the variable's. An empty key is no key, and nothing stands in for it."""
    key = (os.environ.get(variable or "", "") if given is None else given).strip()
    redactor.add(key)
    if not key.isprintable():
        source = f" in {variable}" if given is None else ""
        raise EvalkitError(f"The API key{source} has a line break or a control code in it. Remove it.")
    return key or None


class ConnectionSettings(Options):
    """How to reach a server, and which of its models to ask."""

    model: str | None = _target(None, "The model's name. Default: the first that the server lists.", metavar="NAME")
    api_key: str | None = _target(
        None,
        "The server's key. Default: the API's environment variable, such as OPENAI_API_KEY. '' sends none.",
        metavar="KEY",
        secret=True,
        roles=("resumable", "local"),
    )
    headers: dict[str, str] = _target({}, "Extra request headers.", metavar="NAME=VALUE", secret=True)
    wait: float = _target(
        0.0,
        "Wait this long for a server that is starting. One that evalkit starts has 30 minutes unless this is given.",
        minimum=0,
        **TIME,
        roles=("resumable", "incidental"),
    )

    connect_timeout: float | None = _network(
        None, "The timeout for connecting. Default: 30, and 2 for the probe.", above=0, **TIME
    )
    read_timeout: float = _network(
        600.0,
        "The timeout for silence within a reply. Keep-alives extend it tenfold, to 10 minutes at most.",
        above=0,
        **TIME,
    )
    total_timeout: float = _network(21600.0, "The timeout for a whole request.", above=0, **TIME)
    ca_cert: str | None = _network(None, "Trust these certificate authorities (PEM).", metavar="FILE")
    client_cert: str | None = _network(
        None, "Present this certificate (PEM), with its key unless --client-key has it.", metavar="FILE"
    )
    client_key: str | None = _network(None, "The key of --client-cert.", metavar="FILE")
    insecure: bool = _network(False, "Do not verify the server's certificate.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "client_cert", by=["client_key"])
        for name, value in [*self.headers.items(), ("Authorization", (self.api_key or "").strip())]:
            if not re.fullmatch(HEADER_NAME, name, re.ASCII):
                raise EvalkitError("A name in --headers has a character that HTTP forbids. Write each as NAME=VALUE.")
            if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
                raise EvalkitError(f"The value for the header {name} has a line break or a control code. Remove it.")


class ApiSettings(ConnectionSettings):
    """How to reach a server, and the API that it speaks."""

    api: str = _target("openai", "The API plugin; see `evalkit plugins`.", metavar="NAME", roles=())
    no_test_connection: bool = _target(False, "Skip the one-token probe before the load.")


class TargetSettings(ApiSettings):
    """A server's address, its API, and how to reach it."""

    url: tuple[str, ...] = _target(
        (),
        "The server: a base URL, a /v1 URL or a full one. Several are replicas, used round-robin.",
        metavar="URL",
        roles=("resumable", "address"),
    )
    port: int | None = _target(
        None,
        f"Without --url, the port on 127.0.0.1. Default: {DEFAULT_PORT}, or a free one if evalkit starts the server.",
        maximum=65535,
        **COUNT,
    )
