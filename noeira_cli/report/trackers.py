"""TensorBoard, Weights & Biases and MLflow, each through its own library and on a thread of its own."""

import contextlib
import hashlib
import importlib
import importlib.util
import itertools
import json
import math
import os
import re
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

from requests.utils import get_netrc_auth

from noeira_cli.errors import UsageError, first_line, log
from noeira_cli.report.logger import Logger, RunInfo
from noeira_cli.report.retry import Deadline, OutOfTime, Unavailable, retry
from noeira_cli.runs.rows import Row, measurements
from noeira_cli.system.yaml_files import unflatten

_DIGEST = 6
MLFLOW_KEY, MLFLOW_NAME, MLFLOW_PARAMETER, MLFLOW_TAG = 250, 250, 6_000, 8_000
WANDB_TAG, WANDB_NAME = 64, 128
"""The most characters in each."""


def fitted(name: str, limit: int, cleaned: str | None = None) -> str:
    """Return the name if it is within `limit` and equals its `cleaned` form. Otherwise, that form with a digest."""
    cleaned = name if cleaned is None else cleaned
    if cleaned == name and 0 < len(name) <= limit:
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:_DIGEST]
    return f"{cleaned[: limit - _DIGEST - 1]}-{digest}"


def mlflow_key(name: str) -> str:
    """MLflow's metrics, parameters and tags take few kinds of character, and must read as a plain relative path."""
    parts = re.sub(r"[^\w.\- :/]", "_", name).split("/")
    cleaned = "/".join("_" if part in ("", ".", "..") else part for part in parts)
    return fitted(name, MLFLOW_KEY, re.sub(r"^\.\.", "_", cleaned))


def wandb_project(name: str) -> str:
    """W&B puts a project's name in its addresses."""
    return fitted(name, WANDB_NAME, re.sub(r"[/\\#?%:]", "_", name))


QUEUE_ROWS, BATCH_ROWS = 10_000, 40
CLOSE_SECONDS = 30.0


class Tracker(Logger):
    """Logs from a thread, so a slow or failing tracker never delays training. A resume continues its tracker run."""

    package: ClassVar[str]
    module: ClassVar[str]

    def __init__(self) -> None:
        if importlib.util.find_spec(self.package) is None:
            name = self.package
            raise UsageError(f"logger={name} needs the `{name}` extra. Run: pip install {name}")
        self._queue: deque[Row] = deque(maxlen=QUEUE_ROWS)
        self._videos: deque[tuple[Path, int]] = deque()
        self._deadline, self._warned, self._given_up = Deadline(), False, False
        self._thread = threading.Thread(target=self._work, name=f"noeira-{self.package}", daemon=True)

    def open(self) -> None:
        """Start the tracker's run, and give it the config."""
        raise NotImplementedError

    def write(self, rows: list[Row]) -> None:
        """Send a batch of rows to the tracker."""
        raise NotImplementedError

    def write_video(self, path: Path, step: int) -> None:
        """Send an .mp4 to the tracker."""

    def finish(self, status: str) -> None:
        """End the tracker's run."""
        raise NotImplementedError

    def _as(self, name: str, fitted: str) -> str:
        """Return the name that fits the service, and say so if it differs."""
        if fitted != name:
            log.info(f"{self.package} cannot take the name {name!r}, so there it is {fitted!r}")
        return fitted

    def _within(self, name: str, limit: int) -> str:
        return self._as(name, fitted(name, limit))

    def start(self, run: RunInfo) -> None:
        self.run = run
        self.library: Any = importlib.import_module(self.module)  # not in the thread, where imports can race
        self._thread.start()

    def log(self, row: Row) -> None:
        self._queue.append(row)

    def video(self, path: Path, step: int) -> None:
        self._videos.append((path, step))

    def close(self, status: str, outcome: str) -> None:
        self._status = status
        self._deadline.set(CLOSE_SECONDS)
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            log.warning(f"{self.package} did not finish in {CLOSE_SECONDS:.0f} s. Every row is in metrics.jsonl.")

    def _work(self) -> None:
        if not self._send(self.open):
            return
        closing = False
        while not closing:
            closing = self._deadline.announced.wait(1)
            while self._queue and not self._given_up:
                self._send(self.write, [self._queue.popleft() for _ in range(min(len(self._queue), BATCH_ROWS))])
            while self._videos and not self._given_up:
                self._send(self.write_video, *self._videos.popleft(), tries=1)
        self._send(self.finish, self._status)  # even after a failure: a run that is left open may be shown as finished

    def _send(self, method: Callable[..., None], *arguments: Any, tries: float = math.inf) -> bool:
        """Returns whether the call worked. Once the logger is closing, the next failure is the last."""

        def request() -> None:
            try:
                method(*arguments)
            except Exception as error:
                raise Unavailable(first_line(error)[:300], counts=True) from None

        with contextlib.suppress(Unavailable, OutOfTime):
            retry(request, self._deadline, self._on_failure, tries)
            return True
        return False

    def _on_failure(self, error: Unavailable, failures: int) -> None:
        if not self._warned:
            log.warning(f"{self.package} failed, and training goes on. {error}")
        self._warned, self._given_up = True, self._deadline.announced.is_set()
        if self._given_up:
            raise error


class TensorBoard(Tracker):
    """Writes event files to the run's tensorboard/ folder."""

    package, module = "tensorboard", "torch.utils.tensorboard"

    def open(self) -> None:
        run = self.run
        # On a resume, `purge_step` makes TensorBoard drop what the run logged after its checkpoint.
        self._writer = self.library.SummaryWriter(run.folder.absolute() / "tensorboard", purge_step=run.step + 1)
        lines = (f"    {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in run.config.items())
        self._writer.add_text("config", "\n".join(lines), run.step)

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            for name, value in measurements(row).items():
                self._writer.add_scalar(name, value, row["step"], self.run.identity.unix_time(row))
        self._writer.flush()

    def write_video(self, path: Path, step: int) -> None:
        """TensorBoard plays only GIFs, among its images."""
        import imageio.v2 as imageio
        from tensorboard.compat.proto.summary_pb2 import Summary

        from noeira_cli.system.encoder import Encoder

        with tempfile.TemporaryDirectory() as scratch:
            plain = shutil.copyfile(path, Path(scratch, "video.mp4"))  # ffmpeg would interpret special characters
            with imageio.get_reader(plain) as reader:
                encoder = Encoder(Path(scratch, "video.gif"), 1 / reader.get_meta_data()["fps"])
                for frame in itertools.islice(reader.iter_data(), 0, None, encoder.stride):
                    encoder.add(small := frame[::2, ::2])
                encoder.close()
            content = encoder.path.read_bytes()
        image = Summary.Image(height=small.shape[0], width=small.shape[1], colorspace=3, encoded_image_string=content)
        self._writer.file_writer.add_summary(Summary(value=[Summary.Value(tag="video", image=image)]), step)
        self._writer.flush()

    def finish(self, status: str) -> None:
        self._writer.close()


class WeightsAndBiases(Tracker):
    """Logs to Weights & Biases, with its local files in the run's wandb/ folder."""

    package = module = "wandb"

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        mode: Literal["online", "offline"] | None = None,
    ) -> None:
        super().__init__()
        project = project or os.environ.get("WANDB_PROJECT", "noeira")
        self._project, self._entity, self._group = project, entity, group
        self._waiting_video: dict[str, Any] = {}
        self._mode = mode or os.environ.get("WANDB_MODE", "online")

    def open(self) -> None:
        wandb, run = self.library, self.run
        # Without a login it would prompt, from this thread and under the dashboard.
        if self._mode == "online" and not self._logged_in():
            self._mode = "offline"
            log.warning(
                "wandb is not logged in, so it logs offline. Run wandb login, then wandb sync on the run's wandb/."
            )
        self._run = wandb.init(
            project=self._as(self._project, wandb_project(self._project)),
            entity=self._entity,
            group=self._group and self._within(self._group, WANDB_NAME),
            id=run.identity.id,
            name=self._within(run.identity.name, WANDB_NAME),
            tags=[self._within(tag, WANDB_TAG) for tag in run.config.get("tags") or () if tag] or None,
            notes=run.config.get("note"),
            dir=run.folder.absolute(),
            config=unflatten(run.config),
            allow_val_change=True,
            mode=self._mode,
            resume="allow",  # offline too: without it, syncing a resumed run replaces the history before the resume
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )
        if self._mode == "online":
            log.info(f"wandb: {self._run.url}")

    def _logged_in(self) -> bool:
        wandb = self.library
        if wandb.run is None:
            return wandb.login(prompt=False, verify=False)
        # While the calling program has a run of its own, `login` is false whatever the credentials.
        settings = wandb.setup().settings
        return bool(settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url))

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            self._run.log(measurements(row) | self._waiting_video, step=row["step"], commit=True)
            self._waiting_video = {}

    def write_video(self, path: Path, step: int) -> None:
        """W&B takes nothing for a step that has passed, so a video goes with the next row, or with the end."""
        if self._waiting_video:
            self._run.log(self._waiting_video)
        self._waiting_video = {"video": self.library.Video(str(path), caption=f"step {step:,}", format="mp4")}

    def finish(self, status: str) -> None:
        if self._waiting_video:
            self._run.log(self._waiting_video)
        self._run.finish(exit_code={"done": 0, "failed": 1, "stopped": 255}[status])  # 255 is what it gives Ctrl-C


class MLflow(Tracker):
    """Logs to `tracking_uri`, or wherever MLflow's own settings say."""

    package = module = "mlflow"

    def __init__(self, tracking_uri: str | None = None, experiment: str | None = None) -> None:
        super().__init__()
        if tracking_uri and urlsplit(tracking_uri).password:
            raise UsageError(
                "logger.mlflow.tracking_uri is saved with the run, so put one with a password in MLFLOW_TRACKING_URI."
            )
        self._uri, self._experiment = tracking_uri, experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "noeira")
        # By default MLflow retries one request for minutes. The tracker's thread does its own retrying.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

    def open(self) -> None:
        client = self._client = self.library.MlflowClient(self._uri)
        identity, title = self.run.identity, self._within(self._experiment, MLFLOW_NAME)
        found, name = client.get_experiment_by_name(title), self._within(identity.name, MLFLOW_NAME)
        experiment = found.experiment_id if found else client.create_experiment(title)
        earlier = client.search_runs([experiment], f"tags.noeira_run_id = '{identity.id}'")
        tags = {"noeira_run_id": identity.id}
        run = earlier[0] if earlier else client.create_run(experiment, run_name=name, tags=tags)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        self._logged = max((metric.step for metric in client.get_metric_history(self._id, "updates")), default=-1)
        # A parameter can be set only once, so what a resume changes becomes a tag.
        config = {self._key(key): str(value)[:MLFLOW_PARAMETER] for key, value in self.run.config.items()}
        stored, entities = run.data.params, self.library.entities
        params = [entities.Param(key, value) for key, value in config.items() if key not in stored]
        changed = [entities.RunTag(key, value) for key, value in config.items() if stored.get(key, value) != value]
        labels = {"mlflow.runName": name, "mlflow.note.content": self.run.config.get("note")}
        for tag in self.run.config.get("tags") or ():
            key = "tag." + re.sub(r"[^\w-]", "_", tag)[:200]
            labels[fitted(tag, MLFLOW_KEY, key) if key in labels else key] = tag
        changed += [entities.RunTag(key, value[:MLFLOW_TAG]) for key, value in labels.items() if value]
        client.log_batch(self._id, params=params, tags=changed)

    def write_video(self, path: Path, step: int) -> None:
        self._client.log_artifact(self._id, str(path), "videos")

    def write(self, rows: list[Row]) -> None:
        metrics = [
            self.library.entities.Metric(
                self._key(name), value, round(1000 * self.run.identity.unix_time(row)), row["step"]
            )
            for row in rows
            if row["step"] > self._logged
            for name, value in measurements(row).items()
        ]
        self._client.log_batch(self._id, metrics=metrics)

    def finish(self, status: str) -> None:
        self._client.set_terminated(self._id, {"done": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[status])

    def _key(self, name: str) -> str:
        return self._as(name, mlflow_key(name))
