"""A key that the user sets and nothing reads is refused."""

from pathlib import Path

import pytest
import torch
from support import ROOT, custom, last, run, tiny

from noeira_cli import UsageError, evaluate, load_config, train
from noeira_cli.config.arguments import keys_read

CLASSES = """
from tasks import Match
from torch import nn
from noeira_cli.agents.td3 import TD3
from noeira_cli.replay.uniform import UniformReplay
from noeira_cli.report.logger import Logger

class Swallows(TD3):
    def __init__(self, problem, networks, batch_size: int = 256, gamma: float = 0.99, **unused):
        super().__init__(problem, networks, batch_size=batch_size, gamma=gamma)

class Closed(TD3):
    def __init__(self, problem, networks, batch_size: int = 256, gamma: float = 0.99):
        super().__init__(problem, networks, batch_size=batch_size, gamma=gamma)

class Task(Match):
    def __init__(self, num_envs, **_):
        super().__init__(num_envs)

class Network(nn.Linear):
    def __init__(self, inputs, outputs, **_):
        super().__init__(inputs, outputs)

class Replay(UniformReplay):
    def __init__(self, layout, capacity, **_):
        super().__init__(layout, capacity)

class Log(Logger):
    def __init__(self, **_): ...
"""
SWALLOWS, CLOSED = (f"agent._target_=mine.py:{name}" for name in ("Swallows", "Closed"))


@pytest.fixture(autouse=True)
def mine(in_scratch_folder):
    Path("mine.py").write_text(CLASSES)


class Parent:
    def __init__(self, a, *, b=0): ...


class PassesOn(Parent):
    def __init__(self, c=0, **rest):
        self.d = rest.pop("d", 0) if "e" in rest else rest["f"]
        super().__init__(1, **rest)


class Drops(PassesOn):
    def __init__(self, g=0, **rest):
        del rest
        super().__init__()


class Stores(Parent):
    def __init__(self, **rest):
        self.a, self.settings = rest.get("a"), rest


class Reflects(Parent):
    def __init__(self, **rest):
        self.settings = locals()


@pytest.mark.parametrize(("target", "keys"), [(PassesOn, "abcdef"), (Drops, "g"), (Stores, None), (Reflects, None)])
def test_what_a_constructor_reads(target, keys):
    assert keys_read(target) == (keys and {"self", *keys})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([SWALLOWS, "agent.gama=0.5"], "agent.gama: Swallows does not read it. Did you mean agent.gamma"),
        ([CLOSED, "agent.gama=0.5"], "agent.gama: Closed does not read it"),
        ([SWALLOWS, "agent.tau=0.125"], "agent.tau: Swallows"),
        ([CLOSED, "agent.critics=1"], "agent.critics: Closed"),  # which is DDPG's default, and not TD3's
        ([*custom("Task", "mine.py"), "env.scale=2"], "env.scale: Task"),
        (["network._target_=mine.py:Network", "network.width=2"], "network.width: Network"),
        (["replay._target_=mine.py:Replay", "replay.n_step=3"], "replay.n_step: Replay"),
        (["+logger.own._target_=mine.py:Log", "+logger.own.port=1"], "logger.own.port: Log"),
        ([SWALLOWS, "policies.a.agent.gama=0.5"], "agent.gama: Swallows"),
    ],
)
def test_it_is_refused_for_every_kind_of_class(arguments, words):
    with pytest.raises(UsageError, match=f"There is no setting {words}"):
        load_config(["agent=td3", *arguments])


@pytest.mark.parametrize(
    "arguments", [["env=pendulum", "agent=td3"], ["agent=ddpg", "tuned=null"], ["experiment=half_cheetah_parallel"]]
)
def test_inherited_defaults_are_no_fault_but_a_change_in_python_is(arguments):
    config = load_config([*arguments, CLOSED, "agent.gamma=0.5"])
    config.agent.tau = 0.3
    with pytest.raises(UsageError, match=r"agent\.tau"):
        train(config)


def test_a_stored_run_keeps_its_unread_key_and_takes_no_new_one(cli):
    status, out, err = cli("train", *tiny(SWALLOWS, "total_steps=44", "run_dir=run", agent="td3"))
    assert status == 0 and "swallows does not read the defaults for actor_lr" in out, err
    saved = last("run")
    saved["config"]["agent"]["gama"] = 0.5
    torch.save(saved, "old.pt")
    assert evaluate("old.pt", 2, trust=True) == evaluate("run", 2, trust=True)
    assert run(["resume=old.pt", "trust=true", "total_steps=48"])["status"] == "done"
    for command in (["eval", "checkpoint=old.pt"], ["train", "resume=old.pt"]):
        assert "no setting agent.gama" in cli(*command, "trust=true", "agent.gama=0.6")[2]


def test_the_template_in_the_docs_trains_and_refuses_a_typo():
    text = (ROOT / "docs/own-agents.md").read_text()
    Path("plain.py").write_text(
        next(part for part in text.split("```") if "class Plain" in part).removeprefix("python")
    )
    job = tiny("agent._target_=plain.py:Plain", "total_steps=44", agent="td3")
    assert run(job)["updates"] == 4
    with pytest.raises(UsageError, match=r"Did you mean agent\.gamma"):
        run([*job, "agent.gama=0.5"])
