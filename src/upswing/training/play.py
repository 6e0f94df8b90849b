"""`play`: watch a policy in a window, or record it."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from upswing.collect.scoring import Evaluation
from upswing.core.errors import EnvError, SettingError
from upswing.core.programs import persistent_cache
from upswing.core.seeding import Stream, env_seeds, stream_key
from upswing.envs.contract import Fault, blaming
from upswing.envs.local_pool import LocalPool
from upswing.envs.source import Source
from upswing.envs.stepped import SteppedJaxEnv
from upswing.networks.policy import Policy
from upswing.storage.video import check_video_path, write_video
from upswing.training.evaluation import as_setting, open_pair


def play(
    policy: Policy | str | os.PathLike[str],
    env: Any = None,
    video: str | os.PathLike[str] | None = None,
    *,
    episodes: int = 1,
    seed: int = 0,
    sample: bool = False,
    max_steps: int = 1000,
    allow_code: bool = False,
    **env_settings: Any,
) -> Evaluation:
    """Show episodes in the env's own window, or write them to a .gif or .mp4. Each is cut after `max_steps`."""
    episodes, seed = as_setting("episodes", episodes, "eval_episodes"), as_setting("seed", seed, "seed")
    max_steps = as_setting("max_steps", max_steps, "eval_max_steps")
    if video is not None:
        check_video_path(video := Path(video).expanduser())
    elif _has_no_display():
        raise SettingError("There is no display to open a window on. Record with --video FILE.gif instead.")
    mode = "human" if video is None else "rgb_array"
    played: list[tuple[float, int, bool]] = []
    with persistent_cache(), _quiet_pygame():
        policy, source = open_pair(policy, env, env_settings, allow_code, mode)
        with contextlib.closing(source), blaming(source.name, "while playing"):
            shown = _drawable(source, mode)
            seeds = env_seeds(stream_key(seed, Stream.SCORE), episodes)
            steps = itertools.chain.from_iterable(
                _episode(policy, source, shown, one, sample, max_steps, played) for one in seeds
            )
            if video is None:
                for _ in steps:
                    pass
            else:
                rate = getattr(shown, "metadata", {}).get("render_fps") or 30
                write_video(Path(video), (_frame(shown) for _ in steps), rate)
    returns, lengths, capped = zip(*played, strict=True)
    return Evaluation(list(returns), list(lengths), sum(capped))


def _has_no_display() -> bool:
    return sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"} & os.environ.keys()


def _drawable(source: Source, mode: str) -> Any:
    if source.kind == "vector":
        raise EnvError("play takes one env, not a vector env.")
    if source.kind == "compiled" and mode == "human":
        raise EnvError("A JAX env has no window. Record it with --video FILE.gif instead.")
    env = SteppedJaxEnv(source) if source.kind == "compiled" else source.env
    if mode == "human" and getattr(env, "render_mode", None) != mode:
        raise EnvError(f"{source.name} has no window: it must take render_mode='human', keep it, and draw in step().")
    return env


def _episode(
    policy: Policy, source: Source, env: Any, seed: int, sample: bool, max_steps: int, played: list[Any]
) -> Iterator[None]:
    """Yields whenever there is a new picture, and adds the episode's result to `played`."""
    pool, total = LocalPool([env], source.layouts, owned=False), 0.0
    observation = pool.reset([seed])
    for length in range(1, max_steps + 1):
        yield
        action = policy.act(source.layouts.observation.join(observation), sample=sample, seed=seed + length)
        actions = {leaf.name: leaf.find(action) for leaf in policy.action_layout.leaves}
        moved = pool.step(actions, active=np.ones(1, bool))
        observation, total = moved.observation, total + float(moved.reward[0])
        if ended := bool(moved.terminated[0] or moved.truncated[0]):
            break
    yield
    played.append((total, length, not ended))


def _frame(env: Any) -> np.ndarray:
    try:
        frame = np.asarray(env.render() if hasattr(env, "render") else None)
    except NotImplementedError:
        frame = np.asarray(None)
    except Exception as error:
        fault = Fault.of(error, "render")
        hint = " With no display, MuJoCo needs MUJOCO_GL=egl or osmesa." if "mujoco" in str(fault).lower() else ""
        raise Fault(f"{fault}{hint}") from error
    if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
        raise Fault("to be recorded, its render() must return a uint8 array of shape (height, width, 3).")
    return frame[..., :3]


@contextlib.contextmanager
def _quiet_pygame() -> Iterator[None]:
    """pygame greets on stdout, which is for results, and complains of a missing display that it does not need."""
    variables = {"SDL_VIDEODRIVER": "dummy"} if _has_no_display() else {}
    with contextlib.redirect_stdout(sys.stderr), mock.patch.dict(os.environ, variables):
        yield
