"""`init_from`, `eval record=`, `replay.preload` and `resume=auto`."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, MultiDiscrete
from support import SECRET, VARIANTS, assert_same_run, custom, hosted, interrupt_at, last, make_engine, run, slow, tiny
from tasks import Match

from noeira_cli import UsageError, evaluate, load_policy
from noeira_cli.datasets.dataset import Dataset
from noeira_cli.datasets.source import Source
from noeira_cli.training.learners.filling import fill

NORMALISED = ["network.normalize_obs=true", "total_steps=80"]


def test_init_from_takes_weights_and_normalisers_and_nothing_else():
    run(tiny(*NORMALISED, "run_dir=first"))
    changed = ["seed=5", "env.num_envs=2", "agent.batch_size=8", "env.max_episode_steps=9", "total_steps=2"]
    run(tiny(*NORMALISED, *changed, "init_from=first", "run_dir=second"))
    before, after = (last(folder)["state"] for folder in ("first", "second"))
    for name in (name for name in after if name.startswith("learner.agent.")):
        if "adam" in name:
            assert not after[name].any()
        elif "normaliser" not in name:
            assert torch.equal(before[name], after[name]), name
    assert after["learner.agent.normaliser.count"] == before["learner.agent.normaliser.count"] + 2
    assert (after["learner.step"], after["learner.replay.added"]) == (2, 2)
    assert json.loads(Path("second/provenance.json").read_text())["init_from"]["steps"] == 80


def test_the_loaded_policy_acts_from_the_first_step_and_a_resume_needs_no_source():
    run(tiny("total_steps=44", "run_dir=first"))
    saved = last("first")
    saved["state"]["learner.agent.actor.body.biases.2"][:] = torch.tensor([9.0, -9])
    torch.save(saved, "full.pt")
    job = tiny("init_from=full.pt", "run_dir=run", "total_steps=20")
    run(job)
    actions = np.fromfile("run/checkpoints/replay-20.bin", np.float32)[:-1].reshape(20, -1)[:, 3]
    assert actions.min() > 0.99
    Path("full.pt").unlink()
    assert run(["resume=run", "total_steps=60"])["status"] == "done"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("network.hidden=[16,8]", r"actor\.body\.weights\.1 is \[16, 16\] there and \[16, 8\] here"),
        ("env=reacher", r"weights\.0 is \[3, 16\] there and \[10, 16\] here"),
        ("network.normalize_obs=true", r"normaliser\.\w+ is absent there"),
        ("network.activation=tanh", "network.activation is relu there and tanh here"),
        ("init_from=nowhere", "There is no checkpoint at"),
    ],
)
def test_what_does_not_fit_is_named_before_any_file_is_written(change, words):
    run(tiny("total_steps=4", "run_dir=first"))
    with pytest.raises(UsageError, match=words):
        run(tiny("init_from=first", "run_dir=second", change))
    assert not Path("second").exists()


def matching(actions, observations=None):
    task = Match(4) if observations is None else Named(4)
    task.action_space, task.observation_space = actions, observations or task.observation_space
    return task


class Named(Match):
    def observe(self):
        return {"a": self.x, "b": -self.x}


UNIT = Box(-1, 1, (1,))


@pytest.mark.parametrize(
    ("agent", "first", "second", "words"),
    [
        ("sac", [UNIT], [Box(-5, 5, (1,))], "from -1 to 1 there, and from -5 to 5 here"),
        ("ppo", [UNIT], [Box(0, 2, (1,))], "from -1 to 1 there, and from 0 to 2 here"),
        ("sac", [UNIT], [Box(-np.inf, np.inf, (1,))], None),
        ("dqn", [MultiDiscrete([2, 3])], [MultiDiscrete([3, 2])], "from 0 to 1 there, and from 0 to 2 here"),
        ("sac", [UNIT, Dict([("a", UNIT), ("b", UNIT)])], [UNIT, Dict([("b", UNIT), ("a", UNIT)])], "as a, b"),
    ],
)
def test_weights_that_would_mean_something_else_are_refused(agent, first, second, words):
    run(tiny("total_steps=4", "run_dir=first", agent=agent), env=matching(*first))
    with pytest.raises(UsageError, match=words) if words else contextlib.nullcontext():
        run(tiny("total_steps=4", "init_from=first", "run_dir=second", agent=agent), env=matching(*second))
    assert Path("second").exists() == (words is None)


def test_another_action_scale_is_refused():
    run(tiny("env=joystick", "total_steps=4", "run_dir=first"))
    with pytest.raises(UsageError, match=r"other action bounds.*env\.action_scale"):
        run(tiny("env=joystick", "env.action_scale=0.3", "init_from=first"))


def test_dqn_goes_on_exploring_as_it_did_unless_it_is_given_a_schedule():
    """The default ε falls by 0.96 in 10,000 steps. Each row holds that of one step."""

    def epsilon(*arguments):
        job = tiny("total_steps=44", "trainer.log_every=4", "trainer.eval_every=0", *arguments, agent="dqn")
        return run(job)["rows"][-1]["epsilon"]

    assert epsilon("run_dir=first") == pytest.approx(1 - 0.96 * 44 / 10_000)
    old = last("first")
    del old["state"]["learner.agent.epsilon.steps_explored"]  # as the first release wrote it
    torch.save(old | {"progress": old["progress"] | {"steps": 5_000}}, "old.pt")
    assert epsilon("init_from=old.pt", "run_dir=second") == pytest.approx(1 - 0.96 * 5_044 / 10_000)
    assert epsilon("init_from=second") == pytest.approx(1 - 0.96 * 5_088 / 10_000)
    assert run(["resume=second", "total_steps=48"])["rows"][-1]["epsilon"] == pytest.approx(1 - 0.96 * 5_048 / 10_000)
    assert epsilon("init_from=second", "agent.epsilon=[[0,0.5],[100,0]]") == pytest.approx(0.5 - 0.005 * 44)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tag", "flashsac", "tdmpc2", "pufferlib", "pixels", "groups", "dqn"])
def test_every_kind_of_agent_starts_from_a_run_and_samples(cli, name):
    first = run([*VARIANTS[name], "run_dir=first", "total_steps=80"])
    run([*VARIANTS[name], "init_from=first", "run_dir=second", "total_steps=4", "seed=1"])
    if name != "flashsac":
        assert evaluate("second", 2, trust=True, seed=0)["mean_return"] == pytest.approx(
            first["eval_return"], rel=0.1, abs=0.1
        )
    status, out, err = cli("eval", "checkpoint=first", "sample=true", "episodes=2", "json=true", "trust=true")
    assert status == 0, err
    assert json.loads(out)["actions"] == "sampled"


def record(cli, job, *more):
    run([*job, "total_steps=44", "run_dir=teacher"])
    status, out, err = cli("eval", "checkpoint=teacher", "record=demo.npz", "json=true", "trust=true", *more)
    assert status == 0, err
    return dict(np.load("demo.npz")), json.loads(out)


def test_a_recording_holds_the_scored_episodes_and_sampling_explores(cli):
    arrays, scores = record(cli, tiny(), "episodes=70")
    assert arrays["reward"].reshape(70, 13).sum(1).tolist()[:3] == pytest.approx(
        [scores["returns"][i] for i in (0, 64, 1)], rel=1e-5
    )
    assert arrays["truncated"].nonzero()[0].tolist() == list(range(12, 910, 13))
    np.testing.assert_array_equal(arrays["obs"][1:13], arrays["next_obs"][:12])
    greedy = load_policy("teacher")
    np.testing.assert_allclose(arrays["action"], greedy(torch.tensor(arrays["obs"])), atol=1e-5)
    cli("eval", "checkpoint=teacher", "record=demo.npz", "sample=true")
    sampled = np.load("demo.npz")
    assert np.abs(sampled["action"] - greedy(torch.tensor(sampled["obs"])).numpy()).mean() > 0.3


def test_a_step_that_diverged_is_not_recorded(cli):
    job = tiny(*custom("Fragile"), "env.max_episode_steps=10", "env.broken=1", "trainer.eval_episodes=4")
    arrays, _ = record(cli, job, "episodes=4")
    assert arrays["truncated"].nonzero()[0].tolist() == [2, 12, 22, 32]


def test_preloaded_rows_are_the_files_n_step_transitions(cli):
    arrays, _ = record(cli, tiny(), "episodes=6", "sample=true")
    for name in arrays:  # a gap in the first episode, which no return may cross
        arrays[name] = np.delete(arrays[name], 5, 0)
    np.savez("demo.npz", **arrays)
    engine = make_engine(tiny("replay=n_step", "replay.n_step=3"))
    fill(engine.learner.own, Dataset(Source.of("replay.preload", "demo.npz"), engine.collector.env), engine.learner)
    assert (engine.learner.replay.added, engine.learner.step) == (77, 0)
    batch, ends = engine.learner.replay.read(torch.arange(77), 0.5), [4, *arrays["truncated"].nonzero()[0]]
    for row in range(77):
        (at,) = (batch.obs.numpy() == arrays["obs"][row]).all(1).nonzero()[0]
        steps = min(3, min(end for end in ends if end >= row) - row + 1)
        assert batch.reward[at] == pytest.approx(
            sum(0.5**n * arrays["reward"][row + n] for n in range(steps)), rel=1e-5
        )
        assert (batch.discount[at], batch.action[at]) == (0.5**steps, pytest.approx(arrays["action"][row] / 2))
        np.testing.assert_array_equal(batch.next_obs[at], arrays["next_obs"][row + steps - 1])


JOBS = {"sac": tiny(), "groups": tiny(*SECRET)} | {
    name: VARIANTS[name] for name in ("masks", "pixels", "her", "tdmpc2")
}


@pytest.mark.parametrize("name", ["sac", *slow("groups", "masks", "pixels", "her", "tdmpc2")])
def test_a_preloaded_run_resumes_exactly_without_its_file(cli, name):
    arrays, _ = record(cli, JOBS[name], "episodes=3")
    job = [*JOBS[name], "replay.preload=demo.npz", "total_steps=80"]
    run([*job, "run_dir=whole"])
    run([*job, "run_dir=parts"], should_stop=interrupt_at(40))
    Path("demo.npz").unlink()
    run(["resume=parts", "trust=true"])
    assert_same_run("whole", "parts")
    if name in ("sac", "groups"):
        assert last("whole")["state"]["learner.replay.added"] == 80 + len(arrays["reward"])


GOOD = {"obs": np.zeros((5, 3)), "next_obs": np.zeros((5, 3)), "action": np.zeros((5, 1))}
GOOD |= {name: np.zeros(5) for name in ("reward", "terminated", "truncated")}


@pytest.mark.parametrize(
    ("arrays", "setting", "words"),
    [
        (GOOD | {"obs": np.zeros((5, 4))}, "seed=0", r"obs has rows of shape \[4\], and this task needs \[3\]"),
        (GOOD | {"action": np.full((5, 1), 2.5)}, "seed=0", r"row 0, \[2.5\], is outside"),
        (GOOD | {"reward": np.full(5, np.nan)}, "seed=0", "reward must hold only finite"),
        (GOOD | {"reward": np.full(5, None)}, "seed=0", "cannot be read"),
        ({"observations": np.zeros(5)}, "seed=0", "no array named obs|only observations"),
        ({name: np.repeat(array, 40, 0) for name, array in GOOD.items()}, "seed=0", "Raise replay.capacity"),
        (GOOD, "replay.preload=absent.npz", "cannot be read"),
    ],
)
def test_demonstrations_are_checked(arrays, setting, words):
    np.savez("demo.npz", **arrays)
    with pytest.raises(UsageError, match=words):
        run(tiny("replay.preload=demo.npz", setting, "run_dir=run"))
    assert not Path("run").exists()


def test_ppo_has_no_replay_to_preload():
    with pytest.raises(UsageError, match="learns from a replay"):
        run(tiny("replay.preload=demo.npz", agent="ppo"))


def test_one_command_starts_continues_and_finds_the_run_done(cli):
    job = tiny(*custom("Match"), "resume=auto", "run_dir=run")
    assert run(job, should_stop=interrupt_at(80))["status"] == "stopped"
    assert "seed=1 cannot apply" in cli("train", *job, "seed=1")[2]
    assert "Resumed from" in cli("train", *job)[1]
    run(tiny(*custom("Match"), "run_dir=whole"))
    assert_same_run("whole", "run")
    files = {file: file.read_bytes() for file in Path("run").rglob("*.*")}
    assert cli("train", *job)[:2] == (0, "run is already done, at step 240. To go on, raise total_steps.\n")
    assert files == {file: file.read_bytes() for file in Path("run").rglob("*.*")}
    assert run([*job, "total_steps=244"])["steps"] == 244
    assert "needs run_dir" in cli("train", "resume=auto")[2]
    assert "cannot hold ${now" in cli("train", "resume=auto", "run_dir=a-${now:%S}")[2]


@pytest.mark.slow
def test_it_keeps_the_network_that_the_run_chose_for_its_images():
    job = tiny(*hosted("Screen"), "agent=dqn", "resume=auto", "run_dir=run", "total_steps=44")
    run(job)
    assert last("run")["config"]["network"]["name"] == "cnn"
    assert run([*job, "total_steps=48"])["steps"] == 48
