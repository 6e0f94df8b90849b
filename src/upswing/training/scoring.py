"""What is measured of the delivered policy: its score, its gap to the training return, and its verdicts."""

from pathlib import Path

import numpy as np

from upswing.analysis.constraints import ConstraintResult
from upswing.analysis.gap import Gap, find_gap
from upswing.core.evaluation import Evaluation
from upswing.core.seeding import Stream, stream_key
from upswing.envs.groups import ALL
from upswing.inference.outputs import compare
from upswing.inference.policy_env import controller_of
from upswing.inference.trial import Players
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.settings.constraints import Constraint
from upswing.storage import run_folder
from upswing.storage.metrics import MetricsTable
from upswing.training.bounded_choice import bounds_trial
from upswing.training.delivery import PolicySelector
from upswing.training.engine import Engine
from upswing.training.run import Delivery
from upswing.training.state import RunState
from upswing.training.steering import error_units

# The share of a run after which its multipliers count as settled.
_SETTLED = 2 / 3


def score(engine: Engine, policy: Policy | Team, folder: Path | None) -> Evaluation:
    """Play the score's episodes. The controller of an improved policy plays them too, for a page in `folder`."""
    run = engine.config.run
    if not (controller := controller_of(policy)):
        return engine.play(policy, run.score_episodes, Stream.SCORE)
    page = folder / run_folder.COMPARISON if folder and run.report else None
    players: Players = {"the policy": policy, controller.name: controller}
    key = stream_key(run.seed, Stream.SCORE)
    return compare(engine.evaluator, players, run.score_episodes, key, engine.env, page)


def gap_to_training(
    engine: Engine, table: MetricsTable, selector: PolicySelector, delivery: Delivery, evaluation: Evaluation
) -> Gap | None:
    # Self-play trains against other opponents than the score's, and a cut episode has only part of its return.
    if engine.config.env_settings.self_play or evaluation.capped or not delivery.step:
        return None
    run, metrics = engine.config.run, table.arrays()
    episodes = selector.budget.episodes_in_a_test(min(len(evaluation.returns), run.eval_episodes))
    so_far = {name: column[metrics["step"] <= delivery.step] for name, column in metrics.items()}

    def play_sampled() -> list[float]:
        if selector.has_overspent:
            return []
        # Play on new copies, since those that have been played on may have changed as training's did.
        engine.evaluator.close()
        return engine.play(delivery.policy, episodes, Stream.SCORE, sample=True).returns

    return find_gap(so_far, evaluation.returns, play_sampled, engine.config.stored())


def verdicts(engine: Engine, table: MetricsTable, state: RunState, delivery: Delivery) -> list[ConstraintResult]:
    """Each constraint's verdict, on episodes that had no part in steering or choosing the policy."""
    if not (constraints := engine.config.constraints):
        return []
    trial, policy = bounds_trial(engine, Stream.VERDICT), delivery.policy
    results, length = trial.verdicts(policy), float(np.mean(trial.played(policy, 0).lengths))
    units = error_units(constraints, state.learners[ALL].stages["constraints"], length)
    is_late = delivery.step >= _SETTLED * state.step
    return [
        result if result.verdict == "broken" else result._replace(price=_price(one, table, unit, length, is_late))
        for one, result, unit in zip(constraints, results, units, strict=True)
    ]


def _price(constraint: Constraint, table: MetricsTable, unit: float, length: float, is_late: bool) -> float:
    """The mean of the multiplier late in the run, when it circles around its right value. NaN if that says nothing."""
    checked, multipliers = (
        np.array(table.columns.get(f"{kind}/{constraint.quantity}", ())) for kind in ("constraint", "multiplier")
    )
    if not (multipliers > 0).any():
        return 0.0
    late = slice(int(_SETTLED * len(table)), None)
    # A bound that pressed only at first may have driven the policy to a poor optimum, such as doing nothing.
    if not (is_late and (constraint.sign * (checked[late] - constraint.bound) > -unit / 2).any()):
        return np.nan
    return float(np.nanmean(multipliers[late]) * (1 if constraint.quantity.is_per_episode else length))
