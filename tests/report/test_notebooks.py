import shutil

import nbclient
import nbformat
import numpy as np
import pytest
from jupyter_client import KernelManager

import evalkit
from tests.support.processes import ROOT
from tests.support.scripted import streaming

# No name is left from the notebook before. Fitting a chart's margins takes longer than drawing it.
OPENING = """
import matplotlib.layout_engine
matplotlib.layout_engine.ConstrainedLayoutEngine.execute = lambda *_: None
%reset -f
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One kernel for all notebooks, in a copy of their folder, since its imports take longer than they do."""
    root = tmp_path_factory.mktemp("checkout")
    for folder in ("results", "notebooks"):
        (root / folder).mkdir()
    shutil.copy(ROOT / "results/sample.db", root / "results")
    manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
    manager.start_kernel(cwd=root / "notebooks")
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
@pytest.mark.xdist_group("notebooks")
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_it_runs_and_draws(path, kernel):
    book = nbformat.read(path, 4)
    book.cells.insert(0, nbformat.v4.new_code_cell(OPENING))
    runner = nbclient.NotebookClient(book, km=kernel)
    runner.execute()
    runner.kc.stop_channels()
    kinds = {kind for cell in book.cells for output in cell.get("outputs", ()) for kind in output.get("data", ())}
    assert {"image/png", "text/html"} <= kinds


def test_the_frames_agree_with_the_summary(perf, serve):
    first, second = perf(serve(streaming(0.01)), parallel=[1, 2], output_tokens=4, name="<b>")
    results = evalkit.open_results()
    assert results.runs()["ttft.p99"].tolist() == [first.ttft.p99, second.ttft.p99]
    measured = results.requests(second.id).query("not warmup")
    assert len(results.requests()) == (1 + 20) + (4 + 20 + 2)
    assert measured.latency.quantile(0.9) == pytest.approx(second.latency.p90)
    gaps = results.gaps(second.id)
    assert gaps.position.tolist() == [0, 1, 2] * 20
    assert gaps.seq.tolist() == np.repeat(measured.seq, 3).tolist()
    assert gaps.itl.mean() == pytest.approx(second.itl.mean)
    assert "<td>&lt;b&gt;</td>" in first._repr_html_()
    assert results.show()._repr_html_().count("<tr>") == 3
