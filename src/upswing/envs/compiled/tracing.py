"""A JAX env that is traced again whenever something that it reads has changed, as in a curriculum."""

import copy

import jax
from jaxtyping import PyTree

from upswing.core.clock import Clock
from upswing.core.programs import Program
from upswing.envs.adapters.base import OpenEnv
from upswing.envs.compiled.attributes import Attributes
from upswing.envs.compiled.env import CompiledEnv
from upswing.envs.contract import Fault, locating_faults
from upswing.envs.tasks.classic import BUILT_IN

# One object per built-in task, so that a second run in this process traces nothing again.
_built_in: dict[tuple[object, ...], CompiledEnv] = {}


class TracedEnv:
    def __init__(self, env: OpenEnv) -> None:
        self.env = env
        with locating_faults(env.name, "while being traced"):
            self._compiled = self._trace()
        self.note_attributes()

    def current(self) -> CompiledEnv:
        """The env as it now is. This is the same object for as long as the env is unchanged."""
        if Attributes(self.env.instance) != self._attributes:
            # The env's own jitted methods would still give their old traces.
            jax.clear_caches()
            with locating_faults(self.env.name, "after a change to its attributes"):
                compiled = self._trace()
                if compiled.state_shapes != self._compiled.state_shapes:
                    raise Fault("its state has other shapes or dtypes, so the episodes under way cannot go on.")
            self._compiled = compiled
            self.note_attributes()
        return self._compiled

    def note_attributes(self) -> None:
        """Take the present attributes as unchanged. Call this after tracing, since an env may store values then."""
        self._attributes = Attributes(self.env.instance)

    def _trace(self) -> CompiledEnv:
        instance, spec, limit = self.env.instance, self.env.spec, self.env.time_limit
        if type(instance) not in BUILT_IN.values():
            return CompiledEnv(instance, spec, limit)
        if (key := (type(instance), Attributes(instance), spec, limit)) not in _built_in:
            _built_in[key] = CompiledEnv(copy.deepcopy(instance), spec, limit)
        return _built_in[key]


class EnvProgram:
    """A `Program` whose first static argument is the env as it now is."""

    def __init__(self, jitted: jax.stages.Wrapped, clock: Clock, env: TracedEnv, *static: object) -> None:
        self.jitted, self.clock, self.env, self._others = jitted, clock, env, static
        self._program: Program | None = None

    @property
    def static(self) -> tuple[object, ...]:
        return self.env.current(), *self._others

    def __call__(self, *arguments: PyTree) -> PyTree:
        static = self.static
        if self._program and self._program.static[0] is static[0]:
            return self._program(*arguments)
        self._program = Program(self.jitted, self.clock, *static)
        result = self._program(*arguments)
        self.env.note_attributes()
        return result
