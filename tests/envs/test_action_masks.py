"""Action masks, from each source, in training, evaluation and export."""

import hosted_envs
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import MultiDiscrete
from support import custom, hosted, last, make_collector, run, tiny
from torch.nn.functional import smooth_l1_loss

from noeira_cli import UsageError, evaluate, load_policy, make_env
from noeira_cli.export.run_bin import BinPolicy
from noeira_cli.replay.uniform import Batch

RATES = {"ppo": "agent.learning_rate=0.01", "dqn": "agent.critic_lr=0.01"}


@pytest.mark.parametrize("agent", RATES)
@pytest.mark.parametrize("source", ["method", "obs", "info"])
def test_a_masked_task_never_gets_an_illegal_action_and_is_solved(source, agent):
    job = tiny(*hosted("Locks"), f"env.kwargs.source={source}", RATES[agent], "agent.gamma=0.1", agent=agent)
    assert run([*job, "total_steps=600", "trainer.eval_every=0", "run_dir=run"])["eval_return"] == 13
    env, policy = hosted_envs.Locks(source), load_policy("run")
    obs, _ = env.reset(seed=0)
    for _ in range(10):
        obs, reward, *_ = env.step(policy(obs) if source == "obs" else policy(obs, env.open))
        assert reward == 1
    if source != "obs":
        with pytest.raises(UsageError, match="trained with action masks"):
            policy(obs)


def test_random_actions_are_uniform_over_the_legal_ones():
    env = make_env("custom", 4_000, task=custom("Doors")[1].partition("=")[2])
    env.reset(seed=0)
    env.task.open[:] = torch.tensor([1, 0, 1, 1, 0, 1])
    doors, levers = env.random_action().T
    assert levers.unique().tolist() == [1]
    assert (doors.bincount() / 4_000).tolist() == pytest.approx([0, 1 / 3, 0, 1 / 3, 1 / 3], abs=0.03)


@pytest.mark.parametrize("double", [False, True])
def test_dqns_target_takes_the_best_legal_combination(double):
    agent = make_collector(tiny(*custom("Doors"), f"agent.double={double}", agent="dqn")).learner.agent
    legal = torch.tensor([[0.0, 1, 0, 1, 1, 0], [1, 0, 0, 0, 1, 1]])
    obs = torch.cat([legal, torch.ones(2, 1)], dim=1)
    q = agent.policy.values(obs).detach().view(2, 4, 2)
    best = torch.stack([q[0, [1, 3], 0].max(), q[1, 0].max()])
    assert not torch.equal(best, q.amax((1, 2)))
    batch = Batch(obs, torch.zeros(2, 2), torch.zeros(2), obs, torch.ones(2))
    torch.testing.assert_close(agent.update(batch, torch.tensor(0))["critic_loss"], smooth_l1_loss(q[:, 0, 0], best))


def test_ppos_probabilities_are_those_of_the_legal_choices_alone():
    policy = make_collector(tiny(*custom("Doors"), agent="ppo")).learner.agent.policy
    obs = torch.tensor([[0.0, 1, 0, 1, 1, 0, 0.5]])
    logits = 100 * policy.network.actor(obs)
    policy.network.actor.register_forward_hook(lambda *arguments: 100 * arguments[2])
    log_prob, entropy = policy.distribution.score(policy.actor(obs, obs), torch.tensor([[3, 0]]))
    expected = torch.distributions.Categorical(logits=logits[:, [1, 3]])
    torch.testing.assert_close((log_prob, entropy), (expected.log_prob(torch.tensor([1])), expected.entropy()))


def test_the_replay_holds_the_mask_of_the_last_observation_and_not_of_the_next_episode():
    collector = make_collector(tiny(*hosted("Locks"), "env.kwargs.source=obs", "env.max_episode_steps=1", agent="dqn"))
    for _ in range(5):
        collector.collect(randomly=True)
    batch = collector.learner.replay.read(torch.arange(20), 1.0)
    start = 4 + collector.learner.inputs.mask_start
    for obs in (batch.obs, batch.next_obs):
        assert torch.equal(obs[:, :4], obs[:, start : start + 4])


@pytest.mark.parametrize(("agent", "kind"), [("ppo", "bin"), ("dqn", "bin"), ("dqn", "onnx"), ("ppo", "torch")])
def test_an_export_keeps_to_the_mask(cli, agent, kind):
    run(tiny(*custom("Doors"), "total_steps=48", "run_dir=run", agent=agent))
    assert "obs, action_mask -> action" in cli("export", "checkpoint=run", f"format={kind}")[1]
    obs, mask = np.zeros((4, 1), np.float32), np.hstack([np.eye(4), np.eye(2).repeat(2, 0)], dtype=np.float32)
    if kind == "onnx":
        (action,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": obs, "action_mask": mask})
    elif kind == "torch":
        action = torch.export.load("policy.pt2").module()(torch.tensor(obs), torch.tensor(mask))
    else:
        action = BinPolicy("policy.bin")(obs, action_mask=mask)
    assert action.tolist() == [[1, 0], [2, 0], [3, 1], [4, 1]]


def test_an_export_reads_a_mask_that_is_part_of_the_observation(cli):
    run(tiny(*hosted("Locks"), "env.kwargs.source=obs", "total_steps=48", "run_dir=run", agent="ppo"))
    assert "obs -> action" in cli("export", "checkpoint=run", "format=bin")[1]
    policy = BinPolicy("policy.bin")
    start = next(part["start"] for part in policy.layout["observation_layout"] if part["name"] == "obs.action_mask")
    assert policy(np.insert(np.eye(4), 0 if start else 4, 0, axis=1)).tolist() == [0, 1, 2, 3]


def test_a_run_that_was_begun_without_masks_goes_on_and_is_scored_without_them():
    run(tiny(*custom("Doors"), "trainer.action_masks=false", "total_steps=80", "run_dir=run", agent="dqn"))
    saved = last("run")
    del saved["config"]["trainer"]["action_masks"]  # as a release with no masks wrote it
    torch.save(saved, "run/checkpoints/last.pt")
    result = run(["resume=run", "trust=true", "total_steps=120"])
    assert result["rows"][-1]["mean_reward"] < 0
    assert evaluate("run", 2, trust=True, seed=0)["mean_return"] == result["eval_return"]


@pytest.mark.parametrize("agent", RATES)
def test_a_dimension_with_no_legal_choice_takes_its_first_and_the_others_keep_to_their_masks(cli, agent):
    taken = set()

    class Half(hosted_envs.Walk):
        action_space = MultiDiscrete([2, 4, 3])

        def action_masks(self):
            return np.array([0, 0, 0, 1, 0, 1, 0, 0, 1], bool)

        def step(self, action):
            taken.add(tuple(action.tolist()))
            return super().step(action)

    run(tiny("env=gymnasium", "total_steps=80", "run_dir=run", agent=agent), env=Half)
    assert taken == {(0, 1, 2), (0, 3, 2)}
    assert cli("export", "checkpoint=run", "format=bin")[0] == 0
    masks = np.array([[0, 0, 0, 0, 1, 0, 0, 1, 0], [0, 1, 0, 0, 0, 0, 0, 0, 1]])
    assert BinPolicy("policy.bin")(np.zeros((2, 1)), action_mask=masks).tolist() == [[0, 2, 1], [1, 0, 2]]
