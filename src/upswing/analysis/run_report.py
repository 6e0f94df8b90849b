"""One run's curve.png and self-contained report.html, from the files in its folder."""

from pathlib import Path

from upswing.analysis import health, plots
from upswing.analysis.formatting import render
from upswing.analysis.remarks import on_score
from upswing.core import references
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
_MOST_GROUPS = 6


def write_run_report(folder: Path, out: Path) -> list[str]:
    """Gives what looks unhealthy."""
    settings, metrics = read_config(folder / run_folder.CONFIG), read_metrics(folder).arrays()
    summary = run_folder.read_summary(folder) if (folder / run_folder.SUMMARY).exists() else {}
    env = summary.get("env") or references.short_name(settings["env"])
    title = f"{env}, {references.short_name(settings['algo'])}, seed {settings['seed']}"
    curve = plots.as_bytes(plots.learning_curve(metrics, title), "png")
    groups = _by_group(metrics)
    names = [f"{name}/{group}" for name in ("episode_return", *_DIAGNOSTICS) for group in list(groups)[:_MOST_GROUPS]]
    diagnostics = plots.as_bytes(plots.diagnostics(metrics, [x for x in names or _DIAGNOSTICS if x in metrics]), "png")
    findings = health.score_findings(metrics, summary)
    findings += [] if groups else health.findings(metrics, settings, has_gap=bool(summary.get("gap")))
    findings += [f"{group}: {found}" for group, own in groups.items() for found in health.findings(own, settings)]
    page = render(
        "run.html",
        title=title,
        summary=summary,
        remarks=on_score(summary),
        settings=settings,
        curve=curve,
        diagnostics=diagnostics,
        findings=findings,
    )
    write_atomically(out / run_folder.CURVE, curve)
    write_atomically(out / run_folder.REPORT, page)
    return findings


def _by_group(metrics: health.Columns) -> dict[str, health.Columns]:
    """With a policy for each of several groups, each one's columns under the usual names."""
    groups = [name.partition("/")[2] for name in metrics if name.startswith("episodes/")]
    split = [(*name.partition("/")[::2], column) for name, column in metrics.items()]
    return {group: metrics | {name: column for name, owner, column in split if owner == group} for group in groups}
