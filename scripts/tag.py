"""Tag: how trained policies do against random ones, and with --scale its time and memory for many agents."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from results import OUT, ROOT, median_and_each, summary

from noeira_cli import load_policy, make_env

EPISODES = 1_000
MATCHES = [(False, False), (True, False), (False, True), (True, True)]


def match(run: Path, trained: tuple[bool, bool]) -> tuple[float, float]:
    """Catches in an episode, and the steps that a runner lasts. The side that is not trained acts at random."""
    torch.manual_seed(0)
    policy, env = load_policy(run), make_env("tag", EPISODES)
    obs, going = env.reset(seed=1), torch.ones(EPISODES, dtype=torch.bool)
    tags = torch.arange(obs.shape[1]) < env.task.taggers
    catches = lasted = 0.0
    while going.any():
        learned = torch.where(tags, trained[0], trained[1])[:, None]
        step = env.step(torch.where(learned, policy(obs), env.random_action()))
        catches += step.reward[going][:, tags].sum().item()
        lasted += step.acted[going][:, ~tags].float().mean(1).sum().item()
        obs, going = step.obs, going & ~(step.terminated | step.truncated)
    return catches / EPISODES, lasted / EPISODES


def cross_play(seeds: list[int], out: Path) -> None:
    """Both sides learn together. Then each meets the other, and random opponents."""
    for seed in seeds:
        summary(["env=tag", "agent=ppo", f"seed={seed}"], out / f"ppo_tag-{seed}")
    print("| Taggers | Runners | Catches in an episode, of 4 | Steps that a runner lasts, of 200 |\n|---|---|---|---|")
    for trained in MATCHES:
        results = zip(*(match(out / f"ppo_tag-{seed}", trained) for seed in seeds), strict=True)
        cells = [*("trained" if side else "random" for side in trained), *(median_and_each(list(r)) for r in results)]
        print(f"| {' | '.join(cells)} |")


def scale(agents: int, envs: int, batches: int = 3) -> None:
    """Trains for a few batches, compiled, in a process of its own. The first run only fills the cache."""
    job = ["env=tag", "agent=ppo", f"env.num_agents={agents}", f"env.num_envs={envs}", "trainer.compile=true"]
    job += ["trainer.eval_episodes=1", "logger=none"]
    for steps in (envs, 64 * envs * batches):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "noeira_cli", "train", *job, f"total_steps={steps}", f"run_dir={folder}"]
            process = subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr)
            peak = os.wait4(process.pid, 0)[2].ru_maxrss * 1024
            result = json.loads((Path(folder) / "summary.json").read_text())
    rate, phases = result["steps_per_second"], result["phase_seconds"]
    share = phases["collect"] / (phases["collect"] + phases["update"])
    print(f"| {agents:,} | {envs} | {rate:,.0f} | {rate * agents:,.0f} | {share:.0%} | {peak / 1e9:.2f} GB |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=OUT)
    flags = parser.parse_args()
    if flags.scale:
        print("| Agents | Envs | Steps a second | Agent steps a second | Collecting | Peak memory |")
        print("|--:|--:|--:|--:|--:|--:|")
        scale(100, 64)
        scale(1_000, 16)
    else:
        cross_play(flags.seeds, flags.out.absolute())
