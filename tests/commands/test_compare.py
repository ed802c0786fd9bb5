import csv
import json
import math
import os
import pty
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import stats
from support import NOEIRA, run, tiny

from noeira_cli.analysis.figure import style
from noeira_cli.analysis.statistics import improvement, interval, optimality_gap, share_above


def write_run(folder, seed, returns, lr=0.1, env="hopper", key="eval_return", status="done", **more):
    Path(folder).mkdir(parents=True)
    config = {"seed": seed, "env": {"name": env, "skip": len(env)}, "agent": {"name": "sac", "lr": lr, "gamma": 0.99}}
    Path(folder, "config.yaml").write_text(yaml.safe_dump(config | more))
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
    assert all(words in drawing for words in ("agent.lr=0.1 (1 to 3 seeds)", "environment steps", "opacity: 0.2"))


def test_each_of_an_environments_data_sets_is_a_task(cli):
    for index, (env, data) in enumerate([("hopper", "a/medium.npz"), ("hopper", "minari:x/best-v0"), ("ant", "c.npz")]):
        for lr in (0.1, 0.2):
            write_run(f"runs/{index}-{lr}", 0, [10 * lr * index], lr, env, dataset=data)
    Path("ends.yaml").write_text("hopper: [0, 10]\nant: [0, 20]")
    out = cli("compare", "runs", "normalize=ends.yaml", "out=a.json")[1]
    tasks = [row[0].split()[0] for row in table(out)[:6:2]]
    assert tasks == ["env=hopper/medium", "env=hopper/x/best-v0", "env=ant"]
    assert [one["value"] for one in json.loads(Path("a.json").read_text())["aggregates"]] == pytest.approx(
        [0.2 / 3, 0.4 / 3]
    )


def test_repeats_of_a_seed_count_once(cli):
    write_run("a", 0, [10])
    write_run("b", 0, [20])
    assert table(cli("compare", "a", "b", "out=curves.png")[1])[0][1:3] == ["1 (2 runs)", "15"]


def test_the_interval_matches_scipys():
    values = np.random.default_rng(1).exponential(size=12)
    expected = stats.bootstrap((values,), np.mean, method="percentile", rng=0).confidence_interval
    assert interval([values], "mean") == pytest.approx([values.mean(), *expected], rel=0.03)


def weighted_iqm(*envs):
    """Repeats each environment's scores until all have as many, and again so that the cut falls between two."""
    runs, common = sum(map(len, envs)), math.lcm(*map(len, envs))
    ordered = np.sort(np.concatenate([np.repeat(env, runs * common // len(env)) for env in envs]))
    cut = len(ordered) // runs * (runs // 4)
    return ordered[cut : len(ordered) - cut].mean()


REFERENCES = {
    "iqm": weighted_iqm,
    "mean": lambda *envs: np.mean([env.mean() for env in envs]),
    "median": lambda *envs: np.median([env.mean() for env in envs] if len(envs) > 1 else envs[0]),
}


@pytest.mark.parametrize("sizes", [[11], [5, 7, 6]])
@pytest.mark.parametrize("name", REFERENCES)
def test_each_statistic_and_its_stratified_interval_match_scipys(name, sizes):
    """scipy resamples each of several samples apart. The environments' levels differ, so pooling would show."""
    rng = np.random.default_rng(2)
    envs = [10 * level + rng.exponential(size=size) for level, size in enumerate(sizes, 1)]
    theirs = stats.bootstrap(envs, REFERENCES[name], n_resamples=1500, method="percentile", vectorized=False, rng=0)
    value, *ours = interval(envs, name)
    assert value == pytest.approx(REFERENCES[name](*envs))
    assert ours == pytest.approx(theirs.confidence_interval, abs=0.12 * (ours[1] - ours[0]))


def test_with_equal_seeds_the_iqm_is_scipys_trimmed_mean():
    envs = list(np.random.default_rng(3).exponential(size=(3, 5)))
    assert interval(envs, "iqm")[0] == pytest.approx(stats.trim_mean(np.concatenate(envs), 0.25))


@pytest.mark.parametrize("stat", REFERENCES)
@pytest.mark.parametrize("seeds", [(6, 2), (2, 6), (3, 1)])
def test_each_environment_weighs_the_same_and_one_seed_gives_no_interval(cli, stat, seeds):
    for env, score, count in zip(("easy", "hard"), (1, 0), seeds, strict=True):
        for seed in range(count):
            write_run(f"s/{env}{seed}", seed, [score], env=env)
    Path("ranges.yaml").write_text("easy: [0, 1]\nhard: [0, 1]\n")
    out = cli("compare", "s", f"stat={stat}", "normalize=ranges.yaml", "out=t.json")[1]
    written, alone = json.loads(Path("t.json").read_text()), 1 in seeds
    assert written["aggregates"][0]["value"] == pytest.approx(0.5)
    assert [one["low"] is None for one in (*written["groups"], *written["aggregates"])] == [False, alone, alone]
    assert ("no interval for its aggregate" in out) == alone


def test_a_sweeps_winner_is_not_a_seed_of_the_runs_that_confirm_it(cli):
    write_run("sweep/trial-003", 0, [100])
    Path("sweep/sweep.yaml").touch()
    for seed in (1, 2):
        write_run(f"sweep/again-{seed}", seed, [10])
    rows = {row[0]: row[1:3] for row in table(cli("compare", "sweep")[1])}
    assert rows == {"agent=sac": ["2", "10 [10, 10]"], "sweep=trial": ["1", "100"]}
    assert table(cli("compare", "sweep", "ignore=sweep")[1])[0][1] == "3"


def test_seeds_are_scored_at_a_common_step_and_marked(cli):
    write_run("s/0", 0, [10, 20, 90])
    write_run("s/1", 1, [10, 40], status="stopped")
    with open("s/1/metrics.jsonl", "a") as file:
        print(json.dumps({"step": 2300, "time": 70, "eval_return": 0}), file=file)
    out = cli("compare", "s", "out=t.csv", "out=t.tex", "out=t.md")[1]
    assert table(out)[0][2:5] == ["30 [20, 40]†", "65 [40, 90]", "2,000"] and "† A run ended early" in out
    assert next(csv.DictReader(open("t.csv")))["partial"] == "True"  # noqa: SIM115
    assert "\\dag{}" in Path("t.tex").read_text().splitlines()[-3] and "†" in Path("t.md").read_text().splitlines()[2]
    assert table(cli("compare", "s", "step=1000")[1])[0][2:5] == ["10 [10, 10]", "10 [10, 10]", "1,000"]
    write_run("s/2", 2, [], status="failed")
    assert table(cli("compare", "s", "step=1000")[1])[0][2] == "10 [10, 10]†"


def study(name=None):
    for env, scale in (("hopper", 100), ("ant", 1)):
        for lr, finals in ((0.1, [2, 4, 6]), (0.2, [6, 8, 10])):
            for seed, final in enumerate(finals):
                named = {"name": name, "tags": ["b"]} if lr == 0.2 else {}
                write_run(f"s/{env}{lr}{seed}", seed, [0, scale * final], lr, env, **named)


def test_the_aggregate_is_over_normalised_scores(cli):
    study()
    write_run("s/only", 0, [0, 500], lr=0.3)
    status, out, err = cli("compare", "s", "stat=iqm", "out=t.json", "out=t.csv", "out=f.svg")
    assert status == 0, err
    written = json.loads(Path("t.json").read_text())
    assert {one["group"]: one["value"] for one in written["aggregates"]} == pytest.approx(
        {"agent.lr=0.1": 0.4, "agent.lr=0.2": 0.8}
    )
    assert "no aggregate: agent.lr=0.3" in out and "hopper 0 and 1,000" in out
    with open("t.csv") as file:
        rows = {(row["env"], row["group"]): float(row["value"]) for row in csv.DictReader(file)}
    assert len(rows) == 5 and rows["hopper", "agent.lr=0.2"] == 800
    assert all(f"<!-- {title} -->" in Path("f.svg").read_text() for title in ("hopper", "ant", "normalised IQM"))
    Path("scores.yaml").write_text("hopper: [0, 2000]\nant: [-10, 10]\n")
    cli("compare", "s", "normalize=scores.yaml", "tags=[b]", "out=t.json")
    assert [one["value"] for one in json.loads(Path("t.json").read_text())["aggregates"]] == pytest.approx([0.65])
    Path("scores.yaml").write_text("hopper: [0, 2000]\n")
    assert "no scores for ant" in cli("compare", "s", "normalize=scores.yaml")[2]


def mann_whitney(*envs):
    pairs = zip(envs[:2], envs[2:], strict=True)
    return np.mean([stats.mannwhitneyu(x, y, method="asymptotic").statistic / (len(x) * len(y)) for x, y in pairs])


@pytest.mark.parametrize(
    ("ours", "formula"),
    [
        (improvement, mann_whitney),
        (optimality_gap, lambda *envs: 1 - np.mean([np.minimum(env, 1).mean() for env in envs])),
        (
            lambda envs: share_above(envs, np.array([0.7]))[..., 0],
            lambda *envs: np.mean([(e > 0.7).mean() for e in envs]),
        ),
    ],
)
def test_improvement_gap_and_profile_and_their_intervals_match_scipys(ours, formula):
    rng = np.random.default_rng(4)
    envs = [(level + rng.random(size)).round(1) for level, size in ((0.5, 9), (0, 12), (0.3, 8), (0.1, 10))]
    theirs = stats.bootstrap(envs, formula, n_resamples=600, method="percentile", vectorized=False, rng=0)
    value, *ends = interval(envs, ours)
    assert value == pytest.approx(formula(*envs))
    assert ends == pytest.approx(theirs.confidence_interval, abs=0.15 * (ends[1] - ends[0]))


def two_methods():
    """Normalised by ranges.yaml, `old` ends at 0.2 and 0.6 on both environments. `new` has 0.6, 1.4 and 0.4, 0.8."""
    ends = {("old", "a"): (2, 6), ("old", "b"): (20, 60), ("new", "a"): (6, 14), ("new", "b"): (40, 80)}
    for (name, env), scores in ends.items():
        for seed, score in enumerate(scores):
            write_run(f"s/{name}{env}{seed}", seed, [0, score], lr=name, env=env)
    Path("ranges.yaml").write_text("a: [0, 10]\nb: [0, 100]\n")


def totals(cli, *arguments):
    status, _, err = cli("compare", "s", *arguments, "out=t.json")
    assert status == 0, err
    return {
        (one["group"], one.get("threshold")): one["value"]
        for one in json.loads(Path("t.json").read_text())["aggregates"]
    }


def test_the_statistics_over_environments(cli):
    two_methods()
    new, old = "agent.lr=new", "agent.lr=old"
    assert totals(cli, "stat=improvement", f"baseline={old}", "out=t.csv") == {(new, None): (3.5 / 4 + 3 / 4) / 2}
    with open("t.csv") as file:
        assert [(row["stat"], row["value"]) for row in csv.DictReader(file)][-1] == ("improvement", "0.8125")
    assert totals(cli, "stat=improvement", f"baseline={old}", "metric=-eval_return") == {(new, None): 1 - 0.8125}
    assert totals(cli, "stat=gap", "normalize=ranges.yaml") == pytest.approx({(new, None): 0.3, (old, None): 0.6})
    profile = totals(cli, "stat=profile", "normalize=ranges.yaml", "out=f.svg", "out=t.md")
    assert [profile[group, at] for group in (new, old) for at in (0, 0.5, 0.75, 1.4)] == [1, 0.75, 0.5, 0, 1, 0.5, 0, 0]
    assert "share of runs above it" in Path("f.svg").read_text() and "above 0.75" in Path("t.md").read_text()


def test_a_curve_is_aggregated_over_normalised_environments(cli, monkeypatch):
    two_methods()
    drawn = []
    monkeypatch.setattr("noeira_cli.analysis.figure._draw_band", lambda _, x, band, index: drawn.append([*x, *band[0]]))
    assert cli("compare", "s", "curves=aggregate", "normalize=ranges.yaml", "out=f.svg")[0] == 0
    np.testing.assert_allclose(sorted(drawn), [[1000, 2000, 0, 0.4], [1000, 2000, 0, 0.8]])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("score=last:2", "50"), ("score=last:3 step=3000", "20"), ("score=area", "30"), ("score=area step=2000", "10")],
)
def test_a_score_can_be_of_the_last_points_or_of_the_area(cli, arguments, expected):
    write_run("run", 0, [0, 20, 40, 60])
    assert table(cli("compare", "run", *arguments.split())[1])[0][2] == expected


def test_areas_on_one_environment_begin_at_one_step(cli):
    write_run("often", 0, [-90, 10, 30])
    write_run("late", 0, [0, 10, 30], lr=0.2)
    rows = Path("late/metrics.jsonl")
    rows.write_text(rows.read_text().partition("\n")[2])
    assert [row[2] for row in table(cli("compare", "often", "late", "score=area")[1])] == ["20", "20"]


@pytest.mark.parametrize(("metric", "bold"), [("eval_return", [3, 0]), ("-eval_return", [0, 3])])
def test_labels_name_and_order_the_rows_and_latex_marks_the_best(cli, metric, bold):
    two_methods()
    Path("labels.yaml").write_text("agent.lr=old: Theirs\nagent.lr=new: Ours\n")
    assert cli("compare", "s", "labels=labels.yaml", f"metric={metric}", "stat=gap", "out=t.tex")[0] == 0
    rows = re.search(r"\\toprule\n.*\n\\midrule\n(Theirs.*)\n(Ours.*)\n\\bottomrule", Path("t.tex").read_text())
    assert [row.count(r"\bfseries") for row in (rows[2], rows[1])] == bold
    assert list(totals(cli, "labels=labels.yaml", "stat=improvement", "baseline=agent.lr=old")) == [("Ours", None)]
    for text, words in (("agent.lr=ols: A", "agent.lr=old"), ("agent.lr=old: A\nagent.lr=new: A", "use ignore=")):
        Path("labels.yaml").write_text(text)
        assert words in cli("compare", "s", "labels=labels.yaml")[2]


def test_users_text_stays_text_in_every_table(cli):
    name = "=a_b & 5% | $x$ [red] \\input{y}"
    study(name)
    assert name in cli("compare", "s", *(f"out=t.{kind}" for kind in ("csv", "json", "md", "tex", "svg")))[1]
    with open("t.csv") as file:
        assert "'" + name in {row["group"] for row in csv.DictReader(file)}
    assert name in {one["group"] for one in json.loads(Path("t.json").read_text())["groups"]}
    assert r"=a\_b \& 5\% \textbar{} \$x\$ {[}red{]} \textbackslash{}input\{y\} & " in Path("t.tex").read_text()
    from markdown_it import MarkdownIt

    cells = re.findall(r"<td>(.*)</td>", MarkdownIt().enable("table").render(Path("t.md").read_text()))
    assert cells == ["agent.lr=0.1", name.replace("&", "&amp;")]


def test_any_metric_can_be_compared(cli):
    write_run("a", 0, [5, 3], key="task/speed_error")
    assert table(cli("compare", "a", "metric=task/speed_error", "out=f.svg")[1])[0][1:4] == ["1", "3", "2,000"]
    assert "minutes" in Path("f.svg").read_text()
    assert "Did you mean metric=task/speed_error" in cli("compare", "a", "metric=speed_error")[2]


def test_no_two_of_many_groups_look_alike_even_without_markers():
    assert len({(style(index)["color"], style(index)["linestyle"]) for index in range(50)}) == 50


def test_the_table_fits_a_narrow_terminal_with_its_figures_whole():
    study("a long name for a method " * 3)
    ours, theirs = pty.openpty()
    variables = os.environ | {"COLUMNS": "64", "NO_COLOR": "1", "TERM": "xterm"}
    subprocess.run([*NOEIRA, "compare", "s"], stdout=theirs, env=variables, check=True)
    lines = re.sub(r"\x1b\[\d+m", "", os.read(ours, 65536).decode()).splitlines()
    os.close(ours), os.close(theirs)
    assert max(map(len, lines)) <= 64
    assert any("800 [600, 1,000]" in line and "done" in line for line in lines)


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
    [
        *[("", "Name the runs"), ("rum", "Did you mean run?"), ("run out=a.doc", ".png"), ("run ot=a.png", "out=FILE")],
        *[("run score=last:0", "last:K"), ("run score=last:2", "has 1 by step"), ("run score=area", "only begins")],
        *[("run stat=improvement", "baseline=GROUP"), ("run stat=improvement baseline=agent=sak", "agent=sac")],
        ("run stat=improvement baseline=agent=sac", "other than agent=sac"),
    ],
)
def test_bad_input(cli, arguments, words):
    write_run("run", 0, [1])
    status, _, err = cli("compare", *arguments.split())
    assert status == 2, err
    assert words in err
