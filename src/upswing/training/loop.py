"""The training loop: when to evaluate, save and stop."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from upswing.core import references
from upswing.core.errors import StorageError, UpswingError
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.storage import run_folder
from upswing.storage.checkpoint import Checkpoint, RunState
from upswing.storage.metrics import MetricsTable, read_metrics
from upswing.storage.policy_file import load_policy, read_origin
from upswing.training.engine import Engine
from upswing.training.progress import Show, show_progress
from upswing.training.recorder import Recorder
from upswing.training.run import Run, Update
from upswing.training.signals import Terminated, stop_signals

Callback = Callable[[Update], Any]
_SHOWN_EPISODES = 20
_log = logging.getLogger("upswing")


class Loop:
    """`state` is always the last whole iteration, so it can be saved whatever interrupts the next."""

    def __init__(
        self, engine: Engine, folder: Path | None, checkpoint: Checkpoint | None, resources: contextlib.ExitStack
    ) -> None:
        self.engine, self.config, self.resources = engine, engine.config, resources
        self._began = time.perf_counter()
        self.table = MetricsTable()
        self.recorder: Recorder | None = None
        self.best: tuple[float, Policy | Team, int] | None = None
        self.stopped = False
        # The folder of an existing run is touched only once its checkpoint is known to fit.
        if checkpoint:
            self.state = engine.start(checkpoint)
            self._read_back(checkpoint.path.parent)
        if folder:
            self._record_in(folder)
        if not checkpoint:
            self.state = engine.start(None)
            if self.recorder and self.config.run.warm_start:
                self.recorder.checkpoint(self.state)

    @property
    def title(self) -> str:
        return f"{self.engine.source.name} {references.short_name(self.config.algo)} seed {self.config.run.seed}"

    @property
    def outcome(self) -> str | None:
        """Why the run is over, or None while it goes on."""
        run = self.config.run
        if self.state.reached_target:
            return "target-reached"
        if self.state.step >= run.steps:
            return "finished"
        if run.time_budget and time.perf_counter() - self._began >= run.time_budget and len(self.table):
            return "time-budget"
        return "stopped" if self.stopped else None

    @property
    def recent_return(self) -> float:
        return self.table.recent_return(_SHOWN_EPISODES)[0]

    def run(self, callback: Callback | None, progress: bool | Show) -> Run:
        """Train to the end. `progress` says whether to show it, or is the function that does."""
        with stop_signals() as raise_pending:
            try:
                with show_progress(self.title, self.config.run.steps, progress) as show:
                    while not (outcome := self.outcome):
                        self.accept(*self.engine.advance(self.state), callback)
                        show(self.state.step, self.recent_return)
                        raise_pending()
                return self.finish(outcome)
            except BaseException as error:
                self.rescue(error)
                raise

    def accept(self, state: RunState, row: dict[str, float], callback: Callback | None = None) -> None:
        """Evaluate and record a new state, and make it the current one."""
        run, policy = self.config.run, self.engine.policy(state)
        every = run.eval_every or 1
        if self.engine.evaluates and (state.step // every > self.state.step // every or state.step >= run.steps):
            row["eval_return"] = self.engine.evaluate(policy).mean_return
            self._keep_if_best(row["eval_return"], policy, state.step)
        self.table.append(row)
        for warning in state.warnings[len(self.state.warnings) :]:
            _log.warning(f"{self.title}: {warning}")
        if self.recorder:
            self.recorder.metrics.write_last_row()
            if state.snapshots is not self.state.snapshots:
                self.recorder.snapshots(state.snapshots)
        self.state = state._replace(reached_target=self._reached_target(row))
        if self.recorder and self.recorder.checkpoint_is_due():
            self.recorder.checkpoint(self.state)
        if callback:
            callback(update := Update(state.step, self.table.row(-1), policy))
            self.stopped = update.stopped

    def finish(self, outcome: str) -> Run:
        state, policy = self.state, self.engine.policy(self.state)
        if self.recorder:
            self._save(self.recorder)
        evaluation = self.engine.score(policy)
        if self.recorder:
            self.recorder.summary(state, outcome, evaluation)
            self.recorder.report()
        return Run(
            folder=self.recorder.folder if self.recorder else None,
            steps=state.step,
            outcome=outcome,
            evaluation=evaluation,
            policy=policy,
            best_policy=self.best[1] if self.best else policy,
            metrics=self.table.arrays(),
            settings=self.config.stored(),
            seconds=self.engine.clock.split(),
            _learner=self.engine.sole_learner(state),
        )

    def rescue(self, error: BaseException) -> None:
        """Save the last whole iteration, and say how to go on. A run with no folder gets one if it was interrupted."""
        interrupted = isinstance(error, KeyboardInterrupt | Terminated)
        self.table.drop_after(self.state.step)
        try:
            if self.recorder is None and interrupted and self.state.step:
                self._record_in(run_folder.new_folder(*self.title.split()))
                if self.best:
                    self._write_best(*self.best)
            if self.recorder is None:
                return
            self.recorder.metrics.rewrite()
            self._save(self.recorder)
            self.recorder.summary(self.state, "interrupted" if interrupted else "failed", error=str(error))
            note = f"Saved at step {self.state.step:,}."
        except UpswingError as failure:
            note = f"{'' if isinstance(error, StorageError) else f'{failure} '}Any earlier checkpoint is intact."
        if self.recorder:
            note += f" Continue with: {self.recorder.resume_command()}"
        if interrupted:
            _log.warning(f"Interrupted. {note}")
        else:
            error.add_note(note)

    def _record_in(self, folder: Path) -> None:
        self.recorder = Recorder(folder, self.config, self.engine.source.name, self.table, self.engine.clock)
        self.resources.callback(self.recorder.metrics.close)

    def _read_back(self, folder: Path) -> None:
        if (folder / run_folder.METRICS).exists():
            self.table = read_metrics(folder, self.state.iteration)
            self.table.drop_after(self.state.step)
        best = folder / run_folder.BEST
        if best.exists() and (origin := read_origin(best)).get("eval_return") is not None:
            self.best = origin["eval_return"], load_policy(best, network=self.config.network.network), origin["step"]

    def _save(self, recorder: Recorder) -> None:
        recorder.checkpoint(self.state)
        for name in (run_folder.POLICY, *([] if self.best else [run_folder.BEST])):
            recorder.policy(name, self.engine.policy(self.state), self.state.step)
        if self.state.snapshots:
            recorder.snapshots(self.state.snapshots)

    def _keep_if_best(self, eval_return: float, policy: Policy | Team, step: int) -> None:
        # A tie goes to the later policy, which has had more training.
        if self.best is None or (eval_return, step) >= (self.best[0], self.best[2]):
            self.best = eval_return, policy, step
            self._write_best(*self.best)

    def _write_best(self, eval_return: float, policy: Policy | Team, step: int) -> None:
        if self.recorder:
            self.recorder.policy(run_folder.BEST, policy, step, eval_return)

    def _reached_target(self, row: dict[str, float]) -> bool:
        run = self.config.run
        if run.target_return is None:
            return False
        if self.engine.evaluates:
            return row.get("eval_return", -math.inf) >= run.target_return
        mean, episodes = self.table.recent_return(run.eval_episodes)
        return episodes >= run.eval_episodes and mean >= run.target_return
