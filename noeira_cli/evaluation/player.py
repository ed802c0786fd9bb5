"""The child process that draws: `player.py probe`, `write FOLDER OUT` or `show FOLDER`. It starts without torch."""

import contextlib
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

from noeira_cli.system.encoder import Encoder

SIZES = {".mp4": (640, 480), ".gif": (400, 300)}


def aim(camera: mujoco.MjvCamera, model: mujoco.MjModel, follow: int = 0) -> None:
    """Use the model's camera named `track`. Otherwise follow the body `follow` or one that travels, or frame all."""
    mujoco.mjv_defaultFreeCamera(model, camera)
    track = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
    moving = model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]
    sliding = model.jnt_bodyid[(model.jnt_type == mujoco.mjtJoint.mjJNT_SLIDE) & ~model.jnt_limited.astype(bool)]
    if track >= 0 and (not follow or model.body_rootid[model.cam_bodyid[track]] == model.body_rootid[follow]):
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, track
    elif follow:
        data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        own = model.body_treeid[model.geom_bodyid] == model.body_treeid[follow]
        reach = (np.linalg.norm(data.geom_xpos[own] - data.xpos[follow], axis=1) + model.geom_rbound[own]).max()
        camera.type, camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, follow
        camera.azimuth, camera.elevation, camera.distance = 110, -22, 3.2 * reach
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


def add_arrows(scene: mujoco.MjvScene, arrows: np.ndarray) -> None:
    """Add an arrow for each row of start, end and colour, unless it has no length."""
    for start, end, colour in (np.split(row, [3, 6]) for row in arrows):
        if np.linalg.norm(end - start) > 0.01:
            geom, kind = scene.geoms[scene.ngeom], mujoco.mjtGeom.mjGEOM_ARROW
            mujoco.mjv_initGeom(geom, kind, np.zeros(3), np.zeros(3), np.zeros(9), colour.astype(np.float32))
            mujoco.mjv_connector(geom, kind, 0.012, start, 2 * end - start)  # MuJoCo draws it at half this length
            geom.emission, geom.category = 0.5, mujoco.mjtCatBit.mjCAT_DECOR
            scene.ngeom += 1


def draw(
    model: mujoco.MjModel, poses: np.ndarray, width: int, height: int, arrows: Any = (), follow: int = 0
) -> Iterator[np.ndarray]:
    """Render one image for each pose, with its entry of `arrows` if there are any."""
    model.vis.global_.offwidth, model.vis.global_.offheight = width, height
    if os.environ.get("MUJOCO_GL") == "osmesa":  # these cost software rendering most of its time
        model.vis.quality.offsamples, model.vis.quality.shadowsize = 0, 1024
    # A plane collides everywhere but is drawn at a finite size, so large ones are moved along with the robot.
    planes = np.flatnonzero((model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (model.geom_size[:, 0] >= 10))
    data, camera = mujoco.MjData(model), mujoco.MjvCamera()
    aim(camera, model, follow)
    with mujoco.Renderer(model, height, width) as renderer:
        renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False  # it would draw everything twice
        for pose, marks in itertools.zip_longest(poses, arrows, fillvalue=np.zeros((0, 10))):
            data.qpos[:] = pose
            mujoco.mj_forward(model, data)
            for plane in planes:
                span = model.geom_size[plane, :2] / 1.5
                offset = data.subtree_com[0, :2] - data.geom_xpos[plane, :2]
                data.geom_xpos[plane, :2] += span * np.round(offset / span)
            renderer.update_scene(data, camera)
            add_arrows(renderer.scene, marks)
            yield renderer.render()


def write(folder: Path, out: Path) -> None:
    """Draw and encode the episode's poses."""
    episode, suffix = np.load(folder / "episode.npz"), out.suffix.lower()
    model = mujoco.MjModel.from_binary_path(str(folder / "model.mjb"))
    with contextlib.closing(Encoder(folder / f"video{suffix}", float(episode["seconds"]))) as encoder:
        poses, arrows = (episode[name][:: encoder.stride] for name in ("poses", "arrows"))
        for frame in draw(model, poses, *SIZES[suffix], arrows, int(episode["follow"])):
            encoder.add(frame)
    shutil.copyfile(encoder.path, out)


def show(folder: Path) -> None:
    """Loop the episode in a window."""
    from mujoco import viewer

    model, episode = mujoco.MjModel.from_binary_path(str(folder / "model.mjb")), np.load(folder / "episode.npz")
    data, seconds = mujoco.MjData(model), float(episode["seconds"])
    with viewer.launch_passive(model, data, show_left_ui=False, show_right_ui=False) as window:
        aim(window.cam, model, int(episode["follow"]))
        moments = itertools.cycle(zip(episode["poses"], episode["arrows"], strict=True))
        for pose, arrows in itertools.takewhile(lambda _: window.is_running(), moments):
            due = time.monotonic() + seconds
            with window.lock():
                data.qpos[:] = pose
                mujoco.mj_forward(model, data)
                window.user_scn.ngeom = 0
                add_arrows(window.user_scn, arrows)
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
