"""Picks the sub-command. It imports nothing heavy, so help and mistakes are answered at once."""

import ast
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from noeira_cli import __version__
from noeira_cli.errors import QUIET, Printer, UsageError, exit_status, suggest

COMMANDS = {
    "train": "train an agent, or resume a run",
    "eval": "score a checkpoint, and film or watch it",
    "list": "show the environments, agents and experiments",
    "check-env": "check that a task is sound and stays on the GPU",
    "check-agent": "check that your own agent compiles and resumes",
    "doctor": "find out why a GPU is not used",
    "runs": "list runs, with their date, status and score",
    "compare": "make the figure and the table that compare runs",
    "sync": "send a run's missing metrics to the remote server",
    "sweep": "search for the settings that learn best",
    "autotune": "find the sizes that fit, and the fastest settings",
    "profile": "show where an iteration's time goes",
    "export": "write a policy as ONNX, torch.export or flat weights",
    "completion": "print the script for tab completion in bash or zsh",
}

HELP = """noeira: fast deep reinforcement learning from the command line

usage: noeira COMMAND [key=value ...]

{commands}

  noeira train env=half_cheetah agent=sac
  noeira eval checkpoint=outputs/RUN

`noeira COMMAND --help` explains a command, and `noeira --version` prints the version."""


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 the run failed, 2 bad input, 128+N stopped by signal N."""
    try:
        with Printer(QUIET):
            status = exit_status(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)))
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    try:
        sys.stdout.flush()
    except OSError:  # the pipe is closed, and Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status


def _dispatch(arguments: list[str]) -> int:
    name, rest = (arguments or ["--help"])[0], arguments[1:]
    if name == "help" and rest:
        name, rest = rest[0], ["--help"]
    if len(arguments) in (2, 3) and arguments[-2] in ("-sc", "--shell-completion"):  # as Hydra spells it
        name, rest = "completion", [arguments[-1].removeprefix("install=")]
    if name in ("-h", "--help", "help"):
        print(HELP.format(commands="\n".join(f"  {command:<13}{text}" for command, text in COMMANDS.items())))
        return 0
    if name in ("-V", "--version"):
        print(f"noeira {__version__}")
        return 0
    if name not in COMMANDS:
        hint = f"Did you mean noeira train {' '.join(arguments)}?" if "=" in name else suggest(name, COMMANDS)
        raise UsageError(f"There is no command {name!r}. {hint}")
    module = name.replace("-", "_")
    if "-h" in rest or "--help" in rest:  # the file is read, not imported, so that help waits for no library
        print(ast.get_docstring(ast.parse((Path(__file__).parent / "commands" / f"{module}.py").read_bytes())))
        return 0
    return importlib.import_module(f"{__name__}.commands.{module}").main(rest)
