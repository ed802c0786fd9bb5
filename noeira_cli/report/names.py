"""Fits names to a tracking service's limits. One that must change gets a digest of itself, so that no two merge."""

import hashlib
import re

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
