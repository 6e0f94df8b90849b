"""What looks unhealthy in one run's metrics. These are rules of thumb, each with what to try."""

from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from upswing.analysis.columns import after
from upswing.analysis.constraints import constraints_in
from upswing.analysis.formatting import number
from upswing.analysis.records import SMOOTHED_EPISODES, Columns, trailing_mean
from upswing.analysis.remarks import on_constant_inputs
from upswing.analysis.returns import without_spikes
from upswing.core.types import Table
from upswing.settings.algorithms import BUILT_IN, AlgorithmSettings, PenaltySettings, built_in_behind

_LEAST_UPDATES = 8
_MANY_TERMINATIONS = 0.1


def score_findings(metrics: Columns, summary: Table) -> list[str]:
    """What a run's summary gives reason to doubt in its score."""
    found = [f"The run failed: {summary['error']}"] if summary.get("outcome") == "failed" else []
    found += summary.get("warnings", [])
    for result in constraints_in(summary):
        if result.verdict == "broken":
            found.append(f"The policy breaks {result.constraint}: its value is {result.show(result.value)}.")
    if summary.get("capped"):
        found.append(
            f"{summary['capped']} of the score's episodes were cut at step {summary['capped_at']:,}, so the score "
            "covers only that many steps of them. Set max_episode_steps or eval_max_steps."
        )
    if summary.get("gap"):
        found.append(summary["gap"]["message"])
    if _ending_early_pays(metrics, summary):
        found.append(
            f"{summary['terminated']:.0%} of the score's episodes terminated, and their returns are negative, so "
            "ending an episode early raises its return. If terminating is a failure, such as a trip, the policy is "
            "being paid to fail: add a reward for each step survived, or a penalty for terminating."
        )
    return [*found, *filter(None, [on_constant_inputs(summary.get("constant_inputs", []))])]


def _ending_early_pays(metrics: Columns, summary: Table) -> bool:
    if summary.get("terminated", 0) < _MANY_TERMINATIONS or np.median(summary["returns"]) >= 0:
        return False
    ended = metrics["episodes"] > 0
    returns = np.r_[metrics["episode_return"][ended], summary["returns"]]
    lengths = np.r_[metrics["episode_length"][ended], summary["lengths"]]
    # Many envs call their fixed horizon a termination.
    if not np.ptp(lengths):
        return False
    # A reward that is the same at every step asks for nothing but an early end, so that end is the goal.
    cost = np.median((returns / lengths)[lengths >= np.median(lengths)])
    is_a_race = np.mean(np.abs(returns - cost * lengths) <= 1.5 * abs(cost)) >= 0.9
    successes = metrics.get("final_info/is_success", np.zeros(len(ended)))[ended][-_LEAST_UPDATES:]
    return not (is_a_race or (len(successes) and np.median(successes) > summary["terminated"] / 2))


def findings(metrics: Columns, settings: Table, has_gap: bool = False) -> list[str]:
    """A gap between the score and the training return is a better lead than a return that does not improve."""
    updates = len(metrics["step"])
    if updates < _LEAST_UPDATES:
        return [f"A run of under {_LEAST_UPDATES} updates is too short to judge. Raise steps, or lower rollout_steps."]
    group = BUILT_IN.get(built_in_behind(settings) or "", AlgorithmSettings)
    algorithm = group(**{field.name: settings[field.name] for field in fields(group) if field.name in settings})
    warm_up = np.searchsorted(metrics["step"], algorithm.reuse.warm_up)
    if updates - warm_up < _LEAST_UPDATES:
        return ["The run has hardly left its warm-up, in which the actor is still. Resume it, or lower warm_up_steps."]
    trained = {name: column[warm_up:] for name, column in metrics.items()}
    return [*_returns(metrics, has_gap), *_updates(trained, algorithm)]


def _returns(metrics: Columns, has_gap: bool) -> Iterator[str]:
    ended = metrics["episodes"] > 0
    if not ended.any():
        yield "No training episode ended. Give the env a time limit with max_episode_steps."
    if ended.sum() < _LEAST_UPDATES:
        return
    returns = without_spikes(metrics["episode_return"][ended])
    smooth = trailing_mean(returns, metrics["episodes"][ended], SMOOTHED_EPISODES)
    quarter, noise = len(returns) // 4, np.abs(np.diff(returns)).mean()
    first, last, peak = returns[:quarter].mean(), returns[-quarter:].mean(), smooth.max()
    if not np.ptp(metrics["episode_return"][ended]):
        yield f"Every episode returned {number(first)}. If the reward is rare, raise entropy_weight or initial_std."
    elif after(metrics, "multiplier"):
        # A policy gives up return to come within its bounds.
        return
    elif peak - last > max((peak - smooth[0]) / 2, 3 * noise) and peak - smooth[0] > 3 * noise:
        yield f"The return fell from a peak of {number(peak)} to {number(last)}. Lower learning_rate."
    elif last - min(first, smooth[0]) <= noise and not has_gap:
        yield (
            f"The return did not clearly improve: {number(first)} in the first quarter and {number(last)} in the last. "
            "Run `upswing check`, train for longer, or try `upswing tune`."
        )


def _updates(metrics: Columns, algorithm: AlgorithmSettings) -> Iterator[str]:
    def column(name: str) -> np.ndarray:
        return metrics.get(name, np.full(len(metrics["step"]), np.nan))

    half = len(metrics["step"]) // 2
    if (share := np.mean(column("kl") > algorithm.healthy_kl)) > 0.2:
        yield f"The KL passed {algorithm.healthy_kl} in {share:.0%} of updates. Lower {algorithm.remedies['large KL']}."
    if np.median(column("kl")[:half]) < 1e-5:
        yield "The policy hardly moved in the first half of the run (KL under 1e-5). Raise learning_rate."
    if (clipped := np.median(column("clip_fraction"))) > algorithm.healthy_clip_fraction:
        yield f"A typical update clipped {clipped:.0%} of its samples. Lower {algorithm.remedies['large updates']}."
    if np.quantile(column("explained_variance"), 0.8) < 0.1:
        yield (
            "The critic explained under 10% of the return's variance for most of the run. "
            "The observation may lack what the return depends on, or gamma may be too high."
        )
    if (share := np.mean(column("step_rejected") > 0)) > 0.3:
        yield f"The line search rejected {share:.0%} of its steps. Raise cg_damping."
    if isinstance(algorithm, PenaltySettings) and algorithm.penalty_rule != "fixed":
        ceiling = metrics.get("max_penalty_weight", algorithm.max_penalty_weight)
        if np.isclose(column("penalty_weight"), ceiling).mean() > 0.5:
            yield "λ sat at max_penalty_weight, so the critic's term has all but vanished. Check that rewards vary."
