"""The `upswing` command. JAX is imported only inside a command's `run`, so `--help` is quick."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import upswing
from upswing.core.errors import SettingError, UpswingError, nearest
from upswing.core.streams import fill_closed_descriptors, safe_streams
from upswing.training.signals import stop_signals

COMMANDS = ("train", "resume", "evaluate", "play", "export", "check", "study", "report", "tune")


def run(words: list[str]) -> int:
    """Run one command line, and give its exit code."""
    with safe_streams():
        try:
            with stop_signals():
                code = _dispatch(words)
                # A full disk may show only now.
                sys.stdout.flush()
                return code
        except UpswingError as error:
            if os.environ.get("UPSWING_TRACEBACK"):
                raise
            print(f"upswing: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
            return 2 if isinstance(error, SettingError) else 1
        except KeyboardInterrupt:
            return 130


def main() -> NoReturn:
    fill_closed_descriptors()
    # As with `python -m`, package.module:Name may be in the current folder.
    sys.path.append(str(Path.cwd()))
    sys.exit(run(sys.argv[1:]))


def _dispatch(words: list[str]) -> int:
    # Whatever is imported before `stop_signals` is time in which Ctrl-C prints a traceback.
    from upswing.cli.flags import Parser

    if not words or words[0] in ("-h", "--help"):
        print(_overview())
        return 0
    if words[0] == "--version":
        print(f"upswing {upswing.__version__}")
        return 0
    if words[0] not in COMMANDS:
        raise SettingError(f"There is no command '{words[0]}'. {nearest(words[0], COMMANDS)}")
    command = _command(words[0])
    parser = Parser(f"upswing {words[0]}", command.__doc__)
    command.declare(parser)
    return command.run(parser.read(words[1:])) or 0


def _command(name: str) -> ModuleType:
    return importlib.import_module(f"upswing.cli.{name}")


def _overview() -> str:
    lines = [f"  {name:<10}{_command(name).__doc__}" for name in COMMANDS]
    usage = "usage: upswing COMMAND [options]\n\nPolicy-gradient reinforcement learning on JAX.\n\ncommands:"
    return "\n".join([usage, *lines, "", "Try `upswing train Pendulum-v1`, or `upswing COMMAND --help`."])
