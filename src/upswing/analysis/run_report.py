"""One run's curve.png and self-contained report.html, from the files in its folder.

Every run waits for this, so it imports neither Matplotlib nor SciPy.
"""

import dataclasses
import importlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from upswing.analysis import health
from upswing.analysis.charts import BLUE, ORANGE, Chart, Line
from upswing.analysis.columns import DIAGNOSTICS, after, own_metrics
from upswing.analysis.constraints import ConstraintResult, constraints_in
from upswing.analysis.formatting import render, templates
from upswing.analysis.records import Columns
from upswing.analysis.remarks import on_score
from upswing.analysis.returns import score_interval, without_spikes
from upswing.core import references
from upswing.storage import run_folder
from upswing.storage.config_file import read_config
from upswing.storage.files import write_atomically
from upswing.storage.metrics import read_metrics

_MOST_GROUPS = 6


def prepare_run_report() -> None:
    """Import and compile now what a report would wait for."""
    for module in ("PIL.ImageDraw", "PIL.ImageFont", "PIL.PngImagePlugin"):
        importlib.import_module(module)
    for name in ("run.html", "page.html"):
        templates().get_template(name)


def write_run_report(folder: Path, out: Path) -> list[str]:
    """Write the report on the run in `folder` into `out`. Gives sentences on what looks unhealthy."""
    settings, metrics = read_config(folder / run_folder.CONFIG), read_metrics(folder).arrays()
    summary = run_folder.summary_so_far(folder)
    env = summary.get("env") or references.short_name(settings["env"])
    title = f"{env}, {references.short_name(settings['algo'])}, seed {settings['seed']}"
    curve, constraints, groups = learning_chart(metrics, title), constraints_in(summary), _by_group(metrics)
    names = [f"{name}/{group}" for name in ("episode_return", *DIAGNOSTICS) for group in list(groups)[:_MOST_GROUPS]]
    findings = health.score_findings(metrics, summary)
    findings += [] if groups else health.findings(metrics, settings, has_gap=bool(summary.get("gap")))
    findings += [f"{group}: {found}" for group, its in groups.items() for found in health.findings(its, settings)]
    page = render(
        "run.html",
        title=title,
        summary=summary,
        score_interval=score_interval(summary.get("returns", [])),
        remarks=on_score(summary),
        settings=settings,
        findings=findings,
        curve=dataclasses.replace(curve, title="return"),
        constraints=constraints,
        constraint_charts=list(_constraint_charts(metrics, constraints)),
        info=[_info_chart(metrics, name) for name in after(metrics, "info", "final_info")],
        own=_charts(metrics, own_metrics(metrics, settings)),
        diagnostics=[*_late_returns(curve), *_charts(metrics, names or DIAGNOSTICS)],
    )
    write_atomically(out / run_folder.CURVE, curve.png())
    write_atomically(out / run_folder.REPORT, page)
    return findings


def learning_chart(metrics: Columns, title: str) -> Chart:
    lines = [
        Line(metrics["episode_return"], "training return"),
        Line(metrics["eval_return"], "evaluation return (deterministic)", ORANGE),
    ]
    # The range leaves out outliers, so that one absurd reward does not flatten the rest of the curve.
    usual = np.concatenate([without_spikes(line.values[np.isfinite(line.values)]) for line in lines])
    return Chart(title, metrics["step"], lines, shown=usual, size=(640, 340))


def _late_returns(curve: Chart) -> list[Chart]:
    """The learning curve in the range of its later half, if a costly start has flattened that half."""
    assert curve.shown is not None
    late = _later_half(curve.lines)
    late = late[np.isfinite(late)]
    if not (late.size and 0 < np.ptp(late) < np.ptp(curve.shown) / 20):
        return []
    return [Chart("return, in its later range", curve.steps, [x._replace(label="") for x in curve.lines], shown=late)]


def _later_half(lines: Sequence[Line]) -> np.ndarray:
    return np.concatenate([line.values[len(line.values) // 2 :] for line in lines])


def _charts(metrics: Columns, names: Sequence[str]) -> list[Chart]:
    return [Chart(name, metrics["step"], [Line(metrics[name])]) for name in names if name in metrics]


def _info_chart(metrics: Columns, name: str) -> Chart:
    kinds = (f"info/{name}", "mean over steps", BLUE), (f"final_info/{name}", "at an episode's end", ORANGE)
    return Chart(
        name, metrics["step"], [Line(metrics[column], *style) for column, *style in kinds if column in metrics]
    )


def _constraint_charts(metrics: Columns, results: Sequence[ConstraintResult]) -> Iterator[Chart]:
    """For each quantity, its values against its bounds, and then its multiplier."""
    size = (510, 250)
    for quantity in after(metrics, "constraint", "training_constraint", "multiplier"):
        own = [result for result in results if result.quantity == quantity]
        scale, unit = (100, ", in %") if any(result.is_percentage for result in own) else (1, "")
        training, evaluation, multiplier = (
            metrics.get(f"{kind}/{quantity}", np.full(len(metrics["step"]), np.nan))
            for kind in ("training_constraint", "constraint", "multiplier")
        )
        lines = [Line(scale * training, "training"), Line(scale * evaluation, "evaluation (deterministic)", ORANGE)]
        bounds = [scale * result.bound for result in own]
        # A new policy may be so far over that the bound could not be told from 0, so the later half sets the range.
        late = _later_half(lines)
        every = np.concatenate([line.values for line in lines])
        near = [every[np.abs(every - bound) <= 3 * abs(bound)] for bound in bounds]
        shown = np.concatenate([late, *near]) if any(bounds) else None
        yield Chart(quantity + unit, metrics["step"], lines, bounds, shown, size)
        yield Chart(f"multiplier of {quantity}", metrics["step"], [Line(multiplier)], size=size)


def _by_group(metrics: Columns) -> dict[str, Columns]:
    """Each group's columns under the usual names, if the run has a policy for each of several groups of agents."""
    split = [(*name.partition("/")[::2], column) for name, column in metrics.items()]
    return {
        group: metrics | {name: column for name, owner, column in split if owner == group}
        for group in after(metrics, "episodes")
    }
