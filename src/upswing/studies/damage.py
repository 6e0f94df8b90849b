"""Setting aside what would keep a run of a study or a search from being continued or reported."""

import logging
from pathlib import Path

from upswing.analysis.records import read_record
from upswing.core.errors import UpswingError
from upswing.storage import run_folder
from upswing.storage.checkpoint import Checkpoint
from upswing.storage.config_file import read_toml
from upswing.storage.files import writing
from upswing.storage.metrics import read_metrics
from upswing.storage.policy_file import read_origin
from upswing.storage.run_folder import CHECKPOINT, CODE, CONFIG, LAST, METRICS, POLICY, SUMMARY
from upswing.storage.study_folder import read_json, unused

_WRITTEN_ON_RESUMING = {SUMMARY, POLICY, LAST, CODE}


def set_damage_aside(folder: Path) -> None:
    """Move a run's damaged files to a subfolder, so that resuming the run makes it whole. Nothing is deleted."""
    if not run_folder.own_files(folder):
        return
    with run_folder.locked(folder):
        if not (damaged := _damaged_files(folder)):
            return
        resumes = damaged <= _WRITTEN_ON_RESUMING and (folder / CHECKPOINT).exists()
        aside = folder / unused("damaged", {path.name.lower() for path in folder.iterdir()})
        with writing(aside):
            aside.mkdir()
            for file in run_folder.own_files(folder):
                if not resumes or file.name in (*damaged, SUMMARY):
                    file.rename(aside / file.name)
    logging.getLogger("upswing").warning(
        f"{folder} has a damaged or missing {' and '.join(sorted(damaged))}, so the run "
        f"{'goes on from its checkpoint' if resumes else 'starts again'}. What it replaces is kept in {aside}."
    )


def is_readable(file: Path) -> bool:
    """Whether one of a run's files can be read. Only the kinds that resuming parses are checked."""
    try:
        if file.name == CONFIG:
            # A config that was cut short can still be valid TOML.
            return bool(read_toml(file)) and file.read_bytes().endswith(b"\n")
        if file.name == SUMMARY:
            run_folder.read_summary(file.parent)
        elif file.suffix == ".json":
            read_json(file)
        elif file.suffix == ".safetensors":
            (Checkpoint.read if file.name == CHECKPOINT else read_origin)(file)
    except UpswingError:
        return False
    return True


def _damaged_files(folder: Path) -> set[str]:
    """The names of the files that are unreadable, or missing and needed.

    A run that has ended needs neither its checkpoint nor its policy, which a user may delete to make room.
    """
    files = {folder / CONFIG, *run_folder.own_files(folder)}
    damaged = {file.name for file in files if not is_readable(file)}
    whole = {file.name for file in files} - damaged
    if CONFIG not in whole:
        return damaged
    if SUMMARY in whole and run_folder.has_ended(summary := run_folder.read_summary(folder)):
        return damaged if _metrics_end_at(folder, summary["steps"]) else damaged | {METRICS}
    if CHECKPOINT in whole:
        return damaged if _metrics_reach_the_checkpoint(folder) else damaged | {METRICS}
    return damaged | {CHECKPOINT} if POLICY in whole else damaged


def _metrics_end_at(folder: Path, step: int) -> bool:
    record = read_record(folder, 0)
    if record.state != "finished" or record.is_controller:
        return record.is_controller
    last_row = (folder / METRICS).read_bytes().splitlines(keepends=True)[-1]
    return last_row.startswith(f"{step},".encode()) and last_row.endswith(b"\n")


def _metrics_reach_the_checkpoint(folder: Path) -> bool:
    header = Checkpoint.read(folder / CHECKPOINT).header
    try:
        return header["step"] in (0, *read_metrics(folder, header["iteration"]).columns["step"])
    except UpswingError:
        return False
