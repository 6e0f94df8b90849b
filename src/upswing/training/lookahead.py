"""Training on while workers play an evaluation. It changes no result, only when the work is done."""

import collections
from collections.abc import Callable

from upswing.training.delivery import PolicySelector
from upswing.training.engine import Engine
from upswing.training.iteration import Row, advance
from upswing.training.state import RunState

# Each iteration that waits holds its networks and its optimiser's state, and is lost if the run is interrupted.
_MOST_AHEAD = 32


class Lookahead:
    """Gives a run's iterations in order. Those after one that is being evaluated are run early, and wait here."""

    def __init__(self, engine: Engine, selector: PolicySelector, raise_pending: Callable[[], None]) -> None:
        """`raise_pending` raises any stop signal that the env has swallowed."""
        self._engine, self._selector, self._raise_pending, config = engine, selector, raise_pending, engine.config
        self._waiting = collections.deque[tuple[RunState, Row]]()
        self._error: Exception | None = None
        """What went wrong in the iteration after those that wait."""
        may_end_or_change = config.run.callback is not None or config.run.target_return is not None
        # Constraints need the evaluator at every iteration, and a replay buffer is written only when one is accepted.
        needs_each = config.run.time_budget or config.constraints or config.algorithm.reuse.stored
        self._is_allowed = engine.evaluates and not (may_end_or_change or needs_each)

    def advance(self, state: RunState) -> tuple[RunState, Row]:
        """The iteration after `state`, which is the last that was accepted. Any evaluation of it may have begun."""
        if not self._waiting:
            if self._error:
                raise self._error
            self._waiting.append(advance(self._engine, state))
        following = self._waiting[0][0]
        if self._has_more() and self._selector.budget.is_due(state.step, following.step):
            is_busy = self._selector.begin_evaluating(self._engine.policy(following), following.step)
            while is_busy and is_busy() and self._has_more():
                try:
                    self._waiting.append(advance(self._engine, self._waiting[-1][0]))
                except Exception as error:
                    self._error = error
                self._raise_pending()
        return self._waiting.popleft()

    def _has_more(self) -> bool:
        """Whether another iteration may be run early."""
        has_steps_left = self._waiting[-1][0].step < self._engine.config.run.steps
        return self._is_allowed and has_steps_left and len(self._waiting) < _MOST_AHEAD and not self._error
