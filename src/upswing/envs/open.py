"""`open_env`: make an env from any way of naming it, and choose its adapter."""

from collections.abc import Callable
from dataclasses import replace

from gymnasium.envs.registration import EnvSpec

from upswing.core import references
from upswing.core.errors import EnvError, SettingError
from upswing.core.types import EnvLike
from upswing.core.watchdog import SimulatorCall
from upswing.envs import atari
from upswing.envs.adapters.base import OpenEnv
from upswing.envs.adapters.gymnasium import GymnasiumAdapter, has_reset_and_step
from upswing.envs.adapters.gymnax import GymnaxAdapter, is_gymnax
from upswing.envs.adapters.jax import JaxAdapter, step_takes_key_and_state
from upswing.envs.adapters.pettingzoo import PettingZooAdapter, has_possible_agents
from upswing.envs.adapters.vector import VectorAdapter, is_vector_env
from upswing.envs.host.shards import START_SECONDS
from upswing.envs.maker import Maker, close_env
from upswing.envs.registry import OWN_ENVS, find_spec
from upswing.envs.tasks.classic import BUILT_IN
from upswing.settings.run import EnvSettings

ADAPTERS: tuple[tuple[Callable[[object], bool], type[OpenEnv]], ...] = (
    (is_gymnax, GymnaxAdapter),
    (has_possible_agents, PettingZooAdapter),
    (is_vector_env, VectorAdapter),
    (step_takes_key_and_state, JaxAdapter),
    (has_reset_and_step, GymnasiumAdapter),
)
"""How each env API is recognised, and its adapter. The first row that recognises an env takes it."""
_MULTI_AGENT_SETTINGS = ("sharing", "central_critic", "self_play", "opponent")


def open_env(env: EnvLike, settings: EnvSettings, render_mode: str | None = None) -> OpenEnv:
    """Open an id, a spec, a `file.py:Name`, a class, a factory or an instance. The caller closes the result."""
    maker = _find_maker(env := references.anchor(env), settings)
    if maker and render_mode:
        maker = maker.with_render_mode(render_mode)
    name = maker.name if maker else references.short_name(env)
    with SimulatorCall(name, max(settings.worker_timeout, START_SECONDS)):
        instance = maker.make() if maker else references.load(env)
    adapter = next((adapter for recognises, adapter in ADAPTERS if recognises(instance)), None)
    if name == "parallel_env" or not (isinstance(env, str | EnvSpec) or getattr(env, "__name__", "").isidentifier()):
        name = (adapter or OpenEnv).name_of(instance)
        maker = maker and replace(maker, name=name)
    if adapter is None:
        found = type(instance).__name__
        raise EnvError(f"{name} is not an env: it gives a {found}, which has no reset and step methods.")
    limit = maker.time_limit if maker else settings.max_episode_steps
    opened = adapter(name, instance, maker, settings, limit).adapted()
    if maker and not opened.is_compiled:
        opened.resources.callback(close_env, opened.instance)
    if opened.is_multi_agent and settings.constraints:
        opened.close()
        raise SettingError(f"constraints need an env with one agent, and {name} has several.")
    for setting in () if opened.is_multi_agent else _MULTI_AGENT_SETTINGS:
        if getattr(settings, setting) != getattr(EnvSettings, setting):
            opened.close()
            raise SettingError(f"{setting} needs a PettingZoo parallel env, and {name} has only one agent.")
    return opened


def _find_maker(env: EnvLike, settings: EnvSettings) -> Maker | None:
    """How to make the env, or None if it is already made."""
    name, kwargs, limit = references.short_name(env), settings.env_kwargs, settings.max_episode_steps
    if isinstance(env, str) and env in OWN_ENVS:
        own = OWN_ENVS[env]
        return Maker(name, own.entry_point, own.kwargs | kwargs, limit or own.max_episode_steps)
    if isinstance(env, EnvSpec) or (isinstance(env, str) and not references.is_reference(env)):
        spec = find_spec(env) if isinstance(env, str) else env
        limit = limit or spec.max_episode_steps
        is_classic = spec.id in BUILT_IN and "gymnasium.envs.classic_control" in str(spec.entry_point)
        is_unchanged = not (kwargs or spec.additional_wrappers or spec.kwargs.keys() - {"render_mode"})
        if is_classic and is_unchanged and settings.backend == "auto":
            return Maker(spec.id, BUILT_IN[spec.id], {}, limit)
        if settings.atari_protocol and atari.shows_atari_screen(spec, kwargs):
            return Maker(spec.id, spec, kwargs, limit or atari.time_limit(spec, kwargs), is_atari=True)
        return Maker(spec.id, spec, kwargs, limit)
    loaded = references.load(env)
    if isinstance(loaded, type) or (callable(loaded) and not hasattr(loaded, "step")):
        return Maker(name, env, kwargs, limit)
    if kwargs:
        raise SettingError(f"env_kwargs needs an id, a class or a factory, but {name} is already made.")
    return None
