"""The figures of the comparison page."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from upswing.analysis.comparison import Comparison
from upswing.analysis.formatting import number, shortened
from upswing.analysis.paired import Difference, signed
from upswing.analysis.sweep import Sweep
from upswing.core.traces import Trace
from upswing.core.types import Table

_BLUE, _GREY, _ORANGE = "#0072b2", "#7d7d7d", "#d55e00"
_COLOURS = _BLUE, _GREY
_WIDTH, _DPI, _ROW_HEIGHT, _HEADING = 11.0, 150, 1.3, 0.62
_MOST_LEVELS, _MOST_SWITCHES = 12, 40


def usual_range(shown: np.ndarray, usual: np.ndarray) -> tuple[float, float]:
    """The range of `shown`, less what lies so far from the bulk of `usual` that it would flatten the rest."""
    low, high = float(shown.min()), float(shown.max())
    bottom, top = np.quantile(usual, [0.1, 0.9])
    reach = 2 * (top - bottom)
    kept = shown[(shown >= bottom - reach) & (shown <= top + reach)]
    if len(kept) and 0 < 3 * np.ptp(kept) < high - low:
        return float(kept.min()), float(kept.max())
    return low, high


def trajectories(
    result: Comparison, episodes: dict[str, int], shown: dict[str, list[Trace]], usual: dict[str, list[np.ndarray]]
) -> Figure:
    """A row for each name in `usual`, which holds its values in ordinary episodes, and a column for each episode."""
    height = _ROW_HEIGHT * len(usual) + _HEADING + 0.3
    figure = Figure(figsize=(_WIDTH, height), dpi=_DPI)
    figure.subplots_adjust(0.06, 0.45 / height, 0.99, 1 - (_HEADING + 0.15) / height, wspace=0.17, hspace=0.55)
    grid = figure.subplots(len(usual), len(episodes), squeeze=False)
    for column, (title, episode) in zip(grid.T, episodes.items(), strict=True):
        tables, steps = [trace.columns() for trace in shown[title]], max(len(x.reward) for x in shown[title])
        for axes, name in zip(column, usual, strict=True):
            _signal(axes, name, [table.get(name) for table in tables], shown[title], usual[name])
            axes.set_xlim(-0.01 * steps, 1.01 * steps)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        column[-1].set_xlabel("step")
        left, scores = column[0].get_position().x0, " vs ".join(number(x.returns[episode]) for x in result.players)
        figure.text(left, 1 - 0.2 / height, title, size=11.5, weight="bold")
        figure.text(left, 1 - 0.39 / height, f"episode {episode}, return {scores}", color="#555")
    return figure


def returns(result: Comparison) -> Figure:
    """Every episode's return and, with a rival, every paired difference."""
    figure = Figure(figsize=(_WIDTH, 3.6), dpi=_DPI)
    figure.subplots_adjust(0.06, 0.22, 0.99, 0.9, wspace=0.17)
    panels = figure.subplots(1, len(result.players), squeeze=False)[0]
    axes, ranks = panels[-1], np.arange(1, len(result.returns) + 1)
    for index, player in enumerate(result.players):
        style = {"color": _COLOURS[index], "zorder": 3 - index, "label": f" {shortened(player.name)}"}
        axes.plot(ranks, np.sort(player.returns), ".-", markersize=4, linewidth=1, **style)
    _limit(axes, np.concatenate([player.returns for player in result.players]))
    _legend(axes)
    axes.set_xlabel("episodes, from the worst to the best")
    _tidy(axes, "Return in each episode")
    if result.against and (difference := result.difference):
        axes, lead = panels[0], np.sort(np.subtract(result.returns, result.against.returns))
        width = min(max(250 / len(lead), 0.5), 14)
        axes.vlines(ranks, 0, lead, colors=np.where(lead > 0, _BLUE, _ORANGE).tolist(), linewidth=width, alpha=0.65)
        axes.axhline(0, color="#222", linewidth=0.7)
        axes.axhline(
            difference.mean, color="#222", linestyle="--", linewidth=1, label=f"mean {signed(difference.mean)}"
        )
        if difference.ci_low is not None and difference.ci_high is not None:
            axes.axhspan(difference.ci_low, difference.ci_high, color="#222", alpha=0.1, lw=0, label="95% interval")
        _limit(axes, np.append(lead, 0), always=(0, difference.mean, difference.ci_low or 0, difference.ci_high or 0))
        _legend(axes)
        axes.set_xlabel("episodes, from the largest loss to the largest gain")
        _tidy(axes, "Difference in return, episode by episode")
    for axes in panels:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure


def sweep_line(sweep: Sweep) -> Figure:
    """Each player's mean return against the one swept argument, and any difference, with their 95% intervals."""
    figure = Figure(figsize=(_WIDTH, 3.6), dpi=_DPI)
    figure.subplots_adjust(0.06, 0.22, 0.99, 0.9, wspace=0.17)
    [(name, values)], results = sweep.grid.items(), [result for _, result in sweep.played]
    panels = figure.subplots(1, len(results[0].players), squeeze=False)[0]
    numbers = np.array([x if isinstance(x, int | float) else np.nan for x in values], float)
    # Values that are not numbers, or that would crowd together, are spaced evenly.
    is_to_scale = np.isfinite(numbers).all() and (np.diff(np.sort(numbers)) > np.ptp(numbers) / 20).all()
    places = numbers if is_to_scale else np.arange(len(values))
    played = places[[bool(point.result) for point in sweep.points]]

    def draw(axes: Axes, means: list[Difference], **style: object) -> None:
        rows = [(x.mean, 0 if x.ci_high is None else x.ci_high - x.mean) for x in means]
        middle, errors = np.array(rows)[order := np.argsort(played)].T
        axes.errorbar(played[order], middle, errors, fmt="o-", markersize=4, capsize=3, **style)  # type: ignore[arg-type]

    for index, own in enumerate(zip(*(result.players for result in results), strict=True)):
        means = [Difference.of(one.returns, [0] * len(one.returns)) for one in own]
        draw(panels[0], means, color=_COLOURS[index], label=f" {shortened(own[0].name)}", zorder=3 - index)
    _legend(panels[0])
    _tidy(panels[0], "Mean return, with its 95% interval")
    if differences := [result.difference for result in results if result.difference]:
        draw(panels[1], differences, color="#222")
        panels[1].axhline(0, color="#222", linewidth=0.7)
        _tidy(panels[1], "Difference in return, with its 95% interval")
    stride = len(values) // 10 + 1
    for axes in panels:
        axes.set_xticks(places[::stride], [shortened(str(value), 12) for value in values[::stride]])
        axes.set_xlabel(name)
    return figure


def _signal(
    axes: Axes, name: str, columns: list[np.ndarray | None], traces: list[Trace], usual: list[np.ndarray]
) -> None:
    _tidy(axes, shortened(name, 34))
    present = {index: column.astype(float) for index, column in enumerate(columns) if column is not None}
    if not present:
        axes.set_yticks([])
        return
    values = _finite(list(present.values()))
    has_levels = bool((values == values.round()).all() and np.ptp(values) < _MOST_LEVELS)
    # Lines that switch at nearly every step would be a solid block, in which one player hides the other.
    chatters = has_levels and any(
        np.count_nonzero(np.abs(np.diff(x.astype(float))) > 0) > _MOST_SWITCHES for x in (*present.values(), *usual)
    )
    for index, column in present.items():
        line: Table = {"color": _COLOURS[index], "zorder": 3 - index}
        if chatters:
            column = column + (0.13, -0.13)[index] * (len(present) - 1)
            axes.plot(column, "|", markersize=min(8, 11 / (np.ptp(values) + 0.6)), markeredgewidth=0.7, **line)
        else:
            # An action holds until the next step. A field that is given only now and then has no line to draw.
            style = "steps-post" if has_levels or name.startswith("action") else "default"
            marker, width = "." if len(column) < 3 or np.isnan(column).any() else "", (1.1, 2.6)[index]
            axes.plot(column, drawstyle=style, marker=marker, linewidth=width, alpha=(1, 0.55)[index], **line)
        if traces[index].terminated:
            axes.plot(len(column) - 1, column[-1], "x", markersize=6, markeredgewidth=1.6, **line)
    if has_levels:
        axes.set_ylim(values.min() - 0.3, values.max() + 0.3)
        axes.set_yticks(np.arange(values.min(), values.max() + 1, np.ptp(values) // 4 + 1))
    else:
        _limit(axes, values, _finite(usual) if usual else values)


def _finite(columns: list[np.ndarray]) -> np.ndarray:
    values = np.concatenate(columns, dtype=float)
    return values[np.isfinite(values)]


def _limit(axes: Axes, values: np.ndarray, usual: np.ndarray | None = None, always: tuple[float, ...] = ()) -> None:
    """Show the range that matters, and say how far the values go beyond it."""
    kept = (*usual_range(values, values if usual is None else usual), *always)
    margin = 0.08 * (max(kept) - min(kept))
    low, high = min(kept) - margin, max(kept) + margin
    beyond = [f"↑ to {number(values.max())}"] * bool(values.max() > high)
    beyond += [f"↓ to {number(values.min())}"] * bool(values.min() < low)
    if beyond:
        axes.set_ylim(low, high)
        axes.set_title("  ".join(beyond), loc="right", size=8.5, color=_ORANGE, weight="bold", y=1, pad=4)


def _legend(axes: Axes) -> None:
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2)


def _tidy(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", size=9.5, y=1, pad=4)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#aaa")
    axes.tick_params(labelsize=8, color="#aaa", labelcolor="#444")
    axes.grid(axis="y", color="#ececec")
    axes.set_axisbelow(True)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    # Each label is the whole number, since an offset in a corner is easily missed.
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:.6g}".replace("-", "−"))
