"""Train a policy on an env."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import upswing
from upswing.cli.flags import Parser
from upswing.cli.results import print_run, print_seeds
from upswing.core.errors import SettingError
from upswing.core.types import EnvLike, Table
from upswing.settings.algorithms import BUILT_IN, DEFAULT_ALGORITHM
from upswing.settings.run import EnvSettings

if TYPE_CHECKING:
    from upswing.training.run import Run


def declare(parser: Parser) -> None:
    parser.usage = (
        "%(prog)s ENV [--algo NAME] [--steps N] [--seed S] [--seeds N] [--out DIR] [--config FILE] [settings]"
    )
    parser.epilog = "Any X of an algorithm also takes a schedule, such as linear:1e-3:0."
    parser.add_argument("env", nargs="?", metavar="ENV", help="A Gymnasium id, package.module:Name or file.py:Name.")
    parser.add_argument(
        "--algo", metavar="NAME", help=f"{', '.join(BUILT_IN)} or file.py:Class. (default: {DEFAULT_ALGORITHM})"
    )
    parser.add_argument("--seeds", metavar="N", help="Train N seeds, counting up from --seed, into DIR/seed-S.")
    parser.add_argument("--out", metavar="DIR", help="The run's folder. Left out: a new one under ./runs.")
    parser.add_argument("--config", metavar="FILE", help="A TOML file of settings. Flags win over it.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the run that is already in --out.")
    parser.add_argument("--video", action="store_true", help="Record the delivered policy in the run's folder.")
    parser.add_argument("--quiet", action="store_true", help="Show no progress.")
    parser.add_seeds_cluster()
    parser.add_all_settings()


def run(options: Table) -> int | None:
    from upswing.training.config import resolve_config
    from upswing.training.train import start_run

    out, file = options.pop("out", None), options.pop("config", None)
    overwrite, video, quiet = (options.pop(name, False) for name in ("overwrite", "video", "quiet"))
    if "seeds" in options:
        if video:
            raise SettingError("--video records one run. Afterwards, use `upswing play DIR/seed-0 --video FILE`.")
        return print_seeds(
            upswing.train_seeds(out=out, config=file, overwrite=overwrite, progress=not quiet, **options)
        )
    for flag in sorted(options.keys() & {"scheduler", "files"}, reverse=True):
        raise SettingError(f"--{flag} is for several seeds on a cluster. Add --seeds N, even if N is 1.")
    config = resolve_config(options, file)
    with contextlib.ExitStack() as resources:
        folder = Path(out).expanduser() if out else True
        finished = start_run(config, folder, overwrite, resources).run(None, not quiet)
    print_run(finished)
    if video:
        _record(finished, config.env, config.env_settings)
    return None


def _record(finished: "Run", env: EnvLike, settings: EnvSettings) -> None:
    from upswing.inference.play import play
    from upswing.inference.policy_env import INHERITED_SETTINGS
    from upswing.storage.run_folder import ANIMATION

    assert finished.folder
    video = finished.folder / ANIMATION
    play(finished.policy, env, video, **{name: getattr(settings, name) for name in INHERITED_SETTINGS})
    print(f"video   {video}")
