"""Policy-gradient reinforcement learning on JAX. Names load on first use, so importing this is quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from upswing.analysis.report import Report, report
    from upswing.collect.scoring import Evaluation
    from upswing.core.errors import UpswingError
    from upswing.inference.evaluate import check, evaluate
    from upswing.inference.export.onnx import export_onnx
    from upswing.inference.play import play
    from upswing.jobs.result import SeedResult
    from upswing.jobs.seeds import resume_seeds, train_seeds
    from upswing.networks.policy import Policy
    from upswing.networks.team import Team
    from upswing.storage.policy_file import load_policy, save_policy
    from upswing.studies.study import study
    from upswing.studies.tune import Tuning, tune
    from upswing.training.run import Run, Update
    from upswing.training.train import resume, train

__all__ = [
    "Evaluation",
    "Policy",
    "Report",
    "Run",
    "SeedResult",
    "Team",
    "Tuning",
    "Update",
    "UpswingError",
    "check",
    "evaluate",
    "export_onnx",
    "load_policy",
    "play",
    "report",
    "resume",
    "resume_seeds",
    "save_policy",
    "study",
    "train",
    "train_seeds",
    "tune",
]

_MODULES = {
    "Evaluation": "collect.scoring",
    "Policy": "networks.policy",
    "Report": "analysis.report",
    "Run": "training.run",
    "SeedResult": "jobs.result",
    "Team": "networks.team",
    "Tuning": "studies.tune",
    "Update": "training.run",
    "UpswingError": "core.errors",
    "check": "inference.evaluate",
    "evaluate": "inference.evaluate",
    "export_onnx": "inference.export.onnx",
    "load_policy": "storage.policy_file",
    "play": "inference.play",
    "report": "analysis.report",
    "resume": "training.train",
    "resume_seeds": "jobs.seeds",
    "save_policy": "storage.policy_file",
    "study": "studies.study",
    "train": "training.train",
    "train_seeds": "jobs.seeds",
    "tune": "studies.tune",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("upswing")
    if name not in _MODULES:
        raise AttributeError(f"module 'upswing' has no attribute '{name}'")
    return getattr(importlib.import_module(f"upswing.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
