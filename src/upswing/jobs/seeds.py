"""`train_seeds` and `resume_seeds`: several seeds of one config, each in an ordinary run folder."""

import contextlib
import copy
import dataclasses
import hashlib
import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from upswing.core import references
from upswing.core.devices import find_gpu
from upswing.core.errors import SettingError, StorageError, UpswingError
from upswing.core.machine import available_cores
from upswing.core.types import EnvLike, PathLike, Table
from upswing.jobs.job import Job, JobFiles, SeedResult, data_files, modules_of_objects
from upswing.jobs.runner import Scheduler, connect, open_executor, open_runner
from upswing.settings.fields import Setting
from upswing.settings.run import PATH_SETTINGS
from upswing.storage import run_folder
from upswing.storage.config_file import read_config, write_config
from upswing.storage.files import destination, write_atomically
from upswing.storage.metrics import whole_rows
from upswing.training.callback import Callback
from upswing.training.changes import for_this_machine, resumed_config
from upswing.training.config import Config, resolve_config
from upswing.training.engine import open_engine
from upswing.training.footprint import refuse_oversized, suits_a_gpu
from upswing.training.signals import stop_signals
from upswing.training.train import given_settings, refuse_occupied
from upswing.training.user_code import UserCode

SEED_COUNT = Setting("seeds", int, False, 5, "", {"at_least": 1, "at_most": 10_000})
_VMAP = Setting("vmap", bool, True, None, "", {})
# The env was made once before the seeds began, so these errors point to something that only one copy can hold.
# They are known by their text, which is all that comes back from an env worker.
_CLASH = re.compile(r"Making .+ failed with|Address already in use")


def train_seeds(
    env: EnvLike = None,
    algo: str | type | None = None,
    steps: int | float | None = None,
    *,
    seeds: int,
    out: PathLike | None = None,
    config: PathLike | None = None,
    callback: Callback | None = None,
    overwrite: bool = False,
    progress: bool = True,
    vmap: bool | None = None,
    scheduler: Scheduler = None,
    files: Sequence[PathLike] = (),
    **settings: Any,
) -> list[SeedResult]:
    """Train `seeds` seeds, counting up from `seed`, into `out`/seed-0, `out`/seed-1 and so on.

    They run as one process per core, or for a JAX env on a GPU as one vmapped program; `vmap` overrides
    that choice. With `scheduler`, a Dask client or a scheduler's address, they run on that cluster, which is sent your
    code and the data `files` that it reads. A seed that fails has an `error` in its result, and stops no other.
    Each seed calls its own copy of `callback`, in the process that trains it.
    """
    count, data = SEED_COUNT.parse(seeds), data_files(files, Path())
    given, runs = destination(out) if out else None, destination(run_folder.RUNS)
    resolved = resolve_config(given_settings(settings, env=env, algo=algo, steps=steps, callback=callback), config)
    with stop_signals(), contextlib.ExitStack() as resources:
        UserCode.pin(resolved, resources)
        name, vmap, device = _check(resolved, count, vmap, scheduler, resuming=False)
        client = resources.enter_context(connect(scheduler))
        parent = given or run_folder.new_folder(runs, name, references.short_name(resolved.algo))
        folders = SeedFolders(parent, range(resolved.run.seed, resolved.run.seed + count), resources)
        folders.prepare(resolved, overwrite)
        objects = resolved.unnamed() | device
        jobs = [_job(folder, objects, data, client) for folder in folders.seeds]
        return _run(jobs, folders, resolved, vmap, client, progress, changed=False)


def resume_seeds(
    path: PathLike,
    steps: int | float | None = None,
    *,
    callback: Callback | None = None,
    accept_code_change: bool = False,
    progress: bool = True,
    vmap: bool | None = None,
    scheduler: Scheduler = None,
    files: Sequence[PathLike] = (),
    **settings: Any,
) -> list[SeedResult]:
    """Continue every seed in a folder that `train_seeds` wrote. The keywords are those of it and of `resume`."""
    parent, data = destination(path), data_files(files, Path())
    changes = given_settings(settings, steps=steps, callback=callback)
    paths = run_folder.seed_folders(parent)
    if not paths:
        raise SettingError(f"{parent} holds no seed-N run folders.")
    if scheduler is None:
        changes = for_this_machine(run_folder.config_to_run(paths[0]), changes)
    config = resumed_config(run_folder.config_to_run(paths[0]), changes)
    # A cluster's worker needs the paths as they are stored, which is absolute.
    typed = [name for name in PATH_SETTINGS if isinstance(changes.get(name), str | os.PathLike)]
    changes |= {name: value for name, value in config.stored().items() if name in typed}
    with stop_signals(), contextlib.ExitStack() as resources:
        code = UserCode.pin(config, resources)
        for folder in () if accept_code_change else paths:
            if not (folder / run_folder.NEXT_CONFIG).exists():
                code.refuse_edits(folder)
        _, vmap, device = _check(config, len(paths), vmap, scheduler, resuming=True)
        client = resources.enter_context(connect(scheduler))
        folders = SeedFolders(parent, [SeedResult(folder).seed for folder in paths], resources)
        changes = given_settings(changes, accept_code_change=accept_code_change or None)
        # The folder may also hold seeds of another env, from before an overwrite.
        stored = [read_config(run_folder.config_to_run(folder)) | changes for folder in paths]
        objects = {k: v for k, v in config.unnamed().items() if all(one.get(k) == stored[0].get(k) for one in stored)}
        jobs = [_job(folder, changes | objects | device, data, client) for folder in folders.seeds]
        return _run(jobs, folders, config, vmap, client, progress, changed=bool(changes))


class SeedFolders:
    """The seed-N folders under `parent`. Each gets its config first, so even a seed that never started can resume.

    Where a run is to be replaced, the new config waits beside the old one until the new run has made an update.
    """

    def __init__(self, parent: Path, seeds: Iterable[int], resources: contextlib.ExitStack) -> None:
        self.parent, self._resources = parent, resources
        self.seeds = {parent / f"seed-{seed}": seed for seed in seeds}
        self._replaced: list[Path] = []

    @property
    def is_untouched(self) -> bool:
        """Whether these seeds were to replace runs, and none of them has made an update."""
        return bool(self._replaced) and not any(map(_has_updated, self.seeds))

    def prepare(self, config: Config, overwrite: bool) -> None:
        """Write each seed's config. Nothing is touched unless every folder may be used."""
        if self.parent.is_file():
            raise StorageError(f"{self.parent} is a file. Choose a folder for the seeds.")
        run_folder.refuse_as_output(self.parent, single=False)
        single = [self.parent] if run_folder.holds_run(self.parent) else []
        for folder in (*single, *self.seeds):
            refuse_occupied(folder, config, overwrite)
        replaced = [folder for folder in self.seeds if run_folder.holds_run(folder)]
        for folder in single:
            self._resources.enter_context(run_folder.locked(folder))
        # A busy folder is found before any other is touched.
        for folder in replaced:
            with run_folder.locked(folder):
                pass
        if overwrite and (kept := [x.name for x in run_folder.seed_folders(self.parent) if x not in self.seeds]):
            logging.getLogger("upswing").warning(f"{self.parent} also holds {', '.join(kept)}, which stay as they are.")
        self._replaced, stored = single + replaced, config.stored()
        self._resources.callback(self._clean_up)
        if start := config.run.warm_start:
            stored["warm_start"] = str(self._safe_warm_start(Path(start)))
        for folder, seed in self.seeds.items():
            name = run_folder.NEXT_CONFIG if folder in replaced else run_folder.CONFIG
            with run_folder.locked(folder):
                write_config(folder / name, stored | {"seed": seed})

    def remove_replaced_run(self) -> None:
        """Remove a single run that the parent folder held, as soon as any seed has made an update."""
        if self.parent in self._replaced and not self.is_untouched:
            run_folder.clear(self.parent)
            self._replaced.remove(self.parent)

    def _clean_up(self) -> None:
        """Tidy up at the end. If no seed made an update, the old runs stay, and nothing waits to replace them."""
        self.remove_replaced_run()
        for folder in self.seeds if self.is_untouched else ():
            if folder in self._replaced:
                run_folder.remove(folder, run_folder.NEXT_CONFIG)
            else:
                run_folder.clear(folder)

    def _safe_warm_start(self, start: Path) -> Path:
        """The warm start, or a copy of it if a seed is to replace it, so that every seed starts from the same one."""
        if not any(folder.resolve() in (start, start.parent) for folder in self._replaced):
            return start
        files = [start / run_folder.POLICY, start / run_folder.CHECKPOINT] if start.is_dir() else [start]
        contents = {file.name: file.read_bytes() for file in files if file.exists()}
        kept = self.parent.resolve() / f"warm-start-{hashlib.sha256(b''.join(contents.values())).hexdigest()[:8]}"
        for name, content in contents.items():
            write_atomically(kept / name, content)
        return kept if start.is_dir() else kept / start.name


def _has_updated(folder: Path) -> bool:
    is_waiting = (folder / run_folder.NEXT_CONFIG).exists()
    return not is_waiting and (folder / run_folder.METRICS).exists() and whole_rows(folder) > 0


def _check(
    config: Config, count: int, vmap: bool | None, scheduler: Scheduler, resuming: bool
) -> tuple[str, bool, Table]:
    """Find mistakes once, and not once per seed. Gives the env's name, whether to vmap, and any workers' `device`."""
    vmap, is_local = _VMAP.parse(vmap), scheduler is None
    if vmap and not is_local:
        raise SettingError("Give vmap or scheduler, not both: vmapped seeds are one program on this machine.")
    in_process = dataclasses.replace(config, env_settings=dataclasses.replace(config.env_settings, workers=0))
    gpu, on_cpu = find_gpu(config.run.device) if is_local else None, dataclasses.replace(config.run, device="cpu")
    with contextlib.ExitStack() as resources:
        engine = open_engine(dataclasses.replace(in_process, run=on_cpu), resources, resuming)
    source = engine.env
    if not source.is_compiled and source.maker is None:
        raise SettingError(f"Each seed needs its own envs, but {source.name} is already made. Pass a class or factory.")
    if vmap and config.network.improve is not None:
        raise SettingError("With improve, a controller in plain Python acts at every step, so seeds cannot be vmapped.")
    if vmap and not source.is_compiled:
        raise SettingError(f"Only a JAX env can be vmapped, and {source.name} is not one.")
    if vmap is None:
        vmap = source.is_compiled and gpu is not None
    if is_local and not vmap and os.name != "posix":
        raise SettingError("Seeds run in worker processes, which need Linux or macOS.")
    if not vmap:
        modules_of_objects(config)
    if is_local:
        refuse_oversized(engine.config, source, copies=count if vmap else min(count, available_cores()))
    return source.name, vmap, {"device": "gpu"} if gpu and not vmap and suits_a_gpu(engine.config, source) else {}


def _job(folder: Path, changes: Table, data: tuple[Path, ...], client: Scheduler) -> Job:
    """One seed's job. Only a cluster needs a list of its files, as local processes inherit the pinned code."""
    if client is not None:
        file = run_folder.config_to_run(folder)
        settings = {name: value for name, value in changes.items() if name != "accept_code_change"}
        if file.name == run_folder.CONFIG and (folder / run_folder.CHECKPOINT).exists():
            # A run that has started needs its warm start no longer, and it may be gone.
            settings["warm_start"] = settings["imitate"] = None
        # After an error this seed will fail on its worker, and the others can run.
        with contextlib.suppress(UpswingError):
            return Job(folder, changes, files=JobFiles.of(resumed_config(file, settings), data))
    return Job(folder, changes)


def _run(
    jobs: list[Job], folders: SeedFolders, config: Config, vmap: bool, client: Scheduler, progress: bool, changed: bool
) -> list[SeedResult]:
    """Do the seeds' jobs. `changed` says that they have changes which their folders do not hold yet."""

    def advice() -> str:
        # A seed that has not started knows nothing of the changes, and no seed's folder names the cluster.
        again = changed or folders.is_untouched
        command = run_folder.resume_command(folders.parent) + ("" if client is None else " --scheduler ADDRESS")
        return f"Continue all seeds with: {'the same command' if again else command}"

    title = f"{references.short_name(config.env)} {references.short_name(config.algo)} {len(jobs)} seeds"
    executor = open_executor(available_cores() if client is None else None, client, vmap)
    with open_runner(executor, title, config.run.steps * len(jobs), progress, True, advice) as runner:
        runner.after_progress = folders.remove_replaced_run
        for job in jobs:
            if vmap and "callback" in job.changes:
                # A worker process would have had its own copy too.
                job = dataclasses.replace(job, changes=job.changes | {"callback": copy.deepcopy(config.run.callback)})
            runner.start(job, config.run.steps)
        results = {result.folder: result for result in [runner.collect() for _ in jobs]}
        side_by_side = not vmap and min(runner.executor.slots, len(jobs)) > 1
        for job in [job for job in jobs if side_by_side and _CLASH.search(results[job.folder].error or "")]:
            result = results[job.folder]
            logging.getLogger("upswing").warning(
                f"Seed {result.seed}: {result.error} Seeds run side by side, so this one is tried again alone. To give "
                "each copy of the env its own port or file, add an argument named copy_index to its constructor."
            )
            runner.count(-config.run.steps)
            runner.start(job, config.run.steps)
            results[job.folder] = runner.collect()
    return sorted(results.values(), key=lambda result: result.seed)
