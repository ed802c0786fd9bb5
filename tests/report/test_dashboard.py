import io
import os
import pty
import re
import subprocess

import pytest
from rich.console import Console
from support import NOEIRA, tiny

from noeira_cli.report.dashboard import Dashboard, SystemGauge, chart
from noeira_cli.report.display import Banner

ROW = {"step": 20_000, "time": 50.0, "steps_per_second": 200.0, "mean_reward": 0.25, "critic_loss": 1.5, "alpha": 0.02}
ROW |= {"policy_loss": -1234.5, "mean_q": 1234.5, "entropy": -6.01}


def screen(dashboard, width=80, height=24):
    dashboard.console.size = (width, height)
    with dashboard.console.capture() as capture:
        dashboard.console.print(dashboard)
    return capture.get()


@pytest.fixture
def dashboard():
    board = Dashboard(Console(file=io.StringIO()))
    places = {"physics": "mujoco on cpu", "replay": "cuda:0", "learner": "cuda:0"}
    gauges = {"system": SystemGauge(), "remote": lambda: "5 sent, 0 waiting, 2 dropped"}
    with board:
        board.begin(
            Banner(
                "sac on [bold]x", "runs/[/red]", 600_000, "32 envs, 32 updates a step", 10_000, places, 0, [], gauges
            )
        )
    return board


def test_an_evaluation_with_no_score_replaces_the_one_before(dashboard):
    dashboard.log(ROW | {"eval_return": 12.5, "eval_diverged": 1}, {})
    assert "evaluation 12.5 (1 diverged)" in screen(dashboard)
    dashboard.log(ROW | {"eval_diverged": 10}, {})
    assert "evaluation none (10 diverged)" in screen(dashboard)
    dashboard.progress("evaluating: 5 of 9 episodes")
    assert "evaluating: 5 of 9 episodes" in screen(dashboard)


def test_it_shows_learning_before_any_episode_ends_and_text_stays_text(dashboard):
    dashboard.log(ROW, {"update": 9.0, "physics": 1.0})
    shown = " ".join(screen(dashboard).split())
    for words in ("━ reward per step 0.25", "critic_loss 1.5", "update 90%", "replay cuda:0", "[bold]x", "runs/[/red]"):
        assert words in shown
    assert re.search(r"CPU \d+% of \d+ cores", shown) and "2 dropped" in shown
    dashboard.log(ROW | {"step": 32_000, "episode_return": 4321.0}, {})
    assert "━ episode return 4,321" in screen(dashboard)


def test_rates_and_time_left_ignore_the_warm_up(dashboard, monkeypatch):
    for now, steps, updates in [(0, 0, 0), (1, 9_000, 0), (2, 10_000, 32), (4, 10_400, 832)]:
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        dashboard.advance(steps, updates)
    assert "0:49:08 left  200 steps/s  400 updates/s" in screen(dashboard)


def test_it_shows_compiling(dashboard):
    with dashboard.busy("compiling the update kernel"):
        assert "compiling the update kernel: 0 s" in screen(dashboard)


@pytest.mark.parametrize("size", [(80, 24), (200, 60), (60, 24)])
def test_it_fits_the_terminal(dashboard, size):
    dashboard.log(ROW, {"update": 9.0})
    lines = screen(dashboard, *size).splitlines()
    assert len(lines) < size[1] and max(map(len, lines)) == size[0]


def fill(dashboard, metrics=0):
    for index in range(1, 21):
        row = ROW | {"step": 5_000 * index, "episode_return": 10.0 * index, "critic_loss": 21.0 - index}
        row |= {"eval_return": 250.0} if index % 5 == 0 else {}
        dashboard.log(row | {f"task/term_{n}": float(index) for n in range(metrics)}, {"update": 1.0})


def test_it_has_a_step_axis_and_trends_and_needs_no_colour(dashboard):
    fill(dashboard, 1)
    shown = screen(dashboard)
    assert "━ episode return 200   ● evaluation 250" in shown
    assert next(line for line in shown.splitlines() if " 250│" in line).count("●") == 4
    axis = next(line for line in shown.splitlines() if "step└" in line)
    assert axis.index("┴50k") - axis.index("└") == pytest.approx(66 / 2, abs=1)
    assert re.search(r"critic_loss +1 ▇[▁-▇]{6}▁", shown) and re.search(r" term_0 +20 ▁[▁-▇]{6}▇", shown)
    assert re.search(r"alpha +0.02 ▁{8}", shown)
    assert sum("32 envs" in line and "mujoco on cpu" in line for line in screen(dashboard, 120).splitlines()) == 1


def test_it_grows_with_the_terminal_and_counts_the_metrics_that_do_not_fit(dashboard):
    fill(dashboard, 30)
    small, large = screen(dashboard), screen(dashboard, 160, 60)
    assert (len(small.splitlines()), len(large.splitlines())) == (22, 58)
    assert re.search(r"\+\d+ more", small) and "term_29" in large and " more" not in large


def test_long_names_are_cut_to_leave_two_columns(dashboard):
    for _ in range(2):
        dashboard.log(ROW | {f"task/{'long_' * 9}name_{n}": -0.0001234 for n in range(4)}, {})
    shown = screen(dashboard).splitlines()
    assert max(line.count("▁▁") for line in shown) == 2 and any("…" in line and "name_3" in line for line in shown)


def test_a_rising_curve_runs_from_bottom_left_to_top_right():
    top, _, bottom = chart([([(0, -5.0), (100, 20.0)], "")], 30, 3).plain.split("\n")
    assert (top.split("│")[0].strip(), bottom.split("│")[0].strip()) == ("20", "-5")
    assert bottom[10] != " " and top[-1] != " " and top[10] == bottom[-1] == " "


@pytest.mark.parametrize("colour", [True, False])
@pytest.mark.slow
def test_a_real_terminal_gets_the_dashboard(colour):
    ours, theirs = pty.openpty()
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm", "PYTHONUTF8": "1"}
    environment |= {} if colour else {"NO_COLOR": "1"}
    process = subprocess.Popen([*NOEIRA, "train", *tiny()], stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    output = b""
    with pytest.raises(OSError):  # how a terminal says that the other side has closed
        while True:
            output += os.read(ours, 65536)
    os.close(ours)
    assert process.wait() == 0
    assert "╭" in output.decode() and "240/240" in output.decode() and "Done at step 240" in output.decode()
    assert bool(re.search(rb"\x1b\[[\d;]*3\dm", output)) == colour
