"""Every Python example in the manual runs. A page's examples share one namespace."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "example"}
    for example in EXAMPLE.finditer(text):
        lines_before = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(lines_before + example[1], str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]+)(?:#[^)]*)?\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def table_row(page, start):
    """The leading number of each cell, in the first row of a table that starts so."""
    row = next(line for line in page.splitlines() if line.startswith(f"| {start}"))
    return [float(re.search(r"[\d.]+", cell)[0]) for cell in row.split("|")[2:-1]]


def test_the_headline_is_that_of_the_performance_page():
    readme, page = ((ROOT / name).read_text() for name in ("README.md", "docs/performance.md"))
    hooks, ghost = table_row(page, "Opacus, hooks"), table_row(page, "Opacus, ghost")
    assert table_row(readme, "**eachgrad**") == table_row(page, "**eachgrad**")
    assert table_row(readme, "Opacus") == list(map(min, hooks, ghost))
