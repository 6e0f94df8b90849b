"""The `upswing` command. JAX is imported only inside a command's `run`, so `--help` is quick."""

import os
import sys
from pathlib import Path
from typing import NoReturn

import upswing
from upswing.cli import check, evaluate, export, play, report, resume, study, train, tune
from upswing.cli.flags import Parser
from upswing.core.errors import SettingError, UpswingError, nearest

COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (train, resume, evaluate, play, export, check, study, report, tune)
}


def run(words: list[str]) -> int:
    """Run one command line, and give its exit code."""
    try:
        if not words or words[0] in ("-h", "--help"):
            print(_overview())
            return 0
        if words[0] == "--version":
            print(f"upswing {upswing.__version__}")
            return 0
        if words[0] not in COMMANDS:
            raise SettingError(f"There is no command '{words[0]}'. {nearest(words[0], COMMANDS)}")
        command = COMMANDS[words[0]]
        parser = Parser(f"upswing {words[0]}", command.__doc__)
        command.declare(parser)
        return command.run(parser.read(words[1:])) or 0
    except UpswingError as error:
        if os.environ.get("UPSWING_TRACEBACK"):
            raise
        print(f"upswing: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, SettingError) else 1
    except KeyboardInterrupt:
        return 130


def main() -> NoReturn:
    # As with `python -m`, package.module:Name may be in the current folder.
    sys.path.append(str(Path.cwd()))
    sys.exit(run(sys.argv[1:]))


def _overview() -> str:
    lines = [f"  {name:<10}{command.__doc__}" for name, command in COMMANDS.items()]
    usage = "usage: upswing COMMAND [options]\n\nPolicy-gradient reinforcement learning on JAX.\n\ncommands:"
    return "\n".join([usage, *lines, "", "Try `upswing train Pendulum-v1`, or `upswing COMMAND --help`."])
