"""Names that stored configs and users' programs rely on."""

import pkgutil
import re

from support import ROOT

import noeira_cli


def test_every_class_that_a_config_names_loads():
    files = [*(ROOT / "conf").glob("*/*.yaml"), *(ROOT / "tests" / "data").glob("*/*/config.yaml")]
    specs = {spec for file in files for spec in re.findall(r"noeira_cli\.[\w.]+", file.read_text())}
    assert len(specs) >= 39
    assert all(isinstance(pkgutil.resolve_name(spec), type) for spec in specs)


def test_every_public_name_loads():
    assert all(callable(getattr(noeira_cli, name)) for name in noeira_cli.__all__)
