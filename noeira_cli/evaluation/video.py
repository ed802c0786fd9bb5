"""Films an episode. OpenGL runs in a child process, so a missing or broken one costs only the film."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mujoco
import numpy as np

from noeira_cli.envs.env import Env
from noeira_cli.envs.task import Scene, Task
from noeira_cli.errors import UsageError, describe_error, first_line, log
from noeira_cli.system.encoder import Encoder
from noeira_cli.system.files import writable
from noeira_cli.system.processes import python_path

NO_OPENGL = "No OpenGL was found. Install it with: sudo apt-get install libosmesa6 (or libegl1, for a GPU)."
_PLAYER = Path(__file__).with_name("player.py")
_NEEDS = {".mp4": ("imageio", "imageio_ffmpeg"), ".gif": ("imageio", "PIL")}


class RenderError(RuntimeError):
    """The episode could not be filmed or shown."""


def check_target(path: Path) -> Path:
    """Refuse a video that could not be written, before any episode is played."""
    if path.suffix.lower() not in _NEEDS:
        raise UsageError(f"video={path} must end in .mp4 or .gif.")
    require_encoder(path.suffix.lower())
    return writable("video", path)


def require_encoder(suffix: str) -> None:
    """Raise unless the packages that write this kind of video are installed."""
    if not all(importlib.util.find_spec(module) for module in _NEEDS[suffix]):
        raise UsageError("Videos need the `video` extra. Run: pip install imageio imageio-ffmpeg")


def find_opengl() -> str | None:
    """Return the first of MuJoCo's OpenGL back ends that renders here with no display, or None."""
    native = ["cgl"] if sys.platform == "darwin" else ["egl", "osmesa"]
    chosen = os.environ.get("MUJOCO_GL")
    return next((gl for gl in dict.fromkeys([chosen, *native]) if gl and not _play(["probe"], gl).returncode), None)


def _python_for(mode: str) -> str:
    """The interpreter that the player needs. On macOS, MuJoCo's viewer runs only under its own launcher."""
    if mode != "show" or sys.platform != "darwin":
        return sys.executable
    launcher = shutil.which("mjpython", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if launcher is None:
        raise RenderError("On macOS, render=true needs mjpython, which comes with MuJoCo. Put its folder on PATH.")
    return launcher


def _play(arguments: list[str], gl: str) -> subprocess.CompletedProcess[str]:
    environment = {name: value for name, value in os.environ.items() if name != "PYOPENGL_PLATFORM"}
    # Run in a scratch folder, where MuJoCo's log file does no harm. -P keeps this folder off the child's path.
    with tempfile.TemporaryDirectory() as scratch:
        command = [_python_for(arguments[0]), "-P", str(_PLAYER), *arguments]
        return subprocess.run(
            command,
            env=environment | {"MUJOCO_GL": gl, "PYTHONPATH": python_path()},
            cwd=scratch,
            capture_output=True,
            text=True,
        )


class Film:
    """Records the first environment's poses or, for a task that draws itself, its frames.

    With the `suffix` of the video to come, frames go straight to the encoder. Without one, they are kept in memory.
    """

    def __init__(self, task: Task, suffix: str | None = None) -> None:
        self.task, self._suffix = task, suffix
        self.scenes: list[Scene] = []
        self.frames: list[np.ndarray] = []
        self.failure: str | None = None
        self._encoder: Encoder | None = None
        self._steps = 0
        if task.scene() is None and type(task).render is Task.render:
            raise UsageError(f"{type(task).__name__} cannot be drawn. Give it a render() method that returns an image.")

    def capture(self) -> None:
        """Record the current pose or frame."""
        if (scene := self.task.scene()) is not None:
            self.scenes.append(scene)
        elif self.failure is None:
            try:
                if not self._steps and self.task.find_simulator().needs_opengl:
                    os.environ["MUJOCO_GL"] = _require_opengl()
                frame = np.array(self.task.render(), dtype=np.uint8)
                if self._suffix is None:
                    self.frames.append(frame)
                else:
                    self._encode(frame, self._steps, self._suffix)
            except Exception as error:  # the scores must survive a renderer's failure
                self.failure = str(error) if isinstance(error, RenderError) else first_line(error)
        self._steps += 1

    def _encode(self, frame: np.ndarray, step: int, suffix: str) -> None:
        if self._encoder is None:
            self._scratch = tempfile.TemporaryDirectory()
            self._encoder = Encoder(Path(self._scratch.name, f"video{suffix.lower()}"), 1 / self.task.render_fps)
        if step % self._encoder.stride == 0:
            self._encoder.add(frame)

    def save(self, path: Path) -> None:
        """Write an .mp4 or a .gif."""
        if self.scenes:
            self._run("write", _require_opengl(), str(path.absolute()))
            return
        for step, frame in enumerate(self.frames):
            self._encode(frame, step, path.suffix)
        if (encoder := self._encoder) is not None:
            self._encoder = None
            try:
                with self._scratch:
                    encoder.close()
                    if self.failure is None:
                        shutil.copyfile(encoder.path, path)
            except OSError as error:
                raise RenderError(f"The video could not be written. {first_line(error)}") from None
        if self.failure is not None:
            raise RenderError(f"The task could not be drawn. {self.failure}")

    def show(self) -> None:
        """Play the episode over and over in MuJoCo's viewer, until its window is closed."""
        if not self.scenes:
            raise RenderError("render=true needs a task with a MuJoCo model. Use video=episode.mp4 for this one.")
        if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            raise RenderError("render=true needs a display, and there is none. Use video=episode.mp4 instead.")
        self._run("show", "glfw")

    def _run(self, mode: str, gl: str, *more: str) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            mujoco.mj_saveModel(self.scenes[0].model, f"{scratch}/model.mjb")
            poses = np.stack([scene.qpos for scene in self.scenes])
            arrows = np.stack([np.zeros((0, 10)) if scene.arrows is None else scene.arrows for scene in self.scenes])
            seconds, follow = self.scenes[0].seconds_per_step, self.scenes[0].follow or 0
            np.savez(f"{scratch}/episode.npz", poses=poses, seconds=seconds, arrows=arrows, follow=follow)
            result = _play([mode, scratch, *more], gl)
        if result.returncode:
            cause = (result.stderr.strip().splitlines() or [f"status {result.returncode}"])[-1]
            raise RenderError(
                f"The renderer failed ({cause}). It needs OpenGL: libosmesa6 for video, libgl1 for a window."
            )


def _require_opengl() -> str:
    if (gl := find_opengl()) is None:
        raise RenderError(NO_OPENGL)
    return gl


FOLDER = "videos"


class Filming:
    """It is built before the run starts, and refuses then a task that cannot be filmed. A later failure only warns."""

    def __init__(self, env: Env) -> None:
        require_encoder(".mp4")
        self.task, self.failed = env.task, False
        self._film = Film(self.task, ".mp4")
        self._drawing = ThreadPoolExecutor(1, "noeira-video")

    def capture(self) -> None:
        """Record one step of the episode."""
        if not self.failed:
            self._film.capture()

    def save(self, run_folder: Path, step: int, publish: Callable[[Path, int], None]) -> None:
        """Write what has been captured to videos/step-STEP.mp4, and then pass its path and step to `publish`."""
        film, self._film = self._film, Film(self.task, ".mp4")
        path = run_folder.absolute() / FOLDER / f"step-{step}.mp4"

        def draw() -> None:
            try:
                if not self.failed:
                    path.parent.mkdir(exist_ok=True)
                    film.save(path)
                    publish(path, step)
            except (RenderError, OSError) as error:
                self.failed = True
                log.warning(f"Filming is switched off, and training goes on. {describe_error(error)}")

        self._drawing.submit(draw)

    def finish(self, wait: bool) -> None:
        """Let the video that is being drawn end, and with `wait` those that are queued too."""
        self._drawing.shutdown(wait=wait, cancel_futures=not wait)
