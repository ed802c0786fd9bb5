"""Builds agents, their replays and their learners from a validated config."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import nn

from noeira_cli.agents.base import Agent, OffPolicyAgent, Problem
from noeira_cli.agents.ppo import PPO
from noeira_cli.config import classes, policies
from noeira_cli.config.compose import Sources, compose, options
from noeira_cli.config.validate import Config, class_arguments, class_of, to_plain, validate_section
from noeira_cli.envs import spaces
from noeira_cli.envs.env import Env
from noeira_cli.envs.lineup import Lineup
from noeira_cli.envs.multi_agent import MultiAgentEnv
from noeira_cli.errors import UsageError
from noeira_cli.networks.factory import Network, Networks
from noeira_cli.networks.world_model import WorldModel
from noeira_cli.randomness import stream
from noeira_cli.training.learners.base import AgentLearner, Learner
from noeira_cli.training.learners.off_policy import OffPolicyLearner
from noeira_cli.training.learners.on_policy import OnPolicyLearner
from noeira_cli.training.learners.team import TeamLearner
from noeira_cli.training.settings import Settings


class Role(NamedTuple):
    """What one agent is built for."""

    spaces: tuple[Space, Space]
    max_episode_steps: int
    agents: int = 1
    tag: str | None = None


def roles_of(lineup: Lineup, max_episode_steps: int) -> list[Role]:
    """One for each policy."""
    return [Role(side.spaces, max_episode_steps, len(side.ids), tag) for tag, side in lineup.sides.items()]


@functools.cache
def built_in_agents() -> dict[str, Any]:
    """Each `agent=` choice and its class."""
    names = options("agent", Sources())
    return {name: class_of("agent", to_plain(compose([f"agent={name}"], Sources()))) for name in names}


def fits(agent_class: type[Agent], env: Env) -> bool:
    """Whether the agent can act in the env."""
    if isinstance(env, MultiAgentEnv):
        return issubclass(agent_class, PPO)
    return ("discrete" if env.discrete else "continuous") in agent_class.actions


def fitting_agents(env: Env) -> list[str]:
    """The `agent=` choices for an env."""
    return [name for name, agent_class in built_in_agents().items() if fits(agent_class, env)]


def build_agent(config: Config, role: Role, network: Network | None) -> Agent:
    """The agent, with fresh weights that follow from the run's seed."""
    actions = spaces.actions_for(role.spaces[1])
    sizes = spaces.observation_size(role.spaces[0]), actions.width, actions.choices
    run = config["total_steps"], config["env"]["num_envs"], role.agents, config["trainer"].get("processes", 1)
    problem = Problem(*sizes, role.max_episode_steps, *run)
    with _naming(role.tag), stream(config["seed"], "weights" if role.tag is None else f"weights of {role.tag}"):
        if role.tag is not None:
            config = policies.own_config(config, role.tag)
            config |= {section: validate_section(section, config) for section in ("agent", "network")}
        return class_of("agent", config)(problem, _networks(config, network), **class_arguments("agent", config)).eval()


@contextmanager
def _naming(tag: str | None) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise error if tag is None else UsageError(f"For the policy {tag}: {error}") from None


def _networks(config: Config, given: Network | None) -> Networks:
    normalize_obs, actor_hidden = config["network"].get("normalize_obs", False), config["network"].get("actor_hidden")
    if given is not None:
        return Networks(_checked(given), _checked(given), normalize_obs)
    critic = functools.partial(class_of("network", config), **class_arguments("network", config))
    actor = critic if actor_hidden is None else functools.partial(critic, hidden=actor_hidden)
    if config["network"]["_target_"].startswith("noeira_cli."):
        return Networks(actor, critic, normalize_obs)
    return Networks(_checked(actor), _checked(critic), normalize_obs)


def _checked(network: Network) -> Network:
    """A user's network, tried out as it is built."""

    def build(inputs: int, outputs: int) -> nn.Module:
        try:
            module = network(inputs, outputs)
            if isinstance(module, WorldModel) or torch.get_default_device().type == "meta":
                return module
            with torch.no_grad():
                shape = list(module.eval()(torch.zeros(3, inputs)).shape)
        except Exception as error:  # a user's class may fail in any way
            if torch.get_default_device().type == "meta":
                raise RuntimeError from error
            raise UsageError(f"The network failed for {inputs} inputs. {classes.user_error(error)}") from None
        if shape != [3, outputs] or not any(parameter.requires_grad for parameter in module.parameters()):
            raise UsageError(
                f"The network must have parameters, and map [B, inputs] to [B, outputs]. Built with ({inputs}, "
                f"{outputs}), it maps [3, {inputs}] to {shape}."
            )
        return module

    return build


def refuse_misfit(config: Config, env: Env) -> None:
    """Raise unless the agent can act in the env, naming those that can."""
    if not fits(class_of("agent", config), env):
        kind = "discrete" if env.discrete else "continuous"
        why = (
            "which has many agents"
            if isinstance(env, MultiAgentEnv)
            else f"whose actions are {kind} ({env.action_space})"
        )
        raise UsageError(
            f"agent={config['agent']['name']} does not fit env={config['env']['name']}, {why}. "
            f"Use {' or '.join(f'agent={name}' for name in fitting_agents(env))}."
        )


def build_learner(config: Config, env: Env, network: Network | None, device: torch.device) -> Learner:
    """Everything that acts and learns in `env`, or in a larger batch of it, on `device`."""
    refuse_misfit(config, env)
    one: Callable[..., Any] = functools.partial(_build_one, config, network, device)
    if not isinstance(env, MultiAgentEnv):
        if config.get("policies"):
            raise UsageError(
                f"policies is for tasks with many agents, and env={config['env']['name']} has one. Drop it."
            )
        return one(Role((env.observation_space, env.action_space), env.max_episode_steps))
    lineup = policies.line_up(config, env.groups)
    frozen = [side.frozen for side in lineup.sides.values()]
    if all(frozen):
        raise UsageError("Every policy is frozen, so nothing would learn. To score them, use noeira eval.")
    return TeamLearner(lineup, list(map(one, roles_of(lineup, env.max_episode_steps), frozen))).to(device)


def _build_one(
    config: Config, network: Network | None, device: torch.device, role: Role, frozen: bool = False
) -> AgentLearner:
    agent, settings = build_agent(config, role, network), Settings(**config["trainer"])
    with device:  # the replay is too large to make on the host first
        replay = class_of("replay", config)(agent.layout, **class_arguments("replay", config))
    if isinstance(agent, PPO):
        return OnPolicyLearner(agent, replay, role.spaces, settings, frozen).to(device)
    assert isinstance(agent, OffPolicyAgent)
    return OffPolicyLearner(agent, replay, role.spaces, settings).to(device)
