"""Sending a Gymnasium id or spec to a worker process, which has not run the script that registered it."""

import contextlib
import sys
from dataclasses import dataclass

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from upswing.core import references
from upswing.envs.registry import find_spec


@dataclass(frozen=True)
class Registration:
    """A Gymnasium id or spec, with all that another process needs to make the env."""

    env: str | EnvSpec
    spec: EnvSpec
    script: dict[str, object]
    """What the spec names as `__main__:Name`."""

    @classmethod
    def of(cls, env: object) -> "Registration | None":
        """The registration of `env`. None if it is not in the registry, or is a `module:Id`, which needs none."""
        if isinstance(env, str) and ":" not in env:
            find_spec(env)
        spec = gymnasium.registry.get(env) if isinstance(env, str) else env
        if not (isinstance(env, str | EnvSpec) and isinstance(spec, EnvSpec)):
            return None
        in_script = [name for name in _entry_points(spec) if isinstance(name, str) and name.startswith("__main__:")]
        return cls(env, spec, {references.short_name(name): references.load(name) for name in in_script})

    @property
    def code(self) -> list[object]:
        """The env's and its wrappers' classes or factories, or references to them."""
        return [*_entry_points(self.spec), *self.script.values()]

    @property
    def arguments(self) -> list[object]:
        """The arguments that the env and its wrappers are made with."""
        wrappers = [wrapper.kwargs for wrapper in self.spec.additional_wrappers]
        return [self.spec.kwargs, self.spec.max_episode_steps, wrappers]

    def install(self) -> str | EnvSpec:
        """Register the env in this process as it was in the sender, and give its id or spec."""
        vars(sys.modules["__main__"]).update(self.script)
        if isinstance(self.env, str) and gymnasium.registry.get(self.env) is not self.spec:
            # A package registers its ids when it is imported, so that comes first. Making the env reports a failure.
            with contextlib.suppress(Exception):
                load_env_creator(str(self.spec.entry_point))
            gymnasium.registry[self.env] = self.spec
        return self.env


def _entry_points(spec: EnvSpec) -> list[object]:
    return [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
