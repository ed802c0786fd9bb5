"""Every format gives the same transitions, and what does not fit is refused by name."""

import tracemalloc
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SECRET, VARIANTS, made_up_episodes, make_engine, run, slow, tiny
from torch.utils._pytree import tree_leaves

from noeira_cli import UsageError, make_env
from noeira_cli.datasets import files, source
from noeira_cli.datasets.dataset import Dataset
from noeira_cli.datasets.files import D4RL
from noeira_cli.datasets.source import Source
from noeira_cli.job.dataset import source_for
from noeira_cli.replay.base import Layout, Transitions
from noeira_cli.replay.uniform import UniformReplay

OURS = made_up_episodes([4, 3, 5], terminated=[1])
THEIRS = {D4RL[name]: array for name, array in OURS.items()}
PENDULUM = make_env("pendulum")


@pytest.fixture(autouse=True)
def own_minari_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def opened(place, env=PENDULUM):
    return Dataset(source_for("dataset", str(place), True), env)


def whole(dataset):
    pieces = [piece.arrays for piece in dataset.pieces()]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def test_the_same_data_has_one_hash_however_it_is_saved(monkeypatch):
    np.savez_compressed("ours.npz", **OURS)
    odd = {"rewards": OURS["reward"][:, None], "observations": np.asfortranarray(OURS["obs"], ">f8")}
    np.savez("theirs.npz", **THEIRS | odd | {"terminals": OURS["terminated"] * 1.0, "infos/text": np.array([None])})
    with h5py.File("theirs.HDF5", "w") as file:
        file.update(THEIRS | {"infos/qpos": np.zeros((12, 2)), "metadata/algorithm": "sac"})
    first = opened("ours.npz")
    monkeypatch.setattr(files, "_CHUNK_BYTES", 70)
    monkeypatch.setattr(source, "PIECE_BYTES", 1)
    assert {opened(name).digest for name in ("ours.npz", "theirs.npz", "theirs.HDF5")} == {first.digest}
    assert first.returns == pytest.approx([part.sum() for part in np.split(OURS["reward"], [4, 7])], abs=1e-6)
    np.savez("other.npz", **OURS | {"reward": OURS["reward"] + 1})
    assert opened("other.npz").digest != first.digest


def test_an_episode_that_was_cut_short_has_no_return():
    np.savez("a.npz", **(arrays := made_up_episodes([9, 2, 3, 9, 1], terminated=[2])))
    sums = [part.sum() for part in np.split(arrays["reward"], [9, 11, 14, 23])]
    assert opened("a.npz").returns == pytest.approx([sums[0], sums[2], sums[3]], abs=1e-6)


def test_with_no_next_observations_a_time_limit_loses_its_step_and_is_no_ending():
    both = {"terminals": OURS["terminated"] | OURS["truncated"]}
    np.savez("a.npz", **{name: array for name, array in (THEIRS | both).items() if name != "next_observations"})
    found, kept = whole(opened("a.npz")), [0, 1, 2, 4, 5, 6, 7, 8, 9, 10]
    np.testing.assert_array_equal(found["obs"], OURS["obs"][kept])
    assert (found["terminated"].nonzero()[0].tolist(), found["done"].nonzero()[0].tolist()) == ([5], [2, 5, 9])
    going_on = ~found["terminated"]
    np.testing.assert_array_equal(found["next_obs"][going_on], OURS["next_obs"][kept][going_on])


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=9), st.integers(1, 5))
def test_lanes_share_out_whole_episodes(episodes, count):
    arrays = made_up_episodes([length for length, _ in episodes], [n for n, one in enumerate(episodes) if one[1]])
    dataset = Dataset(Source("data", lambda: iter([dict(arrays)])), PENDULUM)
    (piece,) = dataset.pieces()
    first, end = piece.lanes(count)
    assert [*first, dataset.count] == [0, *end] and set(end) <= {*piece.starts, dataset.count}
    assert np.diff(piece.lanes(dataset.lanes), axis=0).max() <= dataset.most_steps


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (THEIRS | {"observations": np.zeros((12, 4))}, r"observations has rows of shape \[4\], .* needs \[3\]"),
        (THEIRS | {"actions": np.full((12, 1), 2.5)}, r"actions in row 0, \[2.5\], is outside"),
        (THEIRS | {"rewards": np.zeros(11)}, "one row for each transition, but .*rewards has 11"),
        (OURS | {"reward": np.where(np.arange(12) == 7, np.inf, 0)}, "reward must hold only finite numbers, and row 7"),
        (OURS | {"obs": np.full((12, 3), 1e300)}, "obs holds 1e.300, which this task's float32 cannot"),
        (OURS | {"action": np.full(12, "left")}, "action must hold numbers"),
        ({name: THEIRS[name] for name in ("observations", "actions", "rewards", "terminals")}, "neither timeouts nor"),
        ({name: array[:0] for name, array in OURS.items()}, "holds no transitions"),
        ({"x": np.zeros(3)}, "none of the arrays"),
    ],
)
def test_data_that_does_not_fit_is_refused_by_name(arrays, words):
    np.savez("a.npz", **arrays)
    with pytest.raises(UsageError, match=f"dataset=a.npz: .*{words}"):
        opened("a.npz")


def test_a_file_that_is_cut_short_or_absent_is_refused():
    np.savez("a.npz", **OURS)
    Path("a.hdf5").write_bytes(Path("a.npz").read_bytes())
    Path("a.npz").write_bytes(Path("a.npz").read_bytes()[:500])
    for name in ("a.npz", "a.hdf5", "absent.npz"):
        with pytest.raises(UsageError, match="cannot be read"):
            opened(name)
    with pytest.raises(UsageError, match="minari download robot/walk-v0"):
        opened("minari:robot/walk-v0")


def test_reading_holds_one_piece_at_a_time(monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 20_000)
    monkeypatch.setattr(source, "PIECE_BYTES", 100_000)
    np.savez("a.npz", **made_up_episodes([200] * 1000))
    tracemalloc.start()
    try:
        assert opened("a.npz").count == 200_000
        assert tracemalloc.get_traced_memory()[1] < Path("a.npz").stat().st_size / 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["sac", *slow("groups", "pixels")])
def test_a_recording_is_the_same_in_minaris_format(cli, name):
    run([*VARIANTS[name], "total_steps=4", "run_dir=run"])
    for target in ("a.npz", "minari:test/own-v0"):
        assert cli("eval", "checkpoint=run", f"record={target}", "episodes=3", "sample=true", "trust=true")[::2] == (
            0,
            "",
        )
    env = make_engine(VARIANTS[name]).collector.env
    assert opened("a.npz", env).digest == opened("minari:test/own-v0", env).digest
    theirs = minari.load_dataset("test/own-v0")
    for place in ("minari:test/own-v0", *["run"] * (name == "sac")):
        assert source_for("dataset", place, True).guess_spaces(None)[1] == env.action_space
    assert (theirs.total_episodes, theirs.total_steps) == (3, len(np.load("a.npz")["reward"]))
    assert "already" in cli("eval", "checkpoint=run", "record=minari:test/own-v0")[2]
    assert "a name and a version" in cli("eval", "checkpoint=run", "record=minari:own")[2]


@pytest.mark.filterwarnings("ignore")
def test_a_data_set_that_minari_collected_fits_its_gymnasium_environment():
    import gymnasium

    collector = minari.DataCollector(gymnasium.make("Blackjack-v1"))
    first = collector.reset(seed=0)[0]
    collector.step(0)
    collector.create_dataset("cards-v0")
    env = make_env("gymnasium", id="Blackjack-v1")
    found = whole(opened("minari:cards-v0", env))
    assert found["obs"].tolist() == [gymnasium.spaces.flatten(collector.observation_space, first).tolist()]
    assert (found["terminated"].tolist(), found["action"].tolist()) == ([True], [[0]])


@given(st.lists(st.tuples(st.integers(1, 7), st.booleans()), min_size=2, max_size=8), st.integers(1, 3), st.booleans())
def test_a_replay_is_taken_apart_into_the_steps_that_filled_it(episodes, n_step, wraps):
    arrays = made_up_episodes([length for length, _ in episodes], [n for n, one in enumerate(episodes) if one[1]])
    arrays["done"] = arrays["terminated"] | arrays["truncated"]
    count = len(arrays["reward"])
    replay = UniformReplay(Layout(1, 3, 1), max(1, count // 2) if wraps else count, n_step)
    for row in range(count):
        fields = (torch.tensor(arrays[name][row : row + 1]) for name in Transitions._fields[:-1])
        replay.add(Transitions(*fields, torch.tensor([True])))
    rows = []
    for steps in replay.single_steps(1):
        rows = [arrays["reward"].tolist().index(reward) for reward in steps.reward.tolist()]
        for name in ("obs", "action", "next_obs", "terminated"):
            np.testing.assert_array_equal(getattr(steps, name), arrays[name][rows])
    lost = sum(length for length, terminates in episodes if terminates and length <= n_step > 1)
    assert wraps or len(rows) >= count - lost - (n_step > 1) * n_step


@pytest.mark.parametrize("job", [tiny(), tiny(*SECRET), VARIANTS["masks"]], ids=["flat", "groups", "masks"])
def test_a_runs_replay_is_a_dataset(job):
    job = [*job, "replay.n_step=1", "total_steps=60", "trainer.learning_starts=60"]
    run([*job, "run_dir=run"])
    online, offline = make_engine(job), make_engine([*job, "dataset=run"])
    for iteration in range(15):
        online.collect(iteration)
    rows = [engine.learner.replay.read(torch.arange(60), 0.9) for engine in (online, offline)]
    tables = [torch.cat([part.reshape(60, -1).float() for part in tree_leaves(one[:5])], 1) for one in rows]
    torch.testing.assert_close(*(torch.tensor(sorted(table.tolist())) for table in tables))
