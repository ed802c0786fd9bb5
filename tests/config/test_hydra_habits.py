import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import NOEIRA, last, refusing_slurm, tiny

from noeira_cli import UsageError
from noeira_cli.cli.commands.completion import complete
from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def resolved(*arguments, name=None):
    return resolve(arguments, SearchPath(Path("conf"), name))


@pytest.mark.parametrize("plus", ["+", ""])
def test_a_group_of_the_users_own_can_be_added_or_swapped(plus):
    write("conf/size/large.yaml", "# @package _global_\nnetwork: {hidden: [9, 9]}\n")
    write("conf/size/small.yaml", "# @package _global_\nnetwork: {hidden: [2]}\n")
    write("conf/main.yaml", "defaults: [train, {size: small}, _self_]\n")
    assert resolved(f"{plus}size=large")["network"]["hidden"] == [9, 9]
    assert resolved(f"{plus}size=large", name="main")["network"]["hidden"] == [9, 9]
    with pytest.raises(UsageError, match="no size named 'larg'"):
        resolved(f"{plus}size=larg")


def test_helper_keys_are_resolved_and_not_stored_and_an_unused_one_is_refused(cli):
    write("conf/experiment/e.yaml", "lr: 1e-3\nagent: {actor_lr: '${lr}', critic_lr: '${lr}'}\n")
    write("conf/size/large.yaml", "width: 7\n")
    assert cli("train", "-cd", "conf", *tiny("experiment=e", "lr=0.02", "total_steps=4", "run_dir=run"))[0] == 0
    config = last("run")["config"]
    assert (config["agent"]["actor_lr"], config["agent"]["critic_lr"], "lr" in config) == (0.02, 0.02, False)
    assert resolved("+size=large", "network.hidden=[${size.width}]")["network"]["hidden"] == [7]
    replaced = ["experiment=e", "agent.actor_lr=0.5", "agent.critic_lr=0.5"]
    assert resolved(*replaced)["agent"]["actor_lr"] == 0.5
    for arguments in ([*replaced, "lr=0.1"], ["lr=0.1"], ["+size=large"]):
        with pytest.raises(UsageError, match="no setting or group named"):
            resolved(*arguments)


def test_hydras_values_are_filled_in_and_the_rest_named():
    write("conf/experiment/e.yaml", "note: ${hydra:runtime.cwd}/${hydra:runtime.choices.env}\n")
    assert resolved("experiment=e", "env=hopper")["note"] == f"{Path.cwd()}/hopper"
    with pytest.raises(UsageError, match=r"\$\{hydra:job.num\} is not supported"):
        resolved("name=${hydra:job.num}")


@pytest.mark.parametrize("key", ["run_dir", "hydra.run.dir"])
def test_a_folders_name_takes_settings_the_time_and_the_current_folder(cli, key, monkeypatch):
    monkeypatch.setenv("JOB", "11")
    assert "cannot be filled in" in cli("train", f"{key}=${{oc.env:NO_SUCH_JOB}}")[2]
    folder = "${hydra:runtime.cwd}/out/${now:%Y}-${env.name}-${seed}-${oc.env:JOB}"
    assert cli("train", *tiny("total_steps=4", "seed=7"), f"{key}={folder}")[0] == 0
    assert os.listdir("out") == [f"{time.strftime('%Y')}-pendulum-7-11"]


def test_a_multirun_takes_glob_and_names_each_jobs_folder(cli, planned):
    arguments = ["train", "-m", "env=pendulum", "agent=glob([t*,sac],exclude=tdmpc2)", "seed=0,1"]
    assert cli(*arguments, "run_dir=out/${agent.name}-${seed}")[0] == 0
    assert [str(job.folder) for job in planned] == ["out/sac-0", "out/sac-1", "out/td3-0", "out/td3-1"]
    planned.clear()
    cli(*arguments, "run_dir=out/${agent.name}")
    assert len({job.folder for job in planned}) == 4 and {job.folder.parent.name for job in planned} == {"sac", "td3"}
    planned.clear()
    cli("train", "-m", "env=pendulum", "resume=auto", "run_dir=out", "seed=3,1")
    assert [str(job.folder) for job in planned] == ["out/seed-3", "out/seed-1"]
    assert "matches nothing" in cli("train", "-m", "agent=glob(z*)")[2]


@pytest.mark.parametrize(
    "head",
    ["defaults: [submitit_slurm]", "_target_: hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher"],
)
@pytest.mark.parametrize("choice", ["hydra/launcher=ours", "experiment=e"])
def test_a_saved_launcher_file_reaches_sbatch(cli, monkeypatch, head, choice):
    refusing_slurm(monkeypatch)
    write("conf/hydra/launcher/ours.yaml", f"{head}\npartition: night\n")
    write("conf/experiment/e.yaml", "defaults: [{override /hydra/launcher: ours}]\n")
    assert "invalid partition" in cli("train", "-m", "-cd", "conf", "env=pendulum", choice)[2]
    assert "#SBATCH --partition=night" in Path("submitted.sh").read_text()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("noeira che", ["check-env", "check-agent"]),
        ("noeira train ag", ["agent.", "agent="]),
        ("noeira train agent=t", ["td3", "td3_bc", "tdmpc2"]),
        ("noeira train -m agent=sac,pp", ["sac,ppo"]),
        ("noeira train agent=ppo agent.gae", ["agent.gae_lambda="]),
        ("noeira train agent=sac agent.gae", []),
        ("noeira train agent=ddpg agent.gam", ["agent.gamma="]),
        ("noeira train env=joystick env.rewards.sp", ["env.rewards.speed="]),
        ("noeira train -cd conf +size=", ["large"]),
        ("noeira eval js", ["json="]),
        ("noeira eval checkpoint=out", []),
    ],
)
def test_completion(line, words):
    write("conf/size/large.yaml", "width: 7\n")
    assert complete(line) == words


def test_bash_completes_through_the_printed_script_without_torch():
    guard = "import sys; sys.modules['torch'] = None; from noeira_cli.cli import main; sys.exit(main())"
    write("bin/noeira", f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", guard])} "$@"\n')
    os.chmod("bin/noeira", 0o755)
    script = f'eval "$({shlex.join(NOEIRA)} train -sc install=bash)"; COMP_LINE="noeira train env=hop"; COMP_POINT=20\n'
    script += '_noeira bin/noeira; echo "${COMPREPLY[@]}"; complete -p noeira'
    out = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
    assert out.splitlines() == ["hopper", "complete -o default -F _noeira noeira"]
