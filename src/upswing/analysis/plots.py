"""Figures of one run. They use no pyplot, so they leave the user's backend and open figures alone."""

import contextlib
import io
import math
import warnings

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from upswing.analysis.formatting import shortened
from upswing.analysis.records import Columns
from upswing.analysis.returns import without_spikes

_BLUE, _ORANGE = "#1f6fb2", "#d9730d"


def learning_curve(metrics: Columns, title: str) -> Figure:
    figure = Figure(figsize=(6.4, 3.8), dpi=130)
    figure.subplots_adjust(left=0.14, right=0.97, top=0.91, bottom=0.13)
    axes = figure.add_subplot()
    _line(axes, metrics, "episode_return", color=_BLUE, label="training episodes")
    _line(axes, metrics, "eval_return", color=_ORANGE, label="evaluation (deterministic)", marker="o", markersize=4)
    if axes.lines:
        axes.legend(frameon=False, loc="best")
        _limit_without_spikes(axes)
    else:
        axes.text(0.5, 0.5, "No episode has ended.", ha="center", transform=axes.transAxes)
    axes.set(xlabel="env steps", ylabel="return")
    _finish(axes, title, size=11)
    return figure


def diagnostics(metrics: Columns, names: list[str]) -> Figure:
    """A small plot of each named column against env steps, three to a row."""
    rows = math.ceil(len(names) / 3)
    figure = Figure(figsize=(9.6, 2.1 * rows), dpi=110)
    figure.subplots_adjust(0.07, 0.15 / rows, 0.98, 1 - 0.15 / rows, wspace=0.3, hspace=0.45)
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, 3, index + 1)
        _line(axes, metrics, name, color=_BLUE)
        axes.locator_params(nbins=4)
        axes.tick_params(labelsize=8)
        _finish(axes, shortened(name, 32), size=9)
    return figure


def as_bytes(figure: Figure, kind: str) -> bytes:
    """A figure as a PNG or an SVG file. It has no date and no random ids, so the same figure gives the same file."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "upswing"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format=kind, metadata={"Date": None, "Creator": None} if kind == "svg" else None)
    return buffer.getvalue()


def plain_text() -> contextlib.AbstractContextManager[None]:
    """A context in which text between dollar signs is not taken for mathematics."""
    return matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9})


def _line(axes: Axes, metrics: Columns, name: str, **style: object) -> None:
    present = np.isfinite(metrics[name])
    if present.any():
        style = {"marker": "." if present.sum() < 3 else "", "linewidth": 1.4, **style}
        axes.plot(metrics["step"][present], metrics[name][present], **style)  # type: ignore[arg-type]


def _limit_without_spikes(axes: Axes) -> None:
    """Set the y range without outliers, so that one absurd reward does not flatten the rest of the curve."""
    usual = np.concatenate([without_spikes(np.asarray(line.get_ydata())) for line in axes.lines])
    if span := np.ptp(usual):
        axes.set_ylim(usual.min() - span / 20, usual.max() + span / 20)


def _finish(axes: Axes, title: str, size: int) -> None:
    axes.set_title(title, fontsize=size, loc="left", parse_math=False, y=1)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
