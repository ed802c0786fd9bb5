import gc
import logging
import os
from importlib.metadata import version
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore

ROOT = Path(__file__).parents[1]
os.environ.setdefault("NOEIRA_CACHE_DIR", str(ROOT / ".pytest_cache" / "compiled"))
gc.set_threshold(50_000)  # composing and tracing make many small objects, and the default collects after every 700
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
# Tests talk only to servers that they start, whatever the developer's own settings are.
for variable in [name for name in os.environ if name.startswith(("NOEIRA_CLOUD", "WANDB_", "MLFLOW_", "SLURM_"))]:
    del os.environ[variable]
os.environ |= {"NOEIRA_CLOUD_URL": "", "NO_PROXY": "127.0.0.1,localhost", "no_proxy": "127.0.0.1,localhost"}
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
if version("jaxlib").startswith("0.10."):  # this halves MJX's compile time, but XLA aborts on a flag that it lacks
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0")

try:
    from hypothesis import settings
except ImportError:  # the GPU tests run with whatever Python is there
    pass
else:
    settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--pretend-cuda", action="store_true", help="give the tests a pretend GPU (make gpu-dry-run)")


def pytest_configure(config):
    if config.getoption("--pretend-cuda"):
        import pretend_cuda

        pretend_cuda.install()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a test of every agent, TD-MPC2's case takes several times as long as the rest, so `make test-slow` runs it."""
    for item in items:
        if "tdmpc2" in item.name.partition("[")[2] and item.path.parent.name not in ("gpu", "dry_run"):
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # what the imports made, which each full collection would search again


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its status, output and errors."""
    from noeira_cli.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def planned(monkeypatch):
    """A multirun's jobs are put in this list, and not run."""
    jobs = []
    monkeypatch.setattr("noeira_cli.studies.multirun.run_here", lambda tally, at_once: jobs.extend(tally.jobs))
    return jobs


@pytest.fixture(autouse=True)
def forget_experiment_files():
    """Hydra copies its global store whenever it composes, so each test's files would slow all later tests."""
    yield
    ConfigStore.instance().repo.pop("experiment", None)


@pytest.fixture(autouse=True)
def with_fresh_warnings():
    """A printer shows each message once, so each test gets its own."""
    from noeira_cli.errors import QUIET, Printer

    with Printer(QUIET):
        yield


@pytest.fixture
def logged():
    """The notes and warnings of the log, as they come."""
    from noeira_cli.errors import log

    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    yield lines
    log.removeHandler(handler)
