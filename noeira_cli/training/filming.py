"""`trainer.video_every`: films an episode now and then, and draws it while training goes on."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from noeira_cli.envs.env import Env
from noeira_cli.errors import describe_error
from noeira_cli.report import video
from noeira_cli.report.logger import Logger

FOLDER = "videos"


class Filming:
    """It is built before the run starts, and refuses then a task that cannot be filmed. A later failure only warns."""

    def __init__(self, env: Env, warn: Callable[[str], None]) -> None:
        video.require_encoder(".mp4")
        self.task, self.warn, self.failed = env.task, warn, False
        self._film = video.Film(self.task, ".mp4")
        self._drawing = ThreadPoolExecutor(1, "noeira-video")

    def capture(self) -> None:
        """Record one step of the episode."""
        if not self.failed:
            self._film.capture()

    def save(self, run_folder: Path, step: int, logger: Logger) -> None:
        """Write what has been captured to videos/step-STEP.mp4, and then pass that to the logger."""
        film, self._film = self._film, video.Film(self.task, ".mp4")
        path = run_folder.absolute() / FOLDER / f"step-{step}.mp4"

        def draw() -> None:
            try:
                if not self.failed:
                    path.parent.mkdir(exist_ok=True)
                    film.save(path)
                    logger.video(path, step)
            except (video.RenderError, OSError) as error:
                self.failed = True
                self.warn(f"Filming is switched off, and training goes on. {describe_error(error)}")

        self._drawing.submit(draw)

    def finish(self, wait: bool) -> None:
        """Let the video that is being drawn end, and with `wait` those that are queued too."""
        self._drawing.shutdown(wait=wait, cancel_futures=not wait)
