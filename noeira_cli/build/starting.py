"""Starts a new run from another's weights: `init_from`, and a policy's own `checkpoint`."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict

from noeira_cli.agents.base import Agent
from noeira_cli.agents.exploration import Exploration
from noeira_cli.build.policy import LoadedCheckpoint
from noeira_cli.config import policies
from noeira_cli.config.unread import is_inherited
from noeira_cli.config.validate import Config
from noeira_cli.envs import spaces
from noeira_cli.errors import UsageError
from noeira_cli.report.display import Display, env_label
from noeira_cli.report.grouping import distinguishing
from noeira_cli.runs import provenance
from noeira_cli.runs.folder import BEST, LAST, owner_of, read_summary
from noeira_cli.training.learners.base import Learner
from noeira_cli.training.learners.team import TeamLearner
from noeira_cli.yaml_files import flatten

_LISTED = 6
_ADDED_LATER = (".pixel_scales", ".steps_explored")
"""Buffers that older checkpoints lack."""


def load_starting_weights(config: Config, learner: Learner, display: Display) -> LoadedCheckpoint | None:
    """Load each agent's weights and normalisers, and none of its optimisers' state. Returns `init_from`, opened."""
    shared = LoadedCheckpoint(config["init_from"], (), False, display.warn) if config.get("init_from") else None
    entries = policies.entries(config["policies"])
    tags: Sequence[str | None] = learner.lineup.tags if isinstance(learner, TeamLearner) else [None]
    for tag, member in zip(tags, learner.agent_learners(), strict=True):
        source, setting = shared, "init_from"
        if tag and (own := entries.get(tag, {}).get("checkpoint")):
            source, setting = LoadedCheckpoint(own, (), False, display.warn), f"policies.{tag}.checkpoint"
        if source is not None:
            _load(member.agent, tag, source, config, setting, display.warn)
            _refuse_other_meanings(source.spaces_of(tag), member.spaces, f"{setting}: the policy in {source.path}")
            _continue_exploring(member.agent, source, config, display)
    return shared


def _refuse_other_meanings(there: tuple[Space, Space], here: tuple[Space, Space], policy: str) -> None:
    """Weights of the right shapes may still stand for other actions, or read their inputs in another order."""
    ranges = [_action_ranges(pair[1]) for pair in (there, here)]
    if ranges[0].shape != ranges[1].shape:
        raise UsageError(f"{policy} acts in {there[1]}, and this task in {here[1]}. Use a task with the same actions.")
    if len(differing := np.flatnonzero(~np.isclose(ranges[0], ranges[1], rtol=1e-6, atol=1e-9).all(1))):
        then, now = ("from {:.6g} to {:.6g}".format(*one[differing[0]]) for one in ranges)
        raise UsageError(
            f"{policy} was trained with other action bounds, so its actions would change: action {differing[0]} runs "
            f"{then} there, and {now} here. Use the bounds that it was trained with, and any env.action_scale."
        )
    orders = [list(pair[0].keys()) if isinstance(pair[0], Dict) else [] for pair in (there, here)]
    if orders[0] != orders[1] and set(orders[0]) == set(orders[1]):
        raise UsageError(f"{policy} reads its observations as {', '.join(orders[0])}. Give them in that order.")


def _action_ranges(space: Space) -> np.ndarray:
    """[actions, 2]: the lowest and the highest that an agent's outputs stand for."""
    actions = spaces.actions_for(space)
    if isinstance(actions, spaces.BoxActions):
        return np.stack([actions.low, actions.high], 1)
    return np.stack([actions.start, actions.start + actions.sizes - 1], 1)


def _continue_exploring(agent: Agent, source: LoadedCheckpoint, config: Config, display: Display) -> None:
    """Take up each schedule of exploration at the source's step, unless the user has given this run one of its own."""
    for schedule in (module for module in agent.modules() if isinstance(module, Exploration)):
        key, setting = schedule.key, config["agent"].get(schedule.key)
        if (
            setting is not None
            and setting != source.config["agent"].get(key)
            and not is_inherited("agent", key, config)
        ):
            schedule.steps_explored.zero_()
            continue
        schedule.steps_explored += source.steps
        if len(schedule.steps) > 1:
            value = float(schedule(torch.zeros_like(schedule.steps_explored)))
            step = f"step {int(schedule.steps_explored):,} of its schedule"
            display.note(f"agent.{key}: goes on from {step}, at {value:.3g}. One of your own would start at step 0")


def describe_parent(parent: LoadedCheckpoint) -> dict[str, Any]:
    """For the provenance. `recipe` is the same for runs that differ only in their seed, so theirs can be pooled."""
    folder = owner_of(parent.path)
    settings = distinguishing(flatten(parent.checkpoint["config"]), provenance.read(folder) if folder else {})
    # Each seed's best.pt, and its end if a score stopped it, is at a step of its own.
    ended = folder is not None and parent.path.name == LAST and read_summary(folder).get("status") == "done"
    stage = parent.path.name if ended or parent.path.name == BEST else parent.steps
    digest = hashlib.sha256(repr((sorted(settings.items()), stage)).encode()).hexdigest()[:6]
    recipe = f"{env_label(parent.config)}-{parent.config['agent']['name']}#{digest}"
    return {"path": str(parent.path.absolute()), "steps": parent.steps, "recipe": recipe}


def _load(
    agent: Agent, tag: str | None, source: LoadedCheckpoint, config: Config, setting: str, warn: Callable[[str], None]
) -> None:
    own, theirs = agent.learned_state(), source.agent_state(tag)
    optimisers = tuple({name.rpartition(".")[0] + "." for name in agent.state_dict().keys() - own.keys()})
    theirs = {name: tensor for name, tensor in theirs.items() if name in own or not name.startswith(optimisers)}

    def shape(state: dict[str, Any], name: str) -> Any:
        return list(state[name].shape) if name in state else "absent"

    pairs = {name: (shape(theirs, name), shape(own, name)) for name in own | theirs if not name.endswith(_ADDED_LATER)}
    activations = [
        (policies.own_config(one, tag) if tag else one)["network"].get("activation") for one in (source.config, config)
    ]
    pairs["network.activation"] = activations[0], activations[1]
    misfits = [f"{name} is {there} there and {here} here" for name, (there, here) in pairs.items() if there != here]
    if misfits:
        more = f"; and {len(misfits) - _LISTED} more" if len(misfits) > _LISTED else ""
        raise UsageError(
            f"{setting}: the policy in {source.path} does not fit this one, at {'; '.join(misfits[:_LISTED])}{more}. "
            "Use the agent and network that it was trained with, on a task with the same spaces."
        )
    plain = [
        name
        for name, _ in agent.named_buffers(recurse=False)
        if name in own and not own[name].equal(theirs[name].to(own[name]))
    ]
    if plain and not config["agent"]["_target_"].startswith("noeira_cli."):
        warn(
            f"{setting} also replaces the agent's buffers {', '.join(plain)}. If one holds a setting, make it a number."
        )
    agent.load_state_dict(theirs, strict=False)
