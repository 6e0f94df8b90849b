"""A recipe for an env, which can be followed any number of times, here or in a worker."""

import functools
import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec

from upswing.core import references
from upswing.core.errors import EnvError, UpswingError, describe_exception, missing_extra
from upswing.envs import copy_index
from upswing.envs.atari import make_atari
from upswing.envs.registry import creator_of, make_from_spec, portable

_EXTRAS = {"gymnasium.envs.mujoco": "mujoco", "gymnasium.envs.box2d": "box2d"}


@dataclass(frozen=True)
class Maker:
    name: str
    recipe: Any
    """A Gymnasium spec, a class, a factory, or a reference to one."""
    kwargs: dict[str, Any]
    max_episode_steps: int | None
    atari: bool = False
    _made: list[Any] = field(default_factory=list, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        recipe = portable(self.recipe) if isinstance(self.recipe, EnvSpec) else self.recipe
        return Maker, (self.name, recipe, self.kwargs, self.max_episode_steps, self.atari)

    def make(self) -> Any:
        """A host env that no earlier call gave."""
        env = self.construct()
        self.claim(env)
        return env if isinstance(self.recipe, EnvSpec) else with_time_limit(env, self.max_episode_steps)

    def claim(self, env: Any) -> None:
        core = getattr(env, "unwrapped", env)
        if any(core is other for other in self._made):
            raise EnvError(
                f"{self.name} returned the same env twice, so its copies would disturb each other. "
                "Make a new env in each call, or pass the instance itself."
            )
        self._made.append(core)

    def construct(self) -> Any:
        """Whatever the recipe gives, which may be an env of any kind."""
        try:
            if self.atari:
                return with_time_limit(make_atari(self.recipe, self.kwargs), self.max_episode_steps)
            if isinstance(self.recipe, EnvSpec):
                creator, limit = creator_of(self.recipe), self.max_episode_steps
                make = functools.partial(make_from_spec, self.recipe, max_episode_steps=limit, **self.kwargs)
            else:
                make = functools.partial(creator := references.load(self.recipe), **self.kwargs)
            is_numbered = copy_index.is_asked_for(creator) and copy_index.ARGUMENT not in self.kwargs
            return copy_index.make_numbered(make) if is_numbered else make()
        except UpswingError:
            raise
        except Exception as error:
            entry_point = str(getattr(self.recipe, "entry_point", ""))
            for package, extra in _EXTRAS.items():
                if entry_point.startswith(package) and isinstance(error, gymnasium.error.DependencyNotInstalled):
                    raise EnvError(missing_extra(self.name, extra)) from error
            hint = " Its arguments come from env_kwargs." if isinstance(error, TypeError) else ""
            raise EnvError(f"Making {self.name} failed with {describe_exception(error)}.{hint}") from error

    def can_travel(self) -> bool:
        """Whether the recipe can be sent to another process. One that holds a lock or a socket cannot."""
        try:
            cloudpickle.dumps(self)
        except Exception:
            return False
        return True

    def rendering(self, mode: str) -> "Maker":
        """The same recipe with a `render_mode`, if it takes one."""
        if not isinstance(self.recipe, EnvSpec):
            parameters = inspect.signature(references.load(self.recipe)).parameters.values()
            if not any(p.name == "render_mode" or p.kind is p.VAR_KEYWORD for p in parameters):
                return self
        return replace(self, kwargs={**self.kwargs, "render_mode": mode})


def with_time_limit(env: Any, limit: int | None) -> Any:
    if limit is None:
        return env
    if hasattr(env, "possible_agents"):
        raise EnvError("max_episode_steps cannot reach inside a PettingZoo env. Give it its own limit, in env_kwargs.")
    if not isinstance(env, gymnasium.Env):
        raise EnvError(f"max_episode_steps needs {type(env).__name__} to be a subclass of gymnasium.Env.")
    return gymnasium.wrappers.TimeLimit(env, limit)
