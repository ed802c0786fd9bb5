"""Names that stored configs and users' programs rely on."""

import importlib
import subprocess
import sys

from support import ROOT


def test_every_class_that_a_config_or_a_users_file_may_name_still_resolves():
    for module, *names in map(str.split, (ROOT / "tests/data/released_classes.txt").read_text().splitlines()):
        assert [name for name in names if not hasattr(importlib.import_module(module), name)] == [], module


def test_train_is_the_function_even_after_its_module_was_imported():
    script = "import noeira_cli.train, inspect; from noeira_cli import train; assert inspect.isfunction(train)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
