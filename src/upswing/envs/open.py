"""Every way to name an env, resolved into one of four kinds: compiled, host, vector, or several agents."""

import functools
import inspect
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import gymnasium
from gymnasium.envs.registration import EnvSpec

from upswing.core import references
from upswing.core.errors import EnvError, SettingError
from upswing.core.spaces import MASK_KEY
from upswing.core.watchdog import SimulatorCall
from upswing.envs import atari
from upswing.envs.groups import AgentGroups, read_roster
from upswing.envs.gymnax_env import GymnaxEnv, is_gymnax
from upswing.envs.jax_env import CompiledEnv
from upswing.envs.local_pool import close_env
from upswing.envs.maker import Maker, with_time_limit
from upswing.envs.registry import OWN_ENVS, PORT_FROM_GYM, find_spec
from upswing.envs.restarts import Restarts
from upswing.envs.shares import START_SECONDS
from upswing.envs.spec import MASK_METHOD, AgentSpec, MaskSource, attribute_of, first_info
from upswing.envs.split_pool import Arrangement
from upswing.envs.tasks import BUILT_IN
from upswing.envs.tracing import TracedEnv
from upswing.envs.vector_pool import is_envpool, lanes_of, mask_source
from upswing.settings.run import EnvSettings

Kind = Literal["compiled", "host", "vector", "agents"]


@dataclass
class OpenEnv:
    name: str
    kind: Kind
    env: Any
    """One env of this kind. Where there is a `maker`, it is only a specimen, and is ours to close."""
    maker: Maker | None
    settings: EnvSettings
    time_limit: int | None
    step_seconds: float = 0.0
    """How long one step took in the checks at the start."""
    agent_keys: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The observation keys of agents whose saved policy fixes them."""
    has_spare_cores: bool = True
    most_copies: int | None = None
    """How many envs an evaluation may make."""
    placement: Literal["apart", "here"] | None = None
    """Where copies that disturb each other must go: each in a process of its own, or all in this one."""
    compared: set[Arrangement] = field(default_factory=set)
    """Those in which its copies were seen not to disturb each other."""
    closed: bool = False

    def space(self, role: str) -> Any:
        unbatched = self.kind == "vector" and not is_envpool(self.env)
        space = getattr(self.env, f"single_{role}_space" if unbatched else f"{role}_space", None)
        if space is None:
            raise EnvError(f"{self.name} has no {role}_space. Set it to a Gymnasium space.")
        if type(space).__module__.startswith("gym."):
            raise EnvError(f"{self.name} is written for the old gym package. {PORT_FROM_GYM}")
        return space

    @functools.cached_property
    def layouts(self) -> AgentSpec:
        with SimulatorCall(self.name, self.settings.worker_timeout):
            return AgentSpec.of(self.space("observation"), self.space("action"), self.settings, self._find_mask)

    @functools.cached_property
    def restarts(self) -> Restarts:
        possible = self.maker is not None and self.kind in ("host", "agents")
        return Restarts(self.settings.env_restarts if possible else 0, possible)

    @functools.cached_property
    def roster(self) -> AgentGroups:
        """In place of `layouts`, where there are several agents."""
        with SimulatorCall(self.name, self.settings.worker_timeout):
            return read_roster(self.env, self.name, self.settings, self.agent_keys)

    @property
    def learner_specs(self) -> list[tuple[AgentSpec, int]]:
        """For each policy that learns, its agents' spaces and how many agents of one env share it."""
        if self.kind == "agents":
            return [(group.layouts, len(group.agents)) for group in self.roster.learners.values()]
        return [(self.layouts, 1)]

    @property
    def form(self) -> AgentSpec | AgentGroups:
        return self.roster if self.kind == "agents" else self.layouts

    @property
    def usual_frames(self) -> int:
        return atari.FRAME_STACK if self.maker and self.maker.atari else 1

    @functools.cached_property
    def traced(self) -> TracedEnv:
        return TracedEnv(self.env, self.name, self.layouts, self.time_limit)

    @property
    def compiled(self) -> CompiledEnv:
        return self.traced.current()

    @property
    def fixed_lanes(self) -> int | None:
        """The number of envs, where it is not ours to choose."""
        if self.kind == "vector":
            return lanes_of(self.env)
        return 1 if self.kind != "compiled" and self.maker is None else None

    def close(self) -> None:
        if self.maker is not None and self.kind != "compiled" and not self.closed:
            self.closed = True
            close_env(self.env)

    def _find_mask(self) -> MaskSource | None:
        if self.kind == "vector":
            return mask_source(self.env)
        if callable(attribute_of(self.env, MASK_METHOD)):
            return "method"
        return "info" if self.kind == "host" and MASK_KEY in first_info(self.env) else None


def open_env(env: Any, settings: EnvSettings, render_mode: str | None = None) -> OpenEnv:
    name, limit, maker = references.short_name(env), settings.max_episode_steps, None
    if isinstance(env, str) and env in OWN_ENVS:
        maker = Maker(name, OWN_ENVS[env].entry_point, settings.env_kwargs, limit)
    elif isinstance(env, EnvSpec) or (isinstance(env, str) and not references.is_reference(env)):
        spec = find_spec(env) if isinstance(env, str) else env
        name, limit = spec.id, limit or spec.max_episode_steps
        is_classic = spec.id in BUILT_IN and "gymnasium.envs.classic_control" in str(spec.entry_point)
        is_plain = not (settings.env_kwargs or spec.additional_wrappers or spec.kwargs.keys() - {"render_mode"})
        if is_classic and is_plain and settings.backend == "auto":
            return _fitting(OpenEnv(name, "compiled", BUILT_IN[spec.id](), None, settings, limit))
        is_atari = settings.atari_protocol and atari.shows_atari_screen(spec, settings.env_kwargs)
        limit = limit or (atari.most_steps(spec, settings.env_kwargs) if is_atari else None)
        maker = Maker(name, spec, settings.env_kwargs, limit, is_atari)
    elif _is_recipe(references.load(env)):
        maker = Maker(name, references.anchor(env), settings.env_kwargs, limit)
    elif settings.env_kwargs:
        raise SettingError(f"env_kwargs needs an id, a class or a factory, but {name} is already made.")
    if maker and render_mode:
        maker = maker.rendering(render_mode)
    with SimulatorCall(name, max(settings.worker_timeout, START_SECONDS)):
        made = maker.construct() if maker else references.load(env)
    if name == "parallel_env" or not (isinstance(env, str | EnvSpec) or getattr(env, "__name__", "").isidentifier()):
        name = _name_of_made(made)
        maker = maker and replace(maker, name=name)
    made = GymnaxEnv(made) if is_gymnax(made) else made
    kind = _kind_of(made, name)
    if kind == "vector" and settings.max_episode_steps:
        raise SettingError("max_episode_steps cannot reach inside a vector env. Give its envs a TimeLimit instead.")
    if kind in ("host", "agents"):
        if maker:
            maker.claim(made)
        if not (maker and isinstance(maker.recipe, EnvSpec)):
            made = with_time_limit(made, limit)
    return _fitting(OpenEnv(name, kind, made, maker, settings, limit or _declared_limit(made)))


def _fitting(source: OpenEnv) -> OpenEnv:
    for name in ("sharing", "central_critic", "self_play", "opponent"):
        if source.kind != "agents" and getattr(source.settings, name) != getattr(EnvSettings, name):
            source.close()
            raise SettingError(f"{name} needs a PettingZoo parallel env, and {source.name} has only one agent.")
    return source


def _is_recipe(candidate: Any) -> bool:
    return isinstance(candidate, type) or (callable(candidate) and not hasattr(candidate, "step"))


def _name_of_made(env: Any) -> str:
    """An instance, a lambda or a partial has no name that says which env it is, and nor has a wrapper."""
    core = env[0] if is_gymnax(env) and isinstance(env, tuple) else getattr(env, "unwrapped", env)
    spec = getattr(core, "spec", None)
    declared = getattr(core, "metadata", {}).get("name") if hasattr(core, "possible_agents") else None
    return spec.id if isinstance(spec, EnvSpec) else str(declared or type(core).__name__)


def _kind_of(env: Any, name: str) -> Kind:
    if hasattr(env, "possible_agents"):
        if hasattr(env, "agent_iter"):
            raise EnvError(
                f"{name} has PettingZoo's turn-based API. Use its parallel_env, or turn_based_aec_to_parallel."
            )
        return "agents"
    if isinstance(env, gymnasium.vector.VectorEnv) or is_envpool(env):
        return "vector"
    if hasattr(env, "step_async"):
        raise EnvError(f"{name} is not a Gymnasium vector env. Pass the class or factory of one env instead.")
    if not (callable(getattr(env, "reset", None)) and callable(getattr(env, "step", None))):
        raise EnvError(f"{name} is not an env: it gives a {type(env).__name__}, which has no reset and step methods.")
    return "compiled" if _required_arguments(env.step) >= 3 else "host"


def _required_arguments(method: Any) -> int:
    try:
        parameters = inspect.signature(method).parameters.values()
    except ValueError:  # A method from a C extension has no signature.
        return 0
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)


def _declared_limit(env: Any) -> int | None:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return env._max_episode_steps
        env = env.env
    return None
