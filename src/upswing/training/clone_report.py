"""How well a clone fits what it imitates, as numbers for summary.json and as sentences."""

import numpy as np

from upswing.core.controllers import ControllerCopies
from upswing.core.spaces import Arrays, Layout
from upswing.core.types import Table
from upswing.learning.demonstrations import Demonstrations

_POOR_FIT, _PROBES, _SHOWN = 0.9, 50, 6
_REMEDY = "Give the policy stacked frames (frame_stack = 4) or memory (memory = gru)"


def measure_fit(layout: Layout, predicted: Arrays, wanted: Arrays) -> Table:
    """By column, a Box element's R², which is None if it never varied, or the share of a choice's rows that agree."""
    scores: list[Table] = []
    for leaf in layout.leaves:
        ours, theirs = (np.reshape(x[leaf.name], (-1, leaf.size)).astype(float) for x in (predicted, wanted))
        if leaf.discrete:
            scores += [{"agreement": share} for share in (ours == theirs).mean(axis=0).tolist()]
            continue
        errors = np.square(ours - theirs).mean(axis=0)
        for error, column in zip(errors.tolist(), theirs.T, strict=True):
            scores.append({"r2": 1 - error / float(column.var()) if np.ptp(column) else None, "rms_error": error**0.5})
    return dict(zip(layout.columns("action"), scores, strict=True))


def has_state(copies: ControllerCopies, data: Demonstrations) -> bool:
    """Whether new copies of the controller agree with each other, but not with the one that followed the episode."""
    for row in np.linspace(0, len(data) - 1, _PROBES).astype(int):
        copies.restart(range(2))
        actions = copies.act(data.views(np.array([row, row]), 1), range(2))
        for name, (first, second) in actions.items():
            if np.array_equal(first, second) and not np.allclose(first, data.action[name][row], rtol=1e-4):
                return True
    return False


def describe(report: Table) -> str:
    """One line for the terminal."""
    line = f"Cloned {report['source']} from {report['rows']:,} steps."
    line += f" On {report['held_out_rows']:,} held-out steps: {_phrase(report['fit'])}."
    # A controller with state winds up while another acts, so what it says there is no measure of the clone.
    if report["has_state"] is False:
        line += f" Where the clone acts: {_phrase(report['fit_on_clone_episodes'])}."
    line += f" The clone's return is {report['clone_return']:.6g}"
    if report["source_return"] is None:
        return f"{line}."
    return f"{line}, and the {report['kind']}'s {report['source_return']:.6g}."


def find_problems(report: Table, sees_past: bool) -> list[str]:
    """Warnings of what keeps the clone from its source."""
    name = report["source"]
    if report["has_state"] and not sees_past:
        return [
            f"The controller {name} has state, such as an integral, which the policy cannot see: its action for one "
            f"observation depends on the steps before. {_REMEDY}, or keep the controller in the loop with improve."
        ]
    poor = [column for column, scores in report["fit"].items() if _score(scores) < _POOR_FIT]
    if not poor:
        return []
    problem = f"The clone fits {name} poorly in {', '.join(poor[:_SHOWN])}."
    if report["kind"] == "log" and not sees_past:
        return [f"{problem} Whatever acted may have had state, or readings that the log lacks. {_REMEDY}."]
    return [f"{problem} Its actions may be partly random, or need larger hidden_sizes or a longer memory_span."]


def _score(scores: Table) -> float:
    score = scores.get("agreement", scores.get("r2"))
    return 1.0 if score is None else score


def _phrase(fit: Table) -> str:
    """The worst columns first."""
    phrases = []
    for column, scores in sorted(fit.items(), key=lambda item: _score(item[1]))[:_SHOWN]:
        if "agreement" in scores:
            phrases.append(f"{column} agrees on {scores['agreement']:.1%}")
        elif scores["r2"] is None:
            phrases.append(f"{column} is constant, and missed by {scores['rms_error']:.3g}")
        else:
            phrases.append(f"{column} has R² {scores['r2']:.3f}")
    return ", ".join(phrases) + (f", and {len(fit) - _SHOWN} more fit better" if len(fit) > _SHOWN else "")
