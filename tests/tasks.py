"""Users' tasks, sound and faulty. A comment `# fault: WORDS` marks a line that check-env must name."""

import ctypes
import os
import signal
import time
from pathlib import Path

import mujoco
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from noeira_cli import Group, MujocoTask, MultiAgentTask, ObservationGroups, Task
from noeira_cli.agents.sac import SAC


class Match(Task):
    """One step: the best action is 3 + the observation."""

    def __init__(self, num_envs: int, scale: float = 1.0):
        super().__init__()
        self.observation_space, self.action_space = Box(-1, 1, (1,)), Box(1, 5, (1,))
        self.scale = scale
        self.register_buffer("x", torch.zeros(num_envs, 1))

    def reset(self, mask):
        self.x = torch.where(mask[:, None], 2 * torch.rand_like(self.x) - 1, self.x)

    def observe(self):
        return self.x

    def step(self, action):
        reward = -self.scale * (action - 3 - self.x).abs().sum(1)
        return reward, torch.ones_like(reward, dtype=torch.bool)


class Pair(Match):
    """One step: name the observation's sign, from choices that start at 5, and always choose 2."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.action_space = MultiDiscrete([2, 3], start=[5, 0])

    def step(self, action):
        reward = (action[:, 0] - 5 == (self.x[:, 0] > 0)).float() + (action[:, 1] == 2)
        return reward, torch.ones_like(reward, dtype=torch.bool)


class Delayed(Match):
    """Two steps: the first action's miss is observed, and is charged at the second step."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.observation_space = Box(-1, 3, (2,))
        self.register_buffer("second", torch.zeros(num_envs, 1))

    def reset(self, mask):
        super().reset(mask)
        self.second.masked_fill_(mask[:, None], 0)

    def observe(self):
        return torch.cat([self.x, self.second], dim=1)

    def step(self, action):
        reward, ended = -(self.x * self.second)[:, 0], self.second[:, 0] > 0
        self.x, self.second = torch.where(ended[:, None], self.x, (action - 3 - self.x).abs()), self.second * 0 + 1
        return reward, ended


class Counter(Match):
    """Observes its age and pays 1 a step. Environment i terminates after ends[i] steps."""

    def __init__(self, num_envs, ends=(10**6,)):
        super().__init__(num_envs)
        self.register_buffer("ends", torch.tensor([ends[index % len(ends)] for index in range(num_envs)]))

    def reset(self, mask):
        self.x.masked_fill_(mask[:, None], 0)

    def step(self, action):
        self.x += 1
        return torch.ones_like(self.x[:, 0]), self.x[:, 0] >= self.ends


class Explodes(Counter):
    """Environment 0 turns to NaN at the given age."""

    def __init__(self, num_envs, age=3):
        super().__init__(num_envs)
        self.age = age

    def step(self, action):
        outcome = super().step(action)
        self.x[:1] = torch.where(self.x[:1] == self.age, torch.nan, self.x[:1])
        return outcome


class Overflows(Counter):
    """From its 30th step on, its rewards are finite but their squares are not."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.register_buffer("clock", torch.zeros(num_envs))

    def step(self, action):
        self.clock += 1
        return torch.where(self.clock >= 30, 1e30, 1.0), super().step(action)[1]


class Slow(Match):
    """Takes long over one step, once a file named `hang` exists."""

    external = True

    def step(self, action):
        if Path("hang").exists():
            Path("hanging").touch()
            time.sleep(60)
        return super().step(action)


class Faulty(Match):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.offset = torch.zeros(1)  # fault: self.offset is a tensor but not a buffer
        self.steps = 0  # fault: self.steps is Python state

    def reset(self, mask):
        self.x[mask] = self.x[mask].uniform_(-1, 1)  # fault: data-dependent shape

    def step(self, action):
        self.steps += 1
        size = action.abs().max().item()  # fault: host read (item)
        if (action > 0).all():  # fault: branch on a tensor
            size += len(action.nonzero())  # fault: data-dependent shape
        size += action.numpy().sum()  # fault: host read (numpy)
        reward = -(action - 3 - self.x).abs().sum(1) + 0 * size
        return reward, torch.ones(len(action), dtype=torch.bool)  # fault: without a device


class NoDevice(Match):
    def step(self, action):
        return super().step(action)[0], torch.ones(len(action), dtype=torch.bool)


class CopiesIn(Match):
    def step(self, action):
        return super().step(action[:, [0]] * action.new_tensor([1.0]))


class WaitsOnAGpu(Match):
    def step(self, action):
        noise = torch.normal(self.x, self.x.abs())
        noise[torch.zeros_like(self.x[:, 0]).long()] = 0.0
        return super().step(action + 0 * noise)


class SetsOneElement(Match):
    def step(self, action):
        self.x[0, 0] = 0.0
        return super().step(action)


class ResetsAll(Match):
    def reset(self, mask):
        self.x.uniform_(-1, 1)


class Unseeded(Match):
    def reset(self, mask):
        self.x = torch.where(mask[:, None], self.x * 0 + np.random.rand(), self.x)


class WrongShape(Match):
    def step(self, action):
        reward, terminated = super().step(action)
        return reward[:, None], terminated


class WrongDtype(Match):
    def step(self, action):
        reward, terminated = super().step(action)
        return reward, terminated.float()


class Raises(Match):
    def step(self, action):
        return 1 / 0


class UsesGlobal(Match):
    def step(self, action):
        return super().step(action + OUTSIDE)


OUTSIDE = torch.zeros(1)


class SharedGoal(Match):
    """What its constructor draws last depends on num_envs."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.x.uniform_()
        self.register_buffer("goal", 100 * torch.rand(()))

    def step(self, action):
        return self.goal.expand(len(action)), super().step(action)[1]


class Forgetful(Counter):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.register_buffer("x", torch.zeros(num_envs, 1), persistent=False)


class OwnGenerator(Match):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.generator = torch.Generator()

    def reset(self, mask):
        self.x = torch.where(mask[:, None], self.x.clone().uniform_(generator=self.generator), self.x)


class Endless(Match):
    max_episode_steps = None


class Weightless(MujocoTask):
    def __init__(self, num_envs, fields: tuple[str, ...] = ("xpos",)):
        super().__init__(num_envs, Path(__file__).parents[1] / "examples/quadruped/scene.xml", 2, fields)
        self.model.opt.gravity[:], self.model.opt.timestep = 0, 0.001

    def observe(self):
        return self.physics.xpos[:, 1]


class Slider(MujocoTask):
    """The smallest model, which MJX compiles in a moment. It is pushed at random, and pays for its progress."""

    XML = """<mujoco><option iterations="1" ls_iterations="1"/>
    <worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size="0.05" contype="0"/></body></worldbody>
    <actuator><motor joint="x" ctrlrange="-1 1"/></actuator></mujoco>"""

    def __init__(self, num_envs, derived: bool = False):
        super().__init__(num_envs, mujoco.MjModel.from_xml_string(self.XML), 20, ["xpos"] * derived, 0.1)
        self.derived = derived

    def observe(self):
        return torch.cat([self.physics.xpos[:, 1, :1] if self.derived else self.physics.qpos, self.physics.qvel], 1)

    def step(self, action):
        before = self.physics.qpos[:, 0].clone()
        self.physics.qfrc_applied = self.uniform(1, 0.5)
        self.simulate(action)
        return 10 * (self.physics.qpos[:, 0] - before), self.physics.qpos[:, 0].abs() > 0.15


class Clocked(Slider):
    """It pays for its count of steps, which is Python state."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.steps = 0

    def step(self, action):
        self.steps += 1
        self.simulate(action)
        return torch.full_like(action[:, 0], self.steps), torch.zeros_like(action[:, 0], dtype=torch.bool)


class SavesItsClock(Clocked):
    def get_extra_state(self):
        return super().get_extra_state() | {"steps": self.steps}

    def set_extra_state(self, state):
        super().set_extra_state(state)
        self.steps = state["steps"]


class Market(MultiAgentTask):
    """Two sellers and three buyers, with different spaces and the agent axis last.

    A seller is paid for naming its own sign, and a buyer for copying its number. Agent 4 leaves after
    two steps, and its observations and rewards are then NaN.
    """

    agent_axis, max_episode_steps = "last", 5

    def __init__(self, num_envs):
        super().__init__()
        stall = Dict({"age": Box(0, 9, (1,)), "sign": Box(-1, 1, (2,))})
        self.groups = {
            "sellers": Group(2, stall, Discrete(2, start=3)),
            "buyers": Group(3, Box(-1, 1, (1,)), Box(0, 4, (2,))),
        }
        self.register_buffer("x", torch.zeros(num_envs, 5))
        self.register_buffer("age", torch.zeros(num_envs, 1))

    def reset(self, mask):
        self.x = torch.where(mask[:, None], 2 * torch.rand_like(self.x) - 1, self.x)
        self.age.masked_fill_(mask[:, None], 0)

    def active(self):
        return (torch.arange(5, device=self.x.device) < 4) | (self.age < 2)

    def observe(self):
        x = self.x.masked_fill(~self.active(), torch.nan)
        sellers = {"age": self.age[:, None].expand(-1, 1, 2), "sign": torch.stack([x[:, :2], -x[:, :2]], dim=1)}
        return {"sellers": sellers, "buyers": x[:, None, 2:]}

    def step(self, action):
        sold = (action["sellers"] - 3 == (self.x[:, :2] > 0)).float()
        bought = -(action["buyers"] - 2 - self.x[:, 2:, None]).abs().mean(2)
        reward = torch.cat([sold, bought], dim=1).masked_fill(~self.active(), torch.nan)
        self.age += 1
        return reward, torch.zeros_like(self.age[:, 0], dtype=torch.bool)


class Crowd(MultiAgentTask):
    """Agents that are all alike. Each sees its id and is paid its action."""

    def __init__(self, num_envs):
        super().__init__()
        self.num_agents, self.observation_space, self.action_space = 3, Box(0, 2, (1,)), Discrete(2)
        self.register_buffer("ids", torch.arange(3.0).repeat(num_envs, 1)[..., None])

    def reset(self, mask):
        pass

    def observe(self):
        return self.ids

    def step(self, action):
        return action.float(), torch.ones_like(action[:, 0], dtype=torch.bool)


class Tiny(torch.nn.Sequential):
    """A user's network."""

    def __init__(self, inputs, outputs, width=5):
        super().__init__(torch.nn.Linear(inputs, width), torch.nn.Tanh(), torch.nn.Linear(width, outputs))


class Lopsided(torch.nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs + 1)


class Unplugged(Counter):
    """On rank 1, its 25th step raises."""

    external, steps = True, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 25 and os.environ.get("RANK") == "1":
            raise OSError("the robot is unplugged")
        return super().step(action)


class Preempted(Counter):
    """At its step `at`, its process gets the signal with which submitit's jobs are warned."""

    external = True

    def __init__(self, num_envs, at=1):
        super().__init__(num_envs)
        self.at = at
        self.register_buffer("steps", torch.zeros(num_envs))

    def step(self, action):
        if not self.at:
            raise ValueError("it cannot step")
        self.steps += 1
        if len(self.steps) == 4 and self.steps[0] == self.at:
            os.kill(os.getpid(), signal.SIGUSR2)
        return super().step(action)


class Hungry(Counter):
    """Each environment takes 4 MB that the memory estimate cannot see."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.ballast = b"x" * (num_envs << 22)


class Secret(Match):
    """Match, plus a bonus that only the critic is told of. It also shows a picture of its cue, and a flag."""

    def __init__(self, num_envs, one_step: bool = True, hidden: bool = False):
        super().__init__(num_envs)
        groups = {
            "bonus": Box(-1, 1, ()),
            "cue": Box(-1, 1, (1,), np.float64),
            "picture": Box(0, 3, (2, 2), np.uint8),
            "flag": Box(0, 1, (1,), np.bool_),
        }
        self.observation_space = ObservationGroups(groups, critic_only=["bonus"])
        self.one_step, self.hidden = one_step, hidden
        self.register_buffer("bonus", torch.zeros(num_envs))

    def reset(self, mask):
        super().reset(mask)
        self.bonus = torch.where(mask, 2 * torch.rand_like(self.bonus) - 1, self.bonus)

    def observe(self):
        picture = (1.5 * (self.x + 1)).to(torch.uint8)[..., None].expand(-1, 2, 2)
        return {"bonus": self.bonus * (not self.hidden), "cue": self.x, "picture": picture, "flag": self.x > 0}

    def step(self, action):
        reward, ended = super().step(action)
        self.x = -self.x
        return reward + 3 * self.bonus, ended & self.one_step

    def metrics(self):
        return {"bonus": self.bonus, "good bonus": torch.where(self.bonus > 0, self.bonus, torch.nan)}


class Levels(Counter):
    """Each environment has a level, which rises at every step, and all share a bonus. It pays both."""

    def __init__(self, num_envs, shared: tuple[str, ...] = ("bonus",)):
        super().__init__(num_envs, ends=(1,))
        self.shared = shared
        self.register_buffer("level", torch.zeros(num_envs))
        self.register_buffer("bonus", torch.zeros(()))

    def step(self, action):
        reward = self.level + self.bonus
        self.level, self.bonus = self.level + 1000, self.bonus + 1
        return reward, super().step(action)[1]

    def shared_state_names(self):
        return self.shared


class OwnActor(SAC):
    """A user's agent, written as if every observation were the actor's."""

    def __init__(self, problem, networks, **settings):
        super().__init__(problem, networks, **settings)
        self.actor.body = networks.actor(problem.observation_size, 2 * problem.action_size)


class Fragile(Match):
    """Pays `pay` a step for 10 steps. In the first `broken` copies, the 4th step's reward is NaN.

    While there is a file named `broken`, that holds for every copy.
    """

    max_episode_steps, external = 10, True

    def __init__(self, num_envs: int, pay: float = -1.0, broken: int = 0):
        super().__init__(num_envs)
        self.pay, self.broken = pay, broken
        self.register_buffer("age", torch.zeros(num_envs))

    def reset(self, mask):
        self.age = self.age.masked_fill(mask, 0)

    def step(self, action):
        self.age += 1
        breaks = (self.age == 4) & (
            torch.arange(len(action)) < (len(action) if Path("broken").exists() else self.broken)
        )
        return torch.where(breaks, torch.nan, self.pay), torch.zeros_like(breaks)


class Painted(Fragile):
    """Its picture brightens with each step."""

    render_fps = 25

    def render(self):
        return np.full((240, 320, 3), int(self.age[0]) % 250, np.uint8)


class Frozen(Counter):
    """At its 25th step, every rank enters a native call that keeps the GIL."""

    external, steps = True, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 25:
            ctypes.PyDLL(None).sleep(600)
        return super().step(action)


class Stalled(Frozen):
    """At its 25th step, rank 1 sleeps."""

    def step(self, action):
        self.steps += 1
        if self.steps == 25 and os.environ.get("RANK") == "1":
            time.sleep(600)
        return Counter.step(self, action)


class Doors(Match):
    """Two rows of doors, some of them locked. A higher door pays more, and a locked one costs 100."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.action_space = MultiDiscrete([4, 2], start=[1, 0])
        self.register_buffer("open", torch.ones(num_envs, 6, dtype=torch.bool))

    def reset(self, mask):
        super().reset(mask)
        self.draw(mask)

    def draw(self, mask):
        luck = torch.rand_like(self.open, dtype=torch.float32)
        rows = [row >= row.amax(1, keepdim=True) / 2 for row in luck.split([4, 2], dim=1)]
        self.open = torch.where(mask[:, None], torch.cat(rows, dim=1), self.open)

    def action_masks(self):
        return self.open

    def step(self, action):
        legal = self.open.gather(1, action[:, :1] - 1) & self.open.gather(1, action[:, 1:] + 4)
        reward = torch.where(legal[:, 0], action.sum(1).float(), -100)
        self.draw(torch.ones_like(legal[:, 0]))
        return reward, torch.rand_like(reward) < 0.2


class Dot(Task):
    """A picture with a bright column at the left or the right. The right action is its side times a `sign`."""

    def __init__(self, num_envs, discrete: bool = False):
        super().__init__()
        picture, vector = Box(0, 255, (6, 8, 3), np.uint8), Box(-1, 1, (1,))
        self.observation_space = ObservationGroups({"sign": vector, "view": picture, "side": vector}, ["side"])
        self.action_space, self.discrete = Discrete(3, start=-1) if discrete else Box(-1, 1, (1,)), discrete
        self.register_buffer("state", torch.ones(num_envs, 2))
        self.register_buffer("noise", torch.zeros(num_envs, 6, 8, 3, dtype=torch.uint8))
        self.register_buffer("columns", (torch.arange(8.0) - 3.5).sign()[:, None])

    def reset(self, mask):
        self.state = torch.where(mask[:, None], (torch.rand_like(self.state) - 0.5).sign(), self.state)
        noise = (50 * torch.rand_like(self.noise, dtype=torch.float32)).to(torch.uint8)
        self.noise = torch.where(mask[:, None, None, None], noise, self.noise)

    def observe(self):
        lit = self.columns == self.state[:, 1, None, None, None]
        return {"sign": self.state[:, :1], "view": self.noise + 200 * lit.to(torch.uint8), "side": self.state[:, 1:]}

    def action_masks(self):
        return torch.cat([self.state[:, :1] != 0, self.state[:, :1] > 0, self.state[:, :1] != 0], dim=1)

    def step(self, action):
        reward = action.reshape(-1) * self.state.prod(1)
        self.reset(torch.ones_like(reward, dtype=torch.bool))
        return reward, torch.rand_like(reward) < 0.2


class Bits(Task):
    """Flip one bit at each step, until they match the goal."""

    def __init__(self, num_envs, bits: int = 4):
        super().__init__()
        self.observation_space = Dict({name: Box(0, 1, (bits,)) for name in ("achieved_goal", "desired_goal")})
        self.action_space, self.max_episode_steps = Discrete(bits), bits
        self.register_buffer("both", torch.zeros(num_envs, 2, bits))
        self.register_buffer("places", torch.arange(bits))

    def reset(self, mask):
        self.both = torch.where(mask[:, None, None], torch.rand_like(self.both).round(), self.both)

    def observe(self):
        return {"achieved_goal": self.both[:, 0], "desired_goal": self.both[:, 1]}

    def compute_reward(self, achieved, desired):
        return -(achieved != desired).any(1).float()

    def metrics(self):
        return {"is_success": self.compute_reward(*self.both.unbind(1)) + 1}

    def step(self, action):
        self.both[:, 0] = (self.both[:, 0] - (self.places == action[:, None]).float()).abs()
        reward = self.compute_reward(*self.both.unbind(1))
        return reward, reward == 0


class Grey(Match):
    def render(self):
        return np.full((32, 32, 3), 200, np.uint8)


class CrashesOnce(Match):
    """Under torchrun, the second rank dies in its first attempt, after the first checkpoints."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.register_buffer("taken", torch.zeros(num_envs))

    def step(self, action):
        self.taken += 1
        attempt = os.environ.get("RANK"), os.environ.get("TORCHELASTIC_RESTART_COUNT")
        if self.taken[0] == 25 and attempt == ("1", "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)
