"""Drives an exported env=joystick policy in plain MuJoCo. It needs only mujoco, numpy and onnxruntime.

    python drive.py policy.onnx scene.xml                      # scripted commands; prints how well each was followed
    python drive.py policy.onnx scene.xml --command 0.5 0 0    # forward m/s, leftward m/s, turning rad/s
    python drive.py policy.onnx scene.xml --keyboard           # in a window. On macOS, start it with mjpython

The model is used as it is, with its own time step and contacts. Only its actuators are replaced, by the PD
controller that a real robot's motors would run. The sensors in `Driver.observe`, and
the encoders, are all that a port to hardware has to supply.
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
GROUND = 5
"""The geom group that a height scan's rays hit."""


class Controller:
    """An exported policy, and the PD controller under it. `robot` is the export's description of the hardware."""

    def __init__(self, policy: str) -> None:
        self.session = onnxruntime.InferenceSession(policy)
        self.about = json.loads(self.session.get_modelmeta().custom_metadata_map["noeira"])
        self.robot, self.period = self.about.get("robot") or {}, self.about["control_period"]

    def connect(self, model: mujoco.MjModel) -> None:
        """Take over the joints that the policy drives, and those that it holds at home."""
        self.model, self.data, self.substeps = (
            model,
            mujoco.MjData(model),
            max(1, round(self.period / model.opt.timestep)),
        )
        model.opt.timestep = self.period / self.substeps

        def each(key: str) -> list:
            return self.robot[key] + self.robot.get("held", {}).get(key, [])

        joints = [self.about["joints"].index(name) for name in each("joints")]  # a joint may have no name
        self.qpos, self.dofs = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self.driven = slice(len(self.robot["joints"]))
        self.home, self.kp, self.kd = (np.array(each(key)) for key in ("home_pose", "kp", "kd"))
        self.least_torque, self.most_torque = np.array(each("torque_limits"), dtype=float).T  # NaN for none
        replaced = (model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT) & np.isin(model.actuator_trnid[:, 0], joints)
        model.actuator_group[:], model.opt.disableactuator = replaced, 1 << 1  # group 1 is switched off
        model.dof_damping[self.dofs] = self.kd + each("joint_damping")  # MuJoCo applies kd, stably at any gain
        self.restart()

    def restart(self) -> None:
        """Begin an episode at home."""
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:] = self.robot["start_qpos"]
        mujoco.mj_forward(self.model, self.data)
        self.target, self.state = self.home[self.driven].copy(), np.zeros((1, self.about["state_size"]), np.float32)

    def act(self, sensed: dict[str, np.ndarray]) -> None:
        """Move `target` as the policy says, given the encoders and whatever else is `sensed`."""
        home, positions = self.home[self.driven], self.data.qpos[self.qpos[self.driven]]
        targets = self.target[self.driven]
        joints = {"joint_offsets": positions - home, "joint_speeds": self.data.qvel[self.dofs[self.driven]]}
        parts = joints | {"last_action": targets - home, "servo_errors": targets - positions} | sensed
        obs = [np.ravel(parts[entry["name"].removeprefix("obs.")]) for entry in self.about["observation_layout"]]
        inputs = {"obs": np.concatenate(obs, dtype=np.float32)[None], "state": self.state}
        action, *memory = self.session.run(None, {name: inputs[name] for name in self.about["inputs"]})
        self.state = memory[0] if memory else self.state
        if self.robot.get("action_mode") == "change":
            low, high = np.array(self.robot["target_limits"], dtype=float).T
            self.target = np.fmin(np.fmax(self.target + action[0], low), high)
        else:
            self.target = action[0]

    def simulate(self) -> None:
        """Run one control period."""
        targets = self.home.copy()
        targets[self.driven] = self.target[self.driven]
        for _ in range(self.substeps):
            damping = self.kd * self.data.qvel[self.dofs]
            torque = self.kp * (targets - self.data.qpos[self.qpos]) - damping
            self.data.qfrc_applied[self.dofs] = np.fmin(np.fmax(torque, self.least_torque), self.most_torque) + damping
            mujoco.mj_step(self.model, self.data)


class Driver(Controller):
    """A simulated legged robot under an exported policy."""

    def __init__(self, policy: str, scene: str) -> None:
        super().__init__(policy)
        if "gait_frequency" not in self.robot:
            raise SystemExit(f"{policy} was not trained with env=joystick.")
        self.connect(mujoco.MjModel.from_xml_path(scene))
        self.scans = any(entry["name"] == "obs.height_scan" for entry in self.about["observation_layout"])
        self.model.geom_group[self.model.body_weldid[self.model.geom_bodyid] == 0] = GROUND

    def trunk(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its angular velocity, its velocity and the direction of gravity, each as forward, left and up."""
        body, velocities = self.robot["body"], np.zeros(6)
        to_trunk = np.array(self.robot["axes"]) @ self.data.xmat[body].reshape(3, 3).T
        mujoco.mj_objectVelocity(self.model, self.data, mujoco.mjtObj.mjOBJ_XBODY, body, velocities, 0)
        return to_trunk @ velocities[:3], to_trunk @ velocities[3:], -to_trunk[:, 2]

    def scan(self) -> np.ndarray:
        """The trunk's height above the ground at each of `scan_points`, less its height at home."""
        body, height, ground = self.robot["body"], self.robot["height"], np.eye(mujoco.mjNGROUP, dtype=np.uint8)[GROUND]
        x, y, _ = self.data.xmat[body].reshape(3, 3) @ self.robot["axes"][0]
        level = np.array(self.robot["scan_points"]) @ [[x, y, 0], [-y, x, 0]] / np.hypot(x, y)
        starts, down = self.data.xpos[body] + level + (0, 0, height), np.array([0.0, 0, -1])
        drops = np.array([mujoco.mj_ray(self.model, self.data, start, down, ground, 1, -1, None) for start in starts])
        return np.where(drops < 0, 1, drops - 2 * height).clip(-1, 1)

    def observe(self, command: np.ndarray) -> dict[str, np.ndarray]:
        """What the IMU and any other sensors give, beside the encoders. The policy takes those that it lists."""
        (spin, velocity, gravity), angle = self.trunk(), 2 * np.pi * self.robot["gait_frequency"] * self.data.time
        sensed = {"angular_velocity": spin, "gravity": gravity, "velocity": velocity, "command": command}
        sensed["clock"] = np.array([np.sin(angle), np.cos(angle)]) * (self.robot.get("march_in_place") or command.any())
        return sensed | {"height_scan": self.scan()} if self.scans else sensed

    def step(self, command: np.ndarray) -> tuple[float, float]:
        """Run one control period. Returns the errors in speed and in turning rate."""
        self.act(self.observe(command))
        self.simulate()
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
        window.opt.geomgroup[GROUND] = 1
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
