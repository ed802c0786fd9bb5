"""What a new run starts from: another's weights, by `init_from` or a policy's `checkpoint`, or fitted pixel scales."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor

from noeira_cli.agents.base import Agent
from noeira_cli.config import policies
from noeira_cli.config.arguments import is_inherited
from noeira_cli.config.validate import Config
from noeira_cli.envs.actions import BoxActions, actions_for
from noeira_cli.envs.env import Env
from noeira_cli.errors import UsageError, log
from noeira_cli.job.trained import LoadedCheckpoint
from noeira_cli.runs import provenance, upgrade
from noeira_cli.runs.folder import BEST, LAST, env_label, owner_of, read_summary
from noeira_cli.settings.schedule import Exploration
from noeira_cli.spaces.batches import as_vector
from noeira_cli.spaces.observations import Image
from noeira_cli.system import imports
from noeira_cli.system.randomness import stream
from noeira_cli.system.yaml_files import flatten
from noeira_cli.training.learners.base import Learner
from noeira_cli.training.learners.team import TeamLearner

_LISTED = 6
_GRID_SIDE, _CODE_SHARE, _TRIAL_STEPS = 36, 0.25, 64
"""An image is a grid of codes if it is narrower than this, and stays within this share of its bound for so long."""


def load_starting_weights(config: Config, learner: Learner) -> dict[str, Any]:
    """Load each agent's weights and normalisers, and none of its optimisers' state. Returns provenance entries."""
    shared = LoadedCheckpoint(config["init_from"], (), False) if config.get("init_from") else None
    entries = policies.entries(config["policies"])
    tags: Sequence[str | None] = learner.lineup.tags if isinstance(learner, TeamLearner) else [None]
    for tag, member in zip(tags, learner.agent_learners(), strict=True):
        source, setting = shared, "init_from"
        if tag and (own := entries.get(tag, {}).get("checkpoint")):
            source, setting = LoadedCheckpoint(own, (), False), f"policies.{tag}.checkpoint"
        if source is not None:
            _load(member.agent, tag, source, config, setting)
            _refuse_other_meanings(source.spaces_of(tag), member.spaces, f"{setting}: the policy in {source.path}")
            _continue_exploring(member.agent, source, config)
    if shared is None:
        return {}
    log.info(f"init_from: {shared.path}, at step {shared.steps:,}. Its policy acts from the first step")
    return {"init_from": _describe_parent(shared)}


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
    actions = actions_for(space)
    if isinstance(actions, BoxActions):
        return np.stack([actions.low, actions.high], 1)
    return np.stack([actions.start, actions.start + actions.sizes - 1], 1)


def _continue_exploring(agent: Agent, source: LoadedCheckpoint, config: Config) -> None:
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
            log.info(f"agent.{key}: goes on from {step}, at {value:.3g}. One of your own would start at step 0")


def _describe_parent(parent: LoadedCheckpoint) -> dict[str, Any]:
    """For the provenance. `recipe` is the same for runs that differ only in their seed, so theirs can be pooled."""
    folder = owner_of(parent.path)
    settings = provenance.distinguishing(
        flatten(parent.checkpoint["config"]), provenance.read(folder) if folder else {}
    )
    # Each seed's best.pt, and its end if a score stopped it, is at a step of its own.
    ended = folder is not None and parent.path.name == LAST and read_summary(folder).get("status") == "done"
    stage = parent.path.name if ended or parent.path.name == BEST else parent.steps
    digest = hashlib.sha256(repr((sorted(settings.items()), stage)).encode()).hexdigest()[:6]
    recipe = f"{env_label(parent.config)}-{parent.config['agent']['name']}#{digest}"
    return {"path": str(parent.path.absolute()), "steps": parent.steps, "recipe": recipe}


def _load(agent: Agent, tag: str | None, source: LoadedCheckpoint, config: Config, setting: str) -> None:
    own, theirs = agent.learned_state(), upgrade.state(source.agent_state(tag), agent)
    optimisers = tuple({name.rpartition(".")[0] + "." for name in agent.state_dict().keys() - own.keys()})
    theirs = {name: tensor for name, tensor in theirs.items() if name in own or not name.startswith(optimisers)}

    networks = [(policies.own_config(one, tag) if tag else one)["network"] for one in (source.config, config)]
    misfits = _misfits(theirs, own, networks)
    is_other_agent = source.config["agent"]["_target_"] != config["agent"]["_target_"]
    actor_only = setting == "init_from" and config["init_only"] == "actor"
    if actor_only or (misfits and is_other_agent):
        acting = {
            tensor.data_ptr() for part in (agent.greedy(), agent.normaliser) for tensor in part.state_dict().values()
        }
        own = {name: tensor for name, tensor in own.items() if tensor.data_ptr() in acting}
        modules = ("normaliser.", *{name.partition(".")[0] + "." for name in own})
        theirs = {name: tensor for name, tensor in theirs.items() if name.startswith(modules)}
        misfits, actor_only = _misfits(theirs, own, networks), True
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
    if plain and not imports.is_noeiras(config["agent"]["_target_"]):
        log.warning(
            f"{setting} also replaces the agent's buffers {', '.join(plain)}. If one holds a setting, make it a number."
        )
    agent.load_state_dict(theirs, strict=False)
    if actor_only:
        agent.adopt_actor()
        why = (
            "as init_only says" if config["init_only"] else f"the rest of {source.config['agent']['name']} does not fit"
        )
        log.info(f"{setting}: only the actor and the normaliser are taken ({why})")


def _misfits(theirs: dict[str, Any], own: dict[str, Any], networks: list[dict[str, Any]]) -> list[str]:
    """Describe how two state dicts differ in their shapes, and their networks in what the shapes do not show."""

    def shape(state: dict[str, Any], name: str) -> Any:
        return list(state[name].shape) if name in state else "absent"

    pairs = {name: (shape(theirs, name), shape(own, name)) for name in own | theirs}
    pairs["network.activation"] = networks[0].get("activation"), networks[1].get("activation")
    if any(name.startswith("normaliser.") and "absent" in pair for name, pair in pairs.items()):
        pairs = {"network.normalize_obs": (networks[0]["normalize_obs"], networks[1]["normalize_obs"])} | pairs
    return [f"{name} is {there} there and {here} here" for name, (there, here) in pairs.items() if there != here]


def fit_pixel_scales(config: Config, learner: Learner, spare: Env) -> None:
    """Scale each grid of codes by the highest that `spare` shows. Weights that are loaded bring their own scales."""
    sides = learner.lineup.sides if isinstance(learner, TeamLearner) else {None: None}
    for (tag, side), agent in zip(sides.items(), learner.agents(), strict=True):
        is_loaded = config["resume"] or config["init_from"] or (config["policies"] or {}).get(tag, {}).get("checkpoint")
        for number, image in enumerate(() if is_loaded else agent.problem.observations.images):
            if highest := _highest_code(image, spare, None if side is None else list(side.ids)):
                for encoder in agent.image_encoders():
                    encoder.pixel_scales[number] = 1 / highest
                log.info(
                    f"images: {image.name} is taken for a grid of codes, and divided by {highest}, the highest seen, "
                    f"rather than by its bound of {1 / image.scale:.0f}"
                )


def _highest_code(image: Image, spare: Env, agents: Sequence[int] | None) -> int:
    """The highest value in a small image that holds only small whole numbers. 0 for any other image."""
    most, highest = _CODE_SHARE / image.scale, 0
    if min(image.axes[1:3]) >= _GRID_SIDE or most < 1:
        return 0
    with stream(0, "grid of codes"):
        for obs in _random_play(spare):
            values = (obs if agents is None else obs[:, agents])[..., image.start : image.start + image.size].abs()
            if values.max() > most or not torch.equal(values, values.round()):
                return 0
            highest = max(highest, int(values.max()))
    return highest


def _random_play(env: Env) -> Iterator[Tensor]:
    yield as_vector(env.reset(0), env.observation_groups)
    for _ in range(_TRIAL_STEPS):
        yield as_vector(env.step(env.random_action()).obs, env.observation_groups)
