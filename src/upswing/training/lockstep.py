"""The iterations of several seeds on one JAX env, as one vmapped program."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from upswing.collect.compiled import CompiledCollector, scan_envs
from upswing.core.clock import Clock
from upswing.core.errors import SettingError
from upswing.core.programs import Program
from upswing.envs.compiled.env import CompiledEnv
from upswing.learning.learner import learn_traced
from upswing.training.iteration import account, collect_and_learn, make_plan
from upswing.training.loop import Loop


@functools.partial(jax.jit, static_argnums=(0, 1))
def _iterate(env: CompiledEnv, steps: int, learners: PyTree, envs: PyTree, plans: PyTree) -> PyTree:
    """Each of the last three arguments has a leading axis of seeds."""
    collect, learn = functools.partial(scan_envs, env, steps), lambda name, *arguments: learn_traced(*arguments)
    return jax.vmap(functools.partial(collect_and_learn, collect, learn))(learners, envs, plans)


class Lockstep:
    """Advances the loops of several seeds together. The slice of a seed that has ended runs on, and is ignored."""

    def __init__(self, loops: list[Loop]) -> None:
        self._loops, self._clock, first = loops, Clock(), loops[0].config
        if any(loop.config.stored() | {"seed": first.run.seed} != first.stored() for loop in loops):
            raise SettingError("These seeds no longer have the same settings, so they cannot be vmapped.")
        self._program = Program(_iterate, self._clock, *_collector(loops[0]).scan.static)
        own = ((loop.state.learners, loop.state.collector) for loop in loops)
        self._states = jax.tree.map(lambda *arrays: jnp.stack(arrays), *own)

    def advance(self, running: list[Loop]) -> list[Callable[[], None]]:
        """Run one iteration. For each `running` loop, give the call that has it accept the result, or raise."""
        before = self._clock.seconds()
        with self._clock.measure("learning"):
            plans = jax.tree.map(lambda *arrays: np.stack(arrays), *(make_plan(x.engine, x.state) for x in self._loops))
            scanned, updates = self._program(*self._states, plans)
            self._states = {name: update.state for name, update in updates.items()}, scanned.state
            outputs = jax.device_get((scanned, updates))
        for part in ("learning", "compiling"):
            for loop in running:
                loop.engine.clock.add(part, self._clock.seconds()[part] - before[part])
        return [functools.partial(_accept, loop, outputs, self._loops.index(loop)) for loop in running]


def _collector(loop: Loop) -> CompiledCollector:
    assert isinstance(loop.engine.collector, CompiledCollector)
    return loop.engine.collector


def _accept(loop: Loop, outputs: PyTree, index: int) -> None:
    scanned, updates = jax.tree.map(operator.itemgetter(index), outputs)
    loop.accept(*account(loop.engine, loop.state, _collector(loop).inspect(scanned, loop.state.step), updates))
