"""`tune`: search for settings on some seeds, then score the winner beside the defaults on others."""

import dataclasses
import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from upswing.analysis.constraints import constraints_in
from upswing.analysis.formatting import as_csv
from upswing.analysis.records import Arm, read_record
from upswing.analysis.report import Report
from upswing.analysis.summary import Row
from upswing.core import references
from upswing.core.errors import SettingError, UpswingError, import_extra
from upswing.core.types import EnvLike, PathLike, Table
from upswing.jobs.job import data_files
from upswing.jobs.runner import Runner, Scheduler, open_executor, open_runner
from upswing.jobs.seeds import SEED_COUNT
from upswing.settings.analysis import AnalysisSettings
from upswing.storage import run_folder
from upswing.storage.config_file import read_config, write_config
from upswing.storage.files import destination, write_atomically
from upswing.storage.run_folder import TUNING
from upswing.storage.study_folder import read_json, refuse_foreign, write_json
from upswing.studies.damage import set_damage_aside
from upswing.studies.default_space import default_space
from upswing.studies.definition import Study
from upswing.studies.recipe import Recipe
from upswing.studies.study import run_study
from upswing.training.config import resolve_config
from upswing.training.train import given_settings

if TYPE_CHECKING:
    from upswing.studies.search import Dimension, Search

BEST, TRIALS_TABLE = "best.toml", "trials.csv"
_NO_EXTRA_FILES = {"report": False, "tensorboard": False}
_FAILURES_BEFORE_GIVING_UP = 3
_log = logging.getLogger("upswing")
RecipeFor = Callable[[Table], Recipe]


@dataclass(frozen=True)
class Tuning:
    """What `tune` found."""

    settings: Table
    """The winner's values of the settings that were searched."""
    config: Path
    """A file that `train` takes."""
    report: Report
    """The variants `defaults` and `tuned`, on seeds that the search never used. If the defaults won, only they."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The settings that a new search left out of the default space, each with the reason."""


def tune(
    env: EnvLike = None,
    algo: str | type | None = None,
    steps: int | float | None = None,
    *,
    out: PathLike,
    trials: int = 30,
    seeds: int = 3,
    fresh_seeds: int = 10,
    space: PathLike | Table | None = None,
    config: PathLike | None = None,
    files: Sequence[PathLike] | None = None,
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: bool = True,
    **settings: Any,
) -> Tuning:
    """Search until `out` holds `trials` trials of up to `seeds` seeds each. Settings that you give stay fixed."""
    import_extra("optuna", "tune", "Tuning")
    from upswing.studies.search import Search, Trial, dimensions, read_space

    counts = {"trials": trials, "seeds": seeds, "fresh_seeds": fresh_seeds}
    trials, seeds, fresh_seeds = (dataclasses.replace(SEED_COUNT, name=n).parse(v) for n, v in counts.items())
    fixed = read_config(Path(config).expanduser()) if config else {}
    fixed |= given_settings(settings, env=env, algo=algo, steps=steps)
    data, root = data_files(files or [], Path()), destination(out)
    earlier = read_json(root / TUNING) if (root / TUNING).exists() else {}

    def recipe_for(chosen: Table) -> Recipe:
        return Recipe.checked(resolve_config(fixed | chosen), data).continuing(earlier.get("identity", {}))

    base = recipe_for({})
    if not base.config.run.score_episodes:
        raise SettingError("Tuning compares scores, so score_episodes cannot be 0.")
    left_out: dict[str, str] = {}
    if space is None and earlier:
        # The default space may have changed since the search began.
        space = earlier["space"]
    elif space is None:
        space, left_out = _usable_default_space(base, recipe_for)
    table = read_space(space, base.config)
    search = Search(dimensions(table, base.config), base.config.run.seed, seeds, [])
    _check_extremes(search.space, recipe_for)
    terms = json.loads(json.dumps({"space": table, "seed": search.seed, "seeds": seeds}, default=references.name_of))
    refuse_foreign(root, TUNING, (BEST, TRIALS_TABLE))
    with run_folder.locked(root):
        search.trials = [Trial(**trial) for trial in _earlier_trials(root, base, terms)]

        def save() -> None:
            stored = [trial.stored() for trial in search.trials]
            write_json(root / TUNING, {"identity": base.identity, **terms, "trials": stored})

        left = sum(seeds - len(t.scores) for t in search.trials if t.state == "running")
        left += seeds * max(trials - len(search.trials), 0)
        executor = open_executor(workers, scheduler)
        with open_runner(executor, f"{trials} trials", left * base.config.run.steps, progress) as runner:
            _search(search, trials, root, recipe_for, runner, save)
        write_atomically(root / TRIALS_TABLE, as_csv(_trial_rows(search, root)))
        if (winner := search.winner()) is None:
            raise UpswingError(f"No trial was completed. Their errors are in {root / 'trials'}.")
        if winner.broken:
            _log.warning(
                f"No complete trial kept the constraints. The best breaks one in {winner.broken} of {seeds} seeds."
            )
        best = search.settings(winner)
        tuned, name = recipe_for(best), references.short_name(base.config.env)
        stored = tuned.config.stored()
        chosen = ["env", "algo", "steps", *best, *sorted(tuned.config.given - {"seed"})]
        write_config(root / BEST, {key: stored[key] for key in chosen})
        fresh = list(range(search.seed + seeds, search.seed + seeds + fresh_seeds))
        recipes = {(name, "defaults"): base, (name, "tuned"): tuned}
        if tuned.identity == base.identity:
            _log.warning("No trial beat the defaults.")
            del recipes[name, "tuned"]
        rescoring = Study(f"Tuned against default settings on {name}", recipes, fresh, AnalysisSettings())
        report = run_study(rescoring, root / "rescored", workers, scheduler, progress)
        return Tuning(best, root / BEST, report, left_out)


def _usable_default_space(base: Recipe, recipe_for: RecipeFor) -> tuple[Table, dict[str, str]]:
    """The default space without the settings whose range this run would refuse, and why each is left out."""
    from upswing.studies.search import dimensions

    space, left_out = default_space(base.config)
    for name, dimension in dimensions(space, base.config).items():
        try:
            _check_extremes({name: dimension}, recipe_for)
        except SettingError as error:
            left_out[name] = str(error).rstrip(".")
            del space[name]
    if left_out:
        reasons = ", ".join(f"{name} ({reason})" for name, reason in left_out.items())
        _log.warning(f"The search varies {', '.join(space)}. It leaves out {reasons}. To choose, give a search space.")
    return space, left_out


def _check_extremes(space: dict[str, "Dimension"], recipe_for: RecipeFor) -> None:
    """Raise now if a setting would refuse an end of its range, or one of its choices."""
    for name, dimension in space.items():
        for parameter in dimension.extremes:
            recipe_for({name: dimension.value(parameter)})


def _trial_folder(root: Path, number: int, seed: int) -> Path:
    return root / "trials" / f"trial-{number}" / f"seed-{seed}"


def _search(
    search: "Search", total: int, root: Path, recipe_for: RecipeFor, runner: Runner, save: Callable[[], None]
) -> None:
    """Run trials until there are `total` and all have ended. A trial's seeds run one after another."""
    base, under_way = recipe_for({}).config, {}

    def start_next_seed(number: int) -> None:
        trial = search.trials[number]
        seed = search.seed + len(trial.scores)
        folder = _trial_folder(root, number, seed)
        under_way[folder] = number
        try:
            recipe = recipe_for(search.settings(trial) | _NO_EXTRA_FILES)
        except SettingError as error:
            # Values that are each allowed may not be allowed together.
            runner.refuse(folder, base.run.steps, str(error))
        else:
            set_damage_aside(folder)
            runner.start(recipe.prepare_job(folder, seed, trial=number), recipe.config.run.steps)

    for number, trial in enumerate(search.trials):
        if trial.state == "running":
            start_next_seed(number)
    while under_way or len(search.trials) < total:
        while len(search.trials) < total and len(under_way) < runner.executor.slots:
            search.propose(base.values())
            # A search that gave up may have left a failed run here, with other settings.
            run_folder.clear(_trial_folder(root, len(search.trials) - 1, search.seed))
            save()
            start_next_seed(len(search.trials) - 1)
        result = runner.collect()
        trial = search.trials[number := under_way.pop(result.folder)]
        is_judged = result.score is not None and base.values()["constraints"]
        search.record(trial, result.score, constraints_in(result.summary) if is_judged else ())
        failed = sum(other.state == "failed" for other in search.trials)
        if failed >= min(_FAILURES_BEFORE_GIVING_UP, total) and not any(other.scores for other in search.trials):
            # The fault is not the trials', so it must not count against their settings once it is mended.
            (root / TUNING).unlink()
            raise UpswingError(f"No trial has worked, and {failed} failed, the last with: {result.error}")
        save()
        if trial.state == "running":
            start_next_seed(number)
        else:
            runner.count((search.seeds_per_trial - len(trial.scores) - bool(result.error)) * base.run.steps)


def _earlier_trials(root: Path, base: Recipe, terms: Table) -> list[Table]:
    """The stored trials, provided that they were run with the same recipe, space and seeds."""
    if not (root / TUNING).exists():
        return []
    stored = read_json(root / TUNING)
    changed = base.differences(stored["identity"]) + [name for name in terms if terms[name] != stored[name]]
    if changed:
        raise SettingError(
            f"{root} holds a search with other terms ({', '.join(changed)}), whose scores cannot be mixed with these. "
            "Undo the change, or choose another folder."
        )
    return stored["trials"]


def _trial_rows(search: "Search", root: Path) -> list[Table]:
    rows = []
    for number, trial in enumerate(search.trials):
        seeds = range(search.seed, search.seed + len(trial.scores))
        runs = Row(Arm("", "", {}, [read_record(_trial_folder(root, number, s), s) for s in seeds]), "final")
        rows.append(
            {"trial": number, "state": trial.state, "seeds": len(trial.scores)}
            | {"mean": trial.mean if trial.scores else math.nan}
            | search.settings(trial)
            | {"capped": runs.capped, "terminated": runs.terminated}
            | {name: getattr(runs.compliance, name) for name in ("met", "unclear", "broken")}
        )
    return rows
