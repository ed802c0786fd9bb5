"""What is particular to MuJoCo Warp, on its CPU device. Each kind of model takes seconds to compile: few are used."""

from pathlib import Path

import mujoco
import pytest
import torch
from support import PAYLOAD, last, resumed_equals_whole, run, tiny

from noeira_cli import MujocoTask, RunError, UsageError, make_env
from noeira_cli.envs.physics import backends
from noeira_cli.envs.physics.native import NativePhysics
from noeira_cli.job.env import place
from noeira_cli.system.devices import CPU

BALLS = "".join(f'<geom size=".1" pos="{n} 0 0" mass=".1"/>' for n in range(12))
XML = f"""<mujoco><option timestep="0.01" {{}}/><worldbody><geom type="plane" size="20 9 1"/>
<geom name="mark" size=".1" pos="0 5 1" contype="0" conaffinity="0"/>
<body pos="0 0 6"><joint name="z" type="slide"/>{BALLS}</body></worldbody>
<actuator><motor joint="z" ctrlrange="-1 1"/></actuator></mujoco>"""
FIELDS = ["geom_xpos", "geom_xmat", "cfrc_ext", "qfrc_constraint"]


class Rake(MujocoTask):
    """Twelve balls in a row, which all land at its 55th step."""

    def __init__(self, num_envs, option=""):
        super().__init__(num_envs, mujoco.MjModel.from_xml_string(XML.format(option)), 2)

    def observe(self):
        return self.physics.qpos

    def step(self, action):
        self.simulate(action * 0)
        return self.physics.qvel[:, 0], self.physics.qvel[:, 0] > 100


RAKE = f"{__file__}:Rake"


@pytest.mark.slow
def test_state_is_warps_own_memory_and_a_masked_reset_touches_nothing_else():
    model = mujoco.MjModel.from_xml_string(XML.format(""))
    both = [kind(model, 3, FIELDS, CPU) for kind in (backends.WARP.load(), NativePhysics)]
    assert both[0].qpos.data_ptr() == both[0]._data.qpos.ptr
    turns, places = torch.tensor(model.geom_quat).repeat(3, 1, 1), torch.tensor(model.geom_pos).repeat(3, 1, 1)
    turns[1, 1], places[1, 1, 2] = torch.tensor([0.5, 0.5, -0.5, 0.5]), 3  # Warp itself never moves a fixed geom
    for physics in both:
        physics.set_model_fields({"geom_pos": places, "geom_quat": turns})
        physics.set_state(torch.ones(3, dtype=torch.bool), torch.full((3, 1), -5.905), torch.zeros(3, 1))
        for _ in range(3):
            physics.step(torch.ones(3, 1), 2)
        before = physics.state_dict()
        physics.set_state(torch.tensor([True, False, False]), torch.zeros(3, 1), torch.ones(3, 1))
        assert all(torch.equal(tensor[1:], before[name][1:]) for name, tensor in physics.tensors.items())
    assert both[1].cfrc_ext[1].any() and both[1].geom_xpos[1, 1, 2] == 3
    for name, expected in both[1].tensors.items():
        torch.testing.assert_close(both[0].tensors[name], expected, rtol=1e-2, atol=1e-3, check_dtype=False, msg=name)


@pytest.mark.slow
def test_an_overflow_stops_the_run_before_a_checkpoint_holds_it_and_more_room_lets_it_go_on():
    job = tiny("env=custom", f"env.task={RAKE}", "env.physics=warp", "env.max_episode_steps=99", "trainer.eval_every=0")
    job += ["trainer.log_every=1000", "trainer.checkpoint_every=40", "total_steps=280"]
    with pytest.raises(RunError, match=r"Raise env\.warp\.max_contacts, to 4 say"):
        run([*job, "env.warp.max_contacts=2", "run_dir=run"])
    assert last("run")["progress"]["steps"] == 200
    assert run(["resume=run", "trust=true", "env.warp.max_contacts=12"])["status"] == "done"
    run([*job, "run_dir=roomy"])
    torch.testing.assert_close(*(last(name)["state"]["env.obs"] for name in ("run", "roomy")))


@pytest.mark.slow
def test_a_run_with_its_own_masses_resumes_exactly_and_moves_to_native_physics():
    resumed_equals_whole(tiny(*PAYLOAD, "env.physics=warp"))
    assert backends.that_saved(last("parts")["state"]["env.task._extra_state"]) == backends.WARP
    assert run(["resume=parts", "trust=true", "total_steps=244", "env.physics=mujoco"])["status"] == "done"


@pytest.mark.slow
def test_a_model_that_it_lacks_is_refused_and_auto_tries_the_next(monkeypatch, logged):
    with pytest.raises(UsageError, match=r"MuJoCo Warp lacks a feature.*PGS.*env\.physics=mujoco"):
        make_env("custom", 2, "warp", task=RAKE, option='solver="PGS"')
    order = backends.candidates(1024, torch.device("cuda"), 2)
    monkeypatch.setattr(backends, "candidates", lambda *_: order)
    env = place(make_env("custom", 2, "mujoco", task=RAKE, option='solver="PGS"'), "auto", CPU)
    assert env.simulator.backend == backends.NATIVE
    assert [line.partition(" lacks")[0] for line in logged] == [
        "The physics runs in MJX. MuJoCo Warp",
        "The physics runs in native MuJoCo. MJX",
    ]


@pytest.mark.slow
def test_it_finds_the_blow_ups_that_native_mujoco_does():
    model, speeds = make_env("half_cheetah").task.model, torch.tensor([[1.0], [1e4], [1e9]])
    for kind in (NativePhysics, backends.WARP.load()):
        physics = kind(model, 3, (), CPU)
        physics.set_state(torch.ones(3, dtype=torch.bool), torch.zeros(3, 9), speeds.expand(3, 9))
        physics.step(torch.zeros(3, 6), 5)
        assert physics.diverged.tolist() == [False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shape"), [("opt.density", (2,)), ("actuator_armature", (2, 1))])
def test_a_field_that_it_would_ignore_is_refused(name, shape):
    physics = backends.WARP.load()(mujoco.MjModel.from_xml_string(XML.format("")), 2, (), CPU)
    with pytest.raises(UsageError, match=f"MuJoCo Warp .* {name}"):
        physics.set_model_fields({name: torch.ones(shape)})


def test_without_its_extra_it_is_named_and_auto_passes_over_it(monkeypatch):
    monkeypatch.setitem(backends.BACKENDS, "warp", backends.WARP._replace(package="not_installed"))
    assert backends.choose("auto", 1024, torch.device("cuda"), 2) == backends.MJX
    with pytest.raises(UsageError, match="needs the `warp` extra"):
        run(tiny("env=hopper", "env.physics=warp", "run_dir=run"))
    assert not Path("run").exists()
