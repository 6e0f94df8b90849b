"""`play`: watch a policy in a window, or record it."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

from upswing.collect.players import PlayerFactory
from upswing.collect.runner import EpisodeRunner
from upswing.core import references
from upswing.core.clock import Clock
from upswing.core.errors import EnvError, SettingError
from upswing.core.evaluation import Episode, Evaluation
from upswing.core.programs import persistent_cache
from upswing.core.seeding import Stream, stream_key
from upswing.core.types import EnvLike, PathLike
from upswing.envs.contract import Fault, locating_faults
from upswing.inference.evaluate import as_setting
from upswing.inference.policy_env import PlayerLike, choose_env, load_opponent, load_player, with_anchored_opponent
from upswing.storage.files import destination
from upswing.storage.video import check_video_path, write_video

_TINY_SIDE, _ZOOMED_SIDE = 16, 200


def play(
    policy: PlayerLike,
    env: EnvLike = None,
    video: PathLike | None = None,
    *,
    episodes: int = 1,
    seed: int = 0,
    sample: bool = False,
    max_steps: int = 1000,
    allow_code: bool = False,
    **env_settings: object,
) -> Evaluation:
    """Show episodes in the env's own window, or write them to a .gif or .mp4. Each is cut after `max_steps`."""
    episodes, seed = as_setting("episodes", episodes, "eval_episodes"), as_setting("seed", seed, "seed")
    max_steps = as_setting("max_steps", max_steps, "eval_max_steps")
    if video is not None:
        check_video_path(video := destination(video))
    elif _has_no_display():
        raise SettingError("There is no display to open a window on. Record with --video FILE.gif instead.")
    mode = "human" if video is None else "rgb_array"
    played: list[Episode] = []
    env, env_settings = references.anchor(env), with_anchored_opponent(env_settings)
    with persistent_cache(), _quiet_pygame():
        player, stored = load_player(policy, allow_code)
        opened = (choice := choose_env(env, stored, env_settings)).open(player, mode)
        with contextlib.closing(opened), locating_faults(opened.name, "while playing"):
            shown = opened.renderable(mode)
            if video is None and getattr(shown, "render_mode", None) != mode:
                advice = "it must take render_mode='human', keep it, and draw in step()."
                raise EnvError(f"{opened.name} has no window: {advice}")
            pool = opened.pool_type([shown], opened.groups)
            if choice.attributes:
                pool.set_attributes(choice.attributes)
            players = PlayerFactory(opened.groups, Clock()).players(player, sample, load_opponent(opened, allow_code))

            def steps() -> Iterator[object]:
                """Yields whenever there is something new to see: after each reset, and after each step."""
                for episode_seed in opened.groups.seeds(stream_key(seed, Stream.SCORE), episodes):
                    yield (runner := EpisodeRunner(opened.groups, pool, players, [episode_seed]))
                    yield from runner.steps(max_steps)
                    played.extend(runner.episodes())

            if video is None:
                for _ in steps():
                    pass
            else:
                rate = getattr(shown, "metadata", {}).get("render_fps") or 30
                write_video(Path(video), (_frame(shown) for _ in steps()), rate)
    return Evaluation.of(played)


def _has_no_display() -> bool:
    return sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"} & os.environ.keys()


def _frame(env: object) -> np.ndarray:
    try:
        frame = np.asarray(env.render() if hasattr(env, "render") else None)
    except NotImplementedError:
        frame = np.asarray(None)
    except Exception as error:
        fault = Fault.of(error, "render")
        hint = " With no display, MuJoCo needs MUJOCO_GL=egl or osmesa." if "mujoco" in str(fault).lower() else ""
        raise Fault(f"{fault}{hint}") from error
    if frame.dtype.kind == "f" and ((frame >= 0) & (frame <= 1)).all():
        frame = np.round(255 * frame).astype(np.uint8)
    if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
        raise Fault("to be recorded, its render() must return a uint8 array of shape (height, width, 3).")
    # A grid with one pixel to a cell would be too small to see.
    zoom = _ZOOMED_SIDE // max(frame.shape[:2]) if max(frame.shape[:2]) < _TINY_SIDE else 1
    return frame[..., :3].repeat(zoom, axis=0).repeat(zoom, axis=1)


@contextlib.contextmanager
def _quiet_pygame() -> Iterator[None]:
    """Keep pygame's greeting off stdout, which is for results, and stop its complaint about a missing display."""
    # Not SDL's "dummy" driver, under which highway-env draws only black.
    variables = {"SDL_VIDEODRIVER": "offscreen"} if _has_no_display() else {}
    with contextlib.redirect_stdout(sys.stderr), mock.patch.dict(os.environ, variables):
        yield
