"""Observations in named groups, from the task to the export, and a critic that sees more than its actor."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from support import LSTM, SECRET, TASKS, assert_same, custom, make_engine, play, resumed_equals_whole, run, tiny
from tasks import Crowd, Secret

from noeira_cli import ObservationGroups, UsageError, evaluate, load_policy, make_env
from noeira_cli.export.run_bin import BinPolicy
from noeira_cli.kernels.trace import trace
from noeira_cli.spaces.parts import from_plain, observation_size, to_plain

ACTORS = {"cue": (torch.float32, (1,)), "picture": (torch.uint8, (2, 2)), "flag": (torch.bool, (1,))}
LEARN = {
    "sac": "total_steps=2400 trainer.learning_starts=320 trainer.updates_per_step=16 agent.batch_size=64"
    " agent.actor_lr=3e-3 agent.critic_lr=5e-3 agent.initial_alpha=0.02 trainer.log_every=320",
    "ppo": "total_steps=12000 env.num_envs=64 agent.bptt_horizon=4 agent.learning_rate=1e-2 agent.update_epochs=2"
    " trainer.log_every=2000",
}


def secret_env(count):
    return make_env("custom", count, task=f"{TASKS}:Secret")


def test_each_group_keeps_its_shape_and_dtype_in_the_env_and_the_replay():
    env = secret_env(5)
    obs, step = env.reset(seed=0), env.step(env.random_action())
    engine = make_engine(tiny(*SECRET))
    play(engine, 3)
    batch = engine.learner.replay.sample(5, 0.9, engine.learner.step)[0]
    for groups in (obs, step.obs, step.final_obs, batch.obs, batch.next_obs):
        found = {name: (part.dtype, part.shape[1:]) for name, part in groups.items()}
        assert list(found.items()) == [*ACTORS.items(), ("bonus", (torch.float32, ()))]
    assert torch.equal(step.final_obs["cue"], -obs["cue"])
    assert torch.equal(step.final_obs["bonus"], obs["bonus"])
    assert not torch.equal(step.obs["bonus"], obs["bonus"])
    transition_bytes = 4 * 3 + 2 * (4 + 4 + 1 + 4)  # action, reward and discount, then two observations
    assert sum(part.nbytes for part in engine.learner.replay_tensors()) == 12 * transition_bytes


def test_a_group_that_is_not_finite_is_a_divergence():
    env = secret_env(3)
    before = env.reset(seed=0)
    env.task.x[1] = torch.inf
    step = env.step(env.random_action())
    assert step.diverged.tolist() == [False, True, False]
    assert step.final_obs["cue"][1] == before["cue"][1]


@pytest.mark.parametrize("agent", LEARN)
@pytest.mark.slow
def test_the_critic_learns_from_a_group_that_the_actor_never_sees(agent):
    job = [*custom("Secret"), f"agent={agent}", *LEARN[agent].split(), "network.hidden=[32,32]", "device=cpu"]
    told, blind = (
        run([*job, f"env.hidden={hidden}", f"run_dir=hidden {hidden}"])["rows"][-1] for hidden in (False, True)
    )
    if agent == "sac":  # the bonus has a variance of 3
        assert told["critic_loss"] < 0.1 and blind["critic_loss"] > 2.5
    else:
        assert told["explained_variance"] > 0.9 and blind["explained_variance"] < 0.1
    policy, obs = load_policy("hidden False"), secret_env(200).reset(seed=1)
    assert (policy(obs) - 3 - obs["cue"]).abs().mean() < 0.2
    assert torch.equal(policy(obs), policy({name: obs[name] for name in ACTORS}))


@pytest.mark.parametrize(
    ("agent", "more"),
    [
        *((agent, "") for agent in ("sac", "td3", "crossq", "flashsac", "ppo")),
        ("ppo", "agent.shared_encoder=true"),
        ("ppo", LSTM),
    ],
)
def test_no_action_depends_on_a_critic_only_group_and_the_export_takes_only_the_actors(cli, agent, more):
    job = tiny(*SECRET, "network.normalize_obs=true", *more.split(), agent=agent)
    engines = [make_engine([*job, f"env.hidden={hidden}", "trainer.learning_starts=0"]) for hidden in (False, True)]
    for iteration in range(3):
        for engine in engines:
            engine.collect(iteration)
        assert torch.equal(engines[0].collector.command, engines[1].collector.command)
    if agent == "ppo":
        assert not torch.equal(engines[0].learner.value, engines[1].learner.value)

    result = run([*job, "total_steps=80", "run_dir=run"])
    assert evaluate("run", episodes=2, trust=True, seed=0)["mean_return"] == result["eval_return"]
    assert cli("export", "checkpoint=run", "format=bin")[0] == 0
    about, obs = json.loads(Path("policy.json").read_text()), secret_env(9).reset(seed=0)
    layout = [(entry["name"], entry["start"]) for entry in about["observation_layout"]]
    assert layout == [("obs.cue", 0), ("obs.picture", 1), ("obs.flag", 5)]
    flat = np.hstack([obs[name].reshape(9, -1).numpy() for name in ACTORS]).astype(np.float32)
    exported, expected = BinPolicy("policy.bin")(flat), load_policy("run")(obs)
    np.testing.assert_allclose(exported[0] if more == LSTM else exported, expected, atol=1e-5)
    if agent in ("sac", "ppo") and not more:
        assert cli("export", "checkpoint=run", "format=onnx")[0] == 0
        session = onnxruntime.InferenceSession("policy.onnx")
        assert session.get_inputs()[0].shape[1] == 6
        np.testing.assert_allclose(session.run(None, {"obs": flat})[0], expected, atol=1e-5)


@pytest.mark.parametrize(("agent", "more"), [("ppo", LSTM), ("tdmpc2", ""), ("td3", "replay=prioritised")])
def test_groups_are_traced_and_resumed_exactly_with_every_kind_of_replay(agent, more):
    job = tiny(*SECRET, *more.split(), "trainer.updates_per_step=1", agent=agent)
    assert_same(play(make_engine(job, way=trace), 16), play(make_engine(job), 16))
    resumed_equals_whole(job)


def test_an_agent_with_no_separate_critic_is_not_given_critic_only_groups_and_says_so(cli):
    status, _, err = cli("train", *tiny(*SECRET, "total_steps=44", agent="tdmpc2"))
    assert status == 0, err
    assert "agent=tdmpc2 has no critic apart from its actor, so it is not given bonus" in err
    assert make_engine(tiny(*SECRET, agent="tdmpc2")).learner.agent.problem.observation_size == 6


def test_each_of_many_agents_may_have_a_critic_only_group():
    class Informed(Crowd):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.observation_space = ObservationGroups({"all": Box(0, 2, (3,)), "id": Box(0, 2, (1,))}, ["all"])

        def observe(self):
            return {"id": self.ids, "all": self.ids.mT.expand(-1, 3, 3)}

    result = run(tiny("agent.learning_rate=0.03", "run_dir=run", agent="ppo"), env=Informed(4))
    assert result["eval_return"] == 1
    assert load_policy("run")["shared"].observation_size == 1


def test_the_space_survives_a_checkpoint():
    space = Secret(1).observation_space
    assert from_plain(to_plain(space)) == space
    assert space != ObservationGroups(dict(space))


@pytest.mark.parametrize(
    ("groups", "critic_only", "words"),
    [
        ({"truth": Box(0, 1), "a": Box(0, 1)}, ["trut"], "Did you mean truth"),
        ({"truth": Box(0, 1)}, ["truth"], "actor would see nothing"),
        ({"a": Discrete(2)}, [], "must be a Box"),
        ({"a.b": Box(0, 1)}, [], "letters, digits"),
    ],
)
def test_bad_groups_are_refused(groups, critic_only, words):
    with pytest.raises(UsageError, match=words):
        ObservationGroups(groups, critic_only)


def test_groups_inside_a_dict_are_refused_since_the_actor_would_see_them():
    with pytest.raises(UsageError, match="whole observation space"):
        observation_size(Dict({"inner": Secret(1).observation_space}))


def test_floats_for_a_group_of_bytes_are_refused_rather_than_rounded():
    class Dim(Secret):
        def observe(self):
            return super().observe() | {"picture": self.x[..., None].expand(-1, 2, 2)}

    with pytest.raises(UsageError, match=r"picture.*float32, not uint8"):
        run(tiny(), env=Dim(4))


@pytest.mark.parametrize(
    ("order", "critic_only"), [("bonus cue picture flag", "flag"), ("bonus picture cue flag", "bonus")]
)
def test_a_resume_refuses_groups_that_would_reach_the_networks_in_other_columns(order, critic_only):
    run(tiny("total_steps=40", "run_dir=run"), env=Secret(4))
    task = Secret(4)
    task.observation_space = ObservationGroups(
        {name: task.observation_space[name] for name in order.split()}, [critic_only]
    )
    with pytest.raises(UsageError, match="another order or dtype, or other critic-only"):
        run(["resume=run", "total_steps=80"], env=task)


def test_a_subclass_whose_own_actor_would_see_everything_is_refused_before_training(cli):
    status, _, err = cli("train", *tiny(*SECRET, f"agent._target_={TASKS}:OwnActor"))
    assert status == 2, err
    assert "problem.actor_network" in err
