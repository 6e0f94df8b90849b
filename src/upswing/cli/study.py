"""Compare variants over envs and seeds."""

import upswing
from upswing.cli.flags import Parser
from upswing.cli.report import print_report
from upswing.core.types import Table


def declare(parser: Parser) -> None:
    parser.usage = "%(prog)s FILE.toml|NAME --out DIR [--workers N] [--scheduler ADDRESS] [settings]"
    parser.epilog = "Any setting of `upswing train` is taken too, and replaces the file's in every variant."
    parser.add_argument(
        "definition",
        metavar="FILE.toml|NAME",
        help="A study file, or a built-in study such as penalty-ppo-paper, penalty-ablation or surrogates.",
    )
    parser.add_study_options()
    parser.add_argument("--seeds", metavar="N", help="Replaces the file's seeds.")
    parser.add_argument("--envs", nargs="+", metavar="ENV", help="Replaces the file's envs.")
    parser.add_all_settings(shown=("steps",))


def run(options: Table) -> int:
    return print_report(upswing.study(progress=not options.pop("quiet", False), **options))
