"""Continue a run, to its original total or on to a new one."""

from pathlib import Path

import upswing
from upswing.cli.flags import Parser
from upswing.cli.results import print_run, print_seeds
from upswing.core.errors import SettingError
from upswing.core.types import Table


def declare(parser: Parser) -> None:
    parser.epilog = (
        "While the run has steps left, a setting of the algorithm or the env replaces the stored one from here on, and "
        "--env-kwargs replaces arguments one by one. The seed, the spaces, the networks, warm_start, buffer_size and "
        "the number of envs are fixed."
    )
    parser.add_argument("path", metavar="DIR", help="The run's folder, or the folder of several seeds.")
    parser.add_argument("--env", help="The env, if its file has moved.")
    parser.add_argument("--accept-code-change", action="store_true", help="Go on though one of your files has changed.")
    parser.add_argument("--quiet", action="store_true", help="Show no progress.")
    parser.add_seeds_cluster()
    parser.add_all_settings(shown=("steps", "time_budget", "target_return", "workers"), defaults=False)


def run(options: Table) -> int | None:
    from upswing.storage.run_folder import holds_run, seed_folders

    progress, folder = not options.pop("quiet", False), Path(options["path"]).expanduser()
    if seed_folders(folder) and not holds_run(folder):
        return print_seeds(upswing.resume_seeds(progress=progress, **options))
    for flag in sorted(options.keys() & {"scheduler", "files"}, reverse=True):
        raise SettingError(f"--{flag} is for the folder of `upswing train --seeds N`, and {folder} is not one.")
    print_run(upswing.resume(progress=progress, **options))
    return None
