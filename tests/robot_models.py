"""Small robots for the tests, each with one of the quirks that real models have."""

from pathlib import Path

import torch
from omegaconf import OmegaConf

CALM = {"noise": {}, "push_speed": 0, "action_delay": [0, 0], "randomize": None, "reset_noise_scale": 0}
BENT = "0.5 -1 " * 4
FLOOR = '<geom type="plane" size="0 0 .1"/>'


def write(world, actuators, more="", name="robot.xml"):
    Path(name).write_text(
        f'<mujoco><compiler angle="radian"/><worldbody>{world}</worldbody>'
        f"<actuator>{actuators}</actuator>{more}</mujoco>"
    )
    return name


def edited(file, *edits):
    text = file.read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    Path("robot.xml").write_text(text)
    return "robot.xml"


def key(name, z, joints=BENT, more=""):
    return f'<key name="{name}" qpos="0 0 {z} 1 0 0 0 {joints}" {more}/>'


def dog(servo='<position joint="{}" kp="60" inheritrange="1"/>', keys=None, ground=FLOOR, more="", turn=0):
    """Four legs of two joints. With BENT joints, its trunk stands 0.283 m high."""
    limb = '<geom type="capsule" fromto="0 0 0 0 0 -.15" size=".02" conaffinity="0"/>'
    joint = '<joint name="{}" axis="0 1 0" range="{}" damping="1" armature=".02"/>'
    legs, servos = "", ""
    for index, (x, y) in enumerate([(0.2, 0.1), (0.2, -0.1), (-0.2, 0.1), (-0.2, -0.1)]):
        shin = f'<body name="shin{index}" pos="0 0 -.15">{joint.format(f"knee{index}", "-2.4 0")}{limb}</body>'
        legs += f'<body pos="{x} {y} 0">{joint.format(f"hip{index}", "-1 2")}{limb}{shin}</body>'
        servos += servo.format(f"hip{index}") + servo.format(f"knee{index}")
    trunk = '<freejoint/><geom type="box" size=".2 .08 .03" mass="2" conaffinity="0"/>'
    keyframes = f"<keyframe>{key('home', 0.285) if keys is None else keys}</keyframe>"
    return write(
        f'{ground}<body name="trunk" pos="0 0 .32" euler="0 0 {turn}">{trunk}{legs}</body>', servos, keyframes + more
    )


def cart(motor='<velocity joint="{}" kv=".5" ctrlrange="-8 8"/>', turn=0, before=""):
    """Two driven wheels and a skid."""
    wheel = '<body pos="-.1 {} 0"><joint name="{}" axis="0 1 0" armature=".01"/><geom size=".08"/></body>'
    parts = '<geom type="box" size=".15 .08 .02"/><geom pos=".15 0 -.05" size=".03" condim="1" priority="1"/>'
    wheels = wheel.format(0.2, "left") + wheel.format(-0.2, "right")
    body = f'<body name="cart" pos="0 0 .08" euler="0 0 {turn}"><freejoint/>{parts}{wheels}</body>'
    return write(FLOOR + before + body, motor.format("left") + motor.format("right"))


def biped():
    """Flat feet, each of a heel and a jointed toe. It has motors, and no keyframe."""
    legs, motors = "", ""
    for side, y in (("left", 0.1), ("right", -0.1)):
        joint = f'<joint name="{side}_{{}}" axis="0 1 0" range="-1 1" armature=".05" damping="1"/>'
        toe = f'<body pos=".1 0 0">{joint.format("toe")}<geom type="box" size=".03 .04 .02"/></body>'
        heel = f'{joint.format("ankle")}<geom type="box" size=".07 .04 .02"/>'
        thigh = f'{joint.format("hip")}<geom type="capsule" fromto="0 0 0 0 0 -.3" size=".03"/>'
        legs += f'<body pos="0 {y} 0">{thigh}<body name="{side}_foot" pos="0 0 -.4">{heel}{toe}</body></body>'
        motors += "".join(
            f'<motor joint="{side}_{name}" gear="40" ctrlrange="-1 1"/>' for name in ("hip", "ankle", "toe")
        )
    return write(f'{FLOOR}<body name="pelvis" pos="0 0 1"><freejoint/><geom size=".07"/>{legs}</body>', motors)


def as_released(folder):
    """Take from a run what 0.1.0 did not store: `env.version`, and a joystick's margins. Returns last.pt."""
    config = OmegaConf.load(Path(folder, "config.yaml"))
    del config.env.version
    OmegaConf.save(config, Path(folder, "config.yaml"))
    for file in Path(folder, "checkpoints").glob("*.pt"):
        saved = torch.load(file, weights_only=True)
        del saved["config"]["env"]["version"]
        saved["state"].pop("env.task._following.margins", None)
        torch.save(saved, file)
    return torch.load(Path(folder, "checkpoints", "last.pt"), weights_only=True)
