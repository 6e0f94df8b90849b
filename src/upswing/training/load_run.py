"""`load_run`: a `Run` from the files in a run's folder."""

import dataclasses
import math
from pathlib import Path

from upswing.analysis.comparison import Comparison
from upswing.analysis.constraints import constraints_in
from upswing.analysis.gap import Gap
from upswing.core import references
from upswing.core.controllers import Controller
from upswing.core.devices import start_backend
from upswing.core.errors import StorageError, UpswingError
from upswing.core.evaluation import Evaluation
from upswing.core.types import PathLike, Table
from upswing.learning.learner import LearnerState
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.settings.fields import Code
from upswing.settings.run import MEMORIES, NetworkSettings
from upswing.storage import run_folder
from upswing.storage.checkpoint import Checkpoint
from upswing.storage.config_file import read_config
from upswing.storage.metrics import MetricsTable, read_metrics, whole_rows
from upswing.storage.policy_file import load_policy, permitted, read_origin
from upswing.training.config import build
from upswing.training.run import Delivery, Run
from upswing.training.stored_agents import describe_from_settings, rebuild_learners


def load_run(
    path: PathLike,
    *,
    controller: object = None,
    network: Code | None = None,
    memory: Code | None = None,
    allow_code: bool = False,
) -> Run:
    """Open the run in the folder `path`, finished or not. Nothing is written, and the env is not needed.

    The keywords are those of `load_policy`, for a run whose policy holds code of your own.
    """
    folder = Path(path).expanduser()
    settings, summary = _read_settings(folder), run_folder.summary_so_far(folder)
    start_backend()
    code: Table = {"controller": controller, "network": network, "memory": memory, "allow_code": allow_code}
    names = [name for name in (run_folder.POLICY, run_folder.LAST, run_folder.BEST) if (folder / name).exists()]
    saved = {name: Delivery(load_policy(folder / name, **code), read_origin(folder / name)["step"]) for name in names}
    last = max(saved.values(), key=lambda one: one.step, default=None)
    header: Table = {}
    learners: dict[str, LearnerState] | str
    try:
        header = (checkpoint := Checkpoint.read(folder / run_folder.CHECKPOINT)).header
        example = last.policy if last else None
        agents = header.get("agents") or describe_from_settings(checkpoint, settings, example, allow_code)
        learners = rebuild_learners(checkpoint, agents, _network_settings(folder, settings, code))
        last = Delivery(_policy_of(learners, agents), header["step"])
    except UpswingError as error:
        # The policies and the results are of use without the critic.
        learners = str(error)
        if last is None and (folder / run_folder.CHECKPOINT).exists():
            raise
    if last is None:
        raise StorageError(f"The run in {folder} has saved no policy yet. upswing.load_curves reads its metrics.")
    steps = max(last.step, header.get("step", 0), summary.get("steps", 0))
    delivery = _delivery(saved.get(run_folder.POLICY), last, summary)
    return Run(
        folder=folder,
        steps=steps,
        simulator_steps=(header | summary).get("simulator_steps"),
        outcome=summary.get("outcome", "unfinished"),
        evaluation=_evaluation(summary),
        delivery=delivery,
        constraints=list(constraints_in(summary)),
        gap=Gap(**summary["gap"]) if summary.get("gap") else None,
        warnings=tuple((header | summary).get("warnings", ())),
        imitation=(header | summary).get("imitation"),
        last_policy=last.policy,
        best_policy=saved.get(run_folder.BEST, delivery).policy,
        metrics=_metrics(folder).arrays(),
        settings=settings,
        seconds=(header | summary).get("seconds", {}),
        _learners=learners,
    )


def _read_settings(folder: Path) -> Table:
    if not (folder / run_folder.CONFIG).is_file():
        run_folder.refuse_collection(folder)
        raise StorageError(f"{folder} is not a run folder: it has no {run_folder.CONFIG}.")
    settings = read_config(folder / run_folder.CONFIG)
    if "controller" in settings:
        raise StorageError(f"{folder} only scored a controller, and has no policy. upswing.load_scores reads it.")
    return settings


def _network_settings(folder: Path, settings: Table, code: Table) -> NetworkSettings:
    """The run's, with its code given or allowed as for `load_policy`."""
    own: Table = {}
    for name in ("network", "memory"):
        if settings[name] not in MEMORIES:
            own[name] = code[name] or permitted(folder, name, settings[name], code["allow_code"])
    network = build(NetworkSettings, settings | own)
    if network.improve is None:
        return network
    given, named = code["controller"], Controller(network.improve, code["allow_code"])
    return dataclasses.replace(network, improve=named if given is None else Controller(references.anchor(given)))


def _policy_of(learners: dict[str, LearnerState], agents: Table) -> Policy | Team:
    policies = {name: learner.agent.policy for name, learner in learners.items()}
    members = tuple((agent, group) for agent, group in agents["members"])
    return Team(policies, members) if len(policies) > 1 else next(iter(policies.values()))


def _delivery(saved: Delivery | None, last: Delivery, summary: Table) -> Delivery:
    """What `load_policy` gives for the folder, or the last policy if there is no such file yet."""
    if saved is None:
        return last
    stated = summary.get("delivered", {"policy": "last" if saved.step == last.step else "earlier", "reason": ""})
    return dataclasses.replace(saved, which=stated["policy"], reason=stated["reason"])


def _evaluation(summary: Table) -> Evaluation | None:
    if not summary.get("returns"):
        return None
    own = _results(summary)
    if not (rival := summary.get("against")):
        return own
    return Comparison.of_players({"the policy": own, rival["name"]: _results(rival)}, summary["env"])


def _results(stored: Table) -> Evaluation:
    """upswing 0.1 kept only the returns."""
    known = {field.name: stored[field.name] for field in dataclasses.fields(Evaluation) if field.name in stored}
    unknown: Table = {"lengths": [], "capped": 0, "terminated": math.nan}
    return Evaluation(**unknown | known)


def _metrics(folder: Path) -> MetricsTable:
    return read_metrics(folder, whole_rows(folder)) if (folder / run_folder.METRICS).exists() else MetricsTable()
