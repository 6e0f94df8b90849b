"""A search's trials, and Optuna's advice on them. The trials are the whole state, so a search resumes from its file."""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState, create_trial

from upswing.studies.search_space import Dimension

_RANDOM_TRIALS, _UNPRUNED_TRIALS = 10, 5


@dataclass
class Trial:
    parameters: dict[str, Any]
    scores: list[float] = field(default_factory=list)
    """One for each seed so far."""
    state: str = "running"
    """running, complete, pruned or failed."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)


@dataclass
class Search:
    space: dict[str, Dimension]
    seed: int
    seeds_per_trial: int
    trials: list[Trial]

    def propose(self, defaults: dict[str, Any]) -> Trial:
        """The first trial has the default values, as far as the space holds them."""
        seed = int(np.random.SeedSequence([self.seed, len(self.trials)]).generate_state(1)[0])
        with self._history(optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)) as history:
            if not self.trials:
                known = {name: axis.parameter(defaults[name]) for name, axis in self.space.items()}
                history.enqueue_trial({name: value for name, value in known.items() if value is not None})
            self.trials.append(Trial(history.ask(self._distributions).params))
        return self.trials[-1]

    def record(self, trial: Trial, score: float | None) -> None:
        """A trial is pruned between seeds. Part of a run says too little, since its learning rate has yet to fall."""
        if score is None:
            trial.state = "failed"
            return
        trial.scores.append(score)
        if len(trial.scores) == self.seeds_per_trial:
            trial.state = "complete"
            return
        with self._history(None) as history:
            # The pruner goes by a trial's best value so far, so a lucky first seed would shield it.
            latest = self._frozen(trial)
            latest.intermediate_values = {len(trial.scores) - 1: trial.mean}
            if optuna.pruners.MedianPruner(_UNPRUNED_TRIALS).prune(history, latest):
                trial.state = "pruned"

    def settings(self, trial: Trial) -> dict[str, Any]:
        return {name: axis.value(trial.parameters[name]) for name, axis in self.space.items()}

    def winner(self) -> Trial | None:
        return max((t for t in self.trials if t.state == "complete"), key=lambda t: t.mean, default=None)

    @property
    def _distributions(self) -> dict[str, Any]:
        return {name: axis.distribution for name, axis in self.space.items()}

    @contextlib.contextmanager
    def _history(self, sampler: Any) -> Iterator[optuna.Study]:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            history = optuna.create_study(direction="maximize", sampler=sampler)
            history.add_trials(map(self._frozen, self.trials))
            yield history
        finally:
            optuna.logging.set_verbosity(verbosity)

    def _frozen(self, trial: Trial) -> FrozenTrial:
        """The sampler ignores a failed trial, but steers away from one that was pruned with no score."""
        state = {"running": TrialState.RUNNING, "complete": TrialState.COMPLETE}.get(trial.state, TrialState.PRUNED)
        scores = [] if trial.state == "failed" else trial.scores
        return create_trial(
            state=state,
            value=trial.mean if trial.state == "complete" else None,
            params=trial.parameters,
            distributions=self._distributions,
            intermediate_values={seen: statistics.fmean(scores[: seen + 1]) for seen in range(len(scores))},
        )
