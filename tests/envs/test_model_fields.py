"""Model arrays with a value for each environment, against plain MuJoCo models that were edited the same way."""

import copy

import mujoco
import numpy as np
import pytest
import torch
from support import PAYLOAD, last, resumed_equals_whole, run, slow, tiny

from noeira_cli import UsageError, make_env
from noeira_cli.envs.physics import backends
from noeira_cli.envs.physics.native import NativePhysics

# A ball that sinks into a soft floor. How far depends on its mass, and on the constants that follow from that.
XML = """<mujoco><option timestep="0.005"/><worldbody><geom type="plane" size="1 1 1" condim="1"/>
<body pos="0 0 .1"><joint name="z" type="slide" damping="1"/><geom size=".1" mass="1" condim="1"/></body></worldbody>
<actuator><motor joint="z" ctrlrange="-30 30"/></actuator></mujoco>"""
MODEL, CPU = mujoco.MjModel.from_xml_string(XML), torch.device("cpu")
MASSES, GRAVITIES = [1.0, 3.0, 0.5], [-9.81, -9.81, -20.0]


def reference(mass, gravity, refreshed=True):
    model = copy.copy(MODEL)
    model.body_mass[1], model.opt.gravity[2] = mass, gravity
    data = mujoco.MjData(model)
    if refreshed:
        mujoco.mj_setConst(model, mujoco.MjData(model))
    data.ctrl = -20
    mujoco.mj_step(model, data, 40)
    mujoco.mj_rnePostConstraint(model, data)
    return [data.qpos[0], data.cacc[1, 5]]


def stepped(physics):
    physics.set_state(torch.ones(3, dtype=torch.bool), torch.zeros(3, 1), torch.zeros(3, 1))
    physics.step(torch.full((3, 1), -20.0), 40)
    return torch.stack([physics.qpos[:, 0], physics.cacc[:, 1, 5]], dim=1)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("mujoco", 1e-12), *(pytest.param(name, 5e-3, marks=pytest.mark.slow) for name in ("mjx", "warp"))],
)
def test_each_environment_follows_a_model_with_its_own_mass_and_gravity(name, tolerance):
    physics = backends.BACKENDS[name].load()(MODEL, 3, ["cacc"], CPU)
    masses = torch.tensor([[0, mass] for mass in MASSES], dtype=torch.float64)
    gravities = torch.tensor([[0, 0, gravity] for gravity in GRAVITIES], dtype=torch.float64)
    physics.set_model_fields({"body_mass": masses, "opt.gravity": gravities})
    expected = list(map(reference, MASSES, GRAVITIES))
    np.testing.assert_allclose(stepped(physics), expected, rtol=tolerance)
    assert reference(3.0, -9.81, refreshed=False)[0] != pytest.approx(expected[1][0], rel=0.1)

    physics.set_model_fields({"body_mass": 2 * masses}, torch.tensor([False, True, False]))
    expected[1] = reference(6.0, -9.81)
    np.testing.assert_allclose(stepped(physics), expected, rtol=tolerance)

    other = NativePhysics(MODEL, 3, ["cacc"], CPU)
    other.load_state_dict(physics.state_dict())
    np.testing.assert_allclose(stepped(other), expected, rtol=1e-6)


@pytest.mark.parametrize("physics", ["mujoco", *slow("mjx")])
def test_masses_are_drawn_for_each_episode_and_survive_a_resume(physics):
    resumed_equals_whole(tiny(*PAYLOAD, f"env.physics={physics}"))
    masses = last("parts")["state"]["env.task._extra_state"]["model.body_mass"][:, 1]
    assert len(set(masses.tolist())) == 4
    assert masses.min() >= 0.5 and masses.max() <= 4


@pytest.mark.slow
def test_masses_move_between_back_ends_with_their_checkpoint():
    run(tiny(*PAYLOAD, "total_steps=60", "run_dir=run"))
    before = last("run")["state"]["env.obs.group_mass"]
    result = run(["resume=run", "trust=true", "total_steps=64", "env.physics=mjx"])
    assert result["devices"]["physics"] == "mjx on cpu"
    assert torch.equal(last("run")["state"]["env.obs.group_mass"], before)


@pytest.mark.parametrize(
    ("name", "words"),
    [("body_mas", "Did you mean body_mass"), ("body_parentid", "Only arrays of floats"), ("dof_damping", r"\[3, 1\]")],
)
def test_a_field_that_cannot_be_set_is_named(name, words):
    with pytest.raises(UsageError, match=words):
        NativePhysics(MODEL, 3, [], CPU).set_model_fields({name: torch.zeros(3, 2)})


class Third(NativePhysics):
    """A back end that only the table knows of."""


def test_a_back_end_needs_only_an_entry_in_the_table(monkeypatch):
    monkeypatch.setattr(backends, "Third", Third, raising=False)
    monkeypatch.setitem(backends.BACKENDS, "third", backends.Backend("third", "a third", f"{backends.__name__}:Third"))
    assert type(make_env("hopper", physics="third").task.physics) is Third
    assert run(tiny("env=hopper", "env.physics=third", "total_steps=44"))["devices"]["physics"] == "third on cpu"
