"""The docs show what docs/results.jsonl holds."""

import importlib

import pytest
from support import ROOT


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("result_tables")


def test_the_docs_figures_are_those_of_the_data(tables):
    results, page = tables.read(tables.DATA), tables.PAGE.read_text()
    assert all(f"<!-- results: {title} -->" in page for title in tables.TABLES)
    assert tables.with_tables(page, results) == page, "Run: python scripts/result_tables.py"
    assert f"return of **{results['sac_full', 0].final:,.0f}**" in (ROOT / "README.md").read_text()


def test_a_row_whose_settings_have_changed_is_marked(tables):
    def shown(rate):
        run = tables.Result("sac_full", 0, "abc", "cpu", "a CPU", 100, 200, [], {"agent.actor_lr": rate})
        return tables.table("learning", {("sac_full", 0): run}).splitlines()[2]

    assert shown(3e-4) == "| `env=half_cheetah agent=sac` | **100** | **200** | a |"
    assert "stale" in shown(1e-3)
