import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import RNN, ROOT, SECRET, TASKS, VARIANTS, custom, last, run, tiny

from noeira_cli import evaluate, load_policy, make_env
from noeira_cli.export import flat, formats
from noeira_cli.export.run_bin import BinPolicy
from noeira_cli.system.randomness import derive_seed

JOBS = {name: VARIANTS[name] for name in ("td3", "crossq", "flashsac", "tdmpc2", "prioritised", "pufferlib", "chunks")}
JOBS["recurrent"] = tiny(*SECRET, *RNN.split(), "network.normalize_obs=true")
JOBS["plain"] = tiny("network.widening=null", agent="flashsac")
JOBS["dueling"] = tiny(*custom("Pair"), "agent.dueling=true", "network.activation=gelu", agent="dqn")


def alone(script, *banned):
    """Runs in a process that cannot import these packages."""
    guard = f"import sys; sys.modules.update(dict.fromkeys({banned!r}))\n"
    result = subprocess.run([sys.executable, "-c", guard + script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.slow
def test_every_kind_of_policy_exports_in_every_format(cli, name):
    run([*JOBS[name], "total_steps=80", "run_dir=run"])
    remembers = name in ("pufferlib", "recurrent")
    for kind, file in (("onnx", "policy.onnx"), ("torch", "policy.pt2"), ("bin", "policy.bin")):
        status, out, err = cli("export", "checkpoint=run", f"format={kind}")
        assert status == 0, err
        assert err == ""
        assert os.path.exists(file)
        assert ("policy prior" in out) == (name == "tdmpc2")
        assert ("obs, state -> action, next_state" in out) == remembers
    if name != "tdmpc2":
        policy, exported, state = load_policy("run"), BinPolicy("policy.bin"), None
        for obs in torch.randn(3, 5, policy.observation_size):
            action, state = exported(obs.numpy(), state) if remembers else (exported(obs.numpy()), None)
            np.testing.assert_allclose(action, policy(obs), atol=1e-5)


def test_onnx_runtime_alone_drives_gymnasiums_task_to_evals_return(cli):
    run(tiny("env=inverted_pendulum", "network=layer_norm", "env.max_episode_steps=200", "run_dir=run"))
    assert cli("export", "checkpoint=run", "out=my policies/a.onnx")[0] == 0
    env = make_env("inverted_pendulum", 4)
    starts = env.reset(derive_seed(0, "evaluation")).tolist()
    script = f"""
import json, gymnasium, numpy as np, onnxruntime
onnxruntime.disable_telemetry_events()
session = onnxruntime.InferenceSession("my policies/a.onnx")
env, returns = gymnasium.make("InvertedPendulum-v5", max_episode_steps=200), []
for obs in np.array({starts}):
    env.reset()
    env.unwrapped.set_state(obs[:2], obs[2:])
    returns.append(0)
    while True:
        obs, reward, *ended, _ = env.step(session.run(None, dict(obs=obs[None].astype("f")))[0][0])
        returns[-1] += reward
        if any(ended):
            break
print(json.dumps([returns, json.loads(session.get_modelmeta().custom_metadata_map["noeira"])]))
"""
    returns, about = alone(script, "torch", "noeira_cli")
    assert returns == evaluate("run", episodes=4, seed=0)["returns"]
    assert (about["actuators"], about["joints"], about["control_period"]) == (["slide"], ["slider", "hinge"], 0.04)
    assert (about["action_space"]["low"], about["action_space"]["high"]) == ([-3], [3])


@pytest.mark.slow
def test_the_torch_file_loads_without_noeira_and_numpy_alone_runs_the_bin_file(cli):
    run(tiny("env=hopper", "agent.learning_rate=0.03", "run_dir=run", agent="ppo"))
    assert cli("export", "checkpoint=run", "out=policy.pt2")[0] == cli("export", "checkpoint=run", "out=p.bin")[0] == 0
    obs = make_env("hopper", 3).reset(seed=0)
    expected = load_policy("run")(obs)
    script = f"import torch; print(torch.export.load('policy.pt2').module()(torch.tensor({obs.tolist()})).tolist())"
    np.testing.assert_allclose(alone(script, "noeira_cli"), expected, atol=1e-6)
    runner = ROOT / "noeira_cli" / "export" / "run_bin.py"
    script = f"import runpy; print(runpy.run_path({str(runner)!r})['BinPolicy']('p.bin')({obs.tolist()}).tolist())"
    np.testing.assert_allclose(alone(script, "torch", "noeira_cli"), expected, atol=1e-4)
    assert json.loads(Path("p.json").read_text())["actuators"] == ["thigh_joint", "leg_joint", "foot_joint"]


def test_the_bin_file_is_in_pufferlibs_order(cli):
    run([*VARIANTS["pufferlib"], "network.hidden=[8]", "run_dir=run"])
    cli("export", "checkpoint=run", "format=bin")
    state = {name.removeprefix("learner.agent.policy."): tensor for name, tensor in last("run")["state"].items()}
    names = [f"{part}.{kind}.0" for part in ("encoder", "actor", "critic") for kind in ("weights", "biases")]
    names += [f"lstm.from_{part}.{kind}.0" for kind in ("weights", "biases") for part in ("input", "hidden")]
    expected = [state["distribution.log_std"], *(state[f"network.{name}"].T.flatten() for name in names)]
    assert Path("policy.bin").read_bytes() == torch.cat(expected).numpy().tobytes()


def test_each_of_many_policies_gets_a_file_that_lays_out_its_observations(cli):
    run([*VARIANTS["market"], "run_dir=run"])
    assert cli("export", "checkpoint=run", "format=bin")[0] == 0
    assert sorted(map(str, Path().glob("*.bin"))) == ["policy-buyers.bin", "policy-sellers.bin"]
    layout = json.loads(Path("policy-sellers.json").read_text())["observation_layout"]
    assert layout == [{"name": "obs.age", "start": 0, "shape": [1]}, {"name": "obs.sign", "start": 1, "shape": [2]}]
    assert "Did you mean buyers?" in cli("export", "checkpoint=run", "format=bin", "policy=byers")[2]


def test_a_file_that_differs_from_the_policy_is_not_kept(cli, monkeypatch):
    run(tiny("run_dir=run", "network=layer_norm"))
    Path("policy.bin").write_text("the one before")

    class Unnormalised(flat.Flat):
        def __init__(self, policy):
            super().__init__(policy)
            del self.steps[0]

    monkeypatch.setattr(formats, "Flat", Unnormalised)
    status, _, err = cli("export", "checkpoint=run", "format=bin")
    assert status == 1, err
    assert "differ from the policy" in err
    assert Path("policy.bin").read_text() == "the one before"


def test_a_users_network_is_exported_once_it_is_trusted_and_bad_input_is_refused(cli):
    job = [argument for argument in tiny("run_dir=run") if not argument.startswith("network.")]
    run([*job, f"network._target_={TASKS}:Tiny"])
    refusals = {
        "format=bin": "trust=true",
        "format=tflite": "onnx or torch or bin",
        "format=bin out=a.onnx": "does not suit",
    }
    refusals["trust=true out=run/checkpoints/last.pt"] = "the checkpoint itself"
    refusals["trust=true out=run/checkpoints/best.pt"] = "among a run's"
    refusals["trust=true out=run/summary.bin"] = "would replace run/summary.json"
    for arguments, cause in refusals.items():
        status, _, err = cli("export", "checkpoint=run", *arguments.split())
        assert status == 2, err
        assert cause in err
    assert [cli("export", "checkpoint=run", "format=bin", "trust=true")[0] for _ in range(2)] == [0, 0]
    assert json.loads(Path("policy.json").read_text())["trained_steps"] == 240
