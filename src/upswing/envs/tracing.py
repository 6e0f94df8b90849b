"""A JAX env that is traced again whenever something that it reads has changed, as in a curriculum."""

import copy
from typing import Any

import jax

from upswing.core.clock import Clock
from upswing.core.programs import Program
from upswing.envs.attributes import Attributes
from upswing.envs.contract import Fault, blaming
from upswing.envs.jax_env import CompiledEnv
from upswing.envs.spec import AgentSpec
from upswing.envs.tasks import BUILT_IN

# One object per built-in task, so that a second run in this process traces nothing again.
_built_in: dict[tuple[Any, ...], CompiledEnv] = {}


class TracedEnv:
    def __init__(self, env: Any, name: str, layouts: AgentSpec, time_limit: int | None) -> None:
        self.env, self.name, self.layouts, self.time_limit = env, name, layouts, time_limit
        with blaming(name, "while being traced"):
            self._compiled = self._trace()
        self.note_attributes()

    def current(self) -> CompiledEnv:
        """The same object for as long as the env is unchanged."""
        if Attributes(self.env) != self._attributes:
            # The env's own jitted methods would still give their old traces.
            jax.clear_caches()
            with blaming(self.name, "after a change to its attributes"):
                compiled = self._trace()
                if compiled.state_shapes != self._compiled.state_shapes:
                    raise Fault("its state has other shapes or dtypes, so the episodes under way cannot go on.")
            self._compiled = compiled
            self.note_attributes()
        return self._compiled

    def note_attributes(self) -> None:
        """Call this after tracing, since what the env stores while it is traced is no change to it."""
        self._attributes = Attributes(self.env)

    def _trace(self) -> CompiledEnv:
        if type(self.env) not in BUILT_IN.values():
            return CompiledEnv(self.env, self.layouts, self.time_limit)
        key = type(self.env), Attributes(self.env), self.layouts, self.time_limit
        if key not in _built_in:
            _built_in[key] = CompiledEnv(copy.deepcopy(self.env), self.layouts, self.time_limit)
        return _built_in[key]


class EnvProgram:
    """A `Program` whose first static argument is the env as it now is."""

    def __init__(self, jitted: Any, clock: Clock, env: TracedEnv, *static: Any) -> None:
        self.jitted, self.clock, self.env, self._others = jitted, clock, env, static
        self._program: Program | None = None

    @property
    def static(self) -> tuple[Any, ...]:
        return self.env.current(), *self._others

    def __call__(self, *arguments: Any) -> Any:
        static = self.static
        if self._program and self._program.static[0] is static[0]:
            return self._program(*arguments)
        self._program = Program(self.jitted, self.clock, *static)
        result = self._program(*arguments)
        self.env.note_attributes()
        return result
