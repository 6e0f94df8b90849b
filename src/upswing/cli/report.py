"""Write a page, a table and figures for runs or studies."""

from typing import Any

import upswing
from upswing.cli.flags import Parser
from upswing.cli.results import print_report
from upswing.settings.analysis import AnalysisSettings


def declare(parser: Parser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="A run, a study, or any folder that holds some.")
    parser.add_argument("--out", metavar="DIR", help="Where to write. Left out: the one DIR given, or else ./report.")
    parser.add_settings_of(AnalysisSettings)


def run(options: dict[str, Any]) -> None:
    print_report(upswing.report(*options.pop("folders"), **options))
