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
from upswing.storage.study_folder import INDEX, TUNING, Index


class Arm(NamedTuple):
    """One variant's runs on one env."""

    env: str
    variant: str
    settings: dict[str, Any]
    records: list[Record]


def gather(folders: Sequence[Path]) -> tuple[str, list[Arm], AnalysisSettings]:
    """A title, the arms, and the studies' own analysis settings. Where they give an env two values, the first wins."""
    found = list(dict.fromkeys(place for folder in folders for place in _search(folder.resolve())))
    studies = {place: Index.read(place) for place in found if (place / INDEX).exists()}
    if not found:
        raise StorageError(f"There is no run or study in {', '.join(map(str, folders))}.")
    arms = []
    for root, index in studies.items():
        prefix = "" if len(found) == 1 else f"{_distinct_name(root, found)}: "
        for group in index.groups:
            if records := [read_record(group.run(root, seed), seed) for seed in group.seeds]:
                arms.append(Arm(group.env, prefix + group.variant, group.identity, records))
    arms += _loose_arms([place for place in found if place not in studies])
    if len(found) == 1 and studies:
        return studies[found[0]].title, arms, studies[found[0]].analysis
    own = [index.analysis for index in studies.values()]
    common = AnalysisSettings(
        score="training" if {settings.score for settings in own} == {"training"} else "final",
        thresholds={env: value for settings in own[::-1] for env, value in settings.thresholds.items()},
        random_returns={env: value for settings in own[::-1] for env, value in settings.random_returns.items()},
    )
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


def _loose_arms(runs: list[Path]) -> list[Arm]:
    """Runs whose settings differ only in the seed form a variant, which is named after what sets it apart."""
    groups: dict[str, tuple[dict[str, Any], dict[int, Path]]] = {}
    for folder in runs:
        stored = read_config(folder / run_folder.CONFIG)
        settings, seed = without_incidentals(stored), stored.get("seed", 0)
        seeds = groups.setdefault(json.dumps(settings, sort_keys=True, default=str), (settings, {}))[1]
        if seeds.setdefault(seed, folder) != folder:
            logging.getLogger("upswing").warning(f"{folder} repeats the seed and settings of {seeds[seed]}: left out.")
    arms, envs = [], {settings["env"] for settings, _ in groups.values()}
    for settings, seeds in groups.values():
        rivals = [s for s, _ in groups.values() if (s["env"], s["algo"]) == (settings["env"], settings["algo"])]
        words = [references.short_name(settings["algo"]), *(f"{n}={settings.get(n)}" for n in differing(rivals))]
        env = references.short_name(settings["env"])
        env = env if sum(references.short_name(other) == env for other in envs) == 1 else settings["env"]
        arms.append(Arm(env, " ".join(words), settings, [read_record(seeds[seed], seed) for seed in sorted(seeds)]))
    return arms
