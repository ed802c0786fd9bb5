"""A task may keep a history in `observe`, though that is called again whenever any episode ends."""

from collections import deque

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from support import custom, tiny

from noeira_cli import Task, make_env
from noeira_cli.kernels.runner import prepare


class Counting(Task):
    """It observes the numbers of its last four steps. Copy i ends after 3 + 2i steps."""

    observation_space, action_space = Box(0, np.inf, (4,)), Box(-1, 1, (1,))

    def __init__(self, num_envs: int, keeps: str, external: bool = False):
        super().__init__()
        self.keeps, self.external = keeps, external
        self.register_buffer("age", torch.zeros(num_envs))
        self.register_buffer("limit", 3.0 + 2 * torch.arange(num_envs))
        self.register_buffer("past", torch.zeros((4, num_envs) if keeps == "time first" else (num_envs, 4)))
        if keeps == "deque":
            self.recent = deque([torch.zeros(num_envs)] * 4, maxlen=4)

    def reset(self, mask):
        self.age = self.age.masked_fill(mask, 0)
        self.past = self.past.masked_fill(mask if self.keeps == "time first" else mask[:, None], 0)

    def step(self, action):
        self.age = self.age + 1
        return action[:, 0], self.age >= self.limit

    def observe(self):
        if self.keeps == "deque":
            self.recent.append(self.age.clone())
            return torch.stack(list(self.recent), dim=1)
        if self.keeps == "time first":
            self.past = torch.cat([self.past[1:], self.age[None]])
            return self.past.T
        shifted = torch.cat([self.past[:, 1:], self.age[:, None]], dim=1)
        if self.keeps == "in place":
            return self.past.copy_(shifted)
        self.past = shifted
        return self.past


@pytest.mark.parametrize("keeps", ["in place", "rebound"])
@pytest.mark.parametrize("how", ["torch", "external", "traced"])
def test_each_step_is_in_the_history_once(keeps, how):
    env = make_env("custom", 3, task=f"{__file__}:Counting", keeps=keeps, external=how == "external")
    env.reset(0)

    def step():
        env.advance(torch.zeros_like(env.obs[:, :1]))

    kernel = prepare(env, step) if how == "traced" else step
    for count in range(1, 16):
        kernel()
        ages = [count % limit for limit in (3, 5, 7)]
        assert env.obs.tolist() == [[max(0, age - back) for back in (3, 2, 1, 0)] for age in ages]


def test_such_a_history_is_no_fault(cli):
    assert cli("check-env", *custom("Counting", __file__), "env.keeps=rebound")[0] == 0


@pytest.mark.parametrize(("keeps", "name"), [("time first", "past"), ("deque", "recent")])
def test_a_history_that_cannot_be_kept_right_is_refused_and_named(cli, keeps, name):
    job = [*custom("Counting", __file__), f"env.keeps='{keeps}'"]
    checked, trained = cli("check-env", *job), cli("train", *tiny(*job))
    assert (checked[0], trained[0]) == (2, 2)
    assert f"observe() changes self.{name}" in checked[1] and f"observe() changes self.{name}" in trained[2]
    assert "masked reset" not in checked[1]
