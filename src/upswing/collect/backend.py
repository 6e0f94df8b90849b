"""The two ways to run an env, compiled and on the host. Each gives a collector and an evaluator."""

import logging
import math
from dataclasses import replace

from upswing.collect.collector import Collector, Policies
from upswing.collect.compiled import CompiledCollector, CompiledEvaluator
from upswing.collect.evaluate import Evaluator
from upswing.collect.host import HostCollector, HostEvaluator
from upswing.core.clock import Clock
from upswing.core.errors import EnvError
from upswing.envs.adapters.base import OpenEnv
from upswing.envs.check import check_steps
from upswing.envs.compiled.tracing import TracedEnv
from upswing.envs.host.lendable_pool import LendablePool
from upswing.envs.host.placement import Placement
from upswing.envs.host.restarts import Restarts
from upswing.networks.policy import Policy

_TIMED_STEPS, _TIMED_SECONDS = 3, 0.5


class CompiledBackend:
    """Runs a JAX env inside compiled programs."""

    def __init__(self, env: OpenEnv, clock: Clock) -> None:
        self._env, self._clock, self._traced = env, clock, TracedEnv(env)

    def check(self, num_envs: int, has_spare_cores: bool) -> None:
        """Tracing the env has checked it already."""

    def collector(self, policies: Policies, num_envs: int, steps: int) -> Collector:
        return CompiledCollector(self._traced, policies, num_envs, steps, self._clock)

    def evaluator(self, max_steps: int | None, max_envs: int | None, opponent: Policy | None) -> Evaluator:
        return CompiledEvaluator(self._env, self._traced, max_steps, self._clock)


class HostBackend:
    """Steps pools of an env's copies from Python."""

    def __init__(self, env: OpenEnv, restarts: Restarts, clock: Clock) -> None:
        self._env, self._clock, self._placement = env, clock, Placement(env, restarts)
        self._lender: LendablePool | None = None

    def check(self, num_envs: int, has_spare_cores: bool) -> None:
        """Take a step to see that the env keeps its contract, and a few more if their time decides about workers."""
        is_timed = self._env.can_be_copied and num_envs > 1
        report = check_steps(self._placement, _TIMED_STEPS if is_timed else 1, _TIMED_SECONDS)
        for level, message in report.findings:
            if level == "error":
                raise EnvError(message)
            if level == "warning":
                logging.getLogger("upswing").warning(f"{self._env.name}: {message}")
        step_seconds = 1 / (report.steps_per_second or math.inf)
        self._placement = replace(self._placement, step_seconds=step_seconds, has_spare_cores=has_spare_cores)

    def collector(self, policies: Policies, num_envs: int, steps: int) -> Collector:
        pool = self._placement.open_pool(num_envs)
        # An env that is trained as one copy may be unable to exist twice, so evaluation borrows that copy.
        self._lender = LendablePool(pool) if num_envs == 1 and self._env.can_be_copied else None
        return HostCollector(pool, self._lender, policies, steps, self._placement.restarts, self._clock)

    def evaluator(self, max_steps: int | None, max_envs: int | None, opponent: Policy | None) -> Evaluator:
        return HostEvaluator(self._placement, self._lender, max_steps, max_envs, opponent, self._clock)


def open_backend(env: OpenEnv, restarts: Restarts, clock: Clock) -> CompiledBackend | HostBackend:
    return CompiledBackend(env, clock) if env.is_compiled else HostBackend(env, restarts, clock)
