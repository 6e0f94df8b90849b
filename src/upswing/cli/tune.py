"""Search for better settings, and check them on fresh seeds."""

import upswing
from upswing.cli.flags import Parser
from upswing.cli.report import print_report
from upswing.core.types import Table


def declare(parser: Parser) -> None:
    parser.usage = "%(prog)s ENV [--algo NAME] [--trials N] --out DIR [options] [settings]"
    parser.epilog = "Any setting of `upswing train` is taken too, and then stays fixed."
    parser.add_argument("env", nargs="?", metavar="ENV", help="A Gymnasium id, package.module:Name or file.py:Name.")
    parser.add_argument("--algo", metavar="NAME", help="As for `upswing train`.")
    parser.add_argument("--trials", metavar="N", help="How many trials in all. (default: 30)")
    parser.add_argument("--seeds", metavar="N", help="Seeds in a trial that is not pruned. (default: 3)")
    parser.add_argument("--fresh-seeds", metavar="N", help="Seeds that re-score the winner. (default: 10)")
    parser.add_argument("--space", metavar="FILE", help="A TOML file of values to search, in place of the default.")
    parser.add_argument("--config", metavar="FILE", help="A TOML file of settings that stay fixed.")
    parser.add_argument("--files", nargs="+", metavar="PATH", help="Data files that the env reads.")
    parser.add_study_options()
    parser.add_all_settings(shown=("steps", "seed"))


def run(options: Table) -> int:
    tuning = upswing.tune(progress=not options.pop("quiet", False), **options)
    for name, value in tuning.settings.items():
        print(f"{name} = {value}")
    print("\nOn fresh seeds:")
    code = print_report(tuning.report)
    print(f"config  {tuning.config}")
    return code
