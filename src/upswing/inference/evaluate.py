"""`evaluate`, which scores a policy or a controller, alone or against a rival, and `check`, which tests an env."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from upswing.analysis.bounds import FIRST_LOOK, most_episodes, needs_second_look
from upswing.analysis.comparison import Comparison
from upswing.collect.players import Playable
from upswing.core import references
from upswing.core.controllers import Controller
from upswing.core.programs import persistent_cache
from upswing.core.seeding import Stream, stream_key
from upswing.core.types import EnvLike, PathLike
from upswing.envs.check import CheckReport, check_env
from upswing.envs.open import open_env
from upswing.inference.grid import parse_grid
from upswing.inference.outputs import Outputs
from upswing.inference.policy_env import (
    PlayerLike,
    anchored,
    choose_env,
    controller_of,
    load_player,
    parse_env_settings,
    with_anchored_opponent,
)
from upswing.inference.trial import Players, Trial
from upswing.settings.constraints import parse_constraints
from upswing.settings.fields import settings_of
from upswing.settings.run import RunSettings

_EPISODES, _CHECK_SECONDS = 100, 10.0


def evaluate(
    policy: PlayerLike,
    env: EnvLike = None,
    episodes: int | None = None,
    *,
    seed: int = 0,
    sample: bool = False,
    against: PlayerLike = None,
    controller: object = None,
    sweep: Mapping[str, Iterable[object]] | Sequence[str] = (),
    record: PathLike | None = None,
    report: PathLike | None = None,
    plot: Sequence[str] = (),
    max_steps: int | None = None,
    num_envs: int | None = None,
    allow_code: bool = False,
    **env_settings: object,
) -> Comparison:
    """Play whole episodes with a controller, the deterministic policy, or the stochastic one with `sample`.

    `policy` may be a run folder or a policy file in one, and `env` is then the one that the run was scored on
    unless given. It may also be a controller or "random". An id always means the real Gymnasium env.

    It plays 100 `episodes`. With `constraints`, which a run's policy brings with it, it plays 400, and then at least
    2,000 if the verdicts call for more.

    `against` is any of those too, and plays the same episodes. For an improved policy it is the controller, unless
    it is "none", and `controller` replaces the one that its run names.
    `sweep` gives values for some of the env's arguments, and every combination is played as well.
    `record` is a CSV file for every step, and `report` an HTML page, which draws the columns named in `plot`.

    An episode of an env with no time limit is cut after `max_steps`, or without that only if it does not end. In a
    game of two sides, `opponent=` is "random" or a policy's path, and the two change sides after each episode.
    Up to `num_envs` copies of a host env play at once: 10, or 1 for a run that was trained on one.
    """
    episodes = None if episodes is None else as_setting("episodes", episodes, "eval_episodes")
    seed, max_steps = as_setting("seed", seed, "seed"), as_setting("max_steps", max_steps, "eval_max_steps")
    num_envs = None if num_envs is None else as_setting("num_envs", num_envs, "eval_episodes")
    grid, outputs = parse_grid(sweep), Outputs.checked(record, report, plot)
    policy, against, controller, env = anchored(policy), anchored(against), anchored(controller), references.anchor(env)
    env_settings = with_anchored_opponent(env_settings)
    with persistent_cache(), contextlib.ExitStack() as resources:
        player, stored = load_player(policy, allow_code, controller)
        players = {_name_of(policy, player, "the policy"): player}
        if not (against is False or (isinstance(against, str) and against == "none")):
            rival, its_run = (controller_of(player), {}) if against is None else load_player(against, allow_code)
            players = _with_rival(players, policy, against, rival) if rival else players
            stored = its_run if isinstance(player, Controller) else stored
        choice = choose_env(env, stored, env_settings)
        choice = dataclasses.replace(choice, max_envs=num_envs or choice.max_envs)
        trial = Trial(players, episodes or _EPISODES, stream_key(seed, Stream.SCORE), sample, max_steps, allow_code)
        trial.check(choice, outputs, grid)
        limits = parse_constraints(choice.settings.constraints)
        for count in (FIRST_LOOK, most_episodes(limits)) if limits and not episodes else (trial.episodes,):
            traces = [resources.enter_context(contextlib.closing(own)) for own in outputs.new_traces(len(players))]
            result = dataclasses.replace(trial, episodes=count).play(choice, traces)
            if not needs_second_look(limits, result.constraints, result):
                break
        outputs.write_record(result, traces)
        result = dataclasses.replace(result, sweep=trial.sweep(choice, grid) if grid else None)
        outputs.write_report(result, traces, choice.settings.env_kwargs)
        return result


def _name_of(given: PlayerLike, player: Playable, otherwise: str) -> str:
    if isinstance(player, Controller):
        return "the controller" if player.name == "<lambda>" else player.name
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser().resolve()
        return path.name if path.is_dir() else f"{path.parent.name}/{path.name}"
    return otherwise


def _with_rival(first: Players, policy: PlayerLike, against: PlayerLike, rival: Playable) -> Players:
    """Both players, under names that differ."""
    [(name, player)], other = first.items(), _name_of(against, rival, "the rival")
    if name == other and isinstance(policy, str | os.PathLike) and isinstance(against, str | os.PathLike):
        name, other = str(policy), str(against)
    return {name: player, f"{other} (rival)" if name == other else other: rival}


def check(env: EnvLike, steps: int = 5000, *, num_envs: int | None = None, **env_settings: object) -> CheckReport:
    """Step `env` at random for `steps` steps or ten seconds, and say what is wrong with it and how fast it is.

    `num_envs` copies are then tried side by side: 2 unless given, and with 1 no second copy is ever made.
    """
    num_envs = None if num_envs is None else as_setting("num_envs", num_envs, "eval_episodes")
    steps, settings = as_setting("steps", steps, "steps"), parse_env_settings({"backend": "gymnasium", **env_settings})
    with contextlib.closing(open_env(env, settings)) as opened:
        return check_env(opened, steps, _CHECK_SECONDS, num_envs)


def as_setting(name: str, value: object, like: str) -> Any:
    """Check an argument as the run setting `like` is checked."""
    return dataclasses.replace(settings_of(RunSettings)[like], name=name).parse(value)
