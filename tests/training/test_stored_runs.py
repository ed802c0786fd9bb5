"""Runs that released versions stored. They are never regenerated: every later release must open them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, rows

from noeira_cli import evaluate, load_policy

DATA = ROOT / "tests" / "data"
RUNS = sorted(str(file.parent.relative_to(DATA)) for file in DATA.glob("*/*/expected.json"))


@pytest.fixture(params=RUNS)
def expected(request, monkeypatch):
    """Copies a stored run to `run`, and gives what its own release computed from it."""
    monkeypatch.syspath_prepend(DATA / "0.1.0")
    shutil.copytree(DATA / request.param, "run")
    return json.loads(Path("run/expected.json").read_text())


def test_it_acts_scores_exports_and_resumes_as_it_did(expected, cli):
    torch.manual_seed(0)  # for a planner, and for a frozen policy
    actions = load_policy("run", trust=True)(torch.tensor(expected["obs"]))
    torch.testing.assert_close(actions, torch.tensor(expected["actions"]), atol=1e-3, rtol=0)
    scored = json.loads(Path("run/summary.json").read_text())["eval_return"]
    assert evaluate("run", episodes=2, seed=0, trust=True)["mean_return"] == pytest.approx(scored, rel=1e-2)

    status, out, err = cli("export", "checkpoint=run", "format=torch", "trust=true")
    assert (status, err) == (0, "")
    assert "checked against the policy" in out

    status, _, err = cli("train", "resume=run", "total_steps=96", "trust=true")
    assert (status, err) == (0, "")
    logged = rows("run")
    assert [row["step"] for row in logged] == [40, 80, 96]
    assert logged[-1]["updates"] == expected["updates"]
    assert logged[-1][expected["metric"]] == pytest.approx(expected["value"], rel=1e-2)
