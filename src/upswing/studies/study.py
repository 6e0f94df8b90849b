"""`study`: train the runs that a study's folder still lacks, and report on all of them."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from upswing.analysis.report import Report, report
from upswing.core.controllers import BUILT_IN
from upswing.core.types import PathLike, Table
from upswing.jobs.runner import Scheduler, open_executor, open_runner
from upswing.storage import run_folder
from upswing.storage.files import destination
from upswing.storage.run_folder import INDEX
from upswing.storage.study_folder import (
    FIGURES,
    LATEX_TABLE,
    SUMMARY_TABLE,
    StudyEntry,
    StudyIndex,
    refuse_foreign,
    slug,
    unused,
)
from upswing.studies.damage import is_readable, set_damage_aside
from upswing.studies.definition import Study, read_study

_log = logging.getLogger("upswing")


def study(
    definition: PathLike | Table,
    out: PathLike,
    *,
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: bool = True,
    **overrides: Any,
) -> Report:
    """Train envs × variants × seeds into `out`, or continue doing so, and compare the variants.

    `definition` is a TOML file, a built-in study's name, or a dict like the file. `workers` is the number of local
    processes, and `scheduler` is a Dask client or a scheduler's address. Keywords replace `envs`, `seeds` or a setting.
    """
    root = destination(out)
    return run_study(read_study(definition, overrides), root, workers, scheduler, progress)


def run_study(wanted: Study, root: Path, workers: int | None, scheduler: Scheduler, progress: bool) -> Report:
    """Bring the folder `root` up to date with a study, and report on it."""
    refuse_foreign(root, INDEX, (SUMMARY_TABLE, LATEX_TABLE, run_folder.REPORT))
    _warn_of_uneven_presets(wanted)
    _warn_of_misleading_names(wanted)
    with run_folder.locked(root):
        earlier = StudyIndex.read(root).entries if (root / INDEX).exists() else []
        wanted = _continuing(wanted, earlier)
        index = _updated_index(wanted, earlier, root)
        runs = [
            (entry.run(root, seed), entry, seed)
            for entry in index.entries
            for seed in entry.seeds
            if not (entry.altered(root, seed) and is_readable(entry.run(root, seed) / run_folder.CONFIG))
        ]
        for folder, _, _ in runs:
            set_damage_aside(folder)
        missing = [run for run in runs if not run_folder.has_ended(run_folder.summary_so_far(run[0]))]
        title = f"{len(missing)} {'more ' * (len(missing) < len(runs))}run{'s' * (len(missing) != 1)}"
        steps = sum(wanted.recipes[entry.env, entry.variant].steps for _, entry, _ in missing)
        with open_runner(open_executor(workers, scheduler), title, steps, progress) as runner:
            index.write(root)
            for folder, entry, seed in missing:
                recipe = wanted.recipes[entry.env, entry.variant]
                runner.start(recipe.prepare_job(folder, seed, env=entry.env, variant=entry.variant), recipe.steps)
            while runner.pending:
                runner.collect()
        return report(root)


def _continuing(wanted: Study, earlier: list[StudyEntry]) -> Study:
    """The study, in which an entry that the user has not changed keeps the defaults that it began with."""
    recipes = dict(wanted.recipes)
    for entry in reversed(earlier):
        if recipe := wanted.recipes.get((entry.env, entry.variant)):
            continued = recipe.continuing(entry.identity)
            if not continued.differences(entry.identity):
                recipes[entry.env, entry.variant] = continued
    return dataclasses.replace(wanted, recipes=recipes)


def _updated_index(wanted: Study, earlier: list[StudyEntry], root: Path) -> StudyIndex:
    """The index for the study as it now is. An entry keeps its folder only while its recipe is unchanged."""
    env_folders = {entry.env: entry.folder.partition("/")[0] for entry in earlier}
    taken = {name.lower() for entry in earlier for name in (entry.folder, env_folders[entry.env])}
    taken |= {path.relative_to(root).as_posix().lower() for path in root.glob("*/*")}
    taken |= {INDEX, SUMMARY_TABLE, run_folder.REPORT, FIGURES}
    by_name: dict[tuple[str, str], list[StudyEntry]] = {}
    for entry in earlier:
        by_name.setdefault((entry.env, entry.variant), []).append(entry)
    entries = []
    for (env, variant), recipe in wanted.recipes.items():
        candidates = by_name.get((env, variant), [])
        kept = next((entry for entry in candidates if not recipe.differences(entry.identity)), None)
        if env not in env_folders:
            env_folders[env] = unused(slug(env), taken)
        folder = kept.folder if kept else unused(f"{env_folders[env]}/{slug(variant)}", taken)
        if candidates and not kept:
            _log.warning(
                f"{variant} on {env} has changed ({', '.join(recipe.differences(candidates[0].identity))}), so it "
                f"starts afresh in {root / folder}. Its old runs stay in {root / candidates[0].folder}, unreported."
            )
        entries.append(StudyEntry(env, variant, folder, recipe.identity, wanted.seeds))
    current = {entry.folder for entry in entries}
    retired = [dataclasses.replace(entry, seeds=[]) for entry in earlier if entry.folder not in current]
    return StudyIndex(wanted.title, wanted.analysis, entries + retired)


def _warn_of_uneven_presets(wanted: Study) -> None:
    tuned: dict[str, dict[str, bool]] = {}
    for (env, variant), recipe in wanted.recipes.items():
        if recipe.steps:
            tuned.setdefault(env, {})[variant] = bool(recipe.config.preset)
    for env, variants in tuned.items():
        if len(set(variants.values())) > 1:
            names = ", ".join(variant for variant, has_preset in variants.items() if has_preset)
            _log.warning(f"On {env}, only {names} start from a tuned preset. For equal terms, set preset = false.")


def _warn_of_misleading_names(wanted: Study) -> None:
    identities: dict[str, str] = {}
    for (_, variant), recipe in wanted.recipes.items():
        identities[variant] = identities.get(variant, "") + repr(recipe.identity)
    first: dict[str, str] = {}
    for variant, identity in identities.items():
        if (other := first.setdefault(identity, variant)) != variant:
            _log.warning(f"The variants {other} and {variant} have the same settings. A variant's name sets nothing.")
    trained = {variant for (_, variant), recipe in wanted.recipes.items() if recipe.steps}
    for variant in sorted(trained.intersection(BUILT_IN)):
        _log.warning(f'The variant {variant} trains a policy. For the controller, give it controller = "{variant}".')
