"""Loads MJCF models, with MuJoCo's warnings silenced."""

import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import mujoco
import numpy as np

from noeira_cli.errors import UsageError
from noeira_cli.paths import user_path


@contextmanager
def quiet() -> Iterator[None]:
    """Keep MuJoCo from printing its warnings and from leaving MUJOCO_LOG.TXT in the user's folder."""
    config = mujoco.MjLogConfig.get()
    before = config.logto_console, config.logto_file
    config.logto_console = config.logto_file = False
    config.set()
    try:
        yield
    finally:
        config.logto_console, config.logto_file = before
        config.set()


def gymnasium_model(name: str) -> mujoco.MjModel:
    """Load one of the models that the installed Gymnasium ships."""
    spec = importlib.util.find_spec("gymnasium")
    assert spec is not None and spec.origin is not None
    root = ElementTree.parse(Path(spec.origin).parent / "envs" / "mujoco" / "assets" / name).getroot()
    # MuJoCo deprecates this attribute in favour of the two calls below.
    compiler = root.find("compiler")
    total_mass = None if compiler is None else compiler.attrib.pop("settotalmass", None)
    with quiet():
        model = mujoco.MjModel.from_xml_string(ElementTree.tostring(root, encoding="unicode"))
    if total_mass is not None:
        mujoco.mj_setTotalmass(model, float(total_mass))
        mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


def load_model(path: str | Path) -> mujoco.MjModel:
    """Load a user's model. Its includes and meshes are found relative to the file."""
    path = user_path(path)
    if not path.is_file():
        raise UsageError(f"There is no model file at {path}. Give the path of an MJCF (.xml) file.")
    if path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff"):
        raise UsageError(f"{path} is saved as UTF-16, which MuJoCo cannot read. Save it as UTF-8.")
    try:
        with quiet(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*deprecated")
            return mujoco.MjModel.from_xml_path(str(path.absolute()))
    except ValueError as error:
        raise UsageError(f"MuJoCo cannot load {path}: {' '.join(str(error).split())}") from None


def control_owners(model: mujoco.MjModel) -> np.ndarray:
    """The index of the actuator that each entry of `ctrl` belongs to. An actuator may have several, or none."""
    return np.repeat(np.arange(model.nactuator), model.actuator_ctrlnum)


def control_inputs(model: mujoco.MjModel) -> list[str]:
    """What each entry of `ctrl` is to an actuator that has several, such as `pos` or `vel`. Empty for a lone one."""
    return [
        (mujoco.mj_actuatorInputName(model, actuator, index) or str(index)) if count > 1 else ""
        for actuator, count in enumerate(model.actuator_ctrlnum)
        for index in range(count)
    ]


def part_names(model: mujoco.MjModel) -> dict[str, list[str]]:
    """List the names of the controls, under `actuators`, and of the joints, in the model's order.

    An unnamed actuator takes its joint's name. One with several controls gives each as NAME/INPUT.
    """
    joints = [model.joint(index).name or f"joint {index}" for index in range(model.njnt)]
    controls = []
    for index, which in zip(control_owners(model).tolist(), control_inputs(model), strict=True):
        on_joint = model.actuator_trntype[index] == mujoco.mjtTrn.mjTRN_JOINT
        unnamed = joints[model.actuator_trnid[index, 0]] if on_joint else f"actuator {index}"
        name = model.actuator(index).name or unnamed
        controls.append(f"{name}/{which}" if which else name)
    return {"actuators": controls, "joints": joints}
