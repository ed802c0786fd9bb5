"""usage: noeira completion bash|zsh

Prints the script that completes commands, groups, their choices and settings when you press Tab.
Put this in ~/.bashrc, or the same with zsh in ~/.zshrc: eval "$(noeira completion bash)"
"""

import contextlib
import dataclasses
import importlib
import shlex
from itertools import pairwise
from pathlib import Path

from noeira_cli.errors import UsageError
from noeira_cli.system.files import CONF, user_path

# Each shell replaces only what follows the last =, and completes a path there if noeira has no suggestion.
_SCRIPTS = {
    "bash": """_noeira() {
  local IFS=$'\\n'
  COMPREPLY=($("$1" completion query "${COMP_LINE:0:COMP_POINT}" 2>/dev/null))
  if [[ ${#COMPREPLY[@]} == 1 && ${COMPREPLY[0]} == *[=.] ]]; then compopt -o nospace 2>/dev/null; fi
}
complete -o default -F _noeira noeira""",
    "zsh": """(( $+functions[compdef] )) || { autoload -Uz compinit && compinit; }
_noeira() {
  local -a found
  found=(${(f)"$(${words[1]} completion query "${words[1,CURRENT]}" 2>/dev/null)"})
  compset -P 1 '*='
  (( $#found )) || { _files; return; }
  compadd -Q -S '' -- ${(M)found:#*[=.]}
  compadd -Q -- ${found:#*[=.]}
}
compdef _noeira noeira""",
}
_CONFIGURED = ("train", "check-env", "check-agent", "sweep", "autotune", "profile")
_FOLDER_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")


def main(argv: list[str]) -> int:
    """Print a shell's script or, for `query LINE`, the words that can end that line."""
    if argv[:1] == ["query"] and len(argv) == 2:
        with contextlib.suppress(UsageError, ValueError):  # a file that cannot be read, or an open quote
            print(*complete(argv[1]), sep="\n", end="")
    elif len(argv) == 1 and argv[0] in _SCRIPTS:
        print(_SCRIPTS[argv[0]])
    else:
        raise UsageError('Name your shell, bash or zsh, as in: eval "$(noeira completion bash)"')
    return 0


def complete(line: str) -> list[str]:
    """The completions of the line's last word or, if it has an =, of what follows that."""
    from noeira_cli.cli import COMMANDS

    _, *words, typed = [*shlex.split(line), *[""] * line.endswith(" ")]
    if not words:
        return [name for name in COMMANDS if name.startswith(typed)]
    if words[0] not in COMMANDS or words[-1] in _FOLDER_FLAGS:
        return []
    choices = _settings(words) if words[0] in _CONFIGURED else _options(words[0])
    key, equals, value = typed.partition("=")
    plus, key = key[: len(key) - len(key.lstrip("+~"))], key.lstrip("+~")
    if equals:
        before, comma, value = value.rpartition(",")
        return [before + comma + name for name in choices.get(key, ()) if name.startswith(value)]
    ends = (name[len(key) :].partition(".") for name in choices if name.startswith(key))
    return sorted({plus + key + part + (dot or "=") for part, dot, _ in ends})


def _options(command: str) -> dict[str, list[str]]:
    options = getattr(importlib.import_module(f"noeira_cli.cli.commands.{command.replace('-', '_')}"), "Options", None)
    fields = dataclasses.fields(options) if options else ()
    return {field.name: ["true", "false"] if field.type is bool else [] for field in fields}


def _settings(words: list[str]) -> dict[str, list[str]]:
    """Each group with its choices, and the keys in the files that these words choose. It reads YAML, and no more."""
    from noeira_cli.system.yaml_files import leaves, read_literal

    folders = [CONF, *(user_path(name) for flag, name in pairwise(words) if flag in _FOLDER_FLAGS)]
    files: dict[str, dict[str, Path]] = {}
    for file in (file for folder in folders for file in sorted(folder.glob("*/*.yaml"))):
        if file.parent not in (CONF / "tuned", CONF / "search", CONF / "preset"):
            files.setdefault(file.parent.name, {})[file.stem] = file
    found = {group: list(names) for group, names in files.items()}
    given = {key.lstrip("+"): value for key, _, value in (word.partition("=") for word in words)}
    chosen: dict[str, str] = {}

    def add(file: Path, group: str) -> None:
        content = read_literal(file)
        for entry in content.pop("defaults", None) or ():
            if isinstance(entry, dict):
                chosen.update({k.rpartition("/")[2].partition("@")[0]: str(name) for k, name in entry.items()})
            elif entry in files.get(group, ()) and files[group][entry] != file:
                add(files[group][entry], group)
        for key, value in leaves(content, f"{group}." if group else ""):
            found[key] = ["true", "false"] if isinstance(value, bool) else []

    add(CONF / "train.yaml", "")
    chosen["trainer"] = "default"
    for group in ("agent", "env", "network", "replay", "trainer"):
        if (name := given.get(group, chosen[group]).partition(",")[0]) in files[group]:
            add(files[group][name], group)
    return found
