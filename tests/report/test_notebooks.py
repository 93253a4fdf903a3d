import shutil

import nbclient
import nbformat
import numpy as np
import pytest

import evalkit
from tests.support.processes import ROOT
from tests.support.scripted import streaming


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_it_runs_and_draws(path, tmp_path):
    for folder in ("results", "notebooks"):
        (tmp_path / folder).mkdir()
    shutil.copy(ROOT / "results/sample.db", tmp_path / "results")
    book = nbclient.execute(nbformat.read(path, 4), cwd=str(tmp_path / "notebooks"))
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
