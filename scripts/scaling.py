"""Two checks on pendulum: a sweep that is killed halfway and continued, and training on two nodes over loopback."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NOEIRA = [sys.executable, "-m", "noeira_cli"]
SMALL = "env=pendulum agent=sac network.hidden=[64,64] agent.batch_size=128 logger=none device=cpu"
POOR = "total_steps=6_000 agent.actor_lr=1e-6 agent.critic_lr=1e-6 trainer.compile=true"
SPACE = "agent.actor_lr: {distribution: log, min: 1e-6, max: 1e-2}\n"
SPACE += "agent.critic_lr: {distribution: log, min: 1e-6, max: 1e-2}\n"


def sweep(folder: Path) -> None:
    """Twenty trials from a poor start, with `kill -9` once the eleventh has begun."""
    (folder / "space.yaml").write_text(SPACE)
    command = [*NOEIRA, "sweep", *SMALL.split(), *POOR.split(), "sweep.space=space.yaml", "run_dir=sweep"]
    first = subprocess.Popen(command, cwd=folder)
    while not (folder / "sweep" / "trial-010" / "metrics.jsonl").exists():
        if first.poll() is not None:
            sys.exit("The sweep ended before it could be killed.")
        time.sleep(0.1)
    first.kill()
    first.wait()
    print("killed", flush=True)
    subprocess.run([*NOEIRA, "sweep", "resume=sweep"], cwd=folder, check=True)


def nodes(folder: Path) -> None:
    """Two launchers, with one rank each."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = f"--nnodes=2 --nproc-per-node=1 --master-addr=127.0.0.1 --master-port={free.getsockname()[1]}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", *place.split()]
    job = [*NOEIRA[1:], "train", *SMALL.split(), "total_steps=16_000", "trainer.eval_every=4_000", "run_dir=run"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    launchers = [subprocess.Popen([*torchrun, f"--node-rank={n}", *job], cwd=folder, env=environment) for n in range(2)]
    if any([launcher.wait() for launcher in launchers]):  # noqa: C419  (each must be waited for)
        sys.exit("A launcher failed.")
    print("evaluation return:", json.loads((folder / "run" / "summary.json").read_text())["eval_return"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["sweep", "nodes"])
    with tempfile.TemporaryDirectory() as scratch:
        {"sweep": sweep, "nodes": nodes}[parser.parse_args().check](Path(scratch))
