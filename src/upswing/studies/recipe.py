"""All that decides a run's result but its seed: the settings, and the user's code and files."""

import functools
import hashlib
import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from upswing.core import references
from upswing.core.errors import SettingError
from upswing.core.fingerprint import Fingerprint
from upswing.core.user_files import Code, modules_behind, stated_code_behind
from upswing.envs.registry import find_spec
from upswing.settings.run import PATH_SETTINGS, RANDOM_OPPONENT, without_incidentals
from upswing.storage import run_folder
from upswing.storage.config_file import write_config
from upswing.storage.policy_file import policy_path
from upswing.storage.study_folder import in_present_terms
from upswing.training.config import Config
from upswing.training.registration import Registration
from upswing.training.user_code import code_of, named_code

_MOST_BYTES = 200 * 10**6


@dataclass(frozen=True)
class Recipe:
    config: Config
    listed: tuple[Path, ...]
    """Data files that the user named."""

    @classmethod
    def checked(cls, config: Config, listed: tuple[Path, ...]) -> "Recipe":
        """Finds a wrong name at once. An env that exists but does not work is a failed run."""
        if isinstance(config.env, str) and not references.is_reference(config.env):
            find_spec(config.env)
        else:
            references.load(config.env)
        references.load(config.network.network)
        named_code(config)
        return cls(config, listed)

    @functools.cached_property
    def code(self) -> list[Code]:
        return code_of(self.config, self._modules_of_objects)

    @functools.cached_property
    def _modules_of_objects(self) -> list[str]:
        try:
            return [f"{module}:" for module in modules_behind(self.config.unnamed())]
        except Exception as error:
            raise SettingError(
                f"The env or a setting cannot be sent to a worker: {error}. Put it in a file."
            ) from error

    @functools.cached_property
    def files(self) -> tuple[Path, ...]:
        return self._files_with(self.code)

    def _files_with(self, found: list[Code]) -> tuple[Path, ...]:
        start = self.config.run.warm_start
        warm = filter(Path.is_file, (policy_path(start), Path(start, run_folder.CHECKPOINT))) if start else ()
        opponent = self.config.env_settings.opponent
        rival = () if opponent is None or opponent == RANDOM_OPPONENT else (policy_path(opponent),)
        return (*(file for code in found for file in code.files), *self.listed, *warm, *rival)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """Files count by their content and not their place, so a project can be moved."""
        settings = without_incidentals(self.config.stored())
        for name in PATH_SETTINGS:
            if name in settings:
                settings[name] = Path(settings[name]).name
        if self.files:
            settings["code"] = hashlib.sha256(self.file_digests).hexdigest()[:16]
        if objects := self.config.unnamed():
            parts = ((one.code, one.arguments) if isinstance(one, Registration) else one for one in objects.values())
            settings["objects"] = Fingerprint(parts, state=True).digest[:16]
        return json.loads(json.dumps(settings, default=str))

    @functools.cached_property
    def file_digests(self) -> bytes:
        return _digests(self.files)

    def files_have_changed(self) -> bool:
        return not all(map(Path.is_file, self.files)) or _digests(self.files) != self.file_digests

    def differences(self, earlier: dict[str, Any]) -> list[str]:
        """A setting that an earlier release did not have is a difference only if the user now gives it."""
        if "deliver" not in earlier and earlier.get("code") == self._code_in_0_1():
            earlier = earlier | {"code": self.identity.get("code")}
        earlier = in_present_terms(earlier, self.identity)
        names = earlier.keys() | (self.identity.keys() & {"code", *self.config.given})
        return sorted(name for name in names if earlier.get(name) != self.identity.get(name))

    def _code_in_0_1(self) -> str | None:
        """The digest that upswing 0.1 stored, which followed only import statements and covered part of each object."""
        objects = b"".join(map(_describe, self.config.placeholders().values()))
        files = self._files_with(stated_code_behind(named_code(self.config) + self._modules_of_objects))
        return hashlib.sha256(_digests(files) + objects).hexdigest()[:16] if files or objects else None

    def prepare(self, folder: Path, seed: int) -> None:
        """With its config on the disk, starting a run is resuming it."""
        with run_folder.locked(folder):
            write_config(folder / run_folder.CONFIG, self.config.stored() | {"seed": seed})
            (folder / run_folder.SUMMARY).unlink(missing_ok=True)


def listed_files(names: Any, folder: Path) -> tuple[Path, ...]:
    """Files, or whole folders of them."""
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


def _digests(files: tuple[Path, ...]) -> bytes:
    return b"".join(_digest(file, file.stat().st_mtime_ns) for file in files)


@functools.cache
def _digest(file: Path, modified: int) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


def _describe(value: Any) -> bytes:
    """A class pickles differently in each process, so its attributes stand for it."""
    if not inspect.isclass(value):
        return cloudpickle.dumps(value)
    own = [base for base in value.__mro__ if references.is_placeholder(references.name_of(base))]
    parts = [(name, part) for base in own for name, part in vars(base).items() if inspect.isfunction(part)]
    plain = [(k, v) for base in own for k, v in vars(base).items() if not k.startswith("_") and not callable(v)]
    return repr([[(name, _bytecode(part.__code__), part.__defaults__) for name, part in parts], plain]).encode()


def _bytecode(code: Any) -> Any:
    constants = [_bytecode(constant) if inspect.iscode(constant) else constant for constant in code.co_consts]
    return code.co_code, code.co_names, constants
