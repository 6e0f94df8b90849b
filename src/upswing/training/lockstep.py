"""The iterations of several seeds on one JAX env, as one vmapped program."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upswing.collect.compiled import CompiledCollector, scan_envs
from upswing.core.clock import Clock
from upswing.core.errors import SettingError
from upswing.core.programs import Program
from upswing.core.seeding import Stream
from upswing.learning.learner import learn_traced
from upswing.training.loop import Loop


@functools.partial(jax.jit, static_argnums=0)
def _iterate(scanning: tuple[Any, ...], *stacked: Any) -> Any:
    def one_seed(learner: Any, envs: Any, coefficients: Any, collect_key: Any, learn_key: Any, correlation: Any) -> Any:
        scanned = scan_envs(*scanning, learner.agent.policy, envs, collect_key, correlation)
        return scanned, learn_traced(coefficients, learner, scanned[1], learn_key)

    return jax.vmap(one_seed)(*stacked)


class Lockstep:
    """Advances the loops of several seeds together. The slice of a seed that has ended runs on, and is ignored."""

    def __init__(self, loops: list[Loop]) -> None:
        self._loops, self._clock, first = loops, Clock(), loops[0].engine
        assert isinstance(first.collector, CompiledCollector)
        if any(loop.config.stored() | {"seed": first.seed} != first.config.stored() for loop in loops):
            raise SettingError("These seeds no longer have the same settings, so they cannot be vmapped.")
        self._program = Program(_iterate, self._clock, first.collector.scan.static)
        own = ((loop.state.learner, loop.state.collector.arrays) for loop in loops)
        self._states = jax.tree.map(lambda *a: jnp.stack(a), *own)

    def advance(self, running: list[Loop]) -> list[Callable[[], None]]:
        """Run one iteration. For each `running` loop, give the call that has it accept the result, or raise."""
        before = self._clock.seconds()
        with self._clock.measure("learning"):
            inputs = jax.tree.map(lambda *a: np.stack(a), *map(_inputs, self._loops))
            scanned, learned = self._program(*self._states, *inputs)
            self._states, outputs = (learned[0], scanned[0]), jax.device_get((scanned, learned))
        for part in ("learning", "compiling"):
            for loop in running:
                loop.engine.clock.add(part, self._clock.seconds()[part] - before[part])
        return [functools.partial(_accept, loop, outputs, self._loops.index(loop)) for loop in running]


def _inputs(loop: Loop) -> tuple[Any, ...]:
    engine, state = loop.engine, loop.state
    keys = engine.key(Stream.COLLECT, state), engine.key(Stream.LEARN, state)
    return engine.learner.algorithm.at(engine.progress(state)), *keys, engine.correlation(state)


def _accept(loop: Loop, outputs: Any, index: int) -> None:
    assert isinstance(loop.engine.collector, CompiledCollector)
    scanned, learned = jax.tree.map(operator.itemgetter(index), outputs)
    loop.accept(*loop.engine.account(loop.state, loop.engine.collector.inspect(scanned, loop.state.step), learned))
