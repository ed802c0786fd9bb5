"""provenance.json and source/: the command, the commit and the user's own files that made a run. It needs no torch."""

import contextlib
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from noeira_cli.errors import log
from noeira_cli.runs import upgrade
from noeira_cli.system.files import CONF, atomic, is_users, write_text
from noeira_cli.system.secrets_filter import without_secrets
from noeira_cli.system.yaml_files import typed

FILE, SOURCE = "provenance.json", "source"
_INVOCATION = "NOEIRA_INVOCATION"
"""A variable, so that a multirun's jobs inherit it, on this machine or on a cluster."""
_LARGEST_COPY = 5_000_000
_as_imported: dict[Path, tuple[object, bytes]] = {}
"""For each module that a run in this process has used: its spec, and what its file held then."""


class UserCode(NamedTuple):
    """What decides a run's result, beyond its settings."""

    code: Mapping[str, set[Path]]
    """The user's files behind the `env`, and behind the `agent`."""
    python_arguments: Mapping[str, str]


@contextlib.contextmanager
def invoked_as(arguments: Sequence[str], config_files: Iterable[Path] = ()) -> Iterator[None]:
    """Runs that start within the block record `noeira ARGUMENTS` as their command, and copy these YAML files."""
    own = [str(file.absolute()) for file in config_files if not file.is_relative_to(CONF)]
    before = os.environ.get(_INVOCATION)
    os.environ[_INVOCATION] = json.dumps({"command": _command(["noeira", *arguments]), "files": own})
    try:
        yield
    finally:
        os.environ.pop(_INVOCATION)
        os.environ.update({} if before is None else {_INVOCATION: before})


def _command(words: Sequence[str]) -> str:
    # A flag's value is the next word, and must be seen beside it.
    return shlex.join(without_secrets("\0".join(words), assignments=True).split("\0"))


def describe(sources: UserCode) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the record of a start, and the content of each file by its name under source/.

    The user's YAML files, or the program that called `train`, are kept too.
    """
    invocation = json.loads(os.environ.get(_INVOCATION, "null"))
    program = getattr(sys.modules.get("__main__"), "__file__", None)
    others = invocation["files"] if invocation else [program] if program and is_users(Path(program)) else []
    code = sorted(set().union(*sources.code.values()))
    files = [file for file in dict.fromkeys([*code, *(Path(name).resolve() for name in others)]) if file.is_file()]
    root = Path(os.path.commonpath([str(file.parent) for file in files] or ["/"]))
    names = {file: file.relative_to(root).as_posix() for file in files}
    contents = {name: _as_it_runs(file) for file, name in names.items()}
    record = {
        "command": invocation["command"] if invocation else _command(["python", *sys.argv]),
        **describe_git(names),
        "files": {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()},
        "code": {part: [names[file] for file in files if file in own] for part, own in sources.code.items()},
        "python_arguments": {name: without_secrets(text) for name, text in sources.python_arguments.items()},
        "noeira_source": _own_source(),
    }
    return record, contents


def _as_it_runs(file: Path) -> bytes:
    """A file's content. Python imports a module once, so an edit between two runs in one process does not count."""
    content, modules = file.read_bytes(), list(sys.modules.values())
    own = [one for one in modules if isinstance(one, ModuleType) and _is_from(one, file)]
    if not own:
        return content
    spec = own[-1].__spec__ or own[-1]
    if file not in _as_imported or _as_imported[file][0] is not spec:
        _as_imported[file] = spec, content
    if _as_imported[file][1] != content:
        log.warning(f"{file} was edited after it was imported, so this run uses the earlier code. Restart Python.")
    return _as_imported[file][1]


def _is_from(module: ModuleType, file: Path) -> bool:
    own = vars(module).get("__file__")
    return isinstance(own, str) and own.endswith(file.name) and Path(own).resolve() == file


@functools.cache
def _own_source() -> str:
    files = sorted(file for file in CONF.parent.rglob("*") if file.suffix in (".py", ".cpp", ".h", ".xml"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def read(folder: Path) -> dict[str, Any]:
    """Read a run's provenance. It is empty for a run that has none."""
    try:
        record = json.loads((folder / FILE).read_bytes())
        starts = [record, *record.get("resumes", ())]
        return record if all(isinstance(code_of(one), dict) and one["python_arguments"].keys for one in starts) else {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def code_of(start: Mapping[str, Any]) -> dict[str, str]:
    """The hash of each of a start's files that decide its result."""
    return {name: start["files"][name] for names in start["code"].values() for name in names}


def save(
    folder: Path, start: dict[str, Any], contents: Mapping[str, bytes], earlier: dict[str, Any], step: int
) -> None:
    """Write the record of a first start, or add that of a resume from `step` to the `earlier` ones."""
    copies = folder / SOURCE
    if earlier:
        resumes: list[dict[str, Any]] = [*earlier.get("resumes", ()), {"step": step} | start]
        known = {digest for one in (earlier, *resumes[:-1]) for digest in one["files"].values()}
        contents = {name: content for name, content in contents.items() if start["files"][name] not in known}
        copies, record = copies / f"resume-{len(resumes)}", earlier | {"resumes": resumes}
    else:
        record = start | ({"first_step": step} if step else {})
    for name, content in contents.items():
        if len(content) <= _LARGEST_COPY:
            (copies / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic(copies / name) as file:
                file.write(without_secrets(content.decode("latin-1")).encode("latin-1"))
    write_text(folder / FILE, json.dumps(record, indent=2) + "\n")


def changes(start: Mapping[str, Any], earlier: Mapping[str, Any]) -> list[str]:
    """Name the user's files, and the Python arguments, that are not as they were at the run's last start."""
    last = [earlier, *earlier.get("resumes", ())][-1]
    now, then = code_of(start), code_of(last)
    changed = [name for name, digest in now.items() if digest not in then.values()]
    changed += [name for name, digest in then.items() if digest not in now.values() and name not in changed]
    now, then = start["python_arguments"], last["python_arguments"]
    comparable = (name for name in now | then if upgrade.is_comparable(name, then.get(name)))
    return changed + [name for name in comparable if now.get(name) != then.get(name)]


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


_INCIDENTAL = (
    *("seed", "run_dir", "resume", "trust", "tuned", "name", "tags", "note", "env.workers", "env.info_keys"),
    *(f"trainer.{key}" for key in ("log_every", "checkpoint_every", "keep_every", "video_every", "best_by")),
    *("trainer.eval_workers", "env.warp.max_contacts"),
)


def distinguishing(config: Mapping[str, Any], provenance: Mapping[str, Any]) -> dict[str, str]:
    """All that can make two runs differ, other than their seed: settings, code, Python arguments and first weights."""
    found = {k: typed(v) for k, v in config.items() if k not in _INCIDENTAL and not k.startswith("logger.")}
    for key in ("init_from", "init_only", "dataset"):
        if config.get(key) is None:
            found.pop(key, None)
    if not provenance:
        return found
    starts = [provenance, *provenance.get("resumes", ())]
    for part in provenance["code"]:
        if code := {start["files"][name] for start in starts for name in start["code"][part]}:
            found[f"code.{part}"] = _short(code)
    for start in reversed(starts):
        for key, before in start.get("changed", {}).items():
            found[key] = f"{before} until step {start['step']:,}, then {found.get(key)}"
    for entry, key in (("preload", "replay.preload"), ("dataset", "dataset")):
        if entry in provenance:
            found[key] = f"#{provenance[entry][:8]}"
    found["noeira"] = _short({str(start.get("noeira_source")) for start in starts})
    for name in dict.fromkeys(name for start in starts for name in start["python_arguments"]):
        values = (start["python_arguments"].get(name, "none") for start in starts)
        found[f"python.{name}"] = " then ".join(dict.fromkeys(values))
    if "init_from" in provenance:
        found["init_from"] = provenance["init_from"]["recipe"]
    return found


def _short(digests: set[str]) -> str:
    return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()[:8]
