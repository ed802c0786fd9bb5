"""Runs an exported env=reach or env=lift policy in plain MuJoCo. It needs drive.py, mujoco, numpy and onnxruntime.

    python grasp.py policy.onnx scene.xml --episodes 64

The model is used as it is, with its own time step, contacts and gripper. A cube is added if training added one.
"""

import argparse

import mujoco
import numpy as np
from drive import Controller


class Arm(Controller):
    """A simulated arm under an exported policy."""

    def __init__(self, policy: str, scene: str) -> None:
        super().__init__(policy)
        if "hand" not in self.robot:
            raise SystemExit(f"{policy} was not trained with env=reach or env=lift.")
        self.hand, self.object = self.robot["hand"], self.robot.get("object")
        spec = mujoco.MjSpec.from_file(scene)
        if self.object and (cube := self.object["cube"]):
            body = spec.worldbody.add_body()
            body.add_freejoint()
            shape = {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": [cube["size"] / 2] * 3}
            body.add_geom(**shape, mass=cube["mass"], contype=1, conaffinity=2**31 - 1)
        self.connect(spec.compile())

    def start(self, random: np.random.Generator) -> None:
        """Put the arm at home and any object on the table, and draw a goal."""
        self.restart()
        space = self.robot["workspace"]
        self.goal, place = space["origin"] + random.uniform(*np.transpose(space["ranges"]), (2, 3)) @ space["axes"]
        if self.object:
            joint = self.data.joint(self.model.body_jntadr[self.object["body"]])
            joint.qpos[:3], half = (*place[:2], self.object["rest"]), random.uniform(*self.object["yaw"]) / 2
            mujoco.mju_mulQuat(joint.qpos[3:], np.array([np.cos(half), 0, 0, np.sin(half)]), joint.qpos[3:].copy())
            self.target = np.append(self.target, 1)  # the gripper's opening
            mujoco.mj_forward(self.model, self.data)

    def observe(self) -> dict[str, np.ndarray]:
        """What the arm's kinematics and a tracker of the object give, beside the encoders."""
        hand = self.data.body(self.hand["body"])
        point, *axes = np.array([self.hand[key] for key in ("point", "approach", "across")]) @ hand.xmat.reshape(3, 3).T
        grip = hand.xpos + point
        sensed = {"grip_position": grip, "grip_axes": np.array(axes), "goal_offset": self.goal - grip}
        if self.object:
            held, (closed, opened) = self.data.body(self.object["body"]), self.hand["closed_and_open_qpos"]
            opening = (self.data.joint(self.hand["finger_joint"]).qpos[0] - closed) / (opened - closed)
            sensed |= {"gripper": np.array([opening, self.target[-1]]), "goal_offset": self.goal - held.xpos}
            sensed |= {"object_offset": held.xpos - grip, "object_axes": axes @ held.xmat.reshape(3, 3)}
            sensed["last_action"] = self.target - [*self.home[self.driven], 1]
        return sensed

    def episode(self, random: np.random.Generator) -> float:
        """Play one. Returns the distance from the goal at its end."""
        self.start(random)
        fingers = self.model.actuator_ctrladr[self.hand["finger_actuators"]]
        closed, opened = np.array(self.hand["closed_and_open_ctrl"])
        for _ in range(self.about["max_episode_steps"]):
            self.act(self.observe())
            self.data.ctrl[fingers] = closed + (opened - closed) * (self.target[-1] if self.object else 1)
            self.simulate()
        return float(np.linalg.norm(self.observe()["goal_offset"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("policy")
    parser.add_argument("scene")
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    arm, random = Arm(options.policy, options.scene), np.random.default_rng(options.seed)
    distances = np.array([arm.episode(random) for _ in range(options.episodes)])
    success = np.mean(distances < arm.robot["success_distance"])
    print(f"success rate {success:.3f}, median distance {np.median(distances):.4f} m")
