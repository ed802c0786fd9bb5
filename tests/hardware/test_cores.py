"""Counting the cores, and sharing them with other programs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_same_run, run, tiny, wait_for

from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath
from noeira_cli.errors import SILENT
from noeira_cli.job.build import built
from noeira_cli.report.display import Display
from noeira_cli.system import cgroups, threads

needs_affinity = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has affinity")


@pytest.fixture
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        yield process
        process.kill()


@pytest.mark.parametrize(
    ("line", "files", "affinity", "expected"),
    [
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 64, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 64, 1),
        ("0::/job", {"job/cpu.max": "600000 100000"}, 4, 4),
        ("0::/hidden", {"other/cpu.max": "100000 100000"}, 64, 64),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": 100000, "cpu,cpuacct/cpu.cfs_period_us": 50000}, 64, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 6, 6),
    ],
)
def test_threads_follow_the_affinity_and_the_quota(monkeypatch, tmp_path, line, files, affinity, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    Path("own").write_text(f"{line}\n")
    monkeypatch.setattr(cgroups, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(cgroups, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads.share(1) == min(expected, 8)
    assert threads.physics_share(1) == expected


def test_physics_gets_every_core_and_children_get_their_share_of_them(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "usable_cores", lambda: 24)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    for more, expected in (([], (8, 24)), (["trainer.threads=3"], (3, 3))):
        config = resolve(tiny("env=hopper", "env.num_envs=32", *more), SearchPath())
        with built(config, Display(SILENT)) as (job, engine, _):
            assert (job.machine.threads, engine.collector.env.task.physics._batch.threads) == expected
    for name, value in threads.environment(threads.share(2), threads.physics_share(2)).items():
        monkeypatch.setenv(name, value)
    assert threads.physics_share(1) == 12


@needs_affinity
def test_the_time_of_other_processes_is_seen(busy_process):
    cores = os.sched_getaffinity(0)
    before = threads.others_seconds(cores)
    wait_for(lambda: threads.others_seconds(cores) > before + 0.2)


SPINNING = """
import os, time
os.sched_setaffinity(0, {cores})
import torch
from noeira_cli.system import threads

def spinning():
    '''The CPU seconds that are spent while Python sleeps after an operator.'''
    x, spent = torch.ones(1 << 17), 0
    for _ in range(10):
        x.add_(1)
        before = time.process_time()
        time.sleep(0.03)
        spent += time.process_time() - before
    return spent

with threads.sharing_cores(2):
    for clock in (lambda cores: 0, lambda cores: time.monotonic(), lambda cores: 0):
        threads.others_seconds = clock
        time.sleep(4 * threads.INTERVAL)
        print(spinning())
"""


@needs_affinity
@pytest.mark.slow
def test_torchs_threads_spin_only_while_the_cores_are_free():
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2 or "libgomp" not in Path("/proc/self/maps").read_text():
        pytest.skip("it needs two cores, and GNU's OpenMP")
    environment = os.environ | {"OMP_NUM_THREADS": "2", "GOMP_SPINCOUNT": "infinite"}
    printed = subprocess.check_output([sys.executable, "-c", SPINNING.format(cores=cores)], env=environment, text=True)
    free, crowded, free_again = map(float, printed.split())
    assert min(free, free_again) > 5 * crowded


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_a_run_gives_the_same_bits_beside_a_busy_process(request, compiled):
    job = tiny("network.hidden=[128,128]", "agent.batch_size=128", "trainer.threads=2", f"trainer.compile={compiled}")
    run([*job, "run_dir=alone"])
    request.getfixturevalue("busy_process")
    run([*job, "run_dir=beside"])
    assert_same_run("alone", "beside")
