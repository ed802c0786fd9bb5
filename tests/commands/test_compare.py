import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import stats
from support import run, tiny

from noeira_cli.report.comparison import bootstrap


def write_run(folder, seed, returns, lr=0.1, env="hopper", key="eval_return", status="done"):
    Path(folder).mkdir(parents=True)
    config = {"seed": seed, "env": {"name": env, "skip": len(env)}, "agent": {"name": "sac", "lr": lr, "gamma": 0.99}}
    Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
    rows = [{"step": 1000 * n, "time": 30.0 * n, key: score} for n, score in enumerate(returns, 1)]
    Path(folder, "metrics.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in rows) + '{"step": 9' * (not status)
    )
    if status:
        Path(folder, "summary.json").write_text(json.dumps({"status": status}))


def table(out):
    return [re.split(r"\s{2,}", line.strip()) for line in out.splitlines()[1:] if "=" in line.split(" ")[0]]


def test_seeds_are_grouped_under_the_settings_that_differ(cli):
    for seed, returns in enumerate([[5, 40, 10], [5, 50, 20], [5, 60, 60]]):
        write_run(f"sweep/a{seed}", seed, returns)
    write_run("sweep/b", 0, [7, 8], lr=0.2, status=None)
    write_run("lr=1,[b]", 0, [3], env="[red]$x^$", key="episode_return")
    write_run("empty", 0, [], env="ant", status=None)
    status, out, _ = cli("compare", "sweep", "sweep/a0", "lr=1,[b]", "empty", "out=plots/curves.svg")
    assert (status, table(out)) == (
        0,
        [
            ["env=hopper agent.lr=0.1", "3", "30 [10, 60]", "50 [40, 60]", "3,000", "0:01:30", "done"],
            ["env=hopper agent.lr=0.2", "1", "8", "8", "2,000", "0:01:00", "unfinished"],
            ["env=[red]$x^$ agent.lr=0.1", "1", "3*", "3*", "1,000", "0:00:30", "done"],
            ["env=ant agent.lr=0.1", "1", "-", "-", "0", "0:00:00", "unfinished"],
        ],
    )
    drawing = Path("plots/curves.svg").read_text()
    assert all(words in drawing for words in ("agent.lr=0.1 (3 seeds)", "minutes", "environment steps", "opacity: 0.2"))


def test_repeats_of_a_seed_count_once(cli):
    write_run("a", 0, [10])
    write_run("b", 0, [20])
    assert table(cli("compare", "a", "b", "out=curves.png")[1])[0][1:3] == ["1 (2 runs)", "15"]


def test_the_interval_matches_scipys():
    values = np.random.default_rng(1).exponential(size=12)
    expected = stats.bootstrap((values,), np.mean, method="percentile", rng=0).confidence_interval
    assert bootstrap(values) == pytest.approx([values.mean(), *expected], rel=0.03)


def test_it_reads_a_run_while_it_trains(cli):
    seen = []
    result = run(
        tiny("run_dir=live"), should_stop=lambda row: row["step"] == 120 and seen.append(cli("compare", "live"))
    )
    ((label, _, final, _, steps, _, status),) = table(seen[0][1])
    assert (label, steps, status) == ("env=pendulum agent=sac", "80", "unfinished")
    assert float(final) == pytest.approx(result["rows"][1]["eval_return"], rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("", "Name the runs"), ("rum", "Did you mean run?"), ("run out=a.doc", ".png"), ("run ot=a.png", "out=FILE")],
)
def test_bad_input(cli, arguments, words):
    write_run("run", 0, [1])
    status, _, err = cli("compare", *arguments.split())
    assert status == 2, err
    assert words in err
