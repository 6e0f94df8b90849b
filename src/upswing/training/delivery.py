"""Choosing the policy that a run delivers: the last, unless an earlier one is clearly better."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from upswing.analysis.remarks import name_of_delivered
from upswing.analysis.returns import cautious_mean, clearly_better, recent_level, typical_change
from upswing.core import references
from upswing.core.errors import StorageError
from upswing.core.seeding import Stream
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.storage import run_folder
from upswing.storage.metrics import MetricsTable
from upswing.storage.policy_file import load_policy, read_origin
from upswing.training import improve
from upswing.training.bounded_choice import best_within_bounds
from upswing.training.engine import Engine
from upswing.training.evaluation_budget import EvaluationBudget
from upswing.training.run import Delivery
from upswing.training.state import RunState

# A difference in return matters if it is this fraction of the better return, or of the run's total gain if smaller.
_MARGIN = 0.05
_MIN_EPISODES = 10
# The file that keeps each kind of candidate, and the header key under which its return is stored.
_RETURN_KEYS = {run_folder.BEST: "eval_return", run_folder.PEAK: "training_return", run_folder.CLONE: "clone_return"}


class Candidate(NamedTuple):
    """A policy from some step of the run, which might be delivered."""

    policy: Policy | Team
    step: int
    mean_return: float
    """The return that made it a candidate. An outlier among the episodes counts only up to a plausible size."""


class PolicySelector:
    """Keeps the most promising earlier policy, and at the end chooses between it and the last.

    The earlier one is the policy of the best evaluation or, in a run without evaluations, of the highest training
    return. Having been picked from many, it may just have been lucky, so the two are compared on fresh episodes.
    """

    def __init__(self, engine: Engine, table: MetricsTable, longest_episode: float = math.inf) -> None:
        self._engine, self._table, self._run = engine, table, engine.config.run
        self.budget = EvaluationBudget(self._run, table, longest_episode)
        self.has_overspent = False
        """Whether the choice of a policy took more steps than the budget had for it."""
        self._candidates: dict[str, Candidate] = {}
        self.latest: Candidate | None = None
        """The policy that was evaluated most recently."""
        self._best_is_stale = False
        self.delivered: Delivery | None = None
        """What the run delivered when it last ended. An interrupted or failed resume does not replace it."""

    @property
    def best(self) -> Candidate | None:
        return self._candidates.get(run_folder.BEST)

    def files(self) -> dict[str, tuple[Candidate, str]]:
        """Each candidate and the header key for its return, by the name of the file that keeps it."""
        return {name: (candidate, _RETURN_KEYS[name]) for name, candidate in self._candidates.items()}

    def restore(self, folder: Path, like: Policy | Team) -> None:
        """Read the candidates and the delivered policy of a resumed run. `like` gives their pytree structure."""
        for name, key in _RETURN_KEYS.items():
            if (folder / name).exists() and (origin := read_origin(folder / name)).get(key) is not None:
                self._candidates[name] = Candidate(self._load(folder / name, like), origin["step"], origin[key])
        # A missing or damaged policy file leaves no delivered policy to keep.
        with contextlib.suppress(StorageError):
            if _has_delivered(folder):
                file = folder / run_folder.POLICY
                self.delivered = Delivery(self._load(file, like), read_origin(file)["step"])
        # The env, its arguments or its code may have changed since, so the best is evaluated again before it competes.
        self._best_is_stale = True

    def _load(self, file: Path, like: Policy | Team) -> Policy | Team:
        settings = self._engine.config.network
        stored = load_policy(file, controller=settings.improve, network=settings.network, memory=settings.memory)
        return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(stored))

    def keep_clone(self, policy: Policy | Team, mean_return: float) -> None:
        """Keep the policy that the run starts from, as a candidate."""
        self._candidates[run_folder.CLONE] = Candidate(policy, 0, mean_return)

    def forget_training_returns(self) -> None:
        self._candidates.pop(run_folder.PEAK, None)

    def forget_returns(self, folder: Path | None) -> None:
        """After a change to the env, the best policy is evaluated again, and the peak of training no longer counts."""
        self._best_is_stale = True
        if self._candidates.pop(run_folder.PEAK, None) and folder:
            run_folder.remove(folder, run_folder.PEAK)

    def begin_evaluating(self, policy: Policy | Team, step: int) -> Callable[[], bool] | None:
        """`Evaluator.begin`, for `evaluate`."""
        if self._best_is_stale and self.best:
            return None
        return self._engine.begin_evaluating(policy, self.budget.episodes(step))

    def evaluate(self, policy: Policy | Team, step: int) -> dict[str, float]:
        """Evaluate a policy, keep it if it is the best so far, and give the metrics, with its plain mean return."""
        if self._best_is_stale and (best := self.best):
            again = self._engine.evaluate(best.policy, self.budget.episodes(best.step))
            mean_return = cautious_mean(np.array(again.returns))
            self._candidates[run_folder.BEST] = best._replace(mean_return=mean_return)
        self._best_is_stale = False
        evaluation = self._engine.evaluate(policy, self.budget.episodes(step))
        self.latest = latest = Candidate(policy, step, cautious_mean(np.array(evaluation.returns)))
        # A tie goes to the later policy, which has had more training. So few episodes cannot show that bounds are kept.
        is_best = self.best is None or (latest.mean_return, step) >= (self.best.mean_return, self.best.step)
        if is_best and not self._engine.config.constraints:
            self._candidates[run_folder.BEST] = latest
        return {"eval_return": evaluation.mean_return} | self.budget.columns(evaluation)

    def note_training(self, policy: Policy | Team, step: int) -> None:
        """In a run without evaluations, keep `policy`, which collected the last row, if its return is a peak."""
        if self._engine.evaluates or self._engine.config.constraints:
            return
        if not (self._can_choose and self._table.columns["episodes"][-1]):
            return
        # Each of these rows holds at least one episode, so this many are enough.
        returns, counts = self._table.last_returns(self._run.eval_episodes + 3)
        level, peak = recent_level(returns, counts, self._run.eval_episodes), self._candidates.get(run_folder.PEAK)
        # The median lags behind, so the latest return must be at least as high.
        if level and level.latest >= level.typical and (peak is None or level.typical >= peak.mean_return):
            self._candidates[run_folder.PEAK] = Candidate(policy, step, level.typical)

    def choose(self, policy: Policy | Team, step: int, state: RunState | None = None) -> Delivery:
        """Choose among the last `policy`, earlier ones, and any controller or clone that the run started from."""
        if not self._can_choose:
            return Delivery(policy, step)
        start = self._start(policy)
        if state and state.shortlist:
            chosen, start = best_within_bounds(self._engine, state, start)
        else:
            chosen = self._last_or_challenger(policy, step)
        if start is None:
            return chosen
        is_clone = start.which == "earlier"
        return (
            self._unless_worse_than_clone(chosen, start)
            if is_clone
            else self._unless_worse_than_controller(chosen, start)
        )

    def _start(self, policy: Policy | Team) -> Delivery | None:
        if isinstance(policy, Policy) and policy.correction:
            return Delivery(improve.without_correction(policy), 0, "controller")
        clone = self._candidates.get(run_folder.CLONE)
        return Delivery(clone.policy, 0, "earlier") if clone else None

    def _last_or_challenger(self, policy: Policy | Team, step: int) -> Delivery:
        best = self.best
        if self._engine.evaluates and best and best.step != step and not (self.latest and self.latest.step == step):
            self.evaluate(policy, step)
            # A run that was stopped between evaluations must resume with the best that an unbroken one would have.
            if self.best is self.latest:
                self._candidates[run_folder.BEST], self.latest, self._best_is_stale = best, None, True
        rival = self.challenger()
        return self._compare(rival, policy, step) if rival and rival.step != step else Delivery(policy, step)

    def challenger(self) -> Candidate | None:
        """The earlier policy, if the returns so far suggest that it is better than the latest."""
        if self._engine.evaluates:
            rival, latest = self.best, self.latest
            return rival if rival and latest and rival.mean_return - latest.mean_return > self._margin(rival) else None
        rival, (returns, counts) = self._candidates.get(run_folder.PEAK), self._table.last_returns()
        if not (rival and (level := recent_level(returns, counts, self._run.eval_episodes))):
            return None
        fall = rival.mean_return - min(level.typical, level.latest)
        return rival if fall > self._margin(rival) + 3 * typical_change(returns) else None

    @property
    def _can_choose(self) -> bool:
        env = self._engine.config.env_settings
        # Neither a game against itself nor one against a random player says which of two policies is stronger.
        is_unranked = env.self_play and (env.opponent in (None, references.RANDOM) or not self._engine.evaluates)
        plays_episodes = self._run.eval_every or self._run.score_episodes
        return self._run.deliver == "best" and bool(plays_episodes) and not is_unranked

    def _unless_worse_than_clone(self, chosen: Delivery, clone: Delivery) -> Delivery:
        episodes = max(2 * self._run.eval_episodes, _MIN_EPISODES)
        first, later = (self._engine.play(one.policy, episodes, Stream.CHOOSE) for one in (clone, chosen))
        if not clearly_better(first.returns, later.returns, 0):
            return chosen
        means = f"{first.mean_return:.6g} against {later.mean_return:.6g} for the policy from step {chosen.step:,}"
        return replace(clone, reason=f"it is the clone, which scored {means}, on {episodes} episodes")

    def _unless_worse_than_controller(self, chosen: Delivery, controller: Delivery) -> Delivery:
        """`chosen` or else the best evaluated policy, if it beats the controller that it corrects, or else that."""
        trial = improve.ControllerTrial(
            lambda one, count: self._engine.play(one, count, Stream.CHOOSE), controller.policy, self._run
        )
        if not (problem := trial.objection(chosen.policy)):
            return chosen
        reason = f"{name_of_delivered(chosen.which, chosen.step)} {problem}"
        if (best := self.best) and best.step != chosen.step and not trial.objection(best.policy):
            return Delivery(best.policy, best.step, "earlier", reason)
        return replace(controller, reason=reason)

    def _margin(self, rival: Candidate) -> float:
        returns = [*self._table.last_returns()[0], *self._table.columns["eval_return"], rival.mean_return]
        return _MARGIN * min(abs(rival.mean_return), rival.mean_return - float(np.nanmin(returns)))

    def _compare(self, rival: Candidate, policy: Policy | Team, step: int) -> Delivery:
        episodes = self.budget.episodes_in_a_test(max(2 * self._run.eval_episodes, _MIN_EPISODES))
        self.has_overspent = not self.budget.pays_for_a_test
        earlier, last = (self._engine.play(one, episodes, Stream.CHOOSE) for one in (rival.policy, policy))
        # Groups may compete, and then a higher mean can be one side's loss.
        harms_an_agent = isinstance(policy, Team) and any(
            earlier.agent_returns.get(agent, value) < value for agent, value in last.agent_returns.items()
        )
        if harms_an_agent or not clearly_better(earlier.returns, last.returns, self._margin(rival)):
            return Delivery(policy, step, reason=f"the one from step {rival.step:,} was not clearly better")
        means = f"{earlier.mean_return:.6g} against the last policy's {last.mean_return:.6g}"
        return Delivery(rival.policy, rival.step, "earlier", f"it scored {means}, on {episodes} episodes of their own")


def _has_delivered(folder: Path) -> bool:
    """Whether the folder's policy file was chosen at the end of a run, and not saved in an interruption."""
    if not (folder / run_folder.POLICY).exists() or read_origin(folder / run_folder.POLICY).get("provisional"):
        return False
    # upswing 0.1 did not mark the policy of an interrupted run, so only its summary tells.
    summary = run_folder.read_summary(folder) if (folder / run_folder.SUMMARY).exists() else None
    return summary is None or "delivered" in summary or run_folder.has_ended(summary)
