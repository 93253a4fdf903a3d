"""Servers that `perf` starts and stops."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import evalkit
from evalkit import EvalkitError
from evalkit.target.launch import free_port, is_listening
from tests.support.processes import SMOL, descendants, gaps, is_running, run, started, stored, wait_for


@pytest.mark.slow
def test_with_no_target_it_measures_its_own_demo_server():
    port = free_port()
    done = run("perf", "--api", "openai", "--port", port, "-n", 1, "--json", "-")
    assert "own demo server" in done.stderr
    assert json.loads(done.stdout)["runs"][0]["model"] == SMOL
    assert [(row["status"], row["prompt_tokens"], row["completion_tokens"]) for row in stored()] == [
        ("ok", 128, 32)
    ] * (1 + 1)
    assert all(gaps(row) for row in stored())
    assert not is_listening(port)


def test_a_server_already_on_the_port_is_used(server):
    assert evalkit.perf(port=server.server_port, number=1)[0].model == "m"
    assert len(server.seen) == 1 + 1 + 1  # the probe, the warm-up and the request


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_server_ends_with_the_client(number):
    flags = ("--api", "local", "--model", "m", "--server-args=--simulate --ttft-ms 1 --gap-ms 1", "--duration", 200)
    with started("perf", *flags) as client:
        wait_for(lambda: Path(os.environ["EVALKIT_DB"] + "-wal").exists() and len(descendants(client.pid)) == 3)
        wait_for(stored)
        children = descendants(client.pid)
        os.killpg(client.pid, number)
        wait_for(lambda: not any(map(is_running, children)), 20)
    assert not stored("status = 'failed'")


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    """Puts a program of that name on the path."""

    def install(code):
        (tmp_path / "vllm").write_text(f"#!{sys.executable}\nimport sys\n{code}")
        (tmp_path / "vllm").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return install


def test_vllm_is_started_waited_for_and_stopped(vllm):
    vllm(
        "open('arguments', 'w').write(' '.join(sys.argv[1:]))\nfrom evalkit_server.command import main\n"
        "main(['--simulate', '--gap-ms=0', '--model', *(a for a in sys.argv[2:] if 'details' not in a)])"
    )
    port = free_port()
    assert evalkit.perf(api="local_vllm", model="m", port=port, max_model_len=999, number=2)[0].requests.ok == 2
    flags = "--enable-prompt-tokens-details --max-model-len=999"
    assert Path("arguments").read_text() == f"serve m --host 127.0.0.1 --port {port} {flags}"
    assert not is_listening(port)


def test_a_server_that_fails_shows_its_log(vllm):
    vllm("sys.exit('CUDA out of memory')")
    with pytest.raises(EvalkitError, match=r"did not start(?s:.*)CUDA out of memory"):
        evalkit.perf(api="local_vllm", model="m")


@pytest.mark.parametrize("flags", ["--port 9", "--simulate --port=9", "--host 127.0.0.2", "--host=::1"])
def test_another_address_among_the_servers_flags_is_refused(flags):
    with pytest.raises(EvalkitError, match=r"Give evalkit's own --port|leave --host out"):
        evalkit.perf(api="local", model="m", server_args=flags)


def test_peak_gpu_memory_is_stored_with_the_run(tmp_path, monkeypatch):
    flags = {"api": "local", "model": "m", "server_args": "--simulate --gap-ms 0", "number": 1}
    assert evalkit.perf(**flags)[0].peak_gpu_memory is None
    (tmp_path / "sitecustomize.py").write_text(
        "import evalkit_server.simulator as s\ns.Simulator.load = lambda _: s.Load(0, 0, 0, 3 * 2**30)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    evalkit.perf(**flags)
    assert evalkit.show()[0].peak_gpu_memory == 3 * 2**30


def test_waiting_for_our_own_server_has_a_deadline(vllm):
    vllm("import time\nprint('still loading', flush=True)\ntime.sleep(600)")
    with pytest.raises(EvalkitError, match=r"not ready in 2 s; --wait(?s:.*)still loading"):
        evalkit.perf(api="local_vllm", model="m", wait=2)


def test_vllm_needs_modelscope_itself(vllm, monkeypatch):
    vllm("")
    monkeypatch.setattr(sys, "executable", str(Path(shutil.which("vllm")).with_name("python")))
    with pytest.raises(EvalkitError, match="pip install modelscope"):
        evalkit.perf(api="local_vllm", model="m", data_source="modelscope", dry_run=True)
