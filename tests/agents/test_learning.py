"""Each off-policy actor-critic learns a task that takes a few seconds."""

import pytest
import torch
from support import custom, run

from noeira_cli import load_policy

JOB = "total_steps=1600 trainer.learning_starts=320 trainer.updates_per_step=16 trainer.log_every=320 device=cpu"
JOB += " network.hidden=[32,32] agent.batch_size=64 run_dir=run"
RATES = "agent.actor_lr=3e-3 agent.critic_lr=3e-3"
OWN = {
    "sac": f"{RATES} agent.initial_alpha=0.02",
    "td3": f"{RATES} agent.exploration_noise=0.3 agent.tau=0.05",
    "redq": f"{RATES} agent.initial_alpha=0.02 agent.actor_delay=2 agent.tau=0.05",
    "crossq": f"{RATES} agent.initial_alpha=0.02 network.actor_hidden=[32,32] agent.renorm_warm_up=300",
    "flashsac": "agent.lr=3e-3 network.hidden=[32] network.actor_hidden=[32] network.widening=1 agent.tau=0.05",
}


def test_sac_learns_a_tiny_task_in_the_tasks_own_units():
    result = run([*custom("Match"), *JOB.split(), *OWN["sac"].split()])
    assert result["rows"][0]["episode_return"] < -0.9
    assert result["eval_return"] > -0.15
    obs = torch.tensor([[-0.7], [0.0], [0.7]])
    torch.testing.assert_close(load_policy("run")(obs), 3 + obs, atol=0.25, rtol=0)


@pytest.mark.parametrize("agent", ["td3", "redq", "crossq", "flashsac"])
@pytest.mark.slow
def test_it_learns_an_action_that_only_pays_at_the_next_step(agent):
    """Only bootstrapping can credit it."""
    result = run([*custom("Delayed"), f"agent={agent}", *JOB.split(), *OWN[agent].split(), "total_steps=2400"])
    assert result["rows"][0]["episode_return"] < -0.9
    assert result["eval_return"] > -0.25
