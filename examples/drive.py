"""Drives an exported env=joystick policy in plain MuJoCo. It needs only mujoco, numpy and onnxruntime.

    python drive.py policy.onnx scene.xml                      # scripted commands; prints how well each was followed
    python drive.py policy.onnx scene.xml --command 0.5 0 0    # forward m/s, leftward m/s, turning rad/s
    python drive.py policy.onnx scene.xml --keyboard           # in a window. On macOS, start it with mjpython

The model is used as it is, with its own time step and contacts. Only its actuators are replaced, by the PD
controller that a real robot's motors would run. `Driver.observe` is all that a port to hardware has to supply.
"""

import argparse
import json
import time

import mujoco
import numpy as np
import onnxruntime

SCRIPT = [(0.8, 0, 0), (0.5, 0, 0.8), (0, 0.4, 0), (0, 0, -0.8), (-0.6, 0, 0), (0, 0, 0)]
KEYS = {265: (0.2, 0, 0), 264: (-0.2, 0, 0), 263: (0, 0, 0.2), 262: (0, 0, -0.2), 268: (0, 0.1, 0), 269: (0, -0.1, 0)}
"""GLFW's codes for the four arrows, Home and End. Any other key stops the robot."""


class Driver:
    """A simulated robot under an exported policy."""

    def __init__(self, policy: str, scene: str) -> None:
        self.session = onnxruntime.InferenceSession(policy)
        self.about = json.loads(self.session.get_modelmeta().custom_metadata_map["noeira"])
        self.robot = self.about.get("robot")
        if self.robot is None:
            raise SystemExit(f"{policy} was not trained with env=joystick.")
        self.model = model = mujoco.MjModel.from_xml_path(scene)
        self.period = self.about["control_period"]
        self.substeps = max(1, round(self.period / model.opt.timestep))
        model.opt.timestep = self.period / self.substeps
        joints = [self.about["joints"].index(name) for name in self.robot["joints"]]  # a joint may have no name
        self.qpos, self.dofs = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self.home, self.kp, self.kd = (np.array(self.robot[name]) for name in ("home_pose", "kp", "kd"))
        self.least_torque, self.most_torque = np.array(self.robot["torque_limits"], dtype=float).T  # NaN for none
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_ACTUATION)
        model.dof_damping[self.dofs] = self.kd + self.robot["joint_damping"]  # MuJoCo applies kd, stably at any gain

        self.data = mujoco.MjData(model)
        self.data.qpos[:] = self.robot["start_qpos"]
        mujoco.mj_forward(model, self.data)
        self.target, self.state = self.home.copy(), np.zeros((1, self.about["state_size"]), np.float32)

    def trunk(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its angular velocity, its velocity and the direction of gravity, each as forward, left and up."""
        body, velocities = self.robot["body"], np.zeros(6)
        to_trunk = np.array(self.robot["axes"]) @ self.data.xmat[body].reshape(3, 3).T
        mujoco.mj_objectVelocity(self.model, self.data, mujoco.mjtObj.mjOBJ_XBODY, body, velocities, 0)
        return to_trunk @ velocities[:3], to_trunk @ velocities[3:], -to_trunk[:, 2]

    def observe(self, command: np.ndarray) -> np.ndarray:
        """What the IMU and the encoders give, in the order that the export lists."""
        spin, _, gravity = self.trunk()
        angle = 2 * np.pi * self.robot["gait_frequency"] * self.data.time
        parts = {
            "obs.angular_velocity": spin,
            "obs.gravity": gravity,
            "obs.joint_offsets": self.data.qpos[self.qpos] - self.home,
            "obs.joint_speeds": self.data.qvel[self.dofs],
            "obs.last_action": self.target - self.home,
            "obs.command": command,
            "obs.clock": np.array([np.sin(angle), np.cos(angle)]) * command.any(),
        }
        return np.concatenate([parts[entry["name"]] for entry in self.about["observation_layout"]], dtype=np.float32)

    def step(self, command: np.ndarray) -> tuple[float, float]:
        """Run one control period. Returns the errors in speed and in turning rate."""
        inputs = {"obs": self.observe(command)[None], "state": self.state}
        action, *memory = self.session.run(None, {name: inputs[name] for name in self.about["inputs"]})
        self.target, self.state = action[0], memory[0] if memory else self.state
        for _ in range(self.substeps):
            damping = self.kd * self.data.qvel[self.dofs]
            torque = self.kp * (self.target - self.data.qpos[self.qpos]) - damping
            self.data.qfrc_applied[self.dofs] = np.fmin(np.fmax(torque, self.least_torque), self.most_torque) + damping
            mujoco.mj_step(self.model, self.data)
        spin, velocity, _ = self.trunk()
        return float(np.linalg.norm(velocity[:2] - command[:2])), float(abs(spin[2] - command[2]))


def follow_script(driver: Driver, commands: list[tuple[float, float, float]], seconds: float) -> None:
    """Hold each command in turn, and print its mean errors."""
    for command in np.array(commands, dtype=float):
        speed, turning = np.mean([driver.step(command) for _ in range(round(seconds / driver.period))], axis=0)
        print(f"command {command.tolist()}: speed error {speed:.3f} m/s, turning error {turning:.3f} rad/s")
        if driver.trunk()[2][2] > -0.5:
            raise SystemExit("The robot has fallen.")


def follow_keyboard(driver: Driver) -> None:
    """Run in real time until the window is closed."""
    from mujoco import viewer

    command = np.zeros(3)

    def on_key(key: int) -> None:
        changed = (command + KEYS[key]).round(3) if key in KEYS else np.zeros(3)
        command[:] = changed.clip(*np.array(driver.robot["command_limits"]).T) if key in KEYS else changed
        print(f"command {command.tolist()}", flush=True)

    print("Up and down: speed. Left and right: turn. Home and End: sideways. Enter: stop.", flush=True)
    with viewer.launch_passive(driver.model, driver.data, key_callback=on_key, show_left_ui=False) as window:
        window.cam.type, window.cam.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, driver.robot["body"]
        while window.is_running():
            due = time.monotonic() + driver.period
            with window.lock():
                driver.step(command.copy())
            window.sync()
            time.sleep(max(0.0, due - time.monotonic()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("policy")
    parser.add_argument("scene")
    parser.add_argument("--command", nargs=3, type=float, action="append", metavar=("FORWARD", "LEFT", "TURN"))
    parser.add_argument("--seconds", type=float, default=5, help="how long each command is held")
    parser.add_argument("--keyboard", action="store_true")
    options = parser.parse_args()
    if options.keyboard:
        follow_keyboard(Driver(options.policy, options.scene))
    else:
        follow_script(Driver(options.policy, options.scene), options.command or SCRIPT, options.seconds)
