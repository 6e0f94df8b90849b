"""A Gymnasium id or spec on its way to a worker process, which has not run the script that registered it."""

import contextlib
import sys
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from upswing.core import references
from upswing.envs.registry import find_spec


@dataclass(frozen=True)
class Registration:
    env: str | EnvSpec
    spec: EnvSpec
    script: dict[str, Any]
    """What the spec names as `__main__:Name`."""

    @classmethod
    def of(cls, env: Any) -> "Registration | None":
        """None for an env that is not in Gymnasium's registry, and for `module:Id`, which says how to get there."""
        if isinstance(env, str) and ":" not in env:
            find_spec(env)
        spec = gymnasium.registry.get(env) if isinstance(env, str) else env
        if not isinstance(spec, EnvSpec):
            return None
        in_script = [name for name in _entry_points(spec) if isinstance(name, str) and name.startswith("__main__:")]
        return cls(env, spec, {references.short_name(name): references.load(name) for name in in_script})

    @property
    def code(self) -> list[Any]:
        """The env's and its wrappers' classes or factories, or references to them."""
        return [*_entry_points(self.spec), *self.script.values()]

    @property
    def arguments(self) -> list[Any]:
        wrappers = [wrapper.kwargs for wrapper in self.spec.additional_wrappers]
        return [self.spec.kwargs, self.spec.max_episode_steps, wrappers]

    def install(self) -> str | EnvSpec:
        """Make `env` mean here what it meant where this was made, and give it."""
        vars(sys.modules["__main__"]).update(self.script)
        if isinstance(self.env, str) and gymnasium.registry.get(self.env) is not self.spec:
            # A package registers its ids when it is imported, so that comes first. Making the env reports a failure.
            with contextlib.suppress(Exception):
                load_env_creator(str(self.spec.entry_point))
            gymnasium.registry[self.env] = self.spec
        return self.env


def _entry_points(spec: EnvSpec) -> list[Any]:
    return [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
