"""A run's folder: its file names, and the lock that keeps it to one writer."""

import contextlib
import itertools
import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import filelock

from upswing.core.errors import StorageError
from upswing.core.types import Table
from upswing.storage.files import check_version, write_atomically, writing

RUNS = "runs"
"""Holds the runs that are given no folder."""
CONFIG = "config.toml"
METRICS = "metrics.csv"
POLICY = "policy.safetensors"
LAST = "last.safetensors"
BEST = "best.safetensors"
PEAK = "training-peak.safetensors"
CLONE = "clone.safetensors"
CHECKPOINT = "checkpoint.safetensors"
CODE = "code.json"
NEXT_CONFIG = "next-config.toml"
"""The settings of a seed that is to replace the run in its folder, until it has made an update."""
SUMMARY = "summary.json"
CURVE = "curve.png"
REPORT = "report.html"
COMPARISON = "comparison.html"
ANIMATION = "policy.gif"
EVENTS = "events.out.tfevents.upswing"
"""Each `train` or `resume` adds its start time to this name."""
SNAPSHOTS = tuple(f"snapshot-{tenth}.safetensors" for tenth in range(10))
POLICIES = (POLICY, LAST, BEST, PEAK, CLONE, *SNAPSHOTS)
RESULTS = (SUMMARY, CURVE, REPORT, COMPARISON)
# A policy with no checkpoint is refused on resuming, so clearing takes the policy first.
FILES = (*RESULTS, *POLICIES, CHECKPOINT, ANIMATION, EVENTS, CODE, METRICS, NEXT_CONFIG, CONFIG)

INDEX, TUNING = "study.json", "tuning.json"
"""These mark a folder as a study's or a search's."""

SUMMARY_VERSION = 1


def new_folder(parent: Path, *name_parts: object) -> Path:
    """Create a folder under `parent` that nothing else has used."""
    name = re.sub(r"[^\w.-]+", "-", "-".join(map(str, name_parts))).strip(".-")[:100]
    with writing(parent):
        parent.mkdir(exist_ok=True)
        folder, numbers = parent / name, itertools.count(2)
        while True:
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return folder
            folder = parent / f"{name}-{next(numbers)}"


def seed_folders(parent: Path) -> list[Path]:
    """The seed-N run folders inside `parent`."""
    folders = [config.parent for config in sorted(parent.glob(f"seed-*/{CONFIG}"))]
    return [folder for folder in folders if re.fullmatch(r"seed-\d+", folder.name)]


def refuse_collection(folder: Path) -> None:
    """Raise an error if `folder` holds several seeds, a study or a search, where one run is wanted."""
    if seeds := seed_folders(folder):
        raise StorageError(f"{folder} holds several seeds, and is not one run. Name one, such as {seeds[0]}.")
    _refuse_study(folder, "Name a seed-N folder inside it or, to continue it, run that command again.")


def refuse_as_output(folder: Path, single: bool) -> None:
    """Raise an error if a new run, or new seeds unless `single`, cannot go in `folder`.

    The message does not suggest a folder inside this one, which would put a trained run at risk.
    """
    if single and seed_folders(folder):
        raise StorageError(f"{folder} holds several seeds, and one run cannot replace them. Choose another folder.")
    _refuse_study(folder, "Choose another folder.")


def _refuse_study(folder: Path, advice: str) -> None:
    for mark, command in ((INDEX, "study"), (TUNING, "tune")):
        if (folder / mark).exists():
            raise StorageError(f"{folder} belongs to `upswing {command}`, and is not one run. {advice}")


def resume_command(folder: Path) -> str:
    """The shell command that continues the run in `folder`."""
    return f"upswing resume {shlex.quote(str(folder))}"


def holds_run(folder: Path) -> bool:
    """Whether upswing wrote a run here. A config.toml alone may be the user's, even if it is a copy of a run's."""
    if not (folder / CONFIG).is_file():
        return False
    with writing(folder):
        is_ours = b"format_version" in (folder / CONFIG).read_bytes()
    begun = any((folder / name).exists() for name in (METRICS, CODE, CHECKPOINT))
    return is_ours and (begun or bool(re.fullmatch(r"seed-\d+", folder.name)))


def refuse_existing(folder: Path, overwrite: bool = False) -> None:
    """Raise an error if a new run would replace the user's files or, without `overwrite`, another run."""
    if folder.exists() and not folder.is_dir():
        raise StorageError(f"{folder} is a file. Choose a folder for the run.")
    found = own_files(folder)
    if found and not holds_run(folder):
        raise StorageError(
            f"{found[-1]} is not part of a run, and a run in {folder} would replace it. "
            "Choose another folder, or move that file."
        )
    if found and not overwrite:
        raise StorageError(
            f"{folder} already holds a run's files ({found[-1].name}). Choose another folder, continue the run with "
            f"`{resume_command(folder)}`, or replace it with --overwrite (overwrite=True in Python)."
        )


def own_files(folder: Path) -> list[Path]:
    """The files of the run that is in `folder`, in the order in which they can safely be removed."""
    paths = (event_files(folder) if name == EVENTS else [folder / name] for name in FILES)
    return [path for path in itertools.chain.from_iterable(paths) if path.exists()]


def event_files(folder: Path) -> list[Path]:
    """The run's TensorBoard files, oldest first."""
    return sorted(folder.glob(f"{EVENTS}*"))


def config_to_run(folder: Path) -> Path:
    """The settings file to train from: that of a waiting replacement, if there is one."""
    return folder / (NEXT_CONFIG if (folder / NEXT_CONFIG).exists() else CONFIG)


def clear(folder: Path, keep_config: bool = False) -> None:
    """Remove a run's own files, and nothing else."""
    kept = (NEXT_CONFIG, CONFIG) if keep_config else ()
    remove(folder, *(path.name for path in own_files(folder) if path.name not in kept))


def remove(folder: Path, *names: str) -> None:
    """Delete those of the named files that exist."""
    with writing(folder):
        for name in names:
            (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder against other writers. The system releases the lock when the process ends, however it ends."""
    lock = filelock.FileLock(folder / ".lock")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise StorageError(f"Another process is writing the run in {folder}. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()


def write_summary(folder: Path, summary: Table) -> None:
    write_atomically(folder / SUMMARY, json.dumps({"format_version": SUMMARY_VERSION, **summary}, indent=2).encode())


def read_summary(folder: Path) -> Table:
    path = folder / SUMMARY
    try:
        summary = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StorageError(f"Cannot read {path}: {error}. `{resume_command(folder)}` rewrites it.") from error
    check_version(path, summary.get("format_version"), SUMMARY_VERSION)
    return summary


def summary_so_far(folder: Path) -> Table:
    """The run's summary, which is empty if it has written none."""
    return read_summary(folder) if (folder / SUMMARY).exists() else {}


def has_ended(summary: Table) -> bool:
    """Whether a run came to its end, as opposed to failing or being interrupted."""
    return summary.get("outcome") in ("finished", "target-reached", "time-budget", "stopped")


def record_failure(folder: Path, error: str) -> None:
    """Mark a run as failed when it could not do so itself, because it never started or its process died."""
    with contextlib.suppress(StorageError), locked(folder):
        earlier = summary_so_far(folder)
        # If the run here was about to be replaced, the failure is not its own.
        if not has_ended(earlier) and not (folder / NEXT_CONFIG).exists():
            write_summary(folder, earlier | {"outcome": "failed", "error": error})
