"""Makes a legged robot's model ready to train on: its time step, its feet, and the edits that leave it standing."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mujoco

from noeira_cli.envs.physics.models import compile_spec
from noeira_cli.envs.robots import rig
from noeira_cli.envs.robots.feet import Foot, find_feet, geoms_of
from noeira_cli.envs.robots.robot import Robot


class Legs(NamedTuple):
    """What `rig_legs` chose."""

    robot: Robot
    feet: list[Foot]
    frame_skip: int
    level: mujoco.MjModel
    """The model before it was simplified."""
    edits: list[str]
    """Lines that say what was simplified."""


def rig_legs(
    spec: mujoco.MjSpec,
    find_robot: Callable[[mujoco.MjModel], Robot],
    feet: Sequence[str] | None,
    control_period: float,
    timestep: float | None,
    simplify: bool,
    min_uprightness: float,
    careful: bool,
) -> Legs:
    """Edit `spec`. With `careful`, an edit is made only if the robot still stands after it."""
    substeps = control_period / (timestep or spec.option.timestep)
    # Rounding down makes the time step longer than the model's. If the robot then falls, round up.
    counts = [max(1, round(substeps)), *[math.ceil(substeps - 1e-9)] * careful]
    for frame_skip in dict.fromkeys(counts):
        spec.option.timestep = control_period / frame_skip
        level = compile_spec(spec)
        robot = find_robot(level)
        if frame_skip == counts[-1] or robot.stands(level, min_uprightness):
            break
    found, colliding = find_feet(level, robot, feet), "only the feet collide, with the ground"
    edits = rig.edits_for(level, robot.tree.bodies, geoms_of(found), careful, colliding) if simplify else {}
    made = list(edits)
    if edits and careful:
        made = rig.harmless(spec, edits, lambda edited: robot.stands(edited, min_uprightness))
    for edit in made:
        edits[edit](spec)
    skipped = [edit for edit in edits if edit not in made]
    lines = [f"simplified: {'; '.join(made) or 'nothing'} (env.simplify)"]
    lines += [f"not simplified, since the robot would fall: {'; '.join(skipped)}"] * bool(skipped)
    return Legs(robot, found, frame_skip, level, lines)
