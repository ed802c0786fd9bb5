"""Loads MJCF models, with MuJoCo's warnings silenced."""

import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import gymnasium
import mujoco
import numpy as np

from noeira_cli.errors import UsageError, first_line
from noeira_cli.system.files import MENAGERIE, user_path

NO_ACTUATORS = "The model has no actuators, so there is nothing to control. Add an <actuator> section."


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
    root = ElementTree.parse(Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets" / name).getroot()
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
    """Load a user's model, or `menagerie:NAME`. Its includes and meshes are found relative to the file."""
    file = _model_file(path)
    with loading(file):
        model = mujoco.MjModel.from_xml_path(str(file.absolute()))
    if not model.nactuator:
        _refuse_urdf(file)
    return model


def load_spec(path: str | Path) -> tuple[mujoco.MjSpec, mujoco.MjModel]:
    """Load a model that has actuators in the form that can be edited, and compile it."""
    file = _model_file(path)
    with loading(file):
        spec = mujoco.MjSpec.from_file(str(file.absolute()))
        model = spec.compile()
    if not spec.actuators:
        _refuse_urdf(file)
        raise UsageError(NO_ACTUATORS)
    return spec, model


def compile_spec(spec: mujoco.MjSpec) -> mujoco.MjModel:
    """Compile an edited model."""
    with loading("the model as this task edits it"):
        return spec.compile()


def _model_file(path: str | Path) -> Path:
    file = _from_menagerie(str(path).removeprefix(MENAGERIE)) if str(path).startswith(MENAGERIE) else user_path(path)
    if not file.is_file():
        raise UsageError(f"There is no model file at {file}. Give the path of an MJCF (.xml) file.")
    if file.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff"):
        raise UsageError(f"{file} is saved as UTF-16, which MuJoCo cannot read. Save it as UTF-8.")
    return file


def _from_menagerie(name: str) -> Path:
    """The scene of `ROBOT`, or another of its files as `ROBOT/ENTRY`. The package downloads it on first use."""
    try:
        import mujoco_menagerie
    except ImportError:
        raise UsageError(f"{MENAGERIE}{name} needs the `menagerie` extra. Run: pip install mujoco-menagerie") from None
    robot, _, entry = name.partition("/")
    try:
        return mujoco_menagerie.get(robot).xml(entry.removesuffix(".xml") or None)
    except mujoco_menagerie.DownloadError as error:
        fix = "With no network, set MENAGERIE_ROOT to a checkout of Menagerie."
        raise UsageError(f"{MENAGERIE}{name} could not be downloaded ({first_line(error)}). {fix}") from None
    except mujoco_menagerie.MenagerieError as error:
        raise UsageError(f"{MENAGERIE}{name}: {error}") from None


@contextmanager
def loading(what: str | Path) -> Iterator[None]:
    """Silence MuJoCo within the block, and turn its refusal of a model into a UsageError that names `what`."""
    try:
        with quiet(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*deprecated")
            yield
    except ValueError as error:
        if isinstance(what, Path):
            _refuse_urdf(what)
        raise UsageError(f"MuJoCo cannot load {what}: {' '.join(str(error).split())}") from None


def _refuse_urdf(file: Path) -> None:
    if re.search(rb"<robot[\s>]", file.read_bytes()):
        script = "import mujoco, sys; print(mujoco.MjSpec.from_file(sys.argv[1]).to_xml())"
        raise UsageError(
            f"{file} is URDF, which gives MuJoCo no actuators, floor or free base. Convert it to MJCF with: "
            f"python -c '{script}' {shlex.quote(str(file))} > robot.xml. Then put its links in a body with a "
            "<freejoint/>, and add a plane and an <actuator> section."
        )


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
