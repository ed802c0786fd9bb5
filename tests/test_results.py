"""The docs show what docs/results.jsonl holds."""

import importlib
import statistics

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
    readme, limit = (ROOT / "README.md").read_text(), f"{tables.SBX['seconds']:.0f} s"
    assert f"return of **{results['sac_full', 0].final:,.0f}**" in readme
    assert f"Within {limit}" in readme
    assert f"has {limit}" in page
    for case, name in {"fast_half_cheetah": "HalfCheetah", "fast_humanoid": "Humanoid"}.items():
        best = statistics.median(tables.best_in_time(results[case, seed]) for seed in range(3))
        assert f"{best:,.0f} on {name}" in readme


def test_only_evaluations_within_the_limit_count_and_only_on_its_processor(tables):
    limit = tables.SBX["seconds"]
    curve = [(limit - 2, 1, 30.0), (limit - 1, 2, 20.0), (limit + 1, 3, 90.0)]
    run = tables.Result("fast_ant", 0, "abc", "cpu", tables.SBX["processor"], 90, 90, curve, {})
    assert tables.best_in_time(run) == 30
    with pytest.raises(SystemExit, match="different processors"):
        tables.best_in_time(run._replace(processor="another"))


def test_a_row_whose_settings_have_changed_is_marked(tables):
    def shown(rate):
        run = tables.Result("sac_full", 0, "abc", "cpu", "a CPU", 100, 200, [], {"agent.actor_lr": rate})
        return tables.table("learning", {("sac_full", 0): run}).splitlines()[2]

    assert shown(3e-4) == "| `env=half_cheetah agent=sac` | **100** | **200** | a |"
    assert "stale" in shown(1e-3)
