"""One run's curve.png and self-contained report.html, from the files in its folder."""

from pathlib import Path

from upswing.analysis import health, plots
from upswing.analysis.formatting import render
from upswing.analysis.records import Columns
from upswing.analysis.remarks import on_score
from upswing.core import references
from upswing.core.types import Table
from upswing.storage import run_folder
from upswing.storage.config_file import read_config
from upswing.storage.files import write_atomically
from upswing.storage.metrics import read_metrics

_DIAGNOSTICS = (
    "episode_length",
    "kl",
    "clip_fraction",
    "entropy",
    "explained_variance",
    "policy_loss",
    "value_loss",
    "penalty_weight",
    "kl_weight",
    "step_fraction",
    "final_info/is_success",
)
_NOT_PLOTTED = (
    "step", "episode_return", "episodes", "eval_return", "seconds", "cpu_seconds", "compile_seconds", "env_restarts",
    "td_error", "novelty", "reward_scale", "step_rejected", "gradient_steps", "learning_rate",
)  # fmt: skip
"""The other columns that upswing logs. Those beyond these and the env's `info` come from the user's algorithm."""
_MOST_GROUPS, _MOST_OWN_METRICS = 6, 24


def write_run_report(folder: Path, out: Path) -> list[str]:
    """Write the report on the run in `folder` into `out`. Gives sentences on what looks unhealthy."""
    settings, metrics = read_config(folder / run_folder.CONFIG), read_metrics(folder).arrays()
    summary = run_folder.summary_so_far(folder)
    env = summary.get("env") or references.short_name(settings["env"])
    title = f"{env}, {references.short_name(settings['algo'])}, seed {settings['seed']}"
    curve = plots.as_bytes(plots.learning_curve(metrics, title), "png")
    groups = _by_group(metrics)
    names = [f"{name}/{group}" for name in ("episode_return", *_DIAGNOSTICS) for group in list(groups)[:_MOST_GROUPS]]
    diagnostics = plots.as_bytes(plots.diagnostics(metrics, [x for x in names or _DIAGNOSTICS if x in metrics]), "png")
    own = _own_metrics(metrics, list(groups), settings)
    findings = health.score_findings(metrics, summary)
    findings += [] if groups else health.findings(metrics, settings, has_gap=bool(summary.get("gap")))
    findings += [f"{group}: {found}" for group, its in groups.items() for found in health.findings(its, settings)]
    page = render(
        "run.html",
        title=title,
        summary=summary,
        remarks=on_score(summary),
        settings=settings,
        curve=curve,
        diagnostics=diagnostics,
        own_metrics=own and plots.as_bytes(plots.diagnostics(metrics, own[:_MOST_OWN_METRICS]), "png"),
        own_count=len(own),
        most_own=_MOST_OWN_METRICS,
        findings=findings,
    )
    write_atomically(out / run_folder.CURVE, curve)
    write_atomically(out / run_folder.REPORT, page)
    return findings


def _own_metrics(metrics: Columns, groups: list[str], settings: Table) -> list[str]:
    """The columns that the user's algorithm logged. With several groups of agents, each ends in /GROUP."""
    # A scheduled setting has a column too, and a schedule is stored as text.
    known = {*_DIAGNOSTICS, *_NOT_PLOTTED, *(name for name, value in settings.items() if isinstance(value, str))}
    known |= {f"{name}/{group}" for name in known for group in groups}
    return [name for name in metrics if name not in known and not name.startswith(("info/", "final_info/"))]


def _by_group(metrics: Columns) -> dict[str, Columns]:
    """Each group's columns under the usual names, if the run has a policy for each of several groups of agents."""
    groups = [name.partition("/")[2] for name in metrics if name.startswith("episodes/")]
    split = [(*name.partition("/")[::2], column) for name, column in metrics.items()]
    return {group: metrics | {name: column for name, owner, column in split if owner == group} for group in groups}
