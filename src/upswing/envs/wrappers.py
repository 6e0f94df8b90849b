"""Wrappers that normalise or clip, behind which neither a score nor a policy is in the env's own units.

They are refused and not taken off, because what is wrapped around them, such as a clip to ±10, relies on their units.
"""

import logging
import re
from collections.abc import Iterator

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from upswing.core.errors import EnvError
from upswing.envs.adapters.base import OpenEnv

# Gymnasium, Stable-Baselines3, Tianshou and their copies all keep running statistics under these names.
_STATISTICS = {"obs_rms", "ob_rms", "return_rms", "ret_rms", "reward_rms"}
_CLIPS = {"ClipReward", "ClipRewardEnv"}
_KNOWN = {*_CLIPS, "NormalizeObservation", "NormalizeReward"}


def require_raw(env: OpenEnv, trained_through: bool) -> None:
    """Refuse an env with such wrappers. A policy that was `trained_through` them needs them, so it only warns."""
    if not (names := " and ".join(rescaling_wrappers(env.instance))):
        return
    problem = f"{env.name} is wrapped in {names}, so scores and the policy's inputs may not be in the env's units."
    if not trained_through:
        raise EnvError(
            f"{problem} Take that off, with any clipping that follows it. upswing normalises observations and scales "
            "rewards by itself, keeps the statistics in the policy, and has the setting clip_rewards."
        )
    logging.getLogger("upswing").warning(f"{problem} It stays on, because this run was trained through it.")


def rescaling_wrappers(env: object) -> list[str]:
    """The class names of such wrappers around an env, or around the envs inside a vector env."""
    return list(dict.fromkeys(_find(env)))


def _find(env: object) -> Iterator[str]:
    own = getattr(env, "__dict__", {})
    if isinstance(env, SyncVectorEnv):
        for one in env.envs:
            yield from _find(one)
    elif isinstance(env, AsyncVectorEnv):
        # A wrapper prints as <Outer<Inner<Env>>>, and little else can be learned from another process.
        yield from (name for text in env.call("__str__") for name in re.findall(r"<(\w+)(?=<)", text) if name in _KNOWN)
    elif hasattr(inner := own.get("env", own.get("venv")), "step"):
        if _STATISTICS & own.keys() or _CLIPS & {base.__name__ for base in type(env).__mro__}:
            yield type(env).__name__
        yield from _find(inner)
