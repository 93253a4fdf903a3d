import re
import runpy

import pytest

import evalkit
from evalkit.store import schema
from tests.support import reference
from tests.support.processes import ROOT, query, run
from tests.support.sources import write_rows

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_command_reference_is_current():
    assert (ROOT / "docs/commands.md").read_text() == reference.page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text, known = page.read_text(), reference.page()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for line in re.findall(r"^evalkit .*", text, re.MULTILINE):
        assert "--plugin" in line or all(flag in known for flag in re.findall(r" (--[\w-]+)", line)), line


def test_every_column_is_described():
    page = (ROOT / "docs/database.md").read_text()
    names = [item.name for table in schema.metadata.tables.values() for item in (table, *table.columns)]
    assert [name for name in names if not re.search(rf"`{name}`", page)] == []


def test_the_queries_run(perf, server):
    perf(server, number=3)
    evalkit.evaluate(url=server.url, task="qa", dataset_path=write_rows([{"question": "Q", "answer": "A"}]))
    for sql in blocks("docs/database.md", "sql"):
        assert query(sql)


def test_the_plugin_examples_work(server, tmp_path):
    (tmp_path / "mine.py").write_text("\n".join(blocks("docs/plugins.md", "python")))
    flags = ("perf", "--url", server.url, "--plugin", "mine.py", "--dataset", "sums", "--largest", 5, "-n", 3)
    run(*flags)
    assert server.prompts[-1].startswith("What is ")
    assert '"num_predict": 2048' in run(*flags, "--api", "ollama", "--dry-run").stdout
    assert "0 of 3 right" in run("eval", "--url", server.url, "--plugin", "mine.py", "--task", "reverse").stdout
    runpy.run_path("mine.py")["test_ollama"]()
