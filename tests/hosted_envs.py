"""Users' Gymnasium and PettingZoo environments, sound and faulty. None is registered."""

import contextlib
import ctypes
import multiprocessing
import os
import random
import signal
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple


class Walk(gymnasium.Env):
    """A point that ends its episode when it has moved past 1. Every action must lie in the space."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, speed=0.5):
        self.speed = speed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        np.random.RandomState(seed)  # it refuses a seed above 32 bits
        self.x, self.t = self.np_random.uniform(-1, 1), 0
        return self.observe(), self.info()

    def observe(self):
        return np.float32([self.x])

    def info(self):
        return {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert np.asarray(action).dtype == self.action_space.dtype
        self.x, self.t = self.x + self.speed * float(np.clip(np.sum(action), -1, 1)), self.t + 1
        return self.observe(), self.x, self.x > 1, False, self.info()


def short_walk(limit=3):
    return gymnasium.wrappers.TimeLimit(Walk(), limit)


class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, by):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return self.by * reward


class Acts(Walk):
    def __init__(self, space):
        super().__init__()
        self.action_space = space


class Globals(Walk):
    """It draws from the global generators, and never seeds them."""

    def __init__(self):
        super().__init__(np.random.uniform(0.4, 0.6))

    def observe(self):
        return np.float32([self.x + np.random.normal() + random.gauss(0, 1)])


class Unseeded(Walk):
    def observe(self):
        return np.random.default_rng().random(1, np.float32)


class Nested(Walk):
    observation_space = Dict(
        place=Box(-9, 9, (1, 2), np.float64), rest=Tuple([Discrete(3, start=-1), MultiDiscrete([2, 3]), MultiBinary(2)])
    )

    def observe(self):
        rest = int(np.sign(self.x)), np.array([self.t % 2, self.t % 3]), np.int8([1, self.t % 2])
        return {"place": np.array([[self.x, self.t]]), "rest": rest}


class Chatty(Walk):
    """Half of its episodes say that they succeeded. The others say nothing, and `info` holds all sorts."""

    def reset(self, *, seed=None, options=None):
        self.lucky = seed % 2
        return super().reset(seed=seed)

    def step(self, action):
        self.t += 1
        info = {"ragged": np.zeros(self.t), "lock": threading.Lock(), 3: None, "age": np.int64(self.t), "word": "x"}
        info |= {"is_success": np.True_} if self.lucky else {}
        return self.observe(), np.array([float(self.lucky)]), False, False, info


class Greedy(Walk):
    """One step: a higher action earns more, and only a negative one is a success."""

    def step(self, action):
        return self.observe(), float(action[0]), True, False, {"is_success": action[0] < 0}


class Long(Walk):
    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, False, self.t == 1_200, {}


class Faulty(Walk):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        spaces = {"outside": MultiDiscrete([2, 3]), "fractions": Box(0, 255, (1,), np.uint8)}
        spaces |= {"sequence": Dict(head=Box(0, 1), tail=Sequence(Box(0, 1))), "key": Dict(a=Box(0, 1))}
        self.observation_space = spaces.get(fault, self.observation_space)
        self.action_space = Dict(a=Discrete(2)) if fault == "dict action" else self.action_space

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        return result[0] if self.fault == "old reset" else result

    def observe(self):
        wrong = {"outside": np.array([self.t, 1]), "shape": np.zeros(2), "fractions": np.array([0.5]), "key": {}}
        return wrong.get(self.fault, super().observe())

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.fault == "raises":
            raise OSError("the robot is [unplugged]")
        return (
            (obs, reward, False, {})
            if self.fault == "old step"
            else (obs, [1, 2] if self.fault == "rewards" else 0, *rest)
        )


class Counted(Walk):
    """It leaves a file while it is open. It may allow one instance in a process, and may crash."""

    live = 0

    def __init__(self, alone=False, crash=None):
        super().__init__()
        if alone and Counted.live:
            raise RuntimeError("the simulator is already running")
        Counted.live += 1
        self.crash, self.steps, self.file = crash, 0, Path(f"{os.getpid()}-{id(self)}.open").absolute()
        self.file.touch()

    def step(self, action):
        self.steps += 1
        if self.crash and self.steps == 45:
            with Path("crashed").open("x"):  # in one environment only
                self.file.unlink() if self.crash == "kill" else None
            os.kill(os.getpid(), signal.SIGKILL) if self.crash == "kill" else 1 / 0
        return super().step(action)

    def close(self):
        Counted.live -= 1
        self.file.rename(self.file.with_suffix(".closed"))


class Locks(gymnasium.Env):
    """Two of four doors are open, and a higher one pays more. `source` is where it gives the mask."""

    action_space = Discrete(4)

    def __init__(self, source="method"):
        self.source, vector = source, Box(0, 1, (1,))
        self.observation_space = Dict(x=vector, action_mask=MultiBinary(4)) if source == "obs" else vector
        if source == "method":
            self.action_masks = lambda: self.open.astype(bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw()

    def draw(self):
        self.open, x = self.np_random.permutation(np.int8([0, 0, 1, 1])), np.zeros(1, np.float32)
        obs = {"x": x, "action_mask": self.open} if self.source == "obs" else x
        return obs, {"action_mask": self.open} if self.source == "info" else {}

    def step(self, action):
        assert self.open[action], "an illegal action"
        best = action == self.open.nonzero()[0].max()
        obs, info = self.draw()
        return obs, float(best), False, False, info


class Screen(gymnasium.Env):
    """One half of a picture is lit, and the action is to name it."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    action_space = Discrete(2)

    def __init__(self, shape=(12, 12, 3), render_mode=None):
        self.observation_space, self.render_mode = Box(0, 255, tuple(shape), np.uint8), render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picture = np.zeros(self.observation_space.shape, np.uint8)
        return self.draw(), {}

    def draw(self):
        self.side = self.np_random.integers(2)
        self.picture.reshape(2, -1)[:] = np.uint8([[255 * (self.side == 0)], [255 * (self.side == 1)]])  # in place
        return self.picture

    def step(self, action):
        reward = float(action == self.side)
        return self.draw(), reward, False, False, {}

    def render(self):
        return self.picture if self.render_mode else None


class Flips(gymnasium.Env):
    """Bit flipping. With `batches=False`, its `compute_reward` gives one number for a whole batch."""

    observation_space = Dict(achieved_goal=MultiBinary(4), desired_goal=MultiBinary(4), observation=Discrete(2))
    action_space = Discrete(4)

    def __init__(self, batches=True):
        self.axis = -1 if batches else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, 4), dtype=np.int8)
        return self.observe(), {}

    def observe(self):
        return {"achieved_goal": self.bits, "desired_goal": self.goal, "observation": 1}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (achieved ^ desired).any(self.axis)

    def step(self, action):
        self.bits[action] ^= 1
        reward = self.compute_reward(self.bits, self.goal, {})
        return self.observe(), reward, reward == 0, False, {"is_success": reward == 0}


def flips_reward(achieved, desired):
    return -(achieved != desired).any(1).float()


class Relay:
    """A parallel environment. Two runners, listed around their coach, must name a cue. runner_1 leaves at step 2."""

    possible_agents = ("runner_0", "coach", "runner_1")
    max_cycles = 4

    @property
    def unwrapped(self):
        return self

    def observation_space(self, agent):
        return Box(0, 9, (2,)) if agent == "coach" else Dict(cue=Discrete(2), action_mask=MultiBinary(3))

    def action_space(self, agent):
        return Box(0, 0.1, (1,), np.float64) if agent == "coach" else Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.random = list(self.possible_agents), 0, np.random.default_rng(seed)
        return self.observe(), {agent: {} for agent in self.agents}

    def observe(self):
        self.cue = int(self.random.integers(2))
        runner = {"cue": self.cue, "action_mask": np.int8([1, 1, 0])}
        return {agent: np.float32([self.t, 7]) if agent == "coach" else runner for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(agent).contains(action) and action != 2 for agent, action in actions.items())
        self.t += 1
        rewards = {agent: 5.0 if agent == "coach" else float(action == self.cue) for agent, action in actions.items()}
        terminations = {agent: agent == "runner_1" and self.t == 2 for agent in self.agents}
        truncations, obs = dict.fromkeys(self.agents, self.t == self.max_cycles), self.observe()
        self.agents = [agent for agent in self.agents if not (terminations[agent] or truncations[agent])]
        return obs, rewards, terminations, truncations, {agent: {"lap": self.t} for agent in obs}

    def close(self):
        pass


class Wages(gymnasium.Env):
    """It pays 3, 6, 9 and 12, and ends. Its reset takes a step of its own, as LunarLander's does."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), 3.0 * self.t or 100.0, self.t == 4, False, {}


class Twice(gymnasium.Wrapper):
    """Repeats each action."""

    def step(self, action):
        obs, first, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            return obs, first, terminated, truncated, info
        obs, second, *rest = self.env.step(action)
        return obs, first + second, *rest


class Bonus(gymnasium.Wrapper):
    """Shapes the reward, though it is no RewardWrapper."""

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + 0.5, *rest


class Cells(gymnasium.Env):
    """One cell of a 6 x 6 grid of bytes holds `code`, from the step `after` on. The action is to name its row."""

    observation_space, action_space = Box(0, 255, (6, 6, 2), np.uint8), Discrete(6)

    def __init__(self, code=8, after=0):
        self.code, self.after = code, after

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw(), {}

    def draw(self):
        grid, self.row = np.ones((6, 6, 2), np.uint8), self.np_random.integers(6)
        grid[self.row, self.np_random.integers(6), 0] = self.code if self.t >= self.after else 1
        return grid

    def step(self, action):
        self.t, reward = self.t + 1, float(action == self.row)
        return self.draw(), reward, False, False, {}


class Corridor(gymnasium.Env):
    """Goals are places from 0 to 4, and reaching one pays 1. It may end there. It may trip at any step, and ends then.

    `observation` tells whether it has tripped, and the fare in `info`, which a `toll` takes off the reward.
    """

    observation_space = Dict(achieved_goal=Box(0, 4, (1,)), desired_goal=Box(0, 4, (1,)), observation=Box(0, 1, (2,)))
    action_space = Discrete(2)

    def __init__(self, ends=True, says=None, toll=None):
        self.ends, self.toll = ends, toll
        if says == "ending":
            self.compute_terminated = lambda achieved, desired, info: bool(ends and achieved == desired)
        if says == "nothing":
            self.compute_terminated = self.unimplemented

    def unimplemented(self, *_):
        raise NotImplementedError

    def compute_reward(self, achieved, desired, info):
        fare = 0 if self.toll is None else info.get(self.toll, {"due": 0})["due"]
        return (achieved == desired).all(-1) - fare

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.choice(5, (2, 1), replace=False).astype(np.float32)
        return {"achieved_goal": self.at, "desired_goal": self.goal, "observation": np.zeros(2, np.float32)}, {}

    def step(self, action):
        self.at = np.clip(self.at + 2 * int(action) - 1, 0, 4)
        tripped, fare = self.np_random.random() < 0.1, np.float32(self.np_random.uniform(0, 0.1))
        info = {"fare": {"due": fare}, "large": {"due": fare, "map": np.zeros(999)}, "lock": threading.Lock()}
        obs = {"achieved_goal": self.at, "desired_goal": self.goal, "observation": np.float32([tripped, fare])}
        terminated = tripped or (self.ends and self.at[0] == self.goal[0])
        return obs, self.compute_reward(self.at, self.goal, info), terminated, False, info


class Hangs(Walk):
    """One copy hangs at its 30th step, once in a folder, and leaves its process's number in the file `hung`."""

    def __init__(self, how="sleep"):
        super().__init__()
        self.how, self.steps = how, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 30:
            with contextlib.suppress(FileExistsError):
                with Path("hung").open("x") as file:
                    file.write(str(os.getpid()))
                self.hang()
        return super().step(action)

    def hang(self):
        if self.how == "signal":
            os.kill(os.getppid() if multiprocessing.parent_process() else os.getpid(), signal.SIGTERM)
        if self.how == "native":
            ctypes.PyDLL(None).sleep(100)  # it keeps the GIL
        with contextlib.suppress(Exception):
            time.sleep(100)


class Shifts:
    """A parallel environment with 3 cycles of 2 steps. `late` joins at step 2, and only choice 1 is ever legal."""

    possible_agents = ("early", "late")
    max_cycles = 3

    def __init__(self, masked=("early", "late"), masks_from=0):
        self.masked, self.masks_from, self.steps = masked, masks_from, 0

    @property
    def unwrapped(self):
        return self

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.t = ["early"], 0
        return self.observe()

    def observe(self):
        self.limited = [agent for agent in self.agents if agent in self.masked and self.steps >= self.masks_from]
        infos = {agent: {"action_mask": np.int8([0, 1, 0])} if agent in self.limited else {} for agent in self.agents}
        return {agent: np.float32([self.t]) for agent in self.agents}, infos

    def step(self, actions):
        assert all(actions[agent] == 1 for agent in self.limited), "an illegal action"
        self.t, self.steps = self.t + 1, self.steps + 1
        self.agents = list(self.possible_agents[: 1 + (self.t >= 2)])
        obs, infos = self.observe()
        truncations = dict.fromkeys(self.agents, self.t == 2 * self.max_cycles)
        self.agents = [agent for agent in self.agents if not truncations[agent]]
        return obs, dict.fromkeys(actions, 2.0), dict.fromkeys(obs, False), truncations, infos

    def close(self):
        pass


class Taxed:
    """Wraps a parallel environment, and halves its rewards."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)

    def step(self, actions):
        obs, rewards, *rest = self.env.step(actions)
        return obs, {agent: reward / 2 for agent, reward in rewards.items()}, *rest
