"""Starting a run and resuming one: `train` and `resume`."""

import contextlib
from pathlib import Path

from upswing.core import references
from upswing.core.errors import SettingError, StorageError
from upswing.core.programs import persistent_cache
from upswing.core.types import EnvLike, PathLike, Table
from upswing.storage import run_folder
from upswing.storage.checkpoint import Checkpoint
from upswing.storage.files import destination
from upswing.training.callback import LABELS, Callback
from upswing.training.changes import check_stored_score, describe_changes, for_this_machine, resumed_config
from upswing.training.config import Config, resolve_config
from upswing.training.engine import Engine, open_engine
from upswing.training.loop import Loop
from upswing.training.run import Run
from upswing.training.signals import stop_signals
from upswing.training.user_code import UserCode


def train(
    env: EnvLike = None,
    algo: str | type | None = None,
    steps: int | float | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    *,
    config: PathLike | None = None,
    eval_env: EnvLike = None,
    callback: Callback | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: object,
) -> Run:
    """Train a policy on `env`, with Penalty PPO unless `algo` says otherwise.

    `env` is a Gymnasium id, `file.py:Name`, a class, a factory, an instance, a vector env or a JAX env. `out` is the
    run's folder; without it nothing is written, unless the run is interrupted. `config` is a TOML file of settings,
    and any setting can be a keyword. `callback` is given an `Update` after each update.
    """
    given = given_settings(settings, env=env, algo=algo, steps=steps, seed=seed, eval_env=eval_env, callback=callback)
    folder = None if out is None else destination(out)
    resolved = resolve_config(given, config)
    with stop_signals(), contextlib.ExitStack() as resources:
        return start_run(resolved, folder, overwrite, resources).run(progress)


def resume(
    path: PathLike,
    steps: int | float | None = None,
    *,
    env: EnvLike = None,
    eval_env: EnvLike = None,
    callback: Callback | None = None,
    accept_code_change: bool = False,
    progress: bool = True,
    **settings: object,
) -> Run:
    """Continue the run in the folder `path`, to its original total or on to `steps`.

    Pass again whatever was a Python object with no importable name: `env`, `eval_env`, `algo`, `network`, `surrogate`.
    Other settings, such as `workers` or `time_budget`, replace the stored ones from here on. If one of your files has
    changed since the run began, it goes on only with `accept_code_change`.
    """
    changes = given_settings(settings, env=env, steps=steps, eval_env=eval_env, callback=callback)
    changes["accept_code_change"] = accept_code_change
    with stop_signals(), contextlib.ExitStack() as resources:
        return reopen_run(destination(path), changes, resources).run(progress)


def reopen_run(
    folder: Path, changes: Table, resources: contextlib.ExitStack, has_spare_cores: bool = True, exact: bool = False
) -> Loop:
    """Open the run in `folder` to continue it, with `changes` to its settings, or to `accept_code_change`.

    `exact` is for a study's run, which must match an unbroken one. Its time budget counts the time before it was
    resumed, and it starts again if its envs cannot be restored. The study itself checks the settings and the code.
    """
    if not (folder / run_folder.CONFIG).is_file():
        run_folder.refuse_collection(folder)
        raise StorageError(f"{folder} is not a run folder: it has no {run_folder.CONFIG}.")
    resources.enter_context(run_folder.locked(folder))
    changes, file = dict(changes), run_folder.config_to_run(folder)
    accepts_edits, labels = changes.pop("accept_code_change", False), changes.pop(LABELS, {})
    config = resumed_config(file, for_this_machine(file, changes))
    checkpoint = _read_checkpoint(folder, config, changes) if file.name == run_folder.CONFIG else None
    code = UserCode.pin(config, resources)
    if checkpoint and not (exact or accepts_edits):
        code.refuse_edits(folder)
    resources.enter_context(persistent_cache(config.run.compilation_cache))
    started = checkpoint is not None
    engine = open_engine(config, resources, started and not exact, has_spare_cores, started)
    if checkpoint is None or (exact and not _resumes_exactly(checkpoint, engine)):
        return Loop(engine, code, folder, None, resources, labels=labels)
    if exact:
        return Loop(engine, code, folder, checkpoint, resources, checkpoint.header["seconds"]["total"], labels)
    loop = Loop(engine, code.following(folder), folder, checkpoint, resources)
    goes_on = loop.state.step < config.run.steps and not loop.state.reached_target
    changed = describe_changes(file, engine.config, changes, goes_on)
    if changed := changed + [f"an edit to {name}" for name in code.edited_since(folder)]:
        loop.note_changes(changed)
    check_stored_score(loop, folder, may_differ=bool("eval_env" in changes or accepts_edits or changed))
    return loop


def start_run(
    config: Config, folder: Path | None, overwrite: bool, resources: contextlib.ExitStack, under: Path | None = None
) -> Loop:
    """Set up a new run in `folder`, or else in a fresh one under any `under`. Mistakes are found first."""
    if folder:
        run_folder.refuse_as_output(folder, single=True)
        refuse_occupied(folder, config, overwrite)
    code = UserCode.pin(config, resources)
    resources.enter_context(persistent_cache(config.run.compilation_cache))
    engine = open_engine(config, resources, resuming=False)
    if under and not folder:
        folder = run_folder.new_folder(under, engine.env.name, references.short_name(config.algo), config.run.seed)
    if folder:
        resources.enter_context(run_folder.locked(folder))
        # Another process may have written here before the lock was taken.
        run_folder.refuse_existing(folder, overwrite)
    return Loop(engine, code, folder, None, resources)


def refuse_occupied(folder: Path, config: Config, overwrite: bool) -> None:
    """Raise an error if a new run in `folder` would destroy files that it should not."""
    run_folder.refuse_existing(folder, overwrite)
    if (opponent := config.env_settings.opponent) and folder.resolve() in (Path(opponent), Path(opponent).parent):
        raise SettingError(f"A new run in {folder} would delete its own opponent. Choose another folder.")


def given_settings(settings: Table, **named: object) -> Table:
    """`settings`, and those of the `named` arguments that are not None."""
    return settings | {name: value for name, value in named.items() if value is not None}


def _read_checkpoint(folder: Path, config: Config, changes: Table) -> Checkpoint | None:
    """The run's checkpoint, or None if it was killed before its first and must start again."""
    if not (folder / run_folder.CHECKPOINT).exists():
        if (folder / run_folder.POLICY).exists():
            raise StorageError(
                f"{folder} has a policy but no {run_folder.CHECKPOINT}, so resuming would start over and replace it. "
                "To build on the policy, start a new run with warm_start."
            )
        return None
    checkpoint = Checkpoint.read(folder / run_folder.CHECKPOINT)
    rollout_size = config.algorithm.num_envs * config.algorithm.rollout_steps
    if "steps" in changes and config.run.steps <= checkpoint.header["step"] - rollout_size:
        raise SettingError(f"steps is the new total, and this run is already at {checkpoint.header['step']:,}.")
    if "target_return" in changes:
        checkpoint.header["reached_target"] = False
    elif checkpoint.header["reached_target"] and "steps" in changes:
        raise SettingError("This run stopped at its target_return. To go on, also give a new one, or none.")
    return checkpoint


def _resumes_exactly(checkpoint: Checkpoint, engine: Engine) -> bool:
    header = checkpoint.header
    is_over = header["step"] >= engine.config.run.steps or header["reached_target"]
    # Two runs with a time budget would not match anyway.
    is_timed = engine.config.run.time_budget is not None
    return is_over or is_timed or engine.env.is_compiled or header["saved_envs"] is not None
