"""Finding the runs under some folders, and sorting them into envs and variants."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from upswing.analysis.records import Record, read_record
from upswing.core import references
from upswing.core.errors import StorageError
from upswing.settings.analysis import AnalysisSettings
from upswing.settings.run import without_incidentals
from upswing.storage import run_folder
from upswing.storage.config_file import read_config
from upswing.storage.run_folder import INDEX, TUNING
from upswing.storage.study_folder import StudyEntry, StudyIndex

_log = logging.getLogger("upswing")


class Arm(NamedTuple):
    """One variant's runs on one env."""

    env: str
    variant: str
    settings: dict[str, Any]
    records: list[Record]


def gather(folders: Sequence[Path]) -> tuple[str, list[Arm], AnalysisSettings]:
    """A title, the arms, and the studies' own analysis settings. Where they give an env two values, the first wins."""
    within = {folder: list(_search(folder.resolve())) for folder in folders}
    found = list(dict.fromkeys(place for places in within.values() for place in places))
    studies = {place: StudyIndex.read(place) for place in found if (place / INDEX).exists()}
    if not found:
        raise StorageError(f"There is no run or study in {', '.join(map(str, folders))}.")
    for folder in folders:
        if not within[folder]:
            _log.warning(f"There is no run or study in {folder}: left out.")
    folders = [folder for folder in folders if within[folder]]
    if len(found) == 1 and studies:
        ((root, index),) = studies.items()
        return index.title, [_arm(root, group) for group in index.entries if group.seeds], index.analysis
    arms, thresholds, random_returns = [], dict[str, float](), dict[str, float]()
    for root, index in studies.items():
        # One study may call an env Tank, and another tank.py:Tank.
        names, prefix = _short_names({group.env for group in index.entries}), _distinct_name(root, found)
        for arm in (_arm(root, group) for group in index.entries if group.seeds):
            arms.append(arm._replace(env=names[arm.env], variant=f"{prefix}: {arm.variant}"))
        thresholds = {names[env]: value for env, value in index.analysis.thresholds.items()} | thresholds
        random_returns = {names[env]: value for env, value in index.analysis.random_returns.items()} | random_returns
    arms += _loose_arms([place for place in found if place not in studies])
    by_training = {index.analysis.score for index in studies.values()} == {"training"}
    common = AnalysisSettings(None, "training" if by_training else "final", "wall", thresholds, random_returns)
    return ", ".join(folder.resolve().name for folder in folders[:4]) + "…" * (len(folders) > 4), arms, common


def is_run(folder: Path) -> bool:
    started = (folder / run_folder.METRICS).exists() or folder.name.startswith("seed-")
    return started and (folder / run_folder.CONFIG).exists()


def differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    """The settings that have more than one value among those who have them."""
    names = dict.fromkeys(name for one in settings for name in one)
    return [name for name in names if len({str(one[name]) for one in settings if name in one}) > 1]


def _search(folder: Path) -> Iterator[Path]:
    if not folder.is_dir():
        raise StorageError(f"There is no folder {folder}.")
    if (folder / INDEX).exists() or is_run(folder):
        yield folder
        return
    for child in sorted(folder.iterdir()):
        # A search's own runs were selected on their scores, so only its re-scoring is a fair comparison.
        is_trials = child.name == "trials" and (folder / TUNING).exists()
        if child.is_dir() and not (child.is_symlink() or child.name.startswith(".") or is_trials):
            yield from _search(child)


def _distinct_name(root: Path, others: list[Path]) -> str:
    return root.name if sum(other.name == root.name for other in others) == 1 else str(root)


def _arm(root: Path, group: StudyEntry) -> Arm:
    def record(seed: int) -> Record:
        if altered := group.altered(root, seed):
            error = f"It was altered after the study made it ({', '.join(altered)}). Move it away to have it run again."
            return Record(group.run(root, seed), seed, "failed", error)
        return read_record(group.run(root, seed), seed)

    return Arm(group.env, group.variant, group.identity, list(map(record, group.seeds)))


def _short_names(names: set[str]) -> dict[str, str]:
    """Each name's short form, unless another has the same."""
    short = {name: references.short_name(name) for name in names}
    return {name: one if list(short.values()).count(one) == 1 else name for name, one in short.items()}


def _loose_arms(runs: list[Path]) -> list[Arm]:
    """Runs that differ only in the seed, and not in code or settings, form a variant named after what sets it apart."""
    groups: dict[str, tuple[dict[str, Any], dict[int, Record]]] = {}
    configs = {folder: read_config(folder / run_folder.CONFIG) for folder in runs}
    records = [read_record(folder, stored.get("seed", 0)) for folder, stored in configs.items()]
    latest_code: dict[str, str | None] = {}
    # Of two runs that repeat each other, a finished one is kept.
    for record in sorted(records, key=lambda record: record.state != "finished"):
        settings = without_incidentals(configs[record.folder])
        key = json.dumps(settings, sort_keys=True, default=str)
        # A run that is under way has not yet said which code it has, and has no score to mix with the others.
        code = latest_code[key] = record.code or (None if record.state == "finished" else latest_code.get(key))
        seeds = groups.setdefault(f"{key}{code}", (settings | ({"code": code[:8]} if code else {}), {}))[1]
        if (kept := seeds.setdefault(record.seed, record)) is not record:
            _log.warning(f"{record.folder} repeats the seed and settings of {kept.folder}: left out.")
    envs, algos = (_short_names({settings[name] for settings, _ in groups.values()}) for name in ("env", "algo"))
    arms = []
    for settings, seeds in groups.values():
        rivals = [s for s, _ in groups.values() if (s["env"], s["algo"]) == (settings["env"], settings["algo"])]
        apart = [name for name, value in settings.items() if any(str(s.get(name)) != str(value) for s in rivals)]
        words = [algos[settings["algo"]], *(f"{name}={settings[name]}" for name in apart)]
        arms.append(Arm(envs[settings["env"]], " ".join(words), settings, [seeds[seed] for seed in sorted(seeds)]))
    return arms
