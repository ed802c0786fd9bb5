"""`trainer.best_by`: how an evaluation is ranked against the best one so far."""

from collections.abc import Collection

from noeira_cli.report.logger import Row

LOWEST = "-"
"""Before a metric's name, this means that lower is better."""


def row_key(best_by: str, names: Collection[str]) -> str | None:
    """The entry among a row's `names` that `best_by` means. An evaluation's figure wins over that of training."""
    name = best_by.removeprefix(LOWEST)
    return next((key for key in (f"eval_{name}", f"eval_task/{name}", name, f"task/{name}") if key in names), None)


def merit(best_by: str, row: Row) -> float | None:
    """The figure that `best_by` names in a row, signed so that higher is better. None if the row lacks it."""
    if best_by.removeprefix(LOWEST) == "success_rate":  # never that of the training episodes
        best_by = best_by.replace("success_rate", "eval_success_rate")
    key = row_key(best_by, row)
    return None if key is None else -row[key] if best_by.startswith(LOWEST) else row[key]
