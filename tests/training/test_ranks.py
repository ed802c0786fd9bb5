"""Data parallelism, on real processes over loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import (
    PENDULUM_DATA,
    ROOT,
    VARIANTS,
    assert_same_run,
    custom,
    interrupt_at,
    last,
    run,
    spawn,
    summary,
    tiny,
    wait_for,
)
from tasks import Match

from noeira_cli import RunError, UsageError, evaluate
from noeira_cli.kernels.compiler import find_compiler
from noeira_cli.training.distributed.ranks import loopback_interface

TWO = "trainer.processes=2"


def torchrun(*command, nodes=1):
    """Two ranks, on one node or on two. Each node works in a folder of its own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launchers = []
    for node in range(nodes):
        place = f"--nnodes={nodes} --nproc-per-node={2 // nodes} --node-rank={node} --master-addr=127.0.0.1"
        os.makedirs(f"node{node}", exist_ok=True)
        launchers.append(
            subprocess.Popen(
                [sys.executable, "-m", "torch.distributed.run", *place.split(), f"--master-port={port}", *command],
                cwd=f"node{node}",
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
    outputs = [launcher.communicate(timeout=240)[0] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0] * nodes, outputs
    return outputs


@pytest.mark.slow
def test_two_ranks_hold_one_set_of_weights_which_is_that_of_the_joined_batch():
    torchrun(str(ROOT / "tests" / "joined_batch.py"))
    first, second = (torch.load(f"node0/rank{rank}.pt") for rank in range(2))
    assert set(first) == {"sac", "crossq", "flashsac", "td3", "dqn", "ppo"}
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, torch.load("node0/alone.pt"), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["prioritised", "pufferlib", "td3_bc", "compiled"])
@pytest.mark.slow
def test_a_run_on_two_ranks_resumes_exactly(name):
    if name == "compiled" and find_compiler() is None:
        pytest.skip("no C++ compiler: install g++")
    job = [*(VARIANTS.get(name) or tiny("trainer.compile=true", "network=layer_norm")), TWO]
    whole = run([*job, "run_dir=whole"])
    assert set(whole["kernels"].values()) == {"compiled" if name == "compiled" else "eager"}
    assert run([*job, "run_dir=parts"], should_stop=interrupt_at(120))["steps"] == 120
    run(["resume=parts"])
    assert_same_run("whole", "parts")
    saved = last("whole")
    assert saved["state"]["learner.step"] == saved["ranks"][0]["learner.step"] == whole["steps"] == 240
    seen = 2 * len(np.load(PENDULUM_DATA)["reward"]) if name == "td3_bc" else 240  # each rank reads all the data
    assert saved["state"]["learner.agent.normaliser.count"] == pytest.approx(seen, abs=1e-3)
    assert not torch.equal(saved["state"]["env.obs"], saved["ranks"][0]["env.obs"])
    assert evaluate("whole", episodes=2, seed=0)["mean_return"] == whole["eval_return"]
    with pytest.raises(UsageError, match=r"trainer\.processes=1 cannot apply"):
        run(["resume=parts", "trainer.processes=1"])


@pytest.mark.slow
def test_a_followers_error_stops_the_leader_and_spares_the_checkpoint():
    with pytest.raises(RunError, match="Rank 1 failed: OSError: the robot is unplugged"):
        run(tiny(*custom("Unplugged"), TWO, "run_dir=run"))
    assert "unplugged" in summary("run")["reason"]
    assert last("run")["progress"]["steps"] == 160


def alive(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


def impatient_ranks():
    """Starts two ranks that soon give up a silent one. The limits come with the task, which both ranks import."""
    Path("impatient.py").write_text(
        "from noeira_cli.training.distributed import watchdog\n"
        "from noeira_cli.envs.tasks.classic import Pendulum\n"
        "watchdog.SILENT_SECONDS, watchdog.GRACE_SECONDS = 6, 2\n"
    )
    return spawn("train", *tiny(*custom("Pendulum", "impatient.py"), TWO, "run_dir=run", "total_steps=1e7"))


@pytest.mark.parametrize("victim", ["follower", "leader", "frozen"])
@pytest.mark.slow
def test_when_a_rank_is_lost_the_other_stops_and_the_run_resumes(victim):
    leader = impatient_ranks() if victim == "frozen" else spawn("train", *tiny(TWO, "run_dir=run", "total_steps=1e7"))
    wait_for(Path("run/checkpoints/previous.pt").exists)
    (follower,) = map(int, Path(f"/proc/{leader.pid}/task/{leader.pid}/children").read_text().split())
    os.kill(leader.pid if victim == "leader" else follower, signal.SIGSTOP if victim == "frozen" else signal.SIGKILL)
    began, output = time.monotonic(), leader.communicate(timeout=60)[0]
    wait_for(lambda: not alive(follower))
    assert time.monotonic() - began < 60
    if victim != "leader":
        cause = "Rank 1 was killed by SIGKILL" if victim == "follower" else "Rank 1 has been silent for 6 s"
        assert leader.returncode == 1, output
        assert f"error: {cause}" in output
        assert summary("run")["status"] == "failed", output
    assert run(["resume=run", "trust=true"], should_stop=lambda row: True)["steps"] > 80


@pytest.mark.slow
def test_a_follower_gives_up_a_leader_that_falls_silent():
    leader = impatient_ranks()
    try:
        wait_for(Path("run/checkpoints/previous.pt").exists)
        (follower,) = map(int, Path(f"/proc/{leader.pid}/task/{leader.pid}/children").read_text().split())
        leader.send_signal(signal.SIGSTOP)
        wait_for(lambda: not alive(follower), 60)
    finally:
        leader.kill()
    assert "Rank 0 has been silent for 6 s" in leader.communicate()[0]


def with_short_limits(limits, *arguments):
    """Starts a leader whose watchdog has these limits."""
    script = f"from noeira_cli.training.distributed import watchdog as w; vars(w).update({limits})"
    script += "; import noeira_cli.cli as c"
    command = [sys.executable, "-c", f"{script}; raise SystemExit(c.main())", "train", *arguments, TWO, "run_dir=run"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.slow
def test_a_rank_that_is_stuck_with_the_gil_is_ended():
    leader = with_short_limits({"FROZEN_SECONDS": 8}, *tiny(*custom("Frozen")))
    wait_for(Path("run/checkpoints/last.pt").exists)
    (follower,) = psutil.Process(leader.pid).children()
    try:
        assert leader.wait(30) == 1
    finally:
        follower.kill()  # its own limit is the full one
        leader.kill()
    assert "tasks.py" in leader.communicate()[0]


@pytest.mark.skipif(find_compiler() is None, reason="no C++ compiler: install g++")
@pytest.mark.slow
def test_a_rank_that_waits_inside_a_compiled_kernel_is_ended():
    """The follower stalls outside any kernel with its heartbeat alive, so the leader waits in the update's exchange."""
    job = tiny(*custom("Stalled"), "trainer.compile=true")
    leader = with_short_limits({"KERNEL_SECONDS": 5, "GRACE_SECONDS": 1}, *job)
    try:
        output = leader.communicate(timeout=400)[0]
    finally:
        leader.kill()
    assert leader.returncode == 1, output
    assert "Rank 0 is stuck in a compiled kernel" in summary("run")["reason"]


def test_the_loopback_interface_is_found_by_its_address(monkeypatch):
    def interface(address):
        return [types.SimpleNamespace(address=address)]

    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"en0": interface("10.0.0.2"), "lo0": interface("127.0.0.1")})
    assert loopback_interface() == "lo0"


def test_a_part_from_python_cannot_be_handed_to_other_processes():
    with pytest.raises(UsageError, match="torchrun"):
        run(tiny(TWO), env=Match(4))


@pytest.mark.slow
def test_two_nodes_that_share_no_disk_learn_and_resume():
    job = "agent=ppo device=cpu env.num_envs=32 agent.learning_rate=1e-2 agent.update_epochs=2 agent.bptt_horizon=4"
    job += " network.hidden=[16] total_steps=4000 run_dir=run"
    torchrun("-m", "noeira_cli", "train", *custom("Match"), *job.split(), "agent.anneal_lr=false", nodes=2)
    outputs = torchrun("-m", "noeira_cli", "train", "resume=run", "trust=true", "total_steps=8000", nodes=2)
    assert "Resumed" in outputs[0]
    assert "step" not in outputs[1]
    assert os.listdir("node1") == []
    assert json.loads(Path("node0/run/summary.json").read_text())["eval_return"] > -0.25


@pytest.mark.slow
def test_torchrun_restarts_a_crashed_run_which_then_ends_as_an_unbroken_one():
    job = tiny(*custom("CrashesOnce"), "logger=none", "trainer.threads=1")
    command = ["--max-restarts=1", "-m", "noeira_cli", "train", *job, "resume=auto", "run_dir=run"]
    (output,) = torchrun(*command)
    assert "Resumed from" in output and "Done at step 240" in output
    run([*job, TWO, "run_dir=whole"])
    assert_same_run("whole", "node0/run")
    assert "already done" in torchrun(*command)[0]
