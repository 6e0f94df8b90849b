"""Several seeds of one configuration, each an ordinary run folder."""

import contextlib
import dataclasses
import logging
import os
import re
from pathlib import Path
from typing import Any

import jax

from upswing.core import references
from upswing.core.errors import SettingError
from upswing.core.machine import available_cores
from upswing.core.types import PathLike
from upswing.jobs.local import RunPool
from upswing.jobs.result import SeedResult, Tally
from upswing.jobs.seed_folders import SeedFolders
from upswing.jobs.vmapped import run_vmapped
from upswing.settings.fields import Setting
from upswing.storage import run_folder
from upswing.storage.config_file import read_config
from upswing.training.changes import resumed_config
from upswing.training.config import Config, resolve_config
from upswing.training.engines import open_engine
from upswing.training.footprint import refuse_oversized
from upswing.training.progress import Show, show_progress
from upswing.training.signals import Terminated, stop_signals
from upswing.training.train import given_settings
from upswing.training.user_code import UserCode

_SEEDS = Setting("seeds", int, False, 1, "", {"at_least": 1, "at_most": 10_000})
# One copy was made before the seeds began, so these errors point to something that only one can hold.
_CLASH = re.compile(r"Making .+ failed with|Address already in use")


def train_seeds(
    env: Any = None,
    algo: Any = None,
    steps: int | float | None = None,
    *,
    seeds: int,
    out: PathLike | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
    vmap: bool | None = None,
    **settings: Any,
) -> list[SeedResult]:
    """Train `seeds` seeds, counting up from `seed`, into `out`/seed-0, `out`/seed-1 and so on.

    They run as one process per core, or for a JAX env on an accelerator as one vmapped program; `vmap` overrides
    that choice. A seed that fails has an `error` in its result, and stops no other.
    """
    count, resolved = (
        _SEEDS.parse(seeds),
        resolve_config(given_settings(settings, env=env, algo=algo, steps=steps), config),
    )
    with stop_signals(), contextlib.ExitStack() as resources:
        UserCode.pin(resolved, resources)
        name, vmap = _check(resolved, count, vmap, resuming=False)
        parent = Path(out).expanduser() if out else run_folder.new_folder(name, references.short_name(resolved.algo))
        folders = SeedFolders(parent, range(resolved.run.seed, resolved.run.seed + count), resources)
        folders.prepare(resolved, overwrite)
        return _run(folders, resolved, resolved.unnamed(), vmap, progress, has_changes=False)


def resume_seeds(
    path: PathLike,
    steps: int | float | None = None,
    *,
    accept_code_change: bool = False,
    progress: bool = True,
    vmap: bool | None = None,
    **settings: Any,
) -> list[SeedResult]:
    """Continue every seed in a folder that `train_seeds` wrote. The keywords are those of `resume`."""
    parent, changes = Path(path).expanduser(), given_settings(settings, steps=steps)
    paths = run_folder.seed_folders(parent)
    if not paths:
        raise SettingError(f"{parent} holds no seed-N run folders.")
    config = resumed_config(run_folder.config_to_run(paths[0]), changes)
    with stop_signals(), contextlib.ExitStack() as resources:
        code = UserCode.pin(config, resources)
        for folder in () if accept_code_change else paths:
            if not (folder / run_folder.NEXT_CONFIG).exists():
                code.refuse_edits(folder)
        vmap = _check(config, len(paths), vmap, resuming=True)[1]
        folders = SeedFolders(parent, [SeedResult(folder).seed for folder in paths], resources)
        changes = given_settings(changes, accept_code_change=accept_code_change or None)
        # The folder may also hold seeds of another env, from before an overwrite.
        stored = [read_config(run_folder.config_to_run(folder)) | changes for folder in paths]
        sent = {k: v for k, v in config.unnamed().items() if all(one.get(k) == stored[0].get(k) for one in stored)}
        return _run(folders, config, changes | sent, vmap, progress, has_changes=bool(changes))


def _check(config: Config, count: int, vmap: bool | None, resuming: bool) -> tuple[str, bool]:
    """Find mistakes once, not once per seed. Gives the env's name, and whether to vmap."""
    in_process = dataclasses.replace(config, env_settings=dataclasses.replace(config.env_settings, workers=0))
    with contextlib.ExitStack() as resources:
        engine = open_engine(in_process, config.run.eval_env, resources, resuming)
    source = engine.source
    if source.kind != "compiled" and source.maker is None:
        raise SettingError(f"Each seed needs its own envs, but {source.name} is already made. Pass a class or factory.")
    if vmap and source.kind != "compiled":
        raise SettingError(f"Only a JAX env can be vmapped, and {source.name} is not one.")
    if vmap is None:
        vmap = source.kind == "compiled" and jax.default_backend() != "cpu"
    if not vmap and os.name != "posix":
        raise SettingError("Seeds run in worker processes, which need Linux or macOS.")
    refuse_oversized(engine.config, source, copies=count if vmap else min(count, available_cores()))
    return source.name, vmap


def _run(
    folders: SeedFolders, config: Config, changes: dict[str, Any], vmap: bool, progress: bool, has_changes: bool
) -> list[SeedResult]:
    paths = list(folders.seeds)
    title = f"{references.short_name(config.env)} {references.short_name(config.algo)} {len(paths)} seeds"
    try:
        with show_progress(title, config.run.steps * len(paths), progress) as show:

            def note(step: int, recent_return: float) -> None:
                folders.remove_replaced_run()
                show(step, recent_return)

            results = (run_vmapped if vmap else _run_in_processes)(paths, changes, note)
    except (KeyboardInterrupt, Terminated):
        # A seed that has not started knows nothing of the changes.
        again = has_changes or folders.is_untouched
        advice = "the same command" if again else run_folder.resume_command(folders.parent)
        logging.getLogger("upswing").warning(f"Continue all seeds with: {advice}")
        raise
    return sorted(results, key=lambda result: result.seed)


def _run_in_processes(folders: list[Path], changes: dict[str, Any], show: Show) -> list[SeedResult]:
    with contextlib.closing(RunPool(available_cores(), Tally(show).update)) as pool:
        for folder in folders:
            pool.submit(folder, changes)
        results = [pool.collect() for _ in folders]
        clashed = [x for x in results if _CLASH.search(x.error or "")] if min(pool.slots, len(folders)) > 1 else []
        for result in clashed:
            logging.getLogger("upswing").warning(
                f"Seed {result.seed}: {result.error} Seeds run side by side, so this one is tried again alone. To give "
                "each copy of the env its own port or file, add an argument named copy_index to its constructor."
            )
            pool.submit(result.folder, changes)
            results[results.index(result)] = pool.collect()
    for result in results:
        if result.error:
            run_folder.record_failure(result.folder, result.error)
    return results
