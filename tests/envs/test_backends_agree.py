"""A back end either simulates a model as native MuJoCo does, or is not used for it."""

import mujoco
import pytest
import torch

from noeira_cli import MujocoTask, UsageError, make_env
from noeira_cli.envs.physics import backends, mjx
from noeira_cli.envs.physics.native import NativePhysics
from noeira_cli.envs.tasks.runners import Humanoid
from noeira_cli.job.env import place
from noeira_cli.system.devices import CPU

MODEL = """<mujoco><option timestep="0.01" {option}/><worldbody><geom type="plane" size="9 9 1" {floor}/>
<body pos="0 0 {height}"><joint name="x" type="slide" axis="1 0 0" {joint}/>{drop}
<geom size="0.1" mass="1" {geom}/></body>
</worldbody><tendon><fixed {tendon}><joint joint="x" coef="1"/></fixed></tendon>
<actuator><general joint="x" ctrlrange="-1 1" {motor}/></actuator></mujoco>"""
ON_THE_FLOOR = {"height": 0.099, "drop": '<joint name="z" type="slide"/>'}
IGNORED = {
    "actuator armature": {"motor": 'armature="3"'},
    "actuator damping": {"motor": 'damping="30"'},
    "polynomial damping": {"joint": 'damping="0 3000"'},
    "polynomial damping or stiffness": {"joint": 'stiffness="0 0 100" springref="0.2"'},
    "or stiffness": {"tendon": 'damping="0 3000"'},
    "actuatorgroupdisable": {"option": 'actuatorgroupdisable="1"', "motor": 'group="1"'},
    "actearly": {"motor": 'dyntype="filter" dynprm="0.02" actearly="true"'},
    "surfacevel": {"floor": 'surfacevel="1 0 0 0 0 0"'} | ON_THE_FLOOR,
    "adhesion": {"geom": 'adhesion="20"'} | ON_THE_FLOOR,
    "ellipsoid fluid": {"option": 'viscosity="10"', "geom": 'fluidshape="ellipsoid"'},
    "PGS": {"option": 'solver="PGS"'},
    "noslip": {"option": 'noslip_iterations="3"'},
}
SERVO = 'gainprm="100" biastype="affine" biasprm="0 0 -50"'
SATURATED = {
    "actuator": {"motor": f'{SERVO} forcerange="-1 1"'},
    "joint": {"motor": SERVO, "joint": 'actuatorfrcrange="-1 1"'},
}


def model_with(parts):
    blank = dict.fromkeys(["option", "floor", "joint", "drop", "geom", "tendon", "motor"], "") | {"height": 1}
    return mujoco.MjModel.from_xml_string(MODEL.format(**blank | parts))


class Slider(MujocoTask):
    def __init__(self, num_envs: int, parts: dict, fields=()):
        super().__init__(num_envs, model_with(parts), 2, fields)

    def observe(self):
        return self.physics.qvel

    def step(self, action):
        self.simulate(action)
        return self.physics.qvel[:, 0], self.physics.qvel[:, 0] > 100


def build(parts, physics, count=3, **more):
    return make_env("custom", count, physics, task=f"{__file__}:Slider", parts=parts, **more)


@pytest.mark.parametrize("feature", IGNORED)
def test_mjx_refuses_a_feature_that_it_is_known_to_ignore(feature):
    with pytest.raises(UsageError, match=rf"MJX lacks a feature.*{feature}.*env\.physics=mujoco"):
        build(IGNORED[feature], "mjx")


class Forgetful(NativePhysics):
    """A back end that knows only the plain model, with whatever contacts the real one has."""

    def __init__(self, model, *rest):
        super().__init__(model_with(ON_THE_FLOOR if model.nv == 2 else {}), *rest)


@pytest.fixture
def forgetful(monkeypatch):
    backend = backends.Backend("forgetful", "The forgetful one", f"{__name__}:Forgetful", 1, 99)
    monkeypatch.setitem(backends.BACKENDS, backend.name, backend)
    return backend


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("feature", ["actuator armature", "polynomial damping", "surfacevel", "ellipsoid fluid"])
def test_comparing_steps_finds_what_no_list_names(forgetful, feature, count):
    with pytest.raises(UsageError, match=r"not simulate this model as native MuJoCo does: the speed of [xz] differs"):
        build(IGNORED[feature], forgetful.name, count)


def test_auto_then_takes_native_physics_and_says_why(forgetful, logged):
    env = place(build(IGNORED["actuator armature"], "mujoco"), "auto", CPU, forgetful)
    assert len(logged) == 1 and logged[0].startswith("The physics runs in native MuJoCo. The forgetful one")
    env.reset(0)
    assert env.step(torch.ones(3, 1)).reward.tolist() == pytest.approx([0.02 / 4] * 3)  # 1 N on 1 + 3 kg


def test_a_back_end_that_agrees_is_left_in_its_first_state(forgetful):
    physics = build(ON_THE_FLOOR, forgetful.name).task.physics
    assert type(physics) is Forgetful
    assert not any(field.any() for field in (physics.time, physics.qpos, physics.qvel, physics.ctrl))


@pytest.mark.slow
def test_mjx_is_caught_without_the_list(monkeypatch):
    monkeypatch.setattr(mjx, "_refuse_what_it_would_ignore", lambda model, fields: None)
    with pytest.raises(UsageError, match="MJX does not simulate this model as native MuJoCo does"):
        build(IGNORED["actearly"], "mjx")


@pytest.mark.slow
@pytest.mark.parametrize("limited", SATURATED)
def test_mjx_does_not_damp_a_force_at_its_limit(limited):
    env = build(SATURATED[limited] | {"option": 'integrator="implicitfast"'}, "mjx")
    env.reset(0)
    assert env.step(torch.ones(3, 1)).reward.tolist() == pytest.approx([0.02] * 3)  # 1 N on 1 kg


@pytest.mark.slow
def test_mjx_derives_the_fields_that_humanoid_observes():
    native, mjx = (build({"height": 0.05}, physics, fields=Humanoid.fields) for physics in ("mujoco", "mjx"))
    for env in (native, mjx):
        env.reset(0)
        env.step(torch.full((3, *env.action_space.shape), 0.5))
    for name in Humanoid.fields:
        expected = native.task.physics.tensors[name]
        assert expected.abs().max() > 0, name
        torch.testing.assert_close(mjx.task.physics.tensors[name].double(), expected, rtol=1e-3, atol=1e-3)
