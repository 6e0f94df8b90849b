"""A recipe is all that decides a run's result except its seed: the settings, and the user's code and files."""

import functools
import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from upswing.core import references
from upswing.core.controllers import Controller
from upswing.core.fingerprint import Fingerprint
from upswing.core.types import Table
from upswing.core.user_files import stated_code_behind
from upswing.envs.registry import find_spec
from upswing.jobs.job import Job, JobFiles, modules_of_objects
from upswing.settings.fields import settings_of
from upswing.settings.run import PATH_SETTINGS, without_incidentals
from upswing.storage import run_folder
from upswing.storage.config_file import write_config
from upswing.storage.step_log import log_files
from upswing.storage.study_migration import (
    KEPT_DEFAULTS,
    code_digest_in_0_1,
    earlier_defaults,
    in_present_terms,
    is_from_0_1,
)
from upswing.training.callback import LABELS
from upswing.training.config import Config
from upswing.training.registration import Registration
from upswing.training.user_code import named_code


@dataclass(frozen=True)
class Recipe:
    config: Config
    data: tuple[Path, ...]
    """The data files that the user listed."""
    kept_defaults: Table = field(default_factory=dict)
    """The defaults of an earlier release that `config` has in place of today's."""

    @classmethod
    def checked(cls, config: Config, data: tuple[Path, ...]) -> "Recipe":
        """A recipe whose env and code are known to exist. An env that exists but does not work is a failed run."""
        if isinstance(config.env, str) and not references.is_reference(config.env):
            find_spec(config.env)
        else:
            references.load(config.env)
        references.load(config.network.network)
        named_code(config)
        for source in (config.values().get(name) for name in ("improve", "imitate")):
            if not (source is None or log_files(source) or Controller(source).is_built_in):
                Controller(source).load()
        return cls(config, data)

    def continuing(self, earlier: Table) -> "Recipe":
        """The recipe with the defaults that an earlier identity began with, so that its old and new runs are alike."""
        config, known = self.config, settings_of(type(self.config.algorithm))
        chosen = config.given | config.preset.keys()
        kept = {name: x for name, x in earlier_defaults(earlier).items() if name in known and name not in chosen}
        if not kept:
            return self
        values = {name: known[name].parse(value, schedules=True) for name, value in kept.items()}
        algorithm = replace(config.algorithm, **values)
        return Recipe(replace(config, algorithm=algorithm, given=config.given.union(kept)), self.data, kept)

    @property
    def steps(self) -> int:
        """The steps that a run trains for, which for a controller are none."""
        return self.config.values().get("steps", 0)

    @functools.cached_property
    def files(self) -> JobFiles:
        return JobFiles.of(self.config, self.data)

    @functools.cached_property
    def identity(self) -> Table:
        """The recipe as JSON, to tell later whether it changed. Files count by content, so a project can be moved."""
        settings = without_incidentals(self.config.stored())
        settings |= {name: Path(settings[name]).name for name in PATH_SETTINGS if name in settings}
        if self.files.paths:
            settings["code"] = hashlib.sha256(self.files.digests).hexdigest()[:16]
        if objects := self.config.unnamed():
            parts = ((one.code, one.arguments) if isinstance(one, Registration) else one for one in objects.values())
            settings["objects"] = Fingerprint(parts, state=True).digest[:16]
        if self.kept_defaults:
            settings[KEPT_DEFAULTS] = self.kept_defaults
        return json.loads(json.dumps(settings, default=str))

    def differences(self, earlier: Table) -> list[str]:
        """The names that differ from an earlier identity. A setting that it lacks counts only if the user gives it."""
        if is_from_0_1(earlier):
            code = stated_code_behind(named_code(self.config) + modules_of_objects(self.config))
            files = JobFiles.of(self.config, self.data, code)
            if earlier.get("code") == code_digest_in_0_1(files.digests, self.config.placeholders().values()):
                earlier = earlier | {"code": self.identity.get("code")}
        earlier = in_present_terms(earlier, self.identity)
        names = (earlier.keys() - {KEPT_DEFAULTS}) | (self.identity.keys() & {"code", *self.config.given})
        return sorted(name for name in names if earlier.get(name) != self.identity.get(name))

    def prepare_job(self, folder: Path, seed: int, **labels: object) -> Job:
        """Write the config of this seed's run into `folder`, and give its job. `labels` are for the callback."""
        with run_folder.locked(folder):
            write_config(folder / run_folder.CONFIG, self.config.stored() | {"seed": seed})
            (folder / run_folder.SUMMARY).unlink(missing_ok=True)
        return Job(folder, self.config.unnamed() | {LABELS: labels}, exact=True, files=self.files)
