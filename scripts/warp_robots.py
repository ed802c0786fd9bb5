"""MuJoCo Warp's error in one control step, against native MuJoCo, for Go1 on stairs and the Panda with its cube.

The states are those that random actions reach. The models come from envpool's asset wheel, as in robots.py.
"""

import mujoco
import numpy as np
import torch
from robots import menagerie, scene_with

from noeira_cli import make_env
from noeira_cli.envs.physics import backends
from noeira_cli.envs.physics.base import STATE, Physics

STATES, CPU = 256, torch.device("cpu")
STAIRS, RISE, TREAD = 8, 0.1, 0.3


def go1_on_stairs(random: np.random.Generator) -> tuple[mujoco.MjModel, int, np.ndarray, np.ndarray]:
    """The model as `env=joystick` edits it, its substeps, start poses over the whole flight, and the home controls."""
    steps = "".join(
        f'<geom type="box" size="{TREAD / 2} 2 {RISE * n / 2}" pos="{1 + TREAD * n} 0 {RISE * n / 2}"/>'
        for n in range(1, STAIRS + 1)
    )
    with scene_with("unitree_go1", steps) as scene:
        task = make_env("joystick", model=scene).task
    qpos, stair = np.tile(task.init_qpos, (STATES, 1)), random.uniform(1, STAIRS - 1, STATES)
    qpos[:, 0], qpos[:, 2] = 1 + TREAD * stair, qpos[:, 2] + RISE * (stair + 1.5)
    return task.model, task.frame_skip, qpos, qpos[0, 7:]


def panda_with_its_cube(random: np.random.Generator) -> tuple[mujoco.MjModel, int, np.ndarray, np.ndarray]:
    """Half start at home, and half with the cube in the gripper."""
    model = mujoco.MjModel.from_xml_path(str(menagerie("franka_emika_panda") / "mjx_single_cube.xml"))
    keys = random.choice([model.key("home").id, model.key("pickup").id], STATES)
    return model, 4, model.key_qpos[keys], model.key_ctrl[keys]


def errors(model: mujoco.MjModel, substeps: int, qpos: np.ndarray, home: np.ndarray) -> list[float]:
    """Of |difference| / (1 + |reference|), each state's worst in qpos and qvel: the median, 90th centile and most."""
    native, warp = (backend.load()(model, STATES, (), CPU) for backend in (backends.NATIVE, backends.WARP))
    native.set_state(torch.ones(STATES, dtype=torch.bool), torch.tensor(qpos), torch.zeros(STATES, model.nv))

    def controls() -> torch.Tensor:
        return torch.tensor(home + 0.1 * torch.randn(STATES, model.nu).numpy() * (model.actuator_ctrlrange[:, 1] > 0.1))

    def after(physics: Physics, ctrl: torch.Tensor) -> torch.Tensor:
        physics.step(ctrl, substeps)
        return torch.cat([physics.qpos, physics.qvel], dim=1).double()

    for _ in range(20):
        native.step(controls(), substeps)
    for name in STATE:
        warp.tensors[name].copy_(native.tensors[name])
    ctrl = controls()
    expected, found = after(native, ctrl), after(warp, ctrl)
    warp.check()
    return np.quantile(((found - expected).abs() / (1 + expected.abs())).amax(1), [0.5, 0.9, 1]).tolist()


if __name__ == "__main__":
    torch.manual_seed(0)
    for scene in (go1_on_stairs, panda_with_its_cube):
        print(scene.__name__, *(f"{error:.0e}" for error in errors(*scene(np.random.default_rng(0)))), flush=True)
