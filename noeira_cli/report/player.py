"""The child process that draws: `player.py probe`, `write FOLDER OUT` or `show FOLDER`.

It runs as a script and imports nothing of noeira, so that it starts without torch.
"""

import itertools
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

SIZES = {".mp4": (640, 480), ".gif": (400, 300)}
MAX_FPS = {".mp4": 50, ".gif": 25}


def aim(camera: mujoco.MjvCamera, model: mujoco.MjModel) -> None:
    """Use the model's camera named `track`. Otherwise follow a body that travels, or frame the whole."""
    mujoco.mjv_defaultFreeCamera(model, camera)
    track = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
    moving = model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]
    sliding = model.jnt_bodyid[(model.jnt_type == mujoco.mjtJoint.mjJNT_SLIDE) & ~model.jnt_limited.astype(bool)]
    if track >= 0:
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, track
    elif len(moving) or len(sliding):
        camera.type, camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, int([*moving, *sliding][0])
        camera.azimuth, camera.elevation = 110, -20
        camera.distance = min(camera.distance * 1.5, 20 * model.stat.meansize)
    else:
        data = mujoco.MjData(model)
        mujoco.mj_forward(model, data)
        solid = model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE
        centres, radii = data.geom_xpos[solid], model.geom_rbound[solid]
        if solid.any():
            camera.lookat[:] = centres.mean(0)
            camera.distance = 2.8 * (np.linalg.norm(centres - centres.mean(0), axis=1) + radii).max()
        camera.azimuth, camera.elevation = 90, -35


def draw(model: mujoco.MjModel, poses: np.ndarray, width: int, height: int) -> Iterator[np.ndarray]:
    """Render one image for each pose."""
    model.vis.global_.offwidth, model.vis.global_.offheight = width, height
    if os.environ.get("MUJOCO_GL") == "osmesa":  # these cost software rendering most of its time
        model.vis.quality.offsamples, model.vis.quality.shadowsize = 0, 1024
    # A plane collides everywhere but is drawn at a finite size, so large ones are moved along with the robot.
    planes = np.flatnonzero((model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (model.geom_size[:, 0] >= 10))
    data, camera = mujoco.MjData(model), mujoco.MjvCamera()
    aim(camera, model)
    with mujoco.Renderer(model, height, width) as renderer:
        renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False  # it would draw everything twice
        for pose in poses:
            data.qpos[:] = pose
            mujoco.mj_forward(model, data)
            for plane in planes:
                span = model.geom_size[plane, :2] / 1.5
                offset = data.subtree_com[0, :2] - data.geom_xpos[plane, :2]
                data.geom_xpos[plane, :2] += span * np.round(offset / span)
            renderer.update_scene(data, camera)
            yield renderer.render()


def write(folder: Path, out: Path) -> None:
    """Encode the episode in real time, dropping frames where the format cannot show them all."""
    import imageio.v2 as imageio

    episode, suffix = np.load(folder / "episode.npz"), out.suffix.lower()
    stride = int(np.ceil(1 / (episode["seconds"] * MAX_FPS[suffix]) - 1e-6))
    seconds = float(episode["seconds"]) * stride
    if "poses" in episode:
        model = mujoco.MjModel.from_binary_path(str(folder / "model.mjb"))
        frames = draw(model, episode["poses"][::stride], *SIZES[suffix])
    else:
        frames = iter(episode["frames"][::stride])
    # Write to a plain file name first, because ffmpeg and imageio both interpret special characters.
    plain = folder / f"video{suffix}"
    if suffix == ".gif":
        writer: Any = imageio.get_writer(plain, duration=1000 * seconds, loop=0)
    else:
        writer = imageio.get_writer(plain, fps=1 / seconds, macro_block_size=2)
    with writer:
        for frame in frames:
            writer.append_data(frame)
    shutil.copyfile(plain, out)


def show(folder: Path) -> None:
    """Loop the episode in a window."""
    from mujoco import viewer

    model, episode = mujoco.MjModel.from_binary_path(str(folder / "model.mjb")), np.load(folder / "episode.npz")
    data, seconds = mujoco.MjData(model), float(episode["seconds"])
    with viewer.launch_passive(model, data, show_left_ui=False, show_right_ui=False) as window:
        aim(window.cam, model)
        for pose in itertools.takewhile(lambda _: window.is_running(), itertools.cycle(episode["poses"])):
            due = time.monotonic() + seconds
            with window.lock():
                data.qpos[:] = pose
                mujoco.mj_forward(model, data)
            window.sync()
            time.sleep(max(0.0, due - time.monotonic()))


if __name__ == "__main__":
    mode, *paths = sys.argv[1:]
    if mode == "probe":
        empty = mujoco.MjModel.from_xml_string("<mujoco/>")
        list(draw(empty, np.zeros((1, 0)), 32, 32))
    elif mode == "write":
        write(*map(Path, paths))
    else:
        show(Path(paths[0]))
