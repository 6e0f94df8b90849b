"""The folders of several seeds, and replacing the runs that they already hold."""

import contextlib
import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path

from upswing.core.errors import StorageError
from upswing.storage import run_folder
from upswing.storage.config_file import write_config
from upswing.storage.files import write_atomically
from upswing.training.config import Config
from upswing.training.train import refuse_occupied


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
        copy = self.parent.resolve() / f"warm-start-{hashlib.sha256(b''.join(contents.values())).hexdigest()[:8]}"
        for name, content in contents.items():
            write_atomically(copy / name, content)
        return copy if start.is_dir() else copy / start.name


def _has_updated(folder: Path) -> bool:
    metrics = folder / run_folder.METRICS
    return not (folder / run_folder.NEXT_CONFIG).exists() and metrics.exists() and metrics.read_bytes().count(b"\n") > 1
