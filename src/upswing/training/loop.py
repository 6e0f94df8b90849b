"""The training loop: when to evaluate, save and stop."""

import contextlib
import functools
import logging
import sys
import time
from pathlib import Path

from upswing.analysis.remarks import on_constant_inputs
from upswing.analysis.returns import believable_size
from upswing.core import references
from upswing.core.errors import StorageError, UpswingError
from upswing.core.streams import SafeStream
from upswing.core.types import Table
from upswing.envs.attributes import EnvAttributes
from upswing.storage import run_folder
from upswing.storage.checkpoint import Checkpoint
from upswing.storage.files import destination
from upswing.storage.metrics import MetricsTable, read_metrics
from upswing.training import scoring
from upswing.training.callback import Changes, RunCallback, attribute_columns, set_on_envs
from upswing.training.clone_report import describe
from upswing.training.compile_ahead import compile_ahead, compile_start
from upswing.training.delivery import PolicySelector
from upswing.training.engine import Engine
from upswing.training.iteration import Row
from upswing.training.lookahead import Lookahead
from upswing.training.progress import Show, show_progress
from upswing.training.recorder import Recorder
from upswing.training.run import Delivery, Run
from upswing.training.signals import Terminated, stop_signals, uninterrupted
from upswing.training.spot_checks import describe_limits
from upswing.training.state import RunState
from upswing.training.user_code import UserCode

_SHOWN_EPISODES = 20
_NEW_STAGE = "The env was changed after the last update, so the run is scored on values it never trained on."
_log = logging.getLogger("upswing")


class Loop:
    """Runs iterations until the run is over, and evaluates, records and saves it along the way.

    `state` is always the last whole iteration, so it can be saved whatever interrupts the next. A folder that holds a
    run, which this one continues or replaces, is left as it is until there is an update or a score to put in it.
    `spent` is the part of the time budget that is already used, and `labels` are for the callback.
    """

    def __init__(
        self,
        engine: Engine,
        code: UserCode,
        folder: Path | None,
        checkpoint: Checkpoint | None,
        resources: contextlib.ExitStack,
        spent: float = 0.0,
        labels: Table | None = None,
    ) -> None:
        self.engine, self.config, self.code, self.folder = engine, engine.config, code, folder
        self.recorder: Recorder | None = None
        self.stopped = False
        self._continues = checkpoint is not None
        self._began = time.perf_counter() - spent
        self._is_saved = False
        self._env_just_changed = False
        self.table = MetricsTable()
        if folder and not checkpoint and run_folder.own_files(folder) in ([], [folder / run_folder.CONFIG]):
            self._record_in(folder)
        self.callback = None if self.config.run.callback is None else RunCallback(engine, labels or {})
        if self.callback:
            resources.callback(self.callback.end)
        if checkpoint:
            set_on_envs(engine, EnvAttributes.from_json(checkpoint.header))
        compile_start(engine, saves=folder is not None)
        self.state = engine.start(checkpoint)
        if (names := self.state.env_attributes.training) and not (self.callback or self.outcome):
            self.warn(f"From step {self.state.step:,} no callback is given, so the env keeps its {', '.join(names)}.")
        if checkpoint and (checkpoint.path.parent / run_folder.METRICS).exists():
            self.table = read_metrics(checkpoint.path.parent, self.state.iteration)
            self.table.drop_after(self.state.step)
        self.selector = PolicySelector(engine, self.table, engine.evaluator.longest_episode)
        if checkpoint:
            self.selector.restore(checkpoint.path.parent, engine.policy(self.state))
        elif imitation := self.state.imitation:
            self.selector.keep_clone(engine.policy(self.state), imitation["clone_return"])
            for line in (describe(imitation), *self.state.warnings):
                _log.warning(f"{self.title}: {line}")
        if self.recorder and not checkpoint and (self.config.run.warm_start or self.state.imitation):
            self.recorder.checkpoint(self.state, self.selector)

    @property
    def title(self) -> str:
        return f"{self.engine.env.name} {references.short_name(self.config.algo)} seed {self.config.run.seed}"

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

    def note_changes(self, changes: list[str]) -> None:
        """Record, as a warning, that the run was resumed with another env or other settings."""
        note = f"At step {self.state.step:,} the run was resumed with changes: {'; '.join(changes)}."
        self.state = self.state._replace(warnings=(*self.state.warnings, note))
        self.state = self.state.with_shortlist_outdated()
        self.selector.forget_training_returns()

    def warn(self, warning: str) -> None:
        self.state = self.state._replace(warnings=(*self.state.warnings, warning))
        _log.warning(f"{self.title}: {warning}")

    def run(self, progress: bool | Show) -> Run:
        """Train to the end. `progress` says whether to show it, or is the function that does."""
        with stop_signals() as raise_pending:
            try:
                raise_pending()
                details = functools.partial(describe_limits, self.config.constraints, self.table)
                with show_progress(self.title, self.config.run.steps, progress, details) as show:
                    if not self.outcome:
                        compile_ahead(self.engine, self.state, self.recorder)
                    lookahead = Lookahead(self.engine, self.selector, raise_pending)
                    while not (outcome := self.outcome):
                        self.accept(*lookahead.advance(self.state))
                        show(self.state.step, self.recent_return)
                        raise_pending()
                if progress is True and self.config.constraints and self.config.run.score_episodes:
                    print("Testing the constraints on fresh episodes.", file=SafeStream(sys.stderr), flush=True)
                return self.finish(outcome)
            except BaseException as error:
                self.rescue(error)
                raise

    def accept(self, state: RunState, row: Row) -> None:
        """Evaluate and record a new state, and make it the current one."""
        policy, earlier = self.engine.policy(state), self.state
        if self.engine.evaluates and self.selector.budget.is_due(earlier.step, state.step):
            row |= self.selector.evaluate(policy, state.step)
        for warning in state.warnings[len(earlier.warnings) :]:
            _log.warning(f"{self.title}: {warning}")
        row |= attribute_columns(state.env_attributes)
        if self.callback:
            self._call_back(self.callback, Changes(self.engine, state, row))
        else:
            self._record(state, row)

    def _call_back(self, callback: RunCallback, changes: Changes) -> None:
        """An update is recorded with what its callback did, so no checkpoint can fall between the two."""
        before = changes.state.env_attributes.to_json()
        with uninterrupted():
            if self._take_over() and self.recorder:
                self.recorder.checkpoint(self.state, self.selector)
            try:
                self.stopped = callback(changes, self.table, self.folder)
            finally:
                self._record(changes.state, changes.row, changes.state.env_attributes.to_json() != before)

    def _record(self, state: RunState, row: Row, env_changed: bool = False) -> None:
        earlier, self._env_just_changed = self.state, env_changed
        with uninterrupted():
            takes_over = self._take_over()
            self.table.append(row)
            self.selector.note_training(self.engine.policy(earlier), earlier.step)
            if env_changed:
                state = state.with_shortlist_outdated()
                self.selector.forget_returns(self.folder)
            if self.recorder:
                self.recorder.metrics.write_last_row()
                if "eval_return" in row:
                    self.recorder.candidates(self.selector)
                if state.snapshots and state.snapshots is not earlier.snapshots:
                    self.recorder.snapshots(state.snapshots)
            state = state._replace(reached_target=self._reached_target(state, row))
            self.state = state._replace(learners=self.engine.commit(state.learners, earlier.learners))
            if self.recorder and (takes_over or self.recorder.checkpoint_is_due()):
                self.recorder.checkpoint(self.state, self.selector)

    def finish(self, outcome: str) -> Run:
        """Choose the policy to deliver, score it, and write the run's last files."""
        state, last = self.state, Delivery(self.engine.policy(self.state), self.state.step)
        # Save first, since the episodes below can take long, or crash the process.
        if self.recorder:
            self.recorder.save(state, self.selector)
        delivery, evaluation, gap, verdicts = self.selector.choose(last.policy, last.step, state), None, None, []
        if self.config.run.score_episodes:
            evaluation = scoring.score(self.engine, delivery.policy, self.recorder.folder if self.recorder else None)
            verdicts = scoring.verdicts(self.engine, self.table, state, delivery)
            gap = scoring.gap_to_training(self.engine, self.table, self.selector, delivery, evaluation)
        with uninterrupted():
            takes_over = self._take_over()
            if self.recorder:
                if takes_over or delivery.policy is not last.policy:
                    self.recorder.save_state(state, self.selector)
                self.recorder.deliver(delivery, self.selector)
                self.selector.delivered = delivery
                self.recorder.summary(state, outcome, delivery, evaluation, gap, verdicts)
                self._is_saved = True
        new_stage = self._env_just_changed and evaluation and state.env_attributes.evaluation and _NEW_STAGE
        remarks = (
            on_constant_inputs(delivery.policy.constant_inputs()),
            gap and gap.message,
            new_stage,
        )
        for remark in filter(None, remarks):
            _log.warning(f"{self.title}: {remark}")
        if delivery.which != "last":
            _log.warning(f"{self.title}: The run delivers {delivery}.")
        if self.recorder:
            self.recorder.report()
        run = Run(
            folder=self.folder,
            steps=state.step,
            simulator_steps=self.engine.clock.simulator_steps,
            outcome=outcome,
            evaluation=evaluation,
            delivery=delivery,
            constraints=verdicts,
            gap=gap,
            warnings=state.warnings,
            imitation=state.imitation,
            last_policy=last.policy,
            best_policy=(self.selector.best or delivery).policy,
            metrics=self.table.arrays(),
            settings=self.config.stored(),
            seconds=self.engine.clock.seconds(),
            _learners=state.learners,
        )
        if self.callback:
            self.callback.end(run)
        return run

    def rescue(self, error: BaseException) -> None:
        """Save the last whole iteration, and say how to go on. A run with no folder gets one if it was interrupted."""
        interrupted = isinstance(error, KeyboardInterrupt | Terminated)
        self.table.drop_after(self.state.step)
        try:
            with uninterrupted():
                if self.folder is None and interrupted and self.state.step:
                    self._record_in(run_folder.new_folder(destination(run_folder.RUNS), *self.title.split()))
                if self.folder is None:
                    return
                note = self._save_unfinished("interrupted" if interrupted else "failed", str(error))
        except UpswingError as failure:
            note = f"{'' if isinstance(error, StorageError) else f'{failure} '}Any earlier checkpoint is intact."
        if self.recorder:
            note += f" Continue with: {self.recorder.resume_command(self.state)}"
        if interrupted:
            _log.warning(f"Interrupted. {note}")
        else:
            error.add_note(note)

    def _save_unfinished(self, outcome: str, error: str) -> str:
        if self.recorder is None:
            return f"The run in {self.folder} is as it was."
        note = f"Saved at step {self.state.step:,}."
        return note if self._is_saved else note + self.recorder.unfinished(self.state, self.selector, outcome, error)

    def _take_over(self) -> bool:
        """Start writing to a folder that has been left as it was. False if there is no such folder."""
        if self.recorder or self.folder is None:
            return False
        self._record_in(self.folder)
        return True

    def _record_in(self, folder: Path) -> None:
        self.recorder = Recorder(folder, self.engine, self.code, self.table, self._continues)
        self.folder = folder

    def _reached_target(self, state: RunState, row: Row) -> bool:
        run = self.config.run
        if run.target_return is None or (state.steering and state.steering.excess > 0):
            return False
        if self.engine.evaluates:
            latest = self.selector.latest
            return "eval_return" in row and latest is not None and latest.mean_return >= run.target_return
        mean, episodes = self.table.recent_return(run.eval_episodes)
        # One absurd reward must not end the run.
        returns = self.table.last_returns(run.eval_episodes + 3)[0]
        is_spike = len(returns) > 2 and returns.max() > 5 * believable_size(returns) > 0
        return episodes >= run.eval_episodes and mean >= run.target_return and not is_spike
