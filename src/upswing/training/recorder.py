"""Keeping a run's folder up to date."""

import importlib.metadata
from pathlib import Path
from typing import Any

from upswing.collect.scoring import Evaluation
from upswing.core.clock import Clock
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.storage import run_folder
from upswing.storage.checkpoint import RunState, write_checkpoint
from upswing.storage.config_file import write_config
from upswing.storage.metrics import MetricsTable, MetricsWriter
from upswing.storage.policy_file import write_policy
from upswing.training.config import Config
from upswing.training.self_play import Snapshots


class Recorder:
    """The caller holds the folder's lock."""

    def __init__(self, folder: Path, config: Config, env_name: str, table: MetricsTable, clock: Clock) -> None:
        self.folder, self.config, self.env_name, self.clock = folder, config, env_name, clock
        write_config(folder / run_folder.CONFIG, config.stored())
        self.metrics = MetricsWriter(folder, table, config.run.tensorboard)
        self._checkpointed = clock.split()["total"]

    def checkpoint_is_due(self) -> bool:
        return self.clock.split()["total"] - self._checkpointed >= self.config.run.checkpoint_every

    def checkpoint(self, state: RunState) -> None:
        self.metrics.sync()
        write_checkpoint(self.folder / run_folder.CHECKPOINT, state, self.config.run.seed, self.clock)
        self._checkpointed = self.clock.split()["total"]

    def policy(self, name: str, policy: Policy | Team, step: int, eval_return: float | None = None) -> None:
        write_policy(self.folder / name, policy, {"env": self.env_name, "step": step, "eval_return": eval_return})

    def snapshots(self, snapshots: Snapshots) -> None:
        for name, policy, step in zip(run_folder.SNAPSHOTS, snapshots.policies, snapshots.steps, strict=True):
            if step >= 0:
                self.policy(name, policy, int(step))

    def summary(self, state: RunState, outcome: str, evaluation: Evaluation | None = None, **more: Any) -> None:
        summary = {
            "env": self.env_name,
            "outcome": outcome,
            "steps": state.step,
            "score": evaluation.mean_return if evaluation else None,
            "returns": evaluation.returns if evaluation else [],
            **({"agent_returns": evaluation.agent_returns} if evaluation and evaluation.agent_returns else {}),
            "seconds": self.clock.split(),
            "versions": {name: importlib.metadata.version(name) for name in ("upswing", "jax", "gymnasium")},
        }
        run_folder.write_summary(self.folder, summary | more)

    def resume_command(self) -> str:
        if unnamed := self.config.unnamed():
            return f"upswing.resume({str(self.folder)!r}, {', '.join(f'{name}=...' for name in unnamed)})"
        return run_folder.resume_command(self.folder)

    def report(self) -> None:
        if self.config.run.report:
            # Matplotlib takes a while to import, and no run should wait for it before its policy is saved.
            from upswing.analysis.run_report import write_run_report

            write_run_report(self.folder, self.folder)
