"""Rebuilds a policy, and the env it was trained on, from a checkpoint."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from noeira_cli.build.env import place, reference_env
from noeira_cli.build.learner import Role, build_agent, roles_of
from noeira_cli.build.lineup import line_up
from noeira_cli.config import overrides, policies, stored
from noeira_cli.config.validate import Config, validate_section
from noeira_cli.envs import spaces
from noeira_cli.envs.env import Env
from noeira_cli.envs.lineup import Lineup
from noeira_cli.envs.multi_agent import Group, MultiAgentEnv
from noeira_cli.errors import UsageError
from noeira_cli.hardware.devices import CPU
from noeira_cli.networks.factory import Network
from noeira_cli.paths import user_path
from noeira_cli.runs import store
from noeira_cli.runs.trust import refuse_foreign_code
from noeira_cli.training.learners.base import Learner
from noeira_cli.training.learners.team import TeamLearner
from noeira_cli.training.policies import Acting, Policy, TeamPolicy

_SAME_TASK = {"env.task", "env.physics", "env.max_episode_steps"}


class LoadedCheckpoint:
    """An opened checkpoint. `arguments` change its config; code it names runs only with `trust`."""

    def __init__(self, path: str | Path, arguments: Sequence[str], trust: bool, warn: Callable[[str], None]) -> None:
        opened = store.open_checkpoint(user_path(path))
        opened.report_fallback(warn)
        self.path, self.checkpoint, self.trust = opened.path, opened.checkpoint, trust
        self.config = stored.apply(self.checkpoint["config"], arguments)
        self._limit = self.checkpoint["spaces"]["max_episode_steps"]
        self._named = [overrides.split(argument)[0] for argument in arguments]

    def _check_sections(self, *sections: str) -> None:
        if not self.trust:
            refuse_foreign_code(self.config, self._named, sections)
        for section in sections:
            self.config[section] = validate_section(section, self.config)

    def _state(self, prefix: str) -> dict[str, Any]:
        state = self.checkpoint["state"]
        return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

    def policy(self, network: Network | None = None) -> Acting:
        """The policy, on the CPU. It needs no task: the spaces are in the checkpoint."""
        self._check_sections("agent", *(["network"] if network is None else []))
        if (lineup := self.lineup()) is None:
            described = self.checkpoint["spaces"]
            policy: Acting = self._rebuild(Role(spaces.pair_from_plain(described), self._limit), network)
        else:
            policy = TeamPolicy(lineup, [self._rebuild(role, network) for role in roles_of(lineup, self._limit)])
        return policy.eval().requires_grad_(False)

    def lineup(self) -> Lineup | None:
        """Its policies' agents, if its task has many."""
        groups = self.checkpoint["spaces"].get("groups")
        if groups is None:
            return None
        groups = {name: Group(group["size"], *spaces.pair_from_plain(group)) for name, group in groups.items()}
        return line_up(self.config, groups)

    def agent_state(self, tag: str | None) -> dict[str, Any]:
        """The state of the agent behind one policy."""
        lineup = self.lineup()
        if lineup is None:
            return self._state("learner.agent.")
        if tag not in lineup.tags:
            raise UsageError(f"{self.path} has no policy named {tag}. Its policies are {', '.join(lineup.tags)}.")
        return self._state(f"learner.policies.{lineup.tags.index(tag)}.agent.")

    def _rebuild(self, role: Role, network: Network | None) -> Policy:
        # The agent's sizes were solved for the batch that it trained on.
        agent = build_agent(self.config | {"env": self.checkpoint["config"]["env"]}, role, network)
        try:
            agent.load_state_dict(self.agent_state(role.tag))
        except RuntimeError:
            raise UsageError(
                f"The weights in {self.path} do not fit this network. Use the one it was trained with."
            ) from None
        return Policy(agent, *role.spaces)

    def env(self, num_envs: int, warn: Callable[[str], None]) -> Env:
        """The run's task. Its physics is native MuJoCo, the reference, unless the user names another."""
        self._check_sections("env")
        env = reference_env(self.config, num_envs)
        # A task that the user has changed keeps what its own constructor made.
        if {key for key in self._named if key.startswith("env.")} <= _SAME_TASK:
            env.adopt(self._state("env.task."))
        return place(env, self.config["env"]["physics"], CPU, warn) if "env.physics" in self._named else env


def load_starting_weights(config: Config, learner: Learner, warn: Callable[[str], None]) -> None:
    """Give each policy that names a `checkpoint` the weights and statistics of the policy with its tag there."""
    for tag, entry in policies.entries(config["policies"]).items():
        if entry.get("checkpoint"):
            assert isinstance(learner, TeamLearner)
            source, agent = LoadedCheckpoint(entry["checkpoint"], (), False, warn), learner.member(tag).agent
            own, theirs = agent.weights(), source.agent_state(tag)
            optimisers = tuple({name.partition(".")[0] + "." for name in agent.state_dict().keys() - own.keys()})
            theirs = {name: tensor for name, tensor in theirs.items() if name in own or not name.startswith(optimisers)}
            now, then = (policies.own_config(one, tag)["network"].get("activation") for one in (config, source.config))
            differing = [k for k in own | theirs if k not in own or k not in theirs or own[k].shape != theirs[k].shape]
            if differing or now != then:
                raise UsageError(
                    f"policies.{tag}.checkpoint: the policy in {source.path} does not fit this one, at "
                    f"{differing[0] if differing else 'network.activation'}. Use the settings that it was trained with."
                )
            agent.load_state_dict(theirs, strict=False)


def refuse_misfit(policy: Acting, env: Env) -> None:
    """Raise unless the policy can act in the env."""
    if isinstance(policy, TeamPolicy) and isinstance(env, MultiAgentEnv) and policy.lineup.groups != env.groups:
        then, now = (" and ".join(f"{g.size} {name}" for name, g in x.groups.items()) for x in (policy.lineup, env))
        raise UsageError(
            f"The policies are for {then}, and the env's {now} differ. Use the task that it was trained on."
        )
    sizes = [
        (spaces.observation_size(spaces.seen_by_actor(x.observation_space)), x.action_space.shape)
        for x in (policy, env)
    ]
    if sizes[0] != sizes[1] or isinstance(policy, TeamPolicy) != isinstance(env, MultiAgentEnv):
        raise UsageError(
            f"The policy takes {sizes[0][0]} observations and gives actions of shape {sizes[0][1]}, "
            f"but the env has {sizes[1][0]} and {sizes[1][1]}. Use the task that it was trained on."
        )
