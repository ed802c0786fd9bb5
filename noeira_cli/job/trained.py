"""Rebuilds a policy, and the env it was trained on, from a checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gymnasium import Space

from noeira_cli.config import load, overrides
from noeira_cli.config.policies import line_up
from noeira_cli.config.validate import refuse_unread, validate_section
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

_SAME_TASK = {"env.task", "env.physics", "env.max_episode_steps"}


class LoadedCheckpoint:
    """An opened checkpoint. `arguments` change its config; code it names runs only with `trust`."""

    def __init__(self, path: str | Path, arguments: Sequence[str], trust: bool) -> None:
        opened = checkpoints.open_checkpoint(user_path(path))
        opened.report_fallback()
        self.path, self.checkpoint, self.trust = opened.path, opened.checkpoint, trust
        # env.randomize=false comes first, so that it does not erase a value that is fixed beside it.
        in_order = sorted(arguments, key=lambda argument: overrides.split(argument)[0] != "env.randomize")
        self.config = load.apply(self.checkpoint["config"], in_order)
        self.steps = opened.steps
        self._time_limit = self.checkpoint["spaces"]["max_episode_steps"]
        self._arguments, self._given = arguments, overrides.given(arguments)

    def overridden(self) -> dict[str, Any]:
        """The settings that the user's arguments gave, by dotted key, as plain data."""
        return unescaped({overrides.split(line)[0]: overrides.parse(line).value() for line in self._arguments})

    def _check_sections(self, *sections: str) -> None:
        admit(self.config, self._given | {"trust": str(self.trust)}, str(self.path), sections)
        if "env" in sections:
            self.config = upgrade.versions(self.config, sections=["env"])
        for section in sections:
            self.config[section] = validate_section(section, self.config)
        if self._given:
            refuse_unread(self.config, self.checkpoint["config"], sections)

    def _state(self, prefix: str) -> dict[str, Any]:
        state = self.checkpoint["state"]
        return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

    def policy(self, network: Network | None = None, sample: bool = False) -> Acting:
        """Rebuild the policy on the CPU, from the checkpoint's spaces. With `sample`, it explores as in training."""
        self._check_sections("agent", *(["network"] if network is None else []))
        described = self.checkpoint["spaces"]
        masked = described.get("masked", False)
        if (lineup := self.lineup()) is None:
            role = Role(pair_from_plain(described), self._time_limit, masked=masked)
            policy: Acting = self._rebuild(role, network, sample)
        else:
            roles = roles_of(lineup, self._time_limit, masked)
            policy = TeamPolicy(lineup, [self._rebuild(role, network, sample) for role in roles])
        return policy.eval().requires_grad_(False)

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
            return self._state("learner.agent.")
        if tag is None:
            raise UsageError(f"{self.path} is from a task with many agents, and this task has one.")
        if tag not in lineup.tags:
            raise UsageError(f"{self.path} has no policy named {tag}. Its policies are {', '.join(lineup.tags)}.")
        return self._state(f"learner.policies.{lineup.tags.index(tag)}.agent.")

    def _rebuild(self, role: Role, network: Network | None, sample: bool) -> Policy:
        # Use the saved `env` section: the agent's batch sizes were derived from the number of envs in training.
        agent = build_agent(self.config | {"env": self.checkpoint["config"]["env"]}, role, network)
        try:
            agent.load_state_dict(upgrade.state(self.agent_state(role.tag), agent))
        except RuntimeError:
            raise UsageError(
                f"The weights in {self.path} do not fit this network. Use the one it was trained with."
            ) from None
        if sample:
            return SampledPolicy(agent, *role.spaces, self.checkpoint["progress"]["steps"])
        return Policy(agent, *role.spaces)

    def env(self, episodes: int) -> Env:
        """Rebuild the run's env, to evaluate on. It uses native MuJoCo unless the user sets `env.physics`."""
        self._check_sections("env")
        env = evaluation_env(self.config, episodes)
        if "preset" in env.task.reserved_keys and "env.preset" in self._given:
            raise UsageError("env.preset applies only to a new run. Give its settings, such as env.kp, one by one.")
        if "env.action_scale" in self._given and isinstance(env.task, MujocoTask) and env.task.scales_its_space:
            log.warning(
                "env.action_scale does not change the policy's actions, which keep the range that it was trained on."
            )
        env.masked &= self.checkpoint["spaces"].get("masked", False)
        # Load the trained task's shared state, unless the user has changed the task's settings.
        if {key for key in self._given if key.startswith("env.") and not key.startswith("env.randomize")} <= _SAME_TASK:
            env.adopt(self._state("env.task."))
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
