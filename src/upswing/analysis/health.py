"""What looks unhealthy in one run's metrics. These are rules of thumb, each with what to try."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from upswing.analysis.formatting import number
from upswing.analysis.records import SMOOTHED_EPISODES, trailing_mean

Columns = dict[str, np.ndarray]
_LEAST_UPDATES = 8


def findings(metrics: Columns, settings: dict[str, Any]) -> list[str]:
    updates = len(metrics["step"])
    if updates < _LEAST_UPDATES:
        return [f"A run of under {_LEAST_UPDATES} updates is too short to judge. Raise steps, or lower rollout_steps."]
    warm_up = np.searchsorted(metrics["step"], settings.get("warm_up_steps") or 0)
    if updates - warm_up < _LEAST_UPDATES:
        return ["The run has hardly left its warm-up, in which the actor is still. Resume it, or lower warm_up_steps."]
    return [*_returns(metrics), *_updates({name: column[warm_up:] for name, column in metrics.items()}, settings)]


def _returns(metrics: Columns) -> Iterator[str]:
    ended = metrics["episodes"] > 0
    if not ended.any():
        yield "No training episode ended. Give the env a time limit with max_episode_steps."
    if ended.sum() < _LEAST_UPDATES:
        return
    returns = metrics["episode_return"][ended]
    smooth = trailing_mean(returns, metrics["episodes"][ended], SMOOTHED_EPISODES)
    quarter, noise = len(returns) // 4, np.abs(np.diff(returns)).mean()
    first, last, peak = returns[:quarter].mean(), returns[-quarter:].mean(), smooth.max()
    if not np.ptp(returns):
        yield f"Every episode returned {number(first)}. If the reward is rare, raise entropy_weight or initial_std."
    elif peak - last > max((peak - smooth[0]) / 2, 3 * noise) and peak - smooth[0] > 3 * noise:
        yield (
            f"The return fell from a peak of {number(peak)} to {number(last)}. "
            "Use best.safetensors, and lower learning_rate."
        )
    elif last - min(first, smooth[0]) < noise:
        yield (
            f"The return did not clearly improve: {number(first)} in the first quarter and {number(last)} in the last. "
            "Run `upswing check`, train for longer, or try `upswing tune`."
        )


def _updates(metrics: Columns, settings: dict[str, Any]) -> Iterator[str]:
    def column(name: str) -> np.ndarray:
        return metrics.get(name, np.full(len(metrics["step"]), np.nan))

    half = len(metrics["step"]) // 2
    replays = "update_ratio" in settings
    slow_down = f"Lower learning_rate or {'update_ratio' if replays else 'epochs'}"
    if (share := np.mean(column("kl") > 0.1)) > 0.2:
        yield f"The KL passed 0.1 in {share:.0%} of updates. {slow_down}{'' if replays else ', or set target_kl'}."
    if np.median(column("kl")[:half]) < 1e-5:
        yield "The policy hardly moved in the first half of the run (KL under 1e-5). Raise learning_rate."
    # Replay's actor follows a smooth critic up to the clip, so half its samples are clipped in a healthy run.
    if (clipped := np.median(column("clip_fraction"))) > (0.7 if replays else 0.4):
        yield f"A typical update clipped {clipped:.0%} of its samples. {slow_down}."
    if np.quantile(column("explained_variance"), 0.8) < 0.1:
        yield (
            "The critic explained under 10% of the return's variance for most of the run. "
            "The observation may lack what the return depends on, or gamma may be too high."
        )
    if (share := np.mean(column("step_rejected") > 0)) > 0.3:
        yield f"The line search rejected {share:.0%} of its steps. Raise cg_damping."
    if settings.get("penalty_rule", "fixed") != "fixed":
        at_ceiling = np.isclose(column("penalty_weight"), settings["max_penalty_weight"])
        if at_ceiling.mean() > 0.5:
            yield "λ sat at max_penalty_weight, so the critic's term has all but vanished. Check that rewards vary."
