"""Compiling a run's programs beside each other and beside other work, before they are needed."""

import contextlib
import functools

import numpy as np

from upswing.algorithms.algorithm import Algorithm
from upswing.collect.compiled import CompiledCollector, CompiledEvaluator
from upswing.core.machine import available_cores
from upswing.core.rollout import Rollout
from upswing.core.seeding import Stream, stream_key
from upswing.envs.groups import ALL
from upswing.learning.learner import LearnerState
from upswing.networks.policy import Policy
from upswing.storage.policy_file import compile_saving
from upswing.training.engine import Engine
from upswing.training.iteration import collect_and_learn, make_plan
from upswing.training.recorder import Recorder
from upswing.training.state import RunState


def compile_start(engine: Engine, saves: bool) -> None:
    """Give the other cores the programs that need no run's state, while this thread makes that state."""
    if isinstance(engine.collector, CompiledCollector) and _has_other_cores(engine):
        # The real call meets the same error, and says where it is.
        with contextlib.suppress(Exception):
            engine.collector.compile_start(stream_key(engine.config.run.seed, Stream.RESET, 0))
            if saves:
                compile_saving(engine.learners[ALL].first.agent.policy)


def compile_ahead(engine: Engine, state: RunState, recorder: Recorder | None) -> None:
    """Go through an iteration without running it. Each program compiles, or loads, while this thread goes on."""
    if not _has_other_cores(engine):
        return
    if not isinstance(engine.collector, CompiledCollector):
        # Only a real rollout gives a host env's shapes, so its update has to wait for one.
        if recorder and (learner := engine.learners.get(ALL)):
            learner.meanwhile = functools.partial(_prepare_saving, learner.first.agent.policy, recorder)
        return

    def learn(name: str, algorithm: Algorithm, own: LearnerState, rollout: Rollout, key: np.ndarray) -> None:
        engine.learners[name].compile_ahead(algorithm, own, rollout, key)

    # The real iteration meets the same error, and says where it is.
    with contextlib.suppress(Exception):
        if isinstance(engine.evaluator, CompiledEvaluator) and (engine.evaluates or engine.config.run.score_episodes):
            engine.evaluator.compile_ahead(engine.policy(state))
        # The update takes longest to trace, so it comes after the two that can compile meanwhile.
        plan = make_plan(engine, state)
        collect_and_learn(engine.collector.compile_ahead, learn, state.learners, state.collector, plan)
        if recorder:
            recorder.get_ready()


def _prepare_saving(policy: Policy, recorder: Recorder) -> None:
    compile_saving(policy)
    recorder.get_ready()


def _has_other_cores(engine: Engine) -> bool:
    return engine.has_spare_cores and available_cores() > 1
