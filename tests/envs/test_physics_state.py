"""All that decides a simulation's next step is kept: against plain MuJoCo, and through a checkpoint."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from support import last, resumed_equals_whole, run, tiny

from noeira_cli import UsageError, make_env
from noeira_cli.envs.physics.backends import BACKENDS
from noeira_cli.envs.physics.base import AFTER_CONSTRAINT, STATE
from noeira_cli.system.devices import CPU
from noeira_cli.system.threads import using_threads

MOTOR = '<motor joint="x" ctrlrange="-1 1"/>'
CLOTH = """<flexcomp name="cloth" type="grid" count="3 3 1" spacing=".1 .1 .1" pos="0 2 .012" dim="2" radius=".005">
<edge equality="true"/></flexcomp>"""


def xml(actuator=MOTOR, top="", bodies=""):
    """A cart, and a box that lands beside it."""
    return f"""<mujoco>{top}<worldbody><geom type="plane" size="5 5 .1"/>{bodies}
    <body name="cart" pos="0 0 .5"><joint name="x" type="slide" axis="1 0 0"/><geom size=".05"/>
    <body><joint damping="1"/><geom size=".02" contype="0"/></body></body>
    <body name="box" pos="0 1 .101"><freejoint/><geom type="box" size=".1 .1 .1"/></body>
    </worldbody><actuator>{actuator}</actuator></mujoco>"""


MODELS = {
    "delay": xml('<position joint="x" kp="9" ctrlrange="-1 1" delay="0.02" nsample="16"/>'),
    "sleep": xml(top='<option sleep_tolerance="0.02"><flag sleep="enable"/></option>'),
    "equality": xml(top='<size nuserdata="2"/><equality><joint joint1="x"/></equality>'),
    "plugin": xml(
        '<plugin joint="x" plugin="mujoco.pid" instance="c" ctrlrange="-1 1" actdim="1"/>',
        '<extension><plugin plugin="mujoco.pid"><instance name="c"><config key="kp" value="4"/>'
        '<config key="ki" value="2"/></instance></plugin></extension>',
    ),
    "ipc": xml(top='<option integrator="discrete" solver="CG"><flag ipc="enable"/></option>', bodies=CLOTH),
    "two inputs": xml('<pid joint="x" kp="9" kv="1" ctrlrange="-1 3" velrange="-2 2"/>'),
}


def build(name, backend="mujoco", count=2):
    model = mujoco.MjModel.from_xml_string(MODELS[name])
    return BACKENDS[backend].load()(model, count, ["xpos"], CPU)


def restart(physics, *mask):
    model = physics.model
    qpos, qvel = torch.tensor(model.qpos0).expand(len(mask), -1), torch.zeros(len(mask), model.nv)
    physics.set_state(torch.tensor(mask), qpos, qvel)


def test_the_fields_are_the_whole_of_mujocos_state():
    for name in MODELS:
        physics = build(name)
        size = mujoco.mj_stateSize(physics.model, mujoco.mjtState.mjSTATE_INTEGRATION)
        assert sum(physics.tensors[field][0].numel() for field in STATE) == size
    assert len(STATE) == mujoco.mjtState.mjNSTATE.value


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_state_goes_on_as_plain_mujoco_does(name):
    physics, controls = build(name), np.random.default_rng(0).uniform(-1, 1, (30, 2, 2))
    model, data = physics.model, mujoco.MjData(physics.model)
    restart(physics, True, True)
    mujoco.mj_forward(model, data)
    for step, ctrl in enumerate(controls[..., : model.nu]):
        if step == 3:
            restart(physics, False, True)
        if step == 5:
            physics.eq_active[:, :1], physics.userdata[:] = 0, 7
            data.eq_active[:1], data.userdata[:] = 0, 7
        if step in (10, 20):
            saved, physics = physics.state_dict(), build(name)
            physics.load_state_dict(saved)
            assert physics.inexact_because is None
        physics.step(torch.tensor(ctrl), 5)
        data.ctrl[:] = ctrl[0]
        mujoco.mj_step(model, data, 5)
    assert (name == "sleep") == (data.tree_asleep >= 0).any()
    for field in (*STATE, "xpos"):
        np.testing.assert_array_equal(physics.tensors[field][0], getattr(data, field), field)
    restart(physics, True, False)
    assert physics.eq_active[0].all()


@pytest.mark.parametrize("integrator", ["Euler", "RK4"])
def test_late_fields_are_plain_mujocos_with_each_simulations_own_masses(integrator):
    model = mujoco.MjModel.from_xml_string(xml(top=f'<option integrator="{integrator}"/>'))
    with using_threads(2):
        physics = BACKENDS["mujoco"].load()(model, 3, sorted(AFTER_CONSTRAINT), CPU)
    masses = torch.tensor(model.body_mass) * torch.tensor([[1.0], [2], [3]])
    physics.set_model_fields({"body_mass": masses})
    restart(physics, True, True, True)
    for _ in range(3):
        physics.step(torch.ones(3, 1), 10)
    for index, mass in enumerate(masses):
        model.body_mass[:], data = mass, mujoco.MjData(model)
        mujoco.mj_setConst(model, data)
        data.ctrl[:] = 1
        mujoco.mj_step(model, data, 30)
        mujoco.mj_rnePostConstraint(model, data)
        for field in AFTER_CONSTRAINT:
            assert getattr(data, field).any()
            np.testing.assert_array_equal(physics.tensors[field][index], getattr(data, field), field)


def test_a_field_outlives_its_physics():
    physics = build("equality")
    restart(physics, True, True)
    qpos, expected = physics.qpos, physics.qpos.clone()
    del physics
    gc.collect()
    build("equality").qpos.fill_(7)
    assert torch.equal(qpos, expected)


def test_a_python_callback_and_a_field_of_no_fixed_size_are_refused():
    model = mujoco.MjModel.from_xml_string(xml())
    with pytest.raises(UsageError, match="efc_force"):
        BACKENDS["mujoco"].load()(model, 2, ["efc_force"], CPU)
    mujoco.set_mjcb_control(lambda model, data: None)
    try:
        with pytest.raises(UsageError, match=r"set_mjcb_control\(None\)"):
            BACKENDS["mujoco"].load()(model, 2, [], CPU)
    finally:
        mujoco.set_mjcb_control(None)


def job(name):
    Path("robot.xml").write_text(MODELS[name])
    return tiny("env=locomotion", "env.model=robot.xml", "env.terminate_when_unhealthy=false")


@pytest.mark.parametrize("name", ["delay", "sleep", "two inputs"])
def test_a_run_resumes_exactly(name, capsys):
    resumed_equals_whole(job(name))
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(("name", "words"), [("delay", "history"), ("sleep", "sleeping"), ("equality", None)])
def test_a_checkpoint_without_the_newer_fields_resumes_and_says_if_that_matters(name, words, capsys):
    run([*job(name), "run_dir=run", "total_steps=44"])
    saved, newer = last("run"), ("history", "eq_active", "userdata", "plugin_state", "plastic", "journal.")
    fields = saved["state"]["env.task._extra_state"]
    saved["state"]["env.task._extra_state"] = {key: fields[key] for key in fields if not key.startswith(newer)}
    torch.save(saved, "run/checkpoints/last.pt")
    assert run(["resume=run", "total_steps=48"])["status"] == "done"
    err = capsys.readouterr().err
    assert (words in err and "not an exact continuation" in err) if words else "warning" not in err


def test_each_control_of_an_actuator_is_an_action():
    job("two inputs")
    env = make_env("locomotion", model="robot.xml")
    assert (env.action_space.low.tolist(), env.action_space.high.tolist()) == ([-1, -2], [1, 2])
    assert env.describe()["actuators"] == ["x/pos", "x/vel"]
    Path("robot.xml").write_text(MODELS["two inputs"].replace('velrange="-2 2"', ""))
    with pytest.raises(UsageError, match=r"no control range: x/vel\..*velrange"):
        make_env("locomotion", model="robot.xml")


@pytest.mark.parametrize("name", ["delay", "plugin", "two inputs"])
def test_mjx_refuses_what_it_would_not_simulate(name):
    with pytest.raises(UsageError, match="MJX lacks a feature"):
        build(name, "mjx")


@pytest.mark.slow
def test_mjx_takes_writes_to_eq_active():
    physics = build("equality", "mjx")
    restart(physics, True, True)
    physics.eq_active[0] = 0
    physics.step(torch.ones(2, 1), 50)
    assert physics.eq_active.flatten().tolist() == [0, 1]
    assert physics.qpos[0, 0] > 10 * physics.qpos[1, 0].abs()


THREE_FACTORISATIONS = """
import noeira_cli.envs.physics.mjx, jax, jax.numpy as jnp
def chain(a):
    for _ in range(8):
        a = jnp.linalg.cholesky(jnp.tanh(a) + jnp.eye(64))
    return a
at_once, a = jax.jit(lambda *stacks: list(map(chain, stacks))), jnp.tile(jnp.eye(64), (200, 1, 1))
for _ in range(10):
    jax.block_until_ready(at_once(a, a + 0, a * 2))
"""


@pytest.mark.slow
def test_factorisations_at_once_do_not_deadlock_jax_on_two_cores():
    environment = {name: value for name, value in os.environ.items() if name != "PJRT_NPROC"} | {"NPROC": "2"}
    result = subprocess.run([sys.executable, "-c", THREE_FACTORISATIONS], env=environment, timeout=90)
    assert result.returncode == 0
