"""Films an episode. OpenGL runs in a child process, so a missing or broken one costs only the film."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from noeira_cli.envs.scene import Scene
from noeira_cli.envs.task import Task
from noeira_cli.errors import UsageError, first_line
from noeira_cli.paths import writable

NO_OPENGL = "No OpenGL was found. Install it with: sudo apt-get install libosmesa6 (or libegl1, for a GPU)."
_PLAYER = Path(__file__).with_name("player.py")
_NEEDS = {".mp4": ("imageio", "imageio_ffmpeg"), ".gif": ("imageio", "PIL")}


class RenderError(RuntimeError):
    """The episode could not be filmed or shown."""


def check_target(path: Path) -> Path:
    """Refuse a video that could not be written, before any episode is played."""
    if path.suffix.lower() not in _NEEDS:
        raise UsageError(f"video={path} must end in .mp4 or .gif.")
    if not all(importlib.util.find_spec(module) for module in _NEEDS[path.suffix.lower()]):
        raise UsageError("Videos need the `video` extra. Run: pip install imageio imageio-ffmpeg")
    return writable("video", path)


def find_opengl() -> str | None:
    """Return the first of MuJoCo's OpenGL back ends that renders here with no display, or None."""
    native = ["cgl"] if sys.platform == "darwin" else ["egl", "osmesa"]
    chosen = os.environ.get("MUJOCO_GL")
    return next((gl for gl in dict.fromkeys([chosen, *native]) if gl and not _play(["probe"], gl).returncode), None)


def _play(arguments: list[str], gl: str) -> subprocess.CompletedProcess[str]:
    environment = {name: value for name, value in os.environ.items() if name != "PYOPENGL_PLATFORM"}
    # Run in a scratch folder, where MuJoCo's log file does no harm. -P keeps this package off the child's path.
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-P", str(_PLAYER), *arguments]
        return subprocess.run(command, env=environment | {"MUJOCO_GL": gl}, cwd=scratch, capture_output=True, text=True)


class Film:
    """Records the first environment's poses or, for a task that draws itself, its frames."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.scenes: list[Scene] = []
        self.frames: list[np.ndarray] = []
        self.failure: str | None = None
        if task.scene() is None and type(task).render is Task.render:
            raise UsageError(f"{type(task).__name__} cannot be drawn. Give it a render() method that returns an image.")

    def capture(self) -> None:
        """Record the current pose or frame."""
        if (scene := self.task.scene()) is not None:
            self.scenes.append(scene)
        elif self.failure is None:
            try:
                if not self.frames and self.task.renders_with_mujoco:
                    os.environ["MUJOCO_GL"] = _require_opengl()
                self.frames.append(np.array(self.task.render(), dtype=np.uint8))
            except Exception as error:  # the scores must survive a renderer's failure
                self.failure = str(error) if isinstance(error, RenderError) else first_line(error)

    def save(self, path: Path) -> None:
        """Write an .mp4 or a .gif."""
        if self.failure is not None:
            raise RenderError(f"The task could not be drawn. {self.failure}")
        self._run("write", _require_opengl() if self.scenes else "disable", str(path.absolute()))

    def show(self) -> None:
        """Play the episode over and over in MuJoCo's viewer, until its window is closed."""
        if not self.scenes:
            raise RenderError("render=true needs a task with a MuJoCo model. Use video=episode.mp4 for this one.")
        if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            raise RenderError("render=true needs a display, and there is none. Use video=episode.mp4 instead.")
        self._run("show", "glfw")

    def _run(self, mode: str, gl: str, *more: str) -> None:
        import mujoco

        with tempfile.TemporaryDirectory() as scratch:
            if self.scenes:
                mujoco.mj_saveModel(self.scenes[0].model, f"{scratch}/model.mjb")
                poses = np.stack([scene.qpos for scene in self.scenes])
                np.savez(f"{scratch}/episode.npz", poses=poses, seconds=self.scenes[0].seconds_per_step)
            else:
                np.savez(f"{scratch}/episode.npz", frames=np.stack(self.frames), seconds=1 / self.task.render_fps)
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
