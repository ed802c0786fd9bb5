"""Starts a new run from another's weights: `init_from`, and a policy's own `checkpoint`."""

import hashlib
from collections.abc import Callable
from typing import Any

from noeira_cli.agents.base import Agent
from noeira_cli.build.policy import LoadedCheckpoint
from noeira_cli.config import policies
from noeira_cli.config.validate import Config
from noeira_cli.errors import UsageError
from noeira_cli.report.display import env_label
from noeira_cli.report.grouping import distinguishing
from noeira_cli.runs import provenance
from noeira_cli.runs.folder import BEST, LAST, owner_of, read_summary
from noeira_cli.training.learners.base import Learner
from noeira_cli.training.learners.team import TeamLearner
from noeira_cli.yaml_files import flatten

_LISTED = 6
_ADDED_LATER = (".pixel_scales", ".steps_explored")
"""Buffers that older checkpoints lack."""


def load_starting_weights(config: Config, learner: Learner, warn: Callable[[str], None]) -> LoadedCheckpoint | None:
    """Load each agent's weights and normalisers, and none of its optimisers' state. Returns `init_from`, opened."""
    shared = LoadedCheckpoint(config["init_from"], (), False, warn) if config.get("init_from") else None
    entries = policies.entries(config["policies"])
    for tag in learner.lineup.tags if isinstance(learner, TeamLearner) else [None]:
        agent = learner.member(tag).agent if isinstance(learner, TeamLearner) and tag else learner.agents()[0]
        if tag and (own := entries.get(tag, {}).get("checkpoint")):
            _load(agent, tag, LoadedCheckpoint(own, (), False, warn), config, f"policies.{tag}.checkpoint", warn)
        elif shared is not None:
            _load(agent, tag, shared, config, "init_from", warn)
    return shared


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
