"""Several seeds of one configuration, each an ordinary run folder."""

import contextlib
import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

import jax

from upswing.core import references
from upswing.core.errors import SettingError
from upswing.core.machine import available_cores
from upswing.settings.fields import Setting
from upswing.storage import run_folder
from upswing.storage.config_file import write_config
from upswing.training.config import Config, resolve_config
from upswing.training.engines import open_engine
from upswing.training.memory import refuse_oversized
from upswing.training.progress import Show, show_progress
from upswing.training.run_pool import RunPool
from upswing.training.seed_result import SeedResult, Tally
from upswing.training.seed_vmap import run_vmapped
from upswing.training.signals import Terminated, stop_signals
from upswing.training.train import PathLike, given

_SEEDS = Setting("seeds", int, False, 1, "", {"at_least": 1, "at_most": 10_000})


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
    count, resolved = _SEEDS.parse(seeds), resolve_config(given(settings, env=env, algo=algo, steps=steps), config)
    name, vmap = _check(resolved, count, vmap)
    parent = Path(out).expanduser() if out else run_folder.new_folder(name, references.short_name(resolved.algo))
    folders = {parent / f"seed-{seed}": seed for seed in range(resolved.run.seed, resolved.run.seed + count)}
    for folder in () if overwrite else (parent, *folders):
        run_folder.refuse_existing(folder)
    if overwrite and (kept := [folder.name for folder in run_folder.seed_folders(parent) if folder not in folders]):
        logging.getLogger("upswing").warning(f"{parent} also holds {', '.join(kept)}, which stay as they are.")
    # With its config on the disk a seed can be resumed even if it never started, so starting one is resuming it.
    for folder, seed in folders.items():
        with run_folder.locked(folder):
            run_folder.clear(folder)
            write_config(folder / run_folder.CONFIG, resolved.stored() | {"seed": seed})
    return _run(parent, list(folders), resolved, resolved.unnamed(), vmap, progress)


def resume_seeds(
    path: PathLike,
    steps: int | float | None = None,
    *,
    progress: bool = True,
    vmap: bool | None = None,
    **settings: Any,
) -> list[SeedResult]:
    """Continue every seed in a folder that `train_seeds` wrote."""
    parent, changes = Path(path).expanduser(), given(settings, steps=steps)
    folders = run_folder.seed_folders(parent)
    if not folders:
        raise SettingError(f"{parent} holds no seed-N run folders.")
    config = resolve_config(changes, folders[0] / run_folder.CONFIG)
    return _run(parent, folders, config, changes, _check(config, len(folders), vmap)[1], progress)


def _check(config: Config, count: int, vmap: bool | None) -> tuple[str, bool]:
    """Find mistakes once, not once per seed. Gives the env's name, and whether to vmap."""
    in_process = dataclasses.replace(config, env_settings=dataclasses.replace(config.env_settings, workers=0))
    with contextlib.ExitStack() as resources:
        engine = open_engine(in_process, None, resources, resuming=False)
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
    parent: Path, folders: list[Path], config: Config, changes: dict[str, Any], vmap: bool, progress: bool
) -> list[SeedResult]:
    title = f"{references.short_name(config.env)} {references.short_name(config.algo)} {len(folders)} seeds"
    try:
        with stop_signals(), show_progress(title, config.run.steps * len(folders), progress) as show:
            results = (run_vmapped if vmap else _run_in_processes)(folders, changes, show)
    except (KeyboardInterrupt, Terminated):
        logging.getLogger("upswing").warning(f"Continue all seeds with: {run_folder.resume_command(parent)}")
        raise
    return sorted(results, key=lambda result: result.seed)


def _run_in_processes(folders: list[Path], changes: dict[str, Any], show: Show) -> list[SeedResult]:
    with contextlib.closing(RunPool(available_cores(), Tally(show).update)) as pool:
        for folder in folders:
            pool.submit(folder, changes)
        results = [pool.collect() for _ in folders]
    for result in results:
        if result.error:
            run_folder.record_failure(result.folder, result.error)
    return results
