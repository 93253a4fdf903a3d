"""Starts llama.cpp, Ollama, nginx and PostgreSQL, each on loopback and with files of its own."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import trustme

from evalkit.target.launch import free_port
from tests.support.processes import ROOT, run, served, started, wait_for

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
NGINX = """
daemon off;
master_process off;
pid nginx.pid;
error_log error.log;
events {{ worker_connections 2048; }}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate server.pem;
        ssl_certificate_key server.pem;
        location / {{ proxy_pass {upstream}; }}
        location /unbuffered/ {{ proxy_pass {upstream}/; proxy_buffering off; }}
        location /kept/ {{ proxy_pass {upstream}/; proxy_buffering off; proxy_http_version 1.1; }}
    }}
}}
"""


def program(name):
    debians = ":".join(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
    folders = f"{ROOT}/.tools/bin:{ROOT}/.tools/ollama/bin:{os.environ['PATH']}:/usr/sbin:{debians}"
    if found := shutil.which(name, path=folders):
        return found
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    give_up(f"{name} is not installed; see CONTRIBUTING.md")


def _wait_for_port(process, port):
    def listens():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(listens)


def llama_cpp(model, *more, slots=2, context=2048):
    sizes = ("-np", slots, "-c", context, "-t", 1)
    flags = ("--alias", "smol", "--host", "127.0.0.1", "--offline", "--no-webui", "--metrics")
    return served("-m", model, *sizes, *flags, *more, program=program("llama-server"))


@contextmanager
def ollama(models, folder, context):
    """Gives its URL. `models` maps names to GGUF files."""
    port, path = free_port(), program("ollama")
    own = {"HOME": folder, "OLLAMA_MODELS": folder / "models", "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": 1}
    env = os.environ | {name: str(value) for name, value in own.items()}
    with started("serve", program=path, env=env, **QUIET) as process:
        _wait_for_port(process, port)
        for name, model in models.items():
            (folder / "Modelfile").write_text(f"FROM {model}\nPARAMETER num_ctx {context}\nPARAMETER num_thread 1\n")
            run("create", name, "-f", folder / "Modelfile", program=path, env=env)
        yield f"http://127.0.0.1:{port}"


@contextmanager
def nginx(upstream, folder):
    """With TLS and otherwise stock settings. Gives its URL, and the file of the authority that vouches for it."""
    port, authority = free_port(), trustme.CA()
    authority.cert_pem.write_to_path(folder / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "nginx.conf").write_text(NGINX.format(port=port, upstream=upstream))
    with started("-p", folder, "-c", "nginx.conf", "-e", "error.log", program=program("nginx"), **QUIET) as process:
        _wait_for_port(process, port)
        yield f"https://127.0.0.1:{port}", folder / "authority.pem"


@contextmanager
def postgres(password):
    """Gives the port. Its user is `team`. PostgreSQL refuses to run as root."""
    initdb, port = program("initdb"), free_port()
    owner = {"user": "nobody"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(password)
        if owner:
            shutil.chown(folder, "nobody")
        options = ("--username=team", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync")
        run(*options, "--locale=C", "data", program=initdb, cwd=folder, **owner)
        flags = ("-D", "data", "-p", port, "-h", "127.0.0.1", "-k", "", "-F")
        binaries = Path(initdb).resolve().parent
        with started(*flags, program=binaries / "postgres", cwd=folder, **QUIET, **owner) as process:
            ready = [binaries / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
            wait_for(lambda: subprocess.run(ready).returncode == 0)
            try:
                yield port
            finally:
                process.send_signal(signal.SIGINT)
                process.wait(30)
