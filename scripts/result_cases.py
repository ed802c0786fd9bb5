"""The learning benchmarks that results.py runs, by the table that shows them, and the published curves."""

from typing import NamedTuple

ONE, THREE = (0,), (0, 1, 2)

Band = dict[int, tuple[int, int]]
"""A published curve: by step, the mean return and its deviation over seeds."""


class Case(NamedTuple):
    """One row of a table."""

    command: str
    seeds: tuple[int, ...] = THREE
    published: Band | None = None
    goal: int | None = None
    env_id: str | None = None
    """Gymnasium's name for the task, if SBX runs it too."""


def _band(*points: tuple[int, int], steps: tuple[int, ...] = (100_000, 300_000, 600_000, 1_000_000)) -> Band:
    return dict(zip(steps, points, strict=False))


def _paper(agent: str, env: str, published: Band, more: str = "total_steps=100_000", seeds: tuple = THREE) -> Case:
    return Case(f"experiment=paper agent={agent} env={env} {more}".strip(), seeds, published)


# SAC, REDQ and CrossQ: the baselines of SimbaV2 (Lee et al., 2025), v4 tasks, 10 seeds.
# TD3 and DDPG: Tianshou's benchmark (Weng et al., 2022), v3 tasks, 10 seeds.
# PPO: CleanRL's benchmark (Huang et al., 2022), v4 tasks, 3 seeds.
_SAC_CHEETAH = _band((6156, 700), (8593, 964), (10077, 830))
_DDPG_CHEETAH = _band((6308, 1011), (9137, 784))
_REDQ_CHEETAH = _band((3488, 1129), (5464, 594), (7823, 692), steps=(16_666, 33_332, 100_000))
_AT_THE_END = (1_000_000,)
_NARROW_CRITICS = "network.hidden=[256,256] total_steps=100_000"  # CrossQ's 2,048 are too heavy for a CPU
_TIANSHOUS_SIZES = "network.hidden=[256,256] agent.batch_size=256 total_steps=100_000"
PAPER = {
    "paper_sac_cheetah": _paper("sac", "half_cheetah", _SAC_CHEETAH),
    "paper_sac_hopper": _paper("sac", "hopper", _band((1103, 368), (2160, 981))),
    "paper_sac_walker": _paper("sac", "walker2d", _band((690, 241), (2470, 1571))),
    "paper_td3_cheetah": _paper("td3", "half_cheetah", _band((5336, 376), (7546, 717))),
    "paper_ddpg_cheetah": _paper("ddpg", "half_cheetah", _DDPG_CHEETAH),
    "paper_ddpg_cheetah_256": _paper("ddpg", "half_cheetah", _DDPG_CHEETAH, _TIANSHOUS_SIZES),
    "paper_crossq_cheetah": _paper("crossq", "half_cheetah", _band((8112, 896), (10012, 1112)), _NARROW_CRITICS),
    "paper_redq_cheetah": _paper("redq", "half_cheetah", _REDQ_CHEETAH, "total_steps=16_666", ONE),
    "paper_ppo_cheetah": _paper("ppo", "half_cheetah", _band((1443, 46), steps=_AT_THE_END), ""),
    "paper_ppo_hopper": _paper("ppo", "hopper", _band((2383, 272), steps=_AT_THE_END), ""),
    "paper_ppo_walker": _paper("ppo", "walker2d", _band((2288, 572), steps=_AT_THE_END), ""),
}

_GYMNASIUM = {
    "half_cheetah": ("HalfCheetah-v5", 8_500),
    "hopper": ("Hopper-v5", 3_000),
    "walker2d": ("Walker2d-v5", 4_500),
    "ant": ("Ant-v5", 4_500),
    "humanoid": ("Humanoid-v5", 3_000),
}
_DMC_GOALS = {"walker-walk": 900, "cheetah-run": 650, "finger-spin": 800, "cartpole-swingup": 850}
_HELD_OUT = ("walker-run", "reacher-hard", "hopper-hop", "quadruped-walk")  # never tune the recipe on these
FAST = {
    f"fast_{task}": Case(f"experiment=fast env={task}", goal=goal, env_id=env_id)
    for task, (env_id, goal) in _GYMNASIUM.items()
}
FAST |= {f"fast_{task}": Case(f"experiment=fast env=dmc env.id={task}", goal=goal) for task, goal in _DMC_GOALS.items()}
FAST |= {f"fast_{task}": Case(f"experiment=fast env=dmc env.id={task}", ONE) for task in _HELD_OUT}

_RECALL = "env.task=examples/cue_recall.py:CueRecall agent=ppo total_steps=100_000 trainer.eval_episodes=200"
_SPRINT = "experiment=half_cheetah_fast"
LEARNING = {
    "sac_full": Case("env=half_cheetah agent=sac", ONE),
    "sprint_cheetah": Case(_SPRINT),
    "sprint_hopper": Case(f"{_SPRINT} env=hopper"),
    "sprint_walker": Case(f"{_SPRINT} env=walker2d"),
    "sac_cheetah": Case("env=half_cheetah agent=sac total_steps=100_000", ONE),
    "td3_cheetah": Case("env=half_cheetah agent=td3 total_steps=100_000", ONE),
    "ddpg_cheetah": Case("env=half_cheetah agent=ddpg total_steps=100_000", ONE),
    "crossq_cheetah": Case("env=half_cheetah agent=crossq total_steps=100_000 network.hidden=[256,256]", ONE),
    "ppo_cheetah": Case("env=half_cheetah agent=ppo total_steps=2_000_000"),
    "sac_hopper": Case("env=hopper agent=sac total_steps=150_000 trainer.stop_at_return=1000", ONE),
    "sac_pendulum": Case("env=pendulum agent=sac total_steps=15_000"),
    "td3_pendulum": Case("env=pendulum agent=td3 total_steps=20_000"),
    "ddpg_pendulum": Case("env=pendulum agent=ddpg total_steps=20_000"),
    "crossq_pendulum": Case("env=pendulum agent=crossq total_steps=10_000"),
    "redq_pendulum": Case("env=pendulum agent=redq total_steps=5_000"),
    "tdmpc2_pendulum": Case(
        "env=pendulum agent=tdmpc2 total_steps=10_000 agent.num_samples=256 agent.iterations=4", ONE
    ),
    "dqn_cartpole": Case("env=cartpole agent=dqn total_steps=50_000"),
    "ppo_cartpole": Case("env=cartpole agent=ppo total_steps=300_000"),
    "lstm_recall": Case(f"{_RECALL} agent.use_rnn=true agent.bptt_horizon=16"),
    "mlp_recall": Case(f"{_RECALL} agent.bptt_horizon=16"),
    "dqn_knapsack": Case("env.task=examples/knapsack.py:Knapsack agent=dqn total_steps=40_000"),
    "sac_quadruped": Case("env.model=examples/quadruped/scene.xml agent=sac total_steps=120_000", ONE),
    "warp_balance": Case("env=inverted_pendulum agent=ppo env.physics=warp total_steps=200_000"),
}

DATASETS = "outputs/datasets"
"""Where make_datasets.py writes, from the runs of `TEACHER` as they reach `SCORES`."""
SCORES = {"hopper": {"medium": 1400, "expert": 3000}, "half_cheetah": {"medium": 4000, "expert": 7000}}
_SMALL = "network.hidden=[128,128] agent.batch_size=128"
_ONLINE = f"{_SMALL} env.num_envs=4 agent.actor_lr=1e-3 agent.critic_lr=1e-3 trainer.learning_starts=5000"
TEACHER = f"agent=sac {_ONLINE} total_steps=600_000"

_RLPD = f"agent=rlpd {_ONLINE} agent.critics=5 agent.actor_delay=4 trainer.update_ratio=4"
_RLPD = _RLPD.replace("learning_starts=5000", "learning_starts=1000") + " total_steps=60_000"
_COSTS = {"hopper": "agent.critic_bc=0.5", "half_cheetah": "agent.actor_bc=0.01 agent.critic_bc=0.001"}
"""ReBRAC's, as its paper has them for D4RL's medium-replay sets."""


def _from_data(task: str) -> dict[str, Case]:
    expert, replay = (f"env={task} dataset={DATASETS}/{task}-{name}" for name in ("expert.npz", "medium-replay"))
    offline = f"{replay} network.hidden=[128,128] agent.batch_size=256 total_steps=100_000 trainer.eval_every=25_000"
    until_expert = f"trainer.stop_at_return={SCORES[task]['expert']} trainer.eval_every=3000"
    commands = {
        "bc_expert": f"agent=bc {expert} total_steps=20_000",
        "bc": f"agent=bc {offline}",
        "iql": f"agent=iql {offline}",
        "rebrac": f"agent=rebrac {offline} {_COSTS[task]}",
        "sac": f"{TEACHER} env={task} {until_expert}",
        "rlpd": f"{_RLPD} {expert} {until_expert}",
    }
    return {f"data_{name}_{task}": Case(command) for name, command in commands.items()}


FROM_DATA = _from_data("hopper") | _from_data("half_cheetah")

_HIDDEN = "env=pendulum env.task=examples/hidden_velocity.py:HiddenVelocity network.hidden=[64,64] total_steps=40_000"
_CUE = "env.task=examples/cue_recall.py:CueRecall agent=dqn total_steps=10_000 trainer.eval_episodes=200"
LEARNING |= {
    "lstm_dqn_recall": Case(f"{_CUE} agent.use_rnn=true"),
    "mlp_dqn_recall": Case(_CUE),
    "lstm_sac_hidden": Case(f"{_HIDDEN} agent=sac agent.use_rnn=true"),
    "mlp_sac_hidden": Case(f"{_HIDDEN} agent=sac"),
    "lstm_td3_hidden": Case(f"{_HIDDEN} agent=td3 agent.use_rnn=true"),
}

TABLES = {"fast": FAST, "paper": PAPER, "learning": LEARNING, "data": FROM_DATA}
CASES = FAST | PAPER | LEARNING | FROM_DATA
