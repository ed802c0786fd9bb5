import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
os.environ["NOEIRA_CACHE_DIR"] = str(ROOT / ".pytest_cache" / "compiled")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
for variable in ("NOEIRA_CLOUD_URL", "NOEIRA_CLOUD_API_KEY"):
    os.environ.pop(variable, None)

try:
    from hypothesis import settings
except ImportError:  # the GPU tests run with whatever Python is there
    pass
else:
    settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("quick")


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
