"""The user's files that a run depends on: code, data, a warm start and an opponent."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from upswing.core.errors import SettingError
from upswing.core.types import PathLike
from upswing.core.user_files import Code, modules_behind
from upswing.settings.run import RANDOM_OPPONENT
from upswing.storage import run_folder
from upswing.storage.policy_file import policy_path
from upswing.training.config import Config
from upswing.training.user_code import code_of

_MOST_BYTES = 200 * 10**6


class JobFiles(NamedTuple):
    paths: tuple[Path, ...] = ()
    import_roots: tuple[Path, ...] = ()
    """The folders from which the user's modules are imported."""
    digests: bytes = b""
    """Of the files as they were when this was made."""

    @classmethod
    def of(cls, config: Config, data: tuple[Path, ...], code: list[Code] | None = None) -> "JobFiles":
        """The files of a run that also reads `data`. Unless `code` is given, it is found from the config."""
        code = code_of(config, modules_of_objects(config)) if code is None else code
        paths = [file for one in code for file in one.files] + list(data)
        if start := config.run.warm_start:
            paths += filter(Path.is_file, (policy_path(start), Path(start, run_folder.CHECKPOINT)))
        if (opponent := config.env_settings.opponent) and opponent != RANDOM_OPPONENT:
            paths.append(policy_path(opponent))
        return cls(tuple(paths), tuple(one.root for one in code), _digests(paths))

    def have_changed(self) -> bool:
        return not all(map(Path.is_file, self.paths)) or _digests(self.paths) != self.digests


def modules_of_objects(config: Config) -> list[str]:
    """References to the modules that a worker must import to unpickle the config's Python objects."""
    try:
        return [f"{module}:" for module in modules_behind(config.unnamed())]
    except Exception as error:
        raise SettingError(f"The env or a setting cannot be sent to a worker: {error}. Put it in a file.") from error


def data_files(names: PathLike | Sequence[PathLike], folder: Path) -> tuple[Path, ...]:
    """The files that the user lists, relative to `folder`. A folder among them stands for all that it holds."""
    files: list[Path] = []
    for name in names if isinstance(names, list | tuple) else [names]:
        path = (folder / Path(str(name)).expanduser()).resolve()
        if not path.exists():
            raise SettingError(f"files names {path}, which does not exist.")
        files += sorted(file for file in (path, *path.rglob("*")) if file.is_file() and "__pycache__" not in file.parts)
    if (size := sum(file.stat().st_size for file in files)) > _MOST_BYTES:
        raise SettingError(
            f"files holds {size / 1e6:,.0f} MB, and the most is {_MOST_BYTES // 10**6}. "
            "Leave large data out, on a disk that every worker can read."
        )
    return tuple(files)


def _digests(files: Sequence[Path]) -> bytes:
    return b"".join(_digest(file, file.stat().st_mtime_ns) for file in files)


@functools.cache
def _digest(file: Path, modified: int) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()
