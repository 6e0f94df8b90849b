"""A hyperparameter search with Optuna. The trials are its whole state, so it resumes from the stored list of them."""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState, create_trial

from upswing.core.types import Table
from upswing.studies.search_space import Dimension

_RANDOM_TRIALS, _UNPRUNED_TRIALS = 10, 5


@dataclass
class Trial:
    """One point of the search space, as Optuna's parameters, and its scores."""

    parameters: dict[str, float]
    scores: list[float] = field(default_factory=list)
    """One for each seed so far."""
    state: str = "running"
    """running, complete, pruned or failed."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)


@dataclass
class Search:
    """Proposes trials with the TPE sampler, and prunes them with the median rule."""

    space: dict[str, Dimension]
    seed: int
    seeds_per_trial: int
    trials: list[Trial]

    def propose(self, defaults: Table) -> Trial:
        """Add a new trial. The first has the default values, as far as the space holds them."""
        seed = int(np.random.SeedSequence([self.seed, len(self.trials)]).generate_state(1)[0])
        with self._optuna_study(optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)) as study:
            if not self.trials:
                known = {name: dimension.parameter(defaults[name]) for name, dimension in self.space.items()}
                study.enqueue_trial({name: value for name, value in known.items() if value is not None})
            self.trials.append(Trial(study.ask(self._distributions).params))
        return self.trials[-1]

    def record(self, trial: Trial, score: float | None) -> None:
        """Add a seed's score, or None for a failure, and decide whether the trial goes on.

        Trials are pruned only between seeds. Part of a run says too little, since its learning rate has yet to fall.
        """
        if score is None:
            trial.state = "failed"
            return
        trial.scores.append(score)
        if len(trial.scores) == self.seeds_per_trial:
            trial.state = "complete"
            return
        with self._optuna_study(None) as study:
            # The pruner goes by a trial's best value so far, so a lucky first seed would shield it.
            latest = self._optuna_trial(trial)
            latest.intermediate_values = {len(trial.scores) - 1: trial.mean}
            if optuna.pruners.MedianPruner(_UNPRUNED_TRIALS).prune(study, latest):
                trial.state = "pruned"

    def settings(self, trial: Trial) -> Table:
        return {name: dimension.value(trial.parameters[name]) for name, dimension in self.space.items()}

    def winner(self) -> Trial | None:
        return max((t for t in self.trials if t.state == "complete"), key=lambda t: t.mean, default=None)

    @property
    def _distributions(self) -> dict[str, optuna.distributions.BaseDistribution]:
        return {name: dimension.distribution for name, dimension in self.space.items()}

    @contextlib.contextmanager
    def _optuna_study(self, sampler: optuna.samplers.BaseSampler | None) -> Iterator[optuna.Study]:
        """A silent Optuna study that holds the trials so far."""
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            study = optuna.create_study(direction="maximize", sampler=sampler)
            study.add_trials(map(self._optuna_trial, self.trials))
            yield study
        finally:
            optuna.logging.set_verbosity(verbosity)

    def _optuna_trial(self, trial: Trial) -> FrozenTrial:
        """Optuna's form of a trial. A failed one counts as pruned, so that the sampler avoids it."""
        state = {"running": TrialState.RUNNING, "complete": TrialState.COMPLETE}.get(trial.state, TrialState.PRUNED)
        scores = [] if trial.state == "failed" else trial.scores
        return create_trial(
            state=state,
            value=trial.mean if trial.state == "complete" else None,
            params=trial.parameters,
            distributions=self._distributions,
            intermediate_values={seen: statistics.fmean(scores[: seen + 1]) for seen in range(len(scores))},
        )
