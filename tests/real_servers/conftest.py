import sys

import pytest

from tests.support import real_servers
from tests.support.processes import ROOT, run


@pytest.fixture(scope="session")
def gguf(smol_model, tmp_path_factory):
    model = tmp_path_factory.mktemp("gguf") / "smol.gguf"
    run(ROOT / "tests/support/to_gguf.py", smol_model, model, program=sys.executable)
    return model


@pytest.fixture(scope="package")
def llama(gguf):
    with real_servers.llama_cpp(gguf) as url:
        yield url
