"""The commits of the git repositories that hold a run's files, and whether they have uncommitted changes."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple


class _Repository(NamedTuple):
    top: Path
    commit: str


def describe_git(names: Mapping[Path, str]) -> dict[str, Any]:
    """The git entries of the provenance, for the files that `names` maps to their names in the record.

    `git_commit` and `git_dirty` are of the current folder's repository if it holds one of the files, or if none does.
    Otherwise they are of the one that holds the most. Any further repositories are in `git_others`.
    """
    here = Path.cwd()
    around = {folder: _repository(folder) for folder in {here, *(file.parent for file in names)}}
    held: dict[_Repository, list[Path]] = {}
    for file in names:
        if repository := around[file.parent]:
            held.setdefault(repository, []).append(file)
    if not held and (current := around[here]):
        held[current] = []
    if not held:
        return {"git_commit": None, "git_dirty": None}
    # The commit breaks a tie, so that the choice does not depend on where the repositories are checked out.
    main, *others = sorted(held, key=lambda one: (one != around[here], -len(held[one]), one.commit))
    record: dict[str, Any] = {"git_commit": main.commit, "git_dirty": _is_dirty(main, held[main])}
    if others:
        record["git_others"] = [
            {"commit": one.commit, "dirty": _is_dirty(one, held[one]), "files": [names[file] for file in held[one]]}
            for one in others
        ]
    return record


def _repository(folder: Path) -> _Repository | None:
    """None outside a repository, and in one that has no commit."""
    top, _, commit = (_git(folder, "rev-parse", "--show-toplevel", "HEAD") or "").rpartition("\n")
    return _Repository(Path(top), commit) if top else None


def _is_dirty(repository: _Repository, used: list[Path]) -> bool | None:
    """None if git cannot tell. Untracked and ignored files count only if the run uses them: its own folder is one."""
    changes = [_git(repository.top, "status", "--porcelain", "--untracked-files=no")]
    if used:
        changes.append(_git(repository.top, "status", "--porcelain", "--untracked-files=all", "--ignored", "--", *used))
    return None if None in changes else any(changes)


def _git(folder: Path, *arguments: str | Path) -> str | None:
    """The command's output, or None if it fails."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", folder, *arguments]
    try:
        result = subprocess.run([*map(str, command)], capture_output=True, errors="surrogateescape", timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if result.returncode else result.stdout.strip()
