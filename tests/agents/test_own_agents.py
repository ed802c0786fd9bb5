import re
from pathlib import Path

import pytest
import torch
from support import ROOT, last, make_engine, resumed_equals_whole, run, slow, tiny

from noeira_cli import Batch, UsageError, load_agent, load_config, train

TQC = f"agent._target_={ROOT / 'examples/tqc.py'}:TQC"
HEAD = """import torch
from noeira_cli import SAC
class Mine(SAC):
    def __init__(self, problem, networks, **settings):
        super().__init__(problem, networks, **settings)
        {setup}
    def {method}(self, obs, alpha, step):
        {line}
        return super().{method}(obs, alpha, step) | {{{extra}}}
"""


def variant(setup="pass", line="pass", extra="", method="update_actor"):
    Path("mine.py").write_text(HEAD.format(setup=setup, line=line, extra=extra, method=method))
    return "agent._target_=mine.py:Mine"


@pytest.mark.parametrize(
    ("method", "compiled"), [("update_actor", False), pytest.param("update_actor", True, marks=pytest.mark.slow)]
)
def test_every_metric_is_logged_across_a_resume_and_the_run_has_the_agents_name(method, compiled):
    own = variant(extra="'three': obs.new_full((5,), 3), 'step_now': step, 'never': alpha * torch.nan", method=method)
    row = resumed_equals_whole(tiny(own, f"trainer.compile={compiled}", "trainer.checkpoint_every=60"))["rows"][2]
    assert (row["three"], row["step_now"], "never" in row) == (3, 102, False)
    assert last("whole")["config"]["agent"]["name"] == "mine"


def test_a_name_of_the_users_is_kept_and_an_older_run_resumes_under_its_own():
    assert load_config([TQC, "agent.name=big"]).agent.name == "big"
    config = load_config(tiny("total_steps=44"))
    config.agent._target_ = TQC.partition("=")[2]
    folder = train(config)["run_dir"]
    assert "pendulum-tqc-" in folder
    saved = last(folder)
    saved["config"]["agent"]["name"] = "sac"
    torch.save(saved, "old.pt")
    assert last(run(["resume=old.pt", "trust=true", "total_steps=48"])["run_dir"])["config"]["agent"]["name"] == "sac"


def test_kwargs_keep_the_parents_checks():
    with pytest.raises(UsageError, match=r"agent.gamma must be a number at least 0 and at most 1, not 7"):
        load_config([TQC, "agent.gamma=7"])
    assert isinstance(load_config([TQC, "agent.batch_size=1e2"]).agent.batch_size, int)
    with pytest.raises(UsageError, match=r"no setting agent.gama.*agent.gamma"):
        run(tiny(TQC, "agent.gama=0.5"))
    with pytest.raises(UsageError, match="metric named time"):
        run(tiny(variant(extra="'time': alpha")))


def test_the_examples_loss_is_the_papers():
    agent = make_engine(tiny(TQC, "agent.quantiles=3", "agent.dropped=1")).learner.agent
    batch = Batch(
        *(torch.randn(2, size).squeeze(1) if size == 1 else torch.randn(2, size) for size in (3, 1, 1, 3)),
        torch.tensor([0.9, 0]),
    )
    batch = batch._replace(action=batch.action[:, None].tanh(), reward=3 * batch.reward)
    torch.manual_seed(0)
    action, log_prob = agent.actor.sample(batch.next_obs)
    after, now = (
        agent.targets(torch.cat([batch.next_obs, action], 1)),
        agent.critics(torch.cat([batch.obs, batch.action], 1)),
    )
    terms = []
    for row in range(2):
        for atom in sorted(after[:, row].flatten().tolist())[:4]:
            wanted = float(batch.reward[row] + batch.discount[row] * (atom - 0.2 * log_prob[row].detach()))
            for index, predicted in enumerate(now[:, row].flatten().tolist()):
                u, level = wanted - predicted, (2 * (index % 3) + 1) / 6
                terms.append(abs(level - (u < 0)) * (u * u / 2 if abs(u) < 1 else abs(u) - 0.5))
    torch.manual_seed(0)
    loss = agent.update_critics(batch, torch.tensor(0.2), torch.tensor(0))["critic_loss"]
    assert loss.item() == pytest.approx(sum(terms) / len(terms), rel=1e-5)


@pytest.mark.parametrize("job", [TQC, *slow("agent=ppo", "agent=dqn", "agent=flashsac network=flashsac_small")])
def test_check_agent_passes_sound_agents(cli, job):
    status, out, err = cli("check-agent", *job.split(), "network.hidden=[8]")
    assert status == 0, out + err


@pytest.mark.slow
def test_the_guides_agent_passes_the_checks_and_trains(cli):
    Path("plain.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "docs/own-agents.md").read_text(), re.S)[1])
    assert cli("check-agent", "agent=td3", "agent._target_=plain.py:Plain")[0] == 0
    assert run(tiny("agent._target_=plain.py:Plain", agent="td3"))["rows"][-1]["critic_loss"] > 0


@pytest.mark.parametrize(
    ("setup", "line", "found", "absent"),
    [
        ("pass", "alpha = alpha * float(obs.mean() > -9)", ["mine.py:8: a host read"], ["resume"]),
        ("self.calls = 0", "self.calls += 1; alpha = alpha * self.calls", ["agent.calls", "After a resume"], []),
        pytest.param(
            "self.register_buffer('n', torch.ones(()), False)",
            "alpha = alpha * self.n.add_(1)",
            ["After a resume"],
            ["Traced"],
            marks=pytest.mark.slow,
        ),
        ("self.calls = 0", "self.calls += 1", ["keeps a kernel eager: agent.calls"], ["Traced"]),
        pytest.param(
            "self.register_buffer('n', torch.ones(()))",
            "self.n.data = self.n + 1",
            ["assigns to agent.n.data"],
            ["resume"],
            marks=pytest.mark.slow,
        ),
        ("pass", "obs @ obs", ["mine.py:8: it failed"], []),
    ],
)
def test_check_agent_names_each_kind_of_fault(cli, setup, line, found, absent):
    status, out, _ = cli("check-agent", variant(setup, line), "network.hidden=[8]")
    assert status == 2
    assert [words in out for words in (*found, *absent)] == [True] * len(found) + [False] * len(absent), out


def test_a_variant_trains_the_lstm_before_its_critics_or_is_told_how():
    job = tiny(TQC, "agent.use_rnn=true", "agent.rnn_size=4", "agent.bptt_horizon=2", "agent.burn_in=1")
    run([*job, "total_steps=60", "run_dir=run"])
    first, trained = make_engine(job).learner.agent, load_agent("run", trust=True)
    assert not any(map(torch.equal, first.recurrence.parameters(), trained.recurrence.parameters()))
    with pytest.raises(UsageError, match="critic_parts"):
        first.critic_adam.minimise(first.critics(torch.ones(1, first.critic_inputs)).sum(), first.critics, 0.1)
