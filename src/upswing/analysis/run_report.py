"""One run's curve.png and self-contained report.html, from the files in its folder."""

from pathlib import Path

from upswing.analysis import health, plots
from upswing.analysis.formatting import render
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


def write_run_report(folder: Path, out: Path) -> list[str]:
    """Gives what looks unhealthy."""
    settings, metrics = read_config(folder / run_folder.CONFIG), read_metrics(folder).arrays()
    summary = run_folder.read_summary(folder) if (folder / run_folder.SUMMARY).exists() else {}
    env = summary.get("env") or references.short_name(settings["env"])
    title = f"{env}, {references.short_name(settings['algo'])}, seed {settings['seed']}"
    curve = plots.as_bytes(plots.learning_curve(metrics, title), "png")
    diagnostics = plots.as_bytes(plots.diagnostics(metrics, [name for name in _DIAGNOSTICS if name in metrics]), "png")
    findings = health.findings(metrics, settings)
    if summary.get("outcome") == "failed":
        findings.insert(0, f"The run failed: {summary['error']}")
    page = render(
        "run.html",
        title=title,
        summary=summary,
        settings=settings,
        curve=curve,
        diagnostics=diagnostics,
        findings=findings,
    )
    write_atomically(out / run_folder.CURVE, curve)
    write_atomically(out / run_folder.REPORT, page)
    return findings
