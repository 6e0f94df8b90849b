"""One run's curve.png and self-contained report.html, from the files in its folder."""

import base64
from pathlib import Path

import jinja2

from upswing.analysis import plots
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


def write_run_report(folder: Path) -> None:
    settings, summary = read_config(folder / run_folder.CONFIG), run_folder.read_summary(folder)
    metrics = read_metrics(folder).arrays()
    title = f"{summary['env']}, {references.short_name(settings['algo'])}, seed {settings['seed']}"
    curve = plots.as_png(plots.learning_curve(metrics, title))
    write_atomically(folder / run_folder.CURVE, curve)
    diagnostics = plots.as_png(plots.diagnostics(metrics, [name for name in _DIAGNOSTICS if name in metrics]))
    templates = jinja2.Environment(loader=jinja2.PackageLoader("upswing.analysis"), autoescape=True)
    page = templates.get_template("run.html").render(
        title=title,
        summary=summary,
        settings=settings,
        curve=base64.b64encode(curve).decode(),
        diagnostics=base64.b64encode(diagnostics).decode(),
    )
    write_atomically(folder / run_folder.REPORT, page.encode())
