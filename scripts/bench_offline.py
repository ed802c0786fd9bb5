"""Learning from a file of make_datasets.py: the cost of loading it, and IQL beside d3rlpy's.

d3rlpy pins an old Gymnasium, so install it apart, and put that folder on PYTHONPATH:
pip install --no-deps --target FOLDER d3rlpy gym gym-notices structlog colorama dataclasses-json "marshmallow<4" \\
    typing-inspect
"""

import argparse
import resource
import tempfile
import time

import numpy as np
import torch
from result_cases import DATASETS

from noeira_cli import evaluate, load_config, make_env, train
from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath
from noeira_cli.errors import SILENT
from noeira_cli.job.build import built
from noeira_cli.report.display import Display

TASK, EPISODES = "half_cheetah", 10
FILE = f"{DATASETS}/{TASK}-medium.npz"
JOB = ["agent=iql", f"env={TASK}", f"dataset={FILE}", "device=cpu", "logger=none"]


def loading() -> None:
    """Check the file and fill the replay, and say by how much that raised the process's peak memory."""
    config, began = resolve(JOB, SearchPath()), time.perf_counter()
    make_env(TASK)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with built(config, Display(SILENT)) as (_, engine, _):
        engine.reset()
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    size = sum(array.nbytes for array in np.load(FILE).values())
    print(f"{size / 1e6:.0f} MB of arrays load in {seconds:.1f} s, and {peak * 1024 / 1e6:.0f} MB")


def ours(seed: int, updates: int) -> tuple[float, float]:
    """The return, and updates a second."""
    with tempfile.TemporaryDirectory() as folder:
        job = [*JOB, f"seed={seed}", f"total_steps={updates}", "trainer.eval_every=0", f"run_dir={folder}"]
        job.append(f"trainer.threads={torch.get_num_threads()}")
        speed = train(load_config(job), quiet=True)["steps_per_second"]
        return evaluate(folder, EPISODES)["mean_return"], speed


def theirs(seed: int, updates: int) -> tuple[float, float]:
    """As `ours`, with the paper's scale of rewards and its cosine schedule, on the same episodes."""
    import d3rlpy

    arrays = np.load(FILE)
    data = d3rlpy.dataset.MDPDataset(*(arrays[name] for name in ("obs", "action", "reward", "terminated", "truncated")))
    d3rlpy.seed(seed)
    cosine = d3rlpy.optimizers.CosineAnnealingLRFactory(T_max=updates)
    iql = d3rlpy.algos.IQLConfig(
        actor_optim_factory=d3rlpy.optimizers.AdamFactory(lr_scheduler_factory=cosine),
        reward_scaler=d3rlpy.preprocessing.ReturnBasedRewardScaler(multiplier=1000),
    ).create()
    times: list[float] = []
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    iql.fit(data, updates, updates, callback=lambda *_: times.append(time.perf_counter()), **quiet)

    class Policy(torch.nn.Module):
        def forward(self, obs: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(iql.predict(obs.numpy()))

    score = evaluate(Policy(), EPISODES, env=make_env(TASK, EPISODES))["mean_return"]
    return score, (updates - 1) / (times[-1] - times[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--updates", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    loading()
    for seed in flags.seeds:
        for name, run in (("noeira", ours), ("d3rlpy", theirs)):
            torch.set_num_threads(flags.threads)
            print("seed {}, {}: return {:,.0f} at {:,.0f} updates/s".format(seed, name, *run(seed, flags.updates)))
