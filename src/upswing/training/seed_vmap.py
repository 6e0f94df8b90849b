"""Seeds as one vmapped program. Each keeps its own loop for evaluating, saving and stopping."""

import contextlib
import functools
import operator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upswing.collect.compiled import CompiledCollector, scan_envs
from upswing.core.clock import Clock
from upswing.core.errors import SettingError, UpswingError
from upswing.core.programs import Program
from upswing.core.seeding import Stream
from upswing.training.learner import centred, learn
from upswing.training.loop import Loop
from upswing.training.progress import Show
from upswing.training.seed_result import SeedResult, Tally
from upswing.training.train import reopen


@functools.partial(jax.jit, static_argnums=(0, 1))
def _iterate(scanning: tuple[Any, ...], learning: tuple[Any, ...], *stacked: Any) -> Any:
    def one_seed(learner: Any, envs: Any, coefficients: Any, collect_key: Any, learn_key: Any, correlation: Any) -> Any:
        scanned = scan_envs(*scanning, learner.agent.policy, envs, collect_key, correlation)
        return scanned, learn(*learning, coefficients, learner, centred(learner.agent, scanned[1]), learn_key)

    return jax.vmap(one_seed)(*stacked)


def run_vmapped(folders: list[Path], changes: dict[str, Any], show: Show) -> list[SeedResult]:
    results: list[SeedResult] = []
    with contextlib.ExitStack() as resources:
        running: dict[Path, Loop] = {}
        for folder in folders:
            try:
                running[folder] = reopen(folder, changes, resources)
            except UpswingError as error:
                results.append(SeedResult.failed(folder, error))
        try:
            if running:
                _run_in_step(running, results, Tally(show))
        except BaseException as error:
            for loop in running.values():
                loop.rescue(error)
            raise
    return results


def _run_in_step(running: dict[Path, Loop], results: list[SeedResult], tally: Tally) -> None:
    """Move each seed from `running` to `results` as it ends. Its slice of the program runs on, and is ignored."""
    folders, loops = list(running), list(running.values())
    first, clock = loops[0].engine, Clock()
    assert isinstance(first.collector, CompiledCollector)
    if any(loop.config.stored() | {"seed": first.seed} != first.config.stored() for loop in loops):
        raise SettingError("These seeds no longer have the same settings, so they cannot be vmapped.")
    program = Program(_iterate, clock, first.collector.scan.static, first.learner.program.static)
    states = jax.tree.map(lambda *a: jnp.stack(a), *((x.state.learner, x.state.collector.arrays) for x in loops))
    outputs = None
    while True:
        for index, (folder, loop) in enumerate(zip(folders, loops, strict=True)):
            own = outputs and folder in running and jax.tree.map(operator.itemgetter(index), outputs)
            if folder in running and (result := _advance(folder, loop, own)):
                results.append(result)
                del running[folder]
            tally.note(folder, loop.state.step, loop.recent_return)
        if not running:
            return
        tally.show()
        before = clock.split()
        with clock.measure("learning"):
            scanned, learned = program(*states, *jax.tree.map(lambda *a: np.stack(a), *map(_inputs, loops)))
            states, outputs = (learned[0], scanned[0]), jax.device_get((scanned, learned))
        for part in ("learning", "compiling"):
            for loop in running.values():
                loop.engine.clock.add(part, clock.split()[part] - before[part])


def _inputs(loop: Loop) -> tuple[Any, ...]:
    engine, state = loop.engine, loop.state
    keys = engine.key(Stream.COLLECT, state), engine.key(Stream.LEARN, state)
    return engine.learner.coefficients(engine.progress(state)), *keys, engine.correlation(state)


def _advance(folder: Path, loop: Loop, outputs: Any) -> SeedResult | None:
    assert isinstance(loop.engine.collector, CompiledCollector)
    try:
        if outputs:
            collected = loop.engine.collector.inspect(outputs[0], loop.state.step)
            loop.accept(*loop.engine.account(loop.state, collected, outputs[1]))
        return SeedResult(folder, loop.finish(outcome).score) if (outcome := loop.outcome) else None
    except UpswingError as error:
        loop.rescue(error)
        return SeedResult.failed(folder, error)
