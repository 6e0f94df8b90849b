"""Seeds as one vmapped program. Each keeps its own loop for evaluating, saving and stopping."""

import contextlib
from pathlib import Path
from typing import Any

from upswing.core.errors import UpswingError
from upswing.jobs.result import SeedResult, Tally
from upswing.training.lockstep import Lockstep
from upswing.training.loop import Loop
from upswing.training.progress import Show
from upswing.training.train import reopen_run


def run_vmapped(folders: list[Path], changes: dict[str, Any], show: Show) -> list[SeedResult]:
    results: list[SeedResult] = []
    with contextlib.ExitStack() as resources:
        running: dict[Path, Loop] = {}
        for folder in folders:
            try:
                running[folder] = reopen_run(folder, changes, resources)
            except UpswingError as error:
                results.append(SeedResult.failed(folder, error))
        try:
            if running:
                _run_in_step(running, results, Tally(show))
        except BaseException as error:
            for loop in running.values():
                loop.rescue(error)
            raise
    return results


def _run_in_step(running: dict[Path, Loop], results: list[SeedResult], tally: Tally) -> None:
    """Move each seed from `running` to `results` as it ends."""
    lockstep, accepts = Lockstep(list(running.values())), [lambda: None] * len(running)
    while True:
        for (folder, loop), accept in zip(list(running.items()), accepts, strict=True):
            try:
                accept()
                if outcome := loop.outcome:
                    results.append(SeedResult(folder, loop.finish(outcome).score))
                    del running[folder]
            except UpswingError as error:
                loop.rescue(error)
                results.append(SeedResult.failed(folder, error))
                del running[folder]
            tally.note(folder, loop.state.step, loop.recent_return)
        if not running:
            return
        tally.show()
        accepts = lockstep.advance(list(running.values()))
