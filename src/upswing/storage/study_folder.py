"""A study's folder: study.json says which run folders belong to it, and what each was made from."""

import dataclasses
import itertools
import json
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from upswing.core.errors import StorageError, UpswingError
from upswing.settings.analysis import AnalysisSettings
from upswing.settings.run import PATH_SETTINGS
from upswing.storage import run_folder
from upswing.storage.config_file import read_toml
from upswing.storage.files import check_version, write_atomically
from upswing.storage.run_folder import INDEX, TUNING

SUMMARY_TABLE = "summary.csv"
FIGURES = "figures"
FORMAT_VERSION = 1


@dataclass
class Group:
    """One variant on one env."""

    env: str
    variant: str
    folder: str
    identity: dict[str, Any]
    """All that decides its results but the seed."""
    seeds: list[int] = field(default_factory=list)
    """Empty once the study no longer asks for this group. Its runs stay, in case it does again."""

    def run(self, root: Path, seed: int) -> Path:
        return root / self.folder / f"seed-{seed}"

    def altered(self, root: Path, seed: int) -> list[str]:
        """The settings that a run was given later, as by resuming it on its own."""
        file = self.run(root, seed) / run_folder.CONFIG
        try:
            stored = json.loads(json.dumps(read_toml(file) if file.exists() else {}, default=str))
        except UpswingError:
            return [file.name]
        # An identity names files by content, and an env that comes vectorised sets the rollout's shape.
        compared = stored.keys() - {*PATH_SETTINGS, "frame_stack", "num_envs", "rollout_steps"}
        stored = in_present_terms(stored, self.identity)
        return sorted(name for name in compared & self.identity.keys() if stored[name] != self.identity[name])


@dataclass
class Index:
    title: str
    analysis: AnalysisSettings
    groups: list[Group]

    def write(self, root: Path) -> None:
        write_json(root / INDEX, dataclasses.asdict(self))

    @classmethod
    def read(cls, root: Path) -> "Index":
        stored = read_json(root / INDEX)
        groups = [Group(**group) for group in stored["groups"]]
        if not all(re.fullmatch(r"[\w-][\w.-]*/[\w-][\w.-]*", group.folder) for group in groups):
            raise StorageError(f"{root / INDEX} names a folder outside the study. Put it back as upswing wrote it.")
        return cls(stored["title"], AnalysisSettings(**stored["analysis"]), groups)


def in_present_terms(stored: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
    """Settings from upswing 0.1, with `present`'s value wherever that asks for the same run in other words."""
    if "deliver" in stored:
        return stored
    # 0.1 always delivered the last policy, had to state a cap, and ignored initial_std in a warm start.
    synonyms = {"deliver": "last"}
    if stored.get("eval_max_steps") == 10_000:
        synonyms["eval_max_steps"] = "none"
    if stored.get("warm_start", "none") != "none":
        synonyms["initial_std"] = "none"
    return stored | {name: value for name, value in synonyms.items() if present.get(name) == value}


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1).encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StorageError(f"Cannot read {path}: {error}. Put it back as upswing wrote it.") from error
    check_version(path, stored.pop("format_version", None), FORMAT_VERSION)
    return stored


def refuse_foreign(root: Path, own: str, outputs: tuple[str, ...]) -> None:
    """Unless `root` has the file `own`, what we would write there is somebody else's."""
    if root.exists() and not root.is_dir():
        raise StorageError(f"{root} is a file. Choose a folder.")
    for name in () if (root / own).exists() else (INDEX, TUNING, run_folder.METRICS, *outputs):
        if (root / name).exists():
            raise StorageError(f"{root} already holds other results ({name}). Choose another folder.")


def slug(name: str) -> str:
    """A file name that is safe on any system, and never a path."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.]+", "-", plain)[:80].strip(".-") or "unnamed"


def unused(name: str, taken: set[str]) -> str:
    """`name` or name-2 and so on, which is then taken. Case does not count, as on some disks."""
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    chosen = next(candidate for candidate in candidates if candidate.lower() not in taken)
    taken.add(chosen.lower())
    return chosen
