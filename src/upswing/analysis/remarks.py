"""What must be said wherever one run's score is shown."""

from upswing.core.types import Table

_MOST_NAMES = 8


def on_score(summary: Table) -> list[str]:
    """Short phrases on how the score's episodes ended, from a run's summary. One from upswing 0.1 gives none."""
    phrases = []
    if summary.get("terminated") is not None:
        phrases.append(f"{100 * summary['terminated']:.3g}% terminated")
    if summary.get("capped"):
        phrases.append(f"{summary['capped']} of {len(summary['returns'])} cut at step {summary['capped_at']:,}")
    return phrases


def on_constant_inputs(names: list[str]) -> str | None:
    """A sentence on the observation elements that never varied, if there are any."""
    if not names:
        return None
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    them = "them" if len(names) > 1 else "it"
    return f"{', '.join(names[:_MOST_NAMES])}{more} never varied in training, so the policy ignores {them}."


def name_of_delivered(which: str, step: int) -> str:
    """What a run delivered, in words, from the `policy` and the `step` under its summary's `delivered`."""
    names = {"last": "the last policy", "controller": "the controller, with no correction"}
    return names.get(which, f"an earlier policy, from step {step:,}")
