"""Builds agents, their replays and their learners from a validated config."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn

from noeira_cli.agents.base import Agent, OffPolicyAgent, OnPolicyAgent, Problem
from noeira_cli.config import policies
from noeira_cli.config.arguments import explain_unknown_argument
from noeira_cli.config.policies import line_up
from noeira_cli.config.validate import (
    Config,
    any_of,
    choices_where,
    class_arguments,
    class_of,
    dataset_share,
    history_length,
    validate_section,
)
from noeira_cli.datasets.dataset import Dataset
from noeira_cli.envs.actions import actions_for
from noeira_cli.envs.env import Env
from noeira_cli.envs.hosted.task import GoalFunction, HostedTask
from noeira_cli.envs.multi_agent import Lineup, MultiAgentEnv
from noeira_cli.errors import SILENT, Printer, UsageError
from noeira_cli.evaluation.policies import Policy
from noeira_cli.job.env import reference_env
from noeira_cli.networks.factory import Network, Networks, kind_of
from noeira_cli.replay.base import GoalReplay, Goals
from noeira_cli.replay.experience import Experience
from noeira_cli.replay.frames import with_frame_numbers
from noeira_cli.settings import Settings
from noeira_cli.spaces.mirror import Mirror
from noeira_cli.spaces.observations import Observations
from noeira_cli.spaces.parts import Part, find_part, observation_size, seen_by_actor, source_of
from noeira_cli.system import imports
from noeira_cli.system.randomness import stream
from noeira_cli.training.learners.base import AgentLearner, Learner
from noeira_cli.training.learners.from_data import MixedLearner, OfflineLearner
from noeira_cli.training.learners.off_policy import OffPolicyLearner
from noeira_cli.training.learners.on_policy import OnPolicyLearner
from noeira_cli.training.learners.team import TeamLearner


class Role(NamedTuple):
    """What one agent is built for: its spaces and time limit, and in a multi-agent task its policy's size and tag."""

    spaces: tuple[Space, Space]
    max_episode_steps: int
    agents: int = 1
    tag: str | None = None
    masked: bool = False
    control_period: float | None = None


def roles_of(lineup: Lineup, max_episode_steps: int, masked: bool, control_period: float | None) -> list[Role]:
    """Return a `Role` for each of the lineup's policies."""
    return [
        Role(side.spaces, max_episode_steps, len(side.ids), tag, masked, control_period)
        for tag, side in lineup.sides.items()
    ]


def fits(agent_class: type[Agent], env: Env) -> bool:
    """Whether the agent can act in the env."""
    if isinstance(env, MultiAgentEnv):
        return agent_class.many_agents
    return ("discrete" if env.discrete else "continuous") in agent_class.actions


def fitting_agents(env: Env, has_data: bool = True) -> list[str]:
    """List the `agent=` choices that can act in `env`. Without data, those that need some are left out."""
    return choices_where("agent", lambda agent: fits(agent, env) and (has_data or agent.needs_dataset == "no"))


def build_agent(config: Config, role: Role, network: Network | None) -> Agent:
    """Build the agent, with initial weights seeded from the run's seed."""
    agent_class, actions = class_of("agent", config), actions_for(role.spaces[1])
    observations = role.spaces[0] if agent_class.privileged_critic else seen_by_actor(role.spaces[0])
    with (
        _errors_name_policy(role.tag),
        stream(config["seed"], "weights" if role.tag is None else f"weights of {role.tag}"),
    ):
        if role.tag is not None:
            config = policies.own_config(config, role.tag)
            config |= {section: validate_section(section, config) for section in ("agent", "network")}
        inputs = Observations.of(observations, role.spaces[1] if role.masked else None)
        inputs = inputs._replace(history=history_length(config))
        networks = _networks(config, network, inputs, source_of(observations) or seen_by_actor(observations))
        if networks.cnn is not None:
            inputs = inputs._replace(images=networks.cnn.layout.images, frame_stack=networks.cnn.layout.frame_stack)
        problem = Problem(
            observation_size=observation_size(observations) + inputs.added_size,
            action_size=actions.width,
            choices=actions.choices,
            max_episode_steps=role.max_episode_steps,
            total_steps=config["total_steps"],
            num_envs=config["env"]["num_envs"],
            agents=role.agents,
            processes=config["trainer"]["processes"],
            observations=inputs,
            control_period=role.control_period,
        )
        try:
            agent = agent_class(problem, networks, **class_arguments("agent", config)).eval()
        except TypeError as error:
            explain_unknown_argument("agent", agent_class, error)
            raise
        if problem.actor_observation_size < problem.observation_size and torch.get_default_device().type != "meta":
            _refuse_an_actor_that_sees_everything(agent, role)
    return agent


@torch.no_grad()
def _refuse_an_actor_that_sees_everything(agent: Agent, role: Role) -> None:
    try:
        policy = Policy(agent, *role.spaces)
        policy(torch.zeros(2, policy.observation_size), torch.ones(2, policy.inputs.mask_size))
    except RuntimeError:
        raise UsageError(
            f"{type(agent).__name__}'s actor cannot act without the critic-only observation groups. "
            "Build its network with problem.actor_network(networks.actor, outputs)."
        ) from None


@contextmanager
def _errors_name_policy(tag: str | None) -> Iterator[None]:
    """Prefix a UsageError from the block with the policy's tag, if there is one."""
    try:
        yield
    except UsageError as error:
        raise error if tag is None else UsageError(f"For the policy {tag}: {error}") from None


def _networks(config: Config, given: Network | None, inputs: Observations, space: Space) -> Networks:
    normalize_obs, actor_hidden = config["network"].get("normalize_obs", False), config["network"].get("actor_hidden")
    if given is not None:
        return Networks(_checked(given), _checked(given), normalize_obs)
    cnn, critic = None, functools.partial(class_of("network", config), **class_arguments("network", config))
    if kind_of(class_of("network", config)) == "images":
        if not (images := inputs.find_images(config["network"].get("channels", "auto"))):
            raise UsageError(
                f"network={config['network']['name']} needs images, and the observation is {space}. Use network=mlp."
            )
        frames = max(inputs.history, config["network"].get("frame_stack", 1))
        cnn = critic(images, inputs.mask_size, **({"frame_stack": frames} if inputs.history > 1 else {}))
        critic = cnn.head
    actor = critic if actor_hidden is None else functools.partial(critic, hidden=actor_hidden)
    if cnn is not None or imports.is_noeiras(config["network"]["_target_"]):
        return Networks(actor, critic, normalize_obs, cnn)
    return Networks(_checked(actor), _checked(critic), normalize_obs)


def _checked(network: Network) -> Network:
    """Wrap a user's network factory so that each module it builds is tested with a forward pass."""

    def build(inputs: int, outputs: int) -> nn.Module:
        try:
            module = network(inputs, outputs)
            if kind_of(module) == "world model" or torch.get_default_device().type == "meta":
                return module
            with torch.no_grad():
                shape = list(module.eval()(torch.zeros(3, inputs)).shape)
        except Exception as error:  # a user's class may fail in any way
            if torch.get_default_device().type == "meta":
                raise RuntimeError from error
            raise UsageError(f"The network failed for {inputs} inputs. {imports.user_error(error)}") from None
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
        why = f"whose actions are {'discrete' if env.discrete else 'continuous'} ({env.action_space})"
        raise UsageError(
            f"agent={config['agent']['name']} does not fit env={config['env']['name']}, "
            f"{'which has many agents' if isinstance(env, MultiAgentEnv) else why}. "
            f"Use {' or '.join(f'agent={name}' for name in fitting_agents(env, bool(config['dataset'])))}."
        )


def try_agent_on_env(config: Config) -> None:
    """Build one environment, and raise if that fails or the agent cannot act in it."""
    if class_of("env", config).playable:
        with Printer(SILENT), closing(reference_env(config, 1)) as env:
            refuse_misfit(config, env)


def build_learner(
    config: Config, env: Env, network: Network | None, device: torch.device, dataset: Dataset | None = None
) -> Learner:
    """Build the learner, with its agents and replays, on `device`. `env` may be a smaller batch than the run's."""

    def build_one(role: Role, **options: bool) -> AgentLearner:
        agent = build_agent(config, role, network)
        if isinstance(agent, OffPolicyAgent):
            return _off_policy_learner(config, env, agent, role, device, dataset).to(device)
        assert isinstance(agent, OnPolicyAgent)
        with device:
            rollout = class_of("replay", config)(agent.layout, **class_arguments("replay", config))
        return OnPolicyLearner(agent, rollout, role.spaces, Settings(**config["trainer"]), **options).to(device)

    refuse_misfit(config, env)
    period = env.task.hardware().get("control_period")
    if not isinstance(env, MultiAgentEnv):
        if config.get("policies"):
            name = config["env"]["name"]
            raise UsageError(f"policies is for tasks with many agents, and env={name} has one. Drop it.")
        spaces = env.observation_space, env.action_space
        learner = build_one(Role(spaces, env.max_episode_steps, masked=env.masked, control_period=period))
        if (symmetry := env.task.find_symmetry()) is not None:
            if isinstance(learner, OnPolicyLearner) and learner.agent.layout.memory_size:
                raise UsageError("An LSTM's saved state has no mirror image. Set env.mirror=false, or use env.history.")
            learner.mirror = Mirror(symmetry, learner.inputs).to(device)
        return learner
    lineup = line_up(config, env.groups)
    if all(side.frozen for side in lineup.sides.values()):
        raise UsageError("Every policy is frozen, so nothing would learn. To score them, use noeira eval.")
    roles = zip(roles_of(lineup, env.max_episode_steps, env.masked, period), lineup.sides.values(), strict=True)
    return TeamLearner(lineup, [build_one(role, frozen=side.frozen) for role, side in roles]).to(device)


def _off_policy_learner(
    config: Config, env: Env, agent: OffPolicyAgent, role: Role, device: torch.device, dataset: Dataset | None
) -> OffPolicyLearner:
    replay_class, name = class_of("replay", config), config["replay"]["name"]
    relabels = issubclass(replay_class, GoalReplay)
    if relabels and agent.layout.observations.history > 1:
        raise UsageError(f"replay={name} cannot change the goals of earlier observations. Drop env.history.")
    if relabels:
        agent.layout = agent.layout._replace(groups=())  # its goals are columns of flat rows
    if agent.layout.window and not replay_class.gives_steps:
        fitting = any_of("replay", lambda other: getattr(other, "gives_steps", False))
        raise UsageError(f"This agent learns from consecutive steps, which replay={name} cannot give. Use {fitting}.")
    layout = with_frame_numbers(agent.layout) if agent.layout.observations.images else agent.layout

    def experience(copies: int, more_frames: int = 0, **sizes: int) -> Experience:
        sized = layout._replace(copies=copies)
        with device:  # the replay is too large to make on the host first
            return Experience(replay_class(sized, **class_arguments("replay", config) | sizes), sized, more_frames)

    common = role.spaces, Settings(**config["trainer"])
    if dataset is None:
        learner = OffPolicyLearner(agent, experience(layout.copies), *common)
    else:
        agent.see_dataset(torch.from_numpy(dataset.returns), dataset.longest_episode)
        rows = dataset.lanes * max(dataset.most_steps, env.max_episode_steps) if relabels else dataset.count
        data, share = experience(dataset.lanes, dataset.most_starts, capacity=rows), dataset_share(config)
        if share == 1:
            learner = OfflineLearner(agent, data, *common)
        else:
            learner = MixedLearner(agent, experience(layout.copies), *common, data, share)
    for source, count in learner.draws.items():
        if isinstance(replay := source.replay, GoalReplay):
            goals = _find_goals(env, replay, name, layout.observations, device)
            is_played = learner.collects and source is learner.own
            replay.connect(goals if is_played else goals._replace(send_infos_to=None), learner.most_updates, count)
    return learner


_TRIAL_BATCH = 7


def _find_goals(env: Env, replay: GoalReplay, choice: str, inputs: Observations, device: torch.device) -> Goals:
    """Describe the goals of an env for `replay=choice` on `device`, or raise if it has none that can be relabelled."""
    space = source_of(env.observation_space) or env.observation_space
    achieved, desired = find_part(space, "achieved_goal"), find_part(space, "desired_goal")
    if achieved is None or desired is None:
        raise UsageError(
            f"replay={choice} needs a Dict observation with an achieved_goal and a desired_goal, not {space}. "
            "Use replay=uniform."
        )
    images = {image.start for image in inputs.images}
    if achieved.space.shape != desired.space.shape or any(g.one_hot or g.start in images for g in (achieved, desired)):
        raise UsageError(f"replay={choice} needs both goals to be a Box or MultiBinary of one shape, and not images.")
    if replay.length < env.max_episode_steps:
        raise UsageError(
            f"replay={choice} must hold a whole episode of each environment. Raise replay.capacity to "
            f"{env.max_episode_steps * replay.copies:,}, or lower env.max_episode_steps."
        )
    if replay.reward_spec is not None:
        name, reward, on_device = "replay.reward", imports.locate_callable("replay.reward", replay.reward_spec), True
    elif callable(method := getattr(env.task, "compute_reward", None)):
        name, reward, on_device = "compute_reward", method, env.traceable and env.device == device
    else:
        raise UsageError(
            f"replay={choice} needs the reward for any goal. Give the environment a compute_reward method, "
            "or name a torch function with replay.reward=my_file.py:reward."
        )
    shape, columns = achieved.space.shape, (_column(achieved, inputs), _column(desired, inputs))
    goals = Goals(*columns, shape, reward, on_device, env.device)
    if device.type == "meta":  # it is built only to be measured
        return goals
    terminated = getattr(env.task, "compute_terminated", None) if replay.changes_endings else None
    if isinstance(reward, GoalFunction):
        assert isinstance(env.task, HostedTask)
        terminated = terminated if terminated and terminated.is_implemented() else None
        return goals._replace(terminated=terminated, send_infos_to=env.task.send_infos_to)
    where = device if on_device else env.device
    _try_on_tensors(name, reward, shape, where)
    if not callable(terminated) or (on_device and not (env.traceable and env.device == device)):
        return goals
    _try_on_tensors("compute_terminated", terminated, shape, where)
    return goals._replace(terminated=terminated)


def _column(part: Part, inputs: Observations) -> int:
    """A part's first column in a stored observation, which starts with the mask and two digits for each frame."""
    frame_numbers = 2 * inputs.frame_stack if inputs.images else 0
    return (
        inputs.mask_size + frame_numbers + part.start - sum(one.size for one in inputs.images if one.start < part.start)
    )


def _try_on_tensors(name: str, function: Callable[..., Tensor], shape: tuple[int, ...], device: torch.device) -> None:
    goals = torch.zeros(_TRIAL_BATCH, *shape, device=device)
    try:
        result = function(goals, goals)
    except Exception as error:  # a user's function may fail in any way
        raise UsageError(f"{name}(achieved, desired) failed on tensors. {imports.user_error(error)}") from None
    if not isinstance(result, Tensor) or result.shape != (_TRIAL_BATCH,):
        raise UsageError(
            f"{name}(achieved, desired) must map two batches of goals, {list(goals.shape)}, to a tensor [B]."
        )
