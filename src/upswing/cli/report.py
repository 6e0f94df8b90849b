"""Write a page, a table and figures for runs or studies."""

from typing import TYPE_CHECKING

import upswing
from upswing.cli.flags import Parser
from upswing.core.types import Table
from upswing.settings.analysis import AnalysisSettings

if TYPE_CHECKING:
    from upswing.analysis.report import Report

_MOST_PRINTED_FINDINGS = 12


def declare(parser: Parser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="A run, a study, or any folder that holds some.")
    parser.add_argument("--out", metavar="DIR", help="Where to write. Left out: the one DIR given, or else ./report.")
    parser.add_settings_of(AnalysisSettings)


def run(options: Table) -> None:
    print_report(upswing.report(*options.pop("folders"), **options))


def print_report(report: "Report") -> int:
    """Print a report's table and findings. Gives the exit code, which is 1 if any run failed."""
    table = [["env", "variant", "seeds", "mean", "95% interval", "terminated", ""], *map(_cells, report.rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table if report.rows else ():
        print("  ".join(map(str.ljust, cells, widths)).rstrip())
    verdicts = [finding for finding in report.findings if finding not in report.caveats]
    for sentences, kind in ((verdicts, "verdicts"), (report.caveats, "caveats about these scores")):
        if len(sentences) > _MOST_PRINTED_FINDINGS:
            sentences = [f"The page has {len(sentences)} {kind}."]
        for sentence in sentences:
            print(sentence)
    if report.failures:
        folder, error = next(iter(report.failures.items()))
        print(f"failed  {len(report.failures)} of the runs, the first in {folder}: {error}")
    print(f"report  {report.page}")
    return int(bool(report.failures))


def _cells(row: Table) -> list[str]:
    from upswing.analysis.formatting import interval, number, percent
    from upswing.analysis.statistics import Estimate

    mean = Estimate(row["mean"], row["ci_low"], row["ci_high"])
    score = number(mean.value) + " (cut)" * (row["capped"] > 0)
    missing = ", ".join(f"{row[state]} {state}" for state in ("failed", "unfinished") if row[state])
    return [row["env"], row["variant"], str(row["seeds"]), score, interval(mean), percent(row["terminated"]), missing]
