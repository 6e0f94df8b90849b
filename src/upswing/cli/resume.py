"""Continue a run, to its original total or on to a new one."""

from typing import Any

import upswing
from upswing.cli.flags import Parser
from upswing.cli.train import print_result


def declare(parser: Parser) -> None:
    parser.epilog = "Other settings of `upswing train` are taken too, and replace the stored ones from here on."
    parser.add_argument("path", metavar="DIR", help="The run's folder.")
    parser.add_argument("--env", help="The env, if its file has moved.")
    parser.add_argument("--quiet", action="store_true", help="Show no progress.")
    parser.add_all_settings(shown=("steps", "time_budget", "target_return", "workers"))


def run(options: dict[str, Any]) -> None:
    progress = not options.pop("quiet", False)
    print_result(upswing.resume(progress=progress, **options))
