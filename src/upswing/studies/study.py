"""`study`: run the cells that a folder still lacks, and report on all of them."""

import logging
import os
from pathlib import Path
from typing import Any

from upswing.analysis.report import Report, report
from upswing.core.errors import StorageError
from upswing.settings.presets import preset_for
from upswing.storage import run_folder
from upswing.storage.run_folder import INDEX
from upswing.storage.study_folder import SUMMARY_TABLE, Group, Index, refuse_foreign, slug, unused
from upswing.studies.batch import open_batch
from upswing.studies.damage import is_readable, set_damage_aside
from upswing.studies.definition import Study, read_study

_log = logging.getLogger("upswing")


def study(
    definition: str | os.PathLike[str] | dict[str, Any],
    out: str | os.PathLike[str],
    *,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = True,
    **overrides: Any,
) -> Report:
    """Train envs × variants × seeds into `out`, or continue doing so, and compare the variants.

    `definition` is a TOML file, a built-in study's name, or a dict like the file. `workers` is the number of local
    processes, and `scheduler` is a Dask client or a scheduler's address. Keywords replace `envs`, `seeds` or a setting.
    """
    return run_study(read_study(definition, overrides), Path(out).expanduser(), workers, scheduler, progress)


def run_study(wanted: Study, root: Path, workers: Any, scheduler: Any, progress: bool) -> Report:
    refuse_foreign(root, INDEX, (SUMMARY_TABLE, run_folder.REPORT))
    _warn_of_uneven_presets(wanted)
    _warn_of_twins(wanted)
    with run_folder.locked(root):
        index = _updated_index(wanted, Index.read(root).groups if (root / INDEX).exists() else [], root)
        cells = [
            (group.run(root, seed), wanted.recipes[group.env, group.variant], seed)
            for group in index.groups
            for seed in group.seeds
            if not (group.altered(root, seed) and is_readable(group.run(root, seed) / run_folder.CONFIG))
        ]
        for folder, _, _ in cells:
            set_damage_aside(folder)
        missing = [cell for cell in cells if not _has_ended(cell[0])]
        title = f"{len(missing)} {'more ' * (len(missing) < len(cells))}run{'s' * (len(missing) != 1)}"
        steps = sum(recipe.config.run.steps for _, recipe, _ in missing)
        with open_batch(title, steps, workers, scheduler, progress) as batch:
            index.write(root)
            for cell in missing:
                batch.start(*cell)
            while batch.budgets:
                batch.collect()
        return report(root)


def _updated_index(wanted: Study, earlier: list[Group], root: Path) -> Index:
    """A group keeps its folder only while nothing that decides its results has changed."""
    env_folders = {group.env: group.folder.partition("/")[0] for group in earlier}
    taken = {name.lower() for group in earlier for name in (group.folder, env_folders[group.env])}
    taken |= {path.relative_to(root).as_posix().lower() for path in root.glob("*/*")}
    taken |= {INDEX, SUMMARY_TABLE, run_folder.REPORT, "figures"}
    namesakes: dict[tuple[str, str], list[Group]] = {}
    for group in earlier:
        namesakes.setdefault((group.env, group.variant), []).append(group)
    groups = []
    for (env, variant), recipe in wanted.recipes.items():
        candidates = namesakes.get((env, variant), [])
        kept = next((group for group in candidates if not recipe.differences(group.identity)), None)
        if env not in env_folders:
            env_folders[env] = unused(slug(env), taken)
        folder = kept.folder if kept else unused(f"{env_folders[env]}/{slug(variant)}", taken)
        if candidates and not kept:
            _log.warning(
                f"{variant} on {env} has changed ({', '.join(recipe.differences(candidates[0].identity))}), so it "
                f"starts afresh in {root / folder}. Its old runs stay in {root / candidates[0].folder}, unreported."
            )
        groups.append(Group(env, variant, folder, recipe.identity, wanted.seeds))
    current = {group.folder for group in groups}
    retired = [Group(g.env, g.variant, g.folder, g.identity) for g in earlier if g.folder not in current]
    return Index(wanted.title, wanted.analysis, groups + retired)


def _has_ended(folder: Path) -> bool:
    try:
        return run_folder.has_ended(run_folder.read_summary(folder))
    except StorageError:
        return False


def _warn_of_uneven_presets(wanted: Study) -> None:
    tuned: dict[str, dict[str, bool]] = {}
    for (env, variant), recipe in wanted.recipes.items():
        config = recipe.config
        tuned.setdefault(env, {})[variant] = config.run.preset and bool(preset_for(config.env, config.algo))
    for env, variants in tuned.items():
        if len(set(variants.values())) > 1:
            names = ", ".join(variant for variant, has_preset in variants.items() if has_preset)
            _log.warning(f"On {env}, only {names} start from a tuned preset. For equal terms, set preset = false.")


def _warn_of_twins(wanted: Study) -> None:
    identities: dict[str, str] = {}
    for (_, variant), recipe in wanted.recipes.items():
        identities[variant] = identities.get(variant, "") + repr(recipe.identity)
    first: dict[str, str] = {}
    for variant, identity in identities.items():
        if (twin := first.setdefault(identity, variant)) != variant:
            _log.warning(f"The variants {twin} and {variant} have the same settings. A variant's name sets nothing.")
