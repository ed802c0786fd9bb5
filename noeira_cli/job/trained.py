"""Rebuilds a policy, and the env it was trained on, from a checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gymnasium import Space

from noeira_cli.agents.base import Agent
from noeira_cli.config import load, overrides
from noeira_cli.config.compose import compose
from noeira_cli.config.policies import line_up
from noeira_cli.config.sources import SearchPath
from noeira_cli.config.validate import built_in_class, history_length, refuse_unread, to_plain, validate_section
from noeira_cli.envs.env import Env
from noeira_cli.envs.mujoco_task import MujocoTask
from noeira_cli.envs.multi_agent import Group, Lineup, MultiAgentEnv
from noeira_cli.envs.physics.models import load_model
from noeira_cli.errors import UsageError, log
from noeira_cli.evaluation.policies import Acting, Policy, SampledPolicy, TeamPolicy
from noeira_cli.job.env import evaluation_env, place
from noeira_cli.job.learner import Role, build_agent, roles_of
from noeira_cli.networks.factory import Network
from noeira_cli.runs import checkpoints, upgrade
from noeira_cli.runs.trust import admit
from noeira_cli.spaces.parts import observation_size, pair_from_plain, seen_by_actor
from noeira_cli.system.devices import CPU
from noeira_cli.system.files import user_path
from noeira_cli.system.yaml_files import unescaped

_SAME_TASK = {"env.task", "env.physics", "env.warp.max_contacts", "env.max_episode_steps"}


class LoadedCheckpoint:
    """An opened checkpoint. `arguments` change its config; code it names runs only with `trust`."""

    def __init__(self, path: str | Path, arguments: Sequence[str], trust: bool, with_replay: bool = False) -> None:
        opened = checkpoints.open_checkpoint(user_path(path), with_replay=with_replay)
        opened.report_fallback()
        self.path, self.checkpoint, self.trust = opened.path, opened.checkpoint, trust
        self.replay, saved = opened.replay, opened.checkpoint["config"]
        self.had_no_env = saved.get("env", {}).get("task") == built_in_class("env", "none")
        named = [argument for argument in arguments if overrides.split(argument)[0].partition(".")[0] == "env"]
        if named and self.had_no_env:
            saved = saved | {"env": to_plain(compose(named, SearchPath()))["env"]}
        arguments = [argument for argument in arguments if overrides.split(argument)[0] != "env"]
        # env.randomize=false comes first, so that it does not erase a value that is fixed beside it.
        in_order = sorted(arguments, key=lambda argument: overrides.split(argument)[0] != "env.randomize")
        self.config = load.apply(saved, in_order)
        self.steps = opened.steps
        self._time_limit = self.checkpoint["spaces"]["max_episode_steps"]
        self._arguments, self._given = arguments, overrides.given(arguments)

    def overridden(self) -> dict[str, Any]:
        """The settings that the user's arguments gave, by dotted key, as plain data."""
        return unescaped({overrides.split(line)[0]: overrides.parse(line).value() for line in self._arguments})

    def check_sections(self, *sections: str) -> None:
        """Pass these sections of the config through the trust gate, and validate them."""
        admit(self.config, self._given | {"trust": str(self.trust)}, str(self.path), sections)
        self.config = upgrade.versions(self.config, sections=sections)
        for section in sections:
            self.config[section] = validate_section(section, self.config)
        if self._given:
            refuse_unread(self.config, self.checkpoint["config"], sections)

    def state(self, prefix: str) -> dict[str, Any]:
        """The saved state dict of the module at `prefix`."""
        state = self.checkpoint["state"]
        return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

    def policy(self, network: Network | None = None, sample: bool = False) -> Acting:
        """Rebuild the policy on the CPU, from the checkpoint's spaces. With `sample`, it explores as in training."""
        self.check_sections("agent", *(["network"] if network is None else []))
        lineup = self.lineup()
        policies = [self._rebuild(role, network, sample) for role in self._roles(lineup)]
        policy: Acting = policies[0] if lineup is None else TeamPolicy(lineup, policies)
        return policy.eval().requires_grad_(False)

    def agent(self, network: Network | None = None, tag: str | None = None) -> Agent:
        """Rebuild the whole agent on the CPU: the only one, or that of the policy `tag`."""
        self.check_sections("agent", *(["network"] if network is None else []))
        if (lineup := self.lineup()) is None:
            return self._agent(self._roles(None)[0], network)
        if tag not in lineup.tags:
            raise UsageError(f"{self.path} has the policies {', '.join(lineup.tags)}. Name one, with policy=.")
        return self._agent(self._roles(lineup)[lineup.tags.index(tag)], network)

    def _roles(self, lineup: Lineup | None) -> list[Role]:
        described = self.checkpoint["spaces"]
        masked, period = described.get("masked", False), described.get("control_period")
        if lineup is None:
            return [Role(pair_from_plain(described), self._time_limit, masked=masked, control_period=period)]
        return roles_of(lineup, self._time_limit, masked, period)

    def described_task(self) -> dict[str, Any]:
        """The saved spaces and hardware."""
        return upgrade.hardware(self.checkpoint, load_model)

    def lineup(self) -> Lineup | None:
        """Return the assignment of agents to policies, or None for a single-agent task."""
        groups = self.checkpoint["spaces"].get("groups")
        if groups is None:
            return None
        groups = {name: Group(group["size"], *pair_from_plain(group)) for name, group in groups.items()}
        return line_up(self.config, groups)

    def spaces_of(self, tag: str | None) -> tuple[Space, Space]:
        """The observation and action spaces that the policy `tag`, or a single-agent run's, was trained on."""
        lineup = self.lineup()
        return lineup.sides[tag].spaces if lineup and tag else pair_from_plain(self.checkpoint["spaces"])

    def agent_state(self, tag: str | None) -> dict[str, Any]:
        """Return the saved state dict of the policy `tag`'s agent, or of the only agent in a single-agent run."""
        lineup = self.lineup()
        if lineup is None:
            return self.state("learner.agent.")
        if tag is None:
            raise UsageError(f"{self.path} is from a task with many agents, and this task has one.")
        if tag not in lineup.tags:
            raise UsageError(f"{self.path} has no policy named {tag}. Its policies are {', '.join(lineup.tags)}.")
        return self.state(f"learner.policies.{lineup.tags.index(tag)}.agent.")

    def _agent(self, role: Role, network: Network | None) -> Agent:
        # Use the saved `env` section: the agent's batch sizes were derived from the number of envs in training.
        agent = build_agent(self.config | {"env": self.checkpoint["config"]["env"]}, role, network)
        try:
            agent.load_state_dict(upgrade.state(self.agent_state(role.tag), agent))
        except RuntimeError:
            raise UsageError(
                f"The weights in {self.path} do not fit this network. Use the one it was trained with."
            ) from None
        return agent

    def _rebuild(self, role: Role, network: Network | None, sample: bool) -> Policy:
        agent = self._agent(role, network)
        if sample:
            return SampledPolicy(agent, *role.spaces, self.checkpoint["progress"]["steps"])
        return Policy(agent, *role.spaces)

    def env(self, episodes: int) -> Env:
        """Rebuild the run's env, to evaluate on. It uses native MuJoCo unless the user sets `env.physics`."""
        self.check_sections("env")
        env = evaluation_env(self.config, episodes)
        if "preset" in env.task.reserved_keys and "env.preset" in self._given:
            raise UsageError("env.preset applies only to a new run. Give its settings, such as env.kp, one by one.")
        if "env.history" in self._given and history_length(self.config) > 1:
            raise UsageError("env.history is part of the trained policy, so it applies only to a new run. Drop it.")
        if "env.action_scale" in self._given and isinstance(env.task, MujocoTask) and env.task.scales_its_space:
            log.warning(
                "env.action_scale does not change the policy's actions, which keep the range that it was trained on."
            )
        env.masked &= self.checkpoint["spaces"].get("masked", False)
        # Load the trained task's shared state, unless the user has changed the task's settings.
        changed = {key for key in self._given if key.startswith("env.") and not key.startswith("env.randomize")}
        if changed <= _SAME_TASK and not self.had_no_env:
            env.adopt(self.state("env.task."))
        return place(env, self.config["env"]["physics"], CPU) if "env.physics" in self._given else env


def refuse_misfit(policy: Acting, env: Env) -> None:
    """Raise unless the policy can act in the env."""
    if isinstance(policy, TeamPolicy) and isinstance(env, MultiAgentEnv) and policy.lineup.groups != env.groups:
        then, now = (" and ".join(f"{g.size} {name}" for name, g in x.groups.items()) for x in (policy.lineup, env))
        raise UsageError(
            f"The policies are for {then}, and the env's {now} differ. Use the task that it was trained on."
        )
    takes, has = (observation_size(seen_by_actor(x.observation_space)) for x in (policy, env))
    gives, needs = policy.action_space.shape, env.action_space.shape
    if (takes, gives) != (has, needs) or isinstance(policy, TeamPolicy) != isinstance(env, MultiAgentEnv):
        raise UsageError(
            f"The policy takes {takes} observations and gives actions of shape {gives}, "
            f"but the env has {has} and {needs}. Use the task that it was trained on."
        )
