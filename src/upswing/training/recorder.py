"""Keeping a run's folder up to date."""

import dataclasses
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

from upswing.analysis.comparison import Comparison
from upswing.analysis.constraints import ConstraintResult
from upswing.analysis.gap import Gap
from upswing.analysis.run_report import prepare_run_report, write_run_report
from upswing.core.evaluation import Evaluation
from upswing.core.types import Table
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.storage import run_folder
from upswing.storage.config_file import write_config
from upswing.storage.metrics import MetricsTable, MetricsWriter
from upswing.storage.policy_file import write_policy
from upswing.training.delivery import Candidate, PolicySelector
from upswing.training.engine import Engine
from upswing.training.run import Delivery
from upswing.training.state import RunState, Snapshots
from upswing.training.stored_agents import describe_agents
from upswing.training.user_code import UserCode


class Recorder:
    """Writes a run's folder: its settings, metrics, checkpoints, policies, summary and report.

    Making one clears the results of the run that it `continues`, or all of one that it replaces. The caller holds the
    folder's lock.
    """

    def __init__(self, folder: Path, engine: Engine, code: UserCode, table: MetricsTable, continues: bool) -> None:
        self.folder, self.code, self.env_name = folder, code, engine.env.name
        self.config, self.clock = config, clock = engine.config, engine.clock
        self._engine = engine
        self._agents = describe_agents(engine.env, config.algorithm)
        # Old results are removed first, so that a kill cannot leave them beside the new settings.
        if continues:
            run_folder.remove(folder, *run_folder.RESULTS, run_folder.PEAK)
        else:
            run_folder.clear(folder, keep_config=True)
        write_config(folder / run_folder.CONFIG, config.stored())
        run_folder.remove(folder, run_folder.NEXT_CONFIG)
        code.write(folder)
        self.metrics = MetricsWriter(folder, table, config.run.tensorboard)
        self._checkpointed = clock.seconds()["total"]
        self._written: dict[str, Candidate] = {}

    def checkpoint_is_due(self) -> bool:
        return self.clock.seconds()["total"] - self._checkpointed >= self.config.run.checkpoint_every

    def checkpoint(self, state: RunState, selector: PolicySelector) -> None:
        """Write a checkpoint, after the candidates and the metrics, so that it is never ahead of them."""
        self.candidates(selector)
        self.metrics.sync()
        state.save(self.folder / run_folder.CHECKPOINT, self.config.run.seed, self.clock, self._agents)
        self._checkpointed = self.clock.seconds()["total"]

    def save(self, state: RunState, selector: PolicySelector) -> None:
        """Save the state. Before the end, the latest policy stands in for a delivered one only if there is none."""
        self.save_state(state, selector)
        if not selector.delivered:
            self.deliver(Delivery(self._engine.policy(state), state.step), selector, provisional=True)

    def save_state(self, state: RunState, selector: PolicySelector) -> None:
        self.checkpoint(state, selector)
        self.policy(run_folder.LAST, self._engine.policy(state), state.step)
        if state.snapshots:
            self.snapshots(state.snapshots)

    def deliver(self, delivery: Delivery, selector: PolicySelector, **marks: bool) -> None:
        if not selector.best:
            self.policy(run_folder.BEST, delivery.policy, delivery.step)
        self.policy(run_folder.POLICY, delivery.policy, delivery.step, **marks)

    def unfinished(self, state: RunState, selector: PolicySelector, outcome: str, error: str) -> str:
        """Save a run that was interrupted or has failed. Gives what to add to its message about the policy files."""
        self.metrics.rewrite()
        self.save(state, selector)
        held = selector.delivered or Delivery(self._engine.policy(state), state.step)
        if held.step != state.step:
            reason = "it was delivered when the run last came to an end, and no later one has been compared with it"
            held = dataclasses.replace(held, which="earlier", reason=reason)
        self.summary(state, outcome, held, error=error)
        if held.which != "last":
            return (
                f" {run_folder.POLICY} is still the policy that was delivered, from step {held.step:,}, and "
                f"{run_folder.LAST} is the latest."
            )
        if self._engine.evaluates and (rival := selector.challenger()):
            return f" {run_folder.BEST}, from step {rival.step:,}, evaluated better than the latest policy."
        return ""

    def candidates(self, selector: PolicySelector) -> None:
        """Write the candidates for delivery that have changed."""
        for name, (candidate, key) in selector.files().items():
            if self._written.get(name) is not candidate:
                self.policy(name, candidate.policy, candidate.step, **{key: candidate.mean_return})
                self._written[name] = candidate

    def policy(self, name: str, policy: Policy | Team, step: int, **more: float) -> None:
        write_policy(self.folder / name, policy, {"env": self.env_name, "step": step, "eval_return": None, **more})

    def snapshots(self, snapshots: Snapshots) -> None:
        for name, policy, step in zip(run_folder.SNAPSHOTS, snapshots.policies, snapshots.steps, strict=True):
            if step >= 0:
                self.policy(name, policy, int(step))

    def summary(
        self,
        state: RunState,
        outcome: str,
        delivery: Delivery,
        evaluation: Evaluation | None = None,
        gap: Gap | None = None,
        verdicts: Sequence[ConstraintResult] = (),
        **more: str,
    ) -> None:
        summary = {
            "env": self.env_name,
            "outcome": outcome,
            "steps": state.step,
            "simulator_steps": self.clock.simulator_steps,
            "delivered": {"policy": delivery.which, "step": delivery.step, "reason": delivery.reason},
            **(_score(evaluation) if evaluation else {"score": None, "returns": []}),
            **({"constraints": [one.to_json() for one in verdicts]} if verdicts else {}),
            "gap": gap and dataclasses.asdict(gap),
            "warnings": state.warnings,
            **({"imitation": state.imitation} if state.imitation else {}),
            **state.env_attributes.to_json(),
            "constant_inputs": delivery.policy.constant_inputs(),
            "code": self.code.digest,
            "seconds": self.clock.seconds(),
            "versions": {name: importlib.metadata.version(name) for name in ("upswing", "jax", "gymnasium")},
        }
        run_folder.write_summary(self.folder, summary | more)

    def resume_command(self, state: RunState) -> str:
        """The shell command or Python call that continues this run."""
        optional = ("imitate",) if state.env_attributes.training else ("imitate", "callback")
        if unnamed := [name for name in self.config.placeholders() if name not in optional]:
            return f"upswing.resume({str(self.folder)!r}, {', '.join(f'{name}=...' for name in unnamed)})"
        return run_folder.resume_command(self.folder)

    def get_ready(self) -> None:
        if self.config.run.report:
            prepare_run_report()

    def report(self) -> None:
        if self.config.run.report:
            write_run_report(self.folder, self.folder)


def _score(evaluation: Evaluation) -> Table:
    compared = evaluation.to_json() if isinstance(evaluation, Comparison) else {}
    return {
        **{name: compared[name] for name in ("against", "difference", "verdict") if name in compared},
        "score": evaluation.mean_return,
        "returns": evaluation.returns,
        "lengths": evaluation.lengths,
        "terminated": evaluation.terminated,
        "info": evaluation.info,
        "capped": evaluation.capped,
        "capped_at": max(evaluation.lengths) if evaluation.capped else None,
        **({"agent_returns": evaluation.agent_returns} if evaluation.agent_returns else {}),
    }
