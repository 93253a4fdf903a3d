import gc
import os
import re
import shutil
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import evalkit
from evalkit.analysis import warnings
from evalkit.load import pool, retries
from tests.support import hurried
from tests.support.processes import GPT2, SMOL, forgetting_plugins
from tests.support.scripted import Scripted
from tests.support.warm import Forked, Nursery

NATIVE_READER = "evalkit.load.transports._reader"
DOWNLOADS = {"smol", "gpt2", "smol_model", "gpt2_model"}  # a test with one of these fixtures needs a model
# In a run of all tests, by folder or file; the others have 0. The guide's commands wait for minutes.
PLACES = {"test_docs": -3, "real_servers": -2, "run": -1, "files": 1, "analysis": 2}

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of some thousand processes compiles evalkit anew
os.environ["MODELSCOPE_DOWNLOAD_INTRA_CLOUD"] = "false"  # or its client asks which cloud it is in
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # kernels then run on the CPU; Triton reads this as it is imported


def pytest_configure():
    gc.set_threshold(50_000)  # as the command has it
    hurried.hurry_commands()


def pytest_ignore_collect(collection_path, config):
    """Do not even import a file whose tests are all left out as slow, since importing torch takes seconds."""
    if config.option.markexpr == "not slow" and collection_path.suffix == ".py":
        return bool(re.search(r"^pytestmark = .*mark\.slow", collection_path.read_text(), re.MULTILINE)) or None
    return None


def pytest_itemcollected(item):
    if DOWNLOADS.intersection(item.fixturenames):
        item.add_marker("slow")
    if not item.get_closest_marker("xdist_group"):
        # One process then makes the fixtures that a file's tests share.
        item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


def pytest_collection_modifyitems(config, items):
    """Begin with the longest groups, and end with tests that only compute, which keep every core busy to the last."""
    if getattr(config.option, "loadgroup", False):
        items.sort(key=lambda item: PLACES.get(item.path.stem, PLACES.get(item.path.parent.name, 0)))


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


def pytest_runtest_setup(item):
    # Or earlier tests' garbage may tip the collector off deep in this one's recursion, where finalizers have no stack.
    gc.collect(0)
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def closed_port():
    """Ours, and not listening."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, closed_port):
    monkeypatch.setenv("EVALKIT_DB", str(tmp_path / "evalkit.db"))
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{closed_port}")
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope"))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    if any(name.lower().endswith("_proxy") for name in os.environ):
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost,::1")
    monkeypatch.chdir(tmp_path)
    with forgetting_plugins():
        yield


@pytest.fixture(scope="session", autouse=True)
def warm_workers():
    """Fork the workers of this process's runs. A command in a process of its own starts them the real way."""
    nursery = Nursery(hurried.warm_worker)

    def fork(command, **options):
        return Forked(nursery, command[-1], **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "subprocess", SimpleNamespace(Popen=fork))
        yield


@pytest.fixture
def serve(monkeypatch):
    """Start scripted servers. Whether this process keeps up with them is up to the machine, so it is not warned of."""
    monkeypatch.setattr(warnings, "_CHECKS", [check for check in warnings._CHECKS if check.__name__ != "client_bound"])
    servers = []

    def start(*answer, **options):
        servers.append(Scripted(*answer, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def perf():
    """`evalkit.perf` on a server, with no probe. With a `number`, the server gets just that many requests."""

    def run(server, **options):
        usual = {"url": getattr(server, "url", server), "model": "m", "no_test_connection": True, "quiet": True}
        return evalkit.perf(**usual | ({"warmup_num": 0} if "number" in options else {}) | options)

    return run


@pytest.fixture
def no_backoff(monkeypatch):
    """Retry at once in this process too, as forked workers do."""
    for name, value in hurried.SHORT_BACKOFFS.items():
        monkeypatch.setattr(retries, name, value)


@pytest.fixture
def undrawn(monkeypatch):
    """Build each chart, but leave its picture empty. Drawing takes most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda *_: None)
    monkeypatch.setattr("evalkit.report.charts.as_svg", lambda _: "<svg></svg>")


@pytest.fixture
def unarranged(monkeypatch):
    """Draw each chart without fitting its margins, which takes longer than the drawing."""
    monkeypatch.setattr("matplotlib.layout_engine.ConstrainedLayoutEngine.execute", lambda *_: None)


def _use_reader(name, folders, monkeypatch):
    """Without the native one, here and in every process that is started, as if it had not been built."""
    if name == "python":
        folder = folders.mktemp("no_reader")
        (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules[{NATIVE_READER!r}] = None\n")
        monkeypatch.setitem(sys.modules, NATIVE_READER, None)
        monkeypatch.delattr(NATIVE_READER, raising=False)  # or an earlier import would still be found
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture(params=["native", "python"])
def reader(request, tmp_path_factory, monkeypatch):
    _use_reader(request.param, tmp_path_factory, monkeypatch)
    return request.param


@pytest.fixture(params=["native", "python", "aiohttp"])
def transport(request, tmp_path_factory, monkeypatch):
    """The direct one with each of its readers, and aiohttp."""
    _use_reader(request.param, tmp_path_factory, monkeypatch)
    return "aiohttp" if request.param == "aiohttp" else "direct"


def _download(name, *more):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", *more], ignore_patterns="*/*"))


@pytest.fixture(scope="session")
def smol():
    """Only its tokenizer and its config, as for `gpt2`."""
    return _download(SMOL)


@pytest.fixture(scope="session")
def gpt2():
    return _download(GPT2)


@pytest.fixture(scope="session")
def smol_model():
    return _download(SMOL, "model.safetensors")


@pytest.fixture(scope="session")
def gpt2_model():
    return _download(GPT2, "model.safetensors")
