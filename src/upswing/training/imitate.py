"""Starting a run from a clone of a controller or of a log."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import numpy as np

from upswing.collect.demonstrating import Demonstrator
from upswing.collect.evaluate import Evaluation, Evaluator
from upswing.core import references
from upswing.core.clock import Clock
from upswing.core.controllers import Controller, ControllerCopies
from upswing.core.errors import SettingError
from upswing.core.seeding import Stream, stream_key
from upswing.core.spaces import MASK
from upswing.core.types import Table
from upswing.envs.adapters.base import OpenEnv
from upswing.envs.host.placement import Placement
from upswing.learning.cloning import Cloner
from upswing.learning.demonstrations import Demonstrations
from upswing.learning.learner import LearnerState
from upswing.networks.heads import BoxHead
from upswing.networks.policy import Policy
from upswing.storage.step_log import StepLog, is_log, read_log
from upswing.training import clone_report
from upswing.training.config import Config
from upswing.training.gentle_start import noisiest_affordable
from upswing.training.logged_replay import with_replay_filled


class Effort(NamedTuple):
    """How much work goes into a clone. It does not depend on the run's length."""

    relabellings: int = 2
    """Rounds in which the clone acts, after the first, in which the controller does."""
    round_steps: int = 4000
    """The first round has twice as many."""
    gradient_steps: int = 6000
    episodes: int = 20
    """For each return that is measured."""
    noises: tuple[float, ...] = (0.02, 0.04, 0.08, 0.15, 0.3, 0.6)


EFFORT = Effort()
_RELABELLING_NOISE, _HELD_OUT_SHARE, _LEAST_ROWS = 0.1, 0.1, 10


class Imitation(NamedTuple):
    state: LearnerState
    report: Table
    """What summary.json has under `imitation`."""
    warnings: list[str]


def open_source(config: Config, env: OpenEnv) -> Controller | StepLog:
    """The controller or the log that the setting `imitate` names, once it is known to suit this env."""
    source = config.run.imitate
    if env.groups.multi_agent:
        raise SettingError(f"imitate needs an env with one agent, and {env.name} has several.")
    if config.network.previous_action:
        raise SettingError(
            "imitate does not work with previous_action, which a constraint on action_change turns on: a clone would "
            "learn to repeat its last action. Leave one of them out, or start from a controller with improve."
        )
    if references.is_placeholder(source):
        name = references.short_name(source)
        raise SettingError(f"This run has yet to clone the Python object {name}. In Python, pass it again as imitate=.")
    if is_log(source):
        spec, space = env.spec, env.space("observation", "single_" * hasattr(env.instance, "single_observation_space"))
        log = read_log(source, spec.policy, spec.action, bool(spec.mask), space)
        if spec.mask:
            log.observation.setdefault(MASK, np.ones((len(log), spec.action.options), bool))
        if len(log.starts) < _LEAST_ROWS:
            raise SettingError(f"{source} has {len(log.starts)} usable rows, and imitate needs {_LEAST_ROWS} or more.")
        return log
    if (controller := Controller(source)).is_built_in:
        raise SettingError(f"imitate cannot be {source}, which has nothing to teach. Name a controller or a log.")
    controller.load()
    return controller


@dataclass(frozen=True)
class Imitator:
    """Makes a run's first policy. `placement` gives the envs in which a controller can act."""

    source: Controller | StepLog
    config: Config
    placement: Callable[[], Placement]
    evaluator: Evaluator
    clock: Clock

    def clone_into(self, state: LearnerState) -> Imitation:
        """An untrained state with the clone as its policy and, for replay, a log's steps in its buffer."""
        if isinstance(self.source, Controller):
            cloner, report = self._clone_controller(self.source, state.agent.policy)
        else:
            cloner, report = self._clone_log(self.source, state.agent.policy)
            state, report["replayed_rows"] = with_replay_filled(state, self.config.algorithm, self.source, cloner)
        measuring_steps = []

        def play(policy: Policy, sample: bool) -> Evaluation:
            evaluation = self.evaluator.evaluate(policy, EFFORT.episodes, self._key(0), sample)
            report.setdefault("clone_return", evaluation.mean_return)
            measuring_steps.append(sum(evaluation.lengths))
            return evaluation

        given = self.config.network.initial_std
        noises = [given] if given else EFFORT.noises
        policy = noisiest_affordable([_with_noise(cloner, x, 1 if given else cloner.noise_unit) for x in noises], play)
        report |= {
            "std": np.exp(policy.actor.log_std).tolist(),
            "env_steps": report["env_steps"] + sum(measuring_steps),
        }
        warnings = [*report.pop("notes", ()), *clone_report.find_problems(report, bool(policy.history))]
        return Imitation(state._replace(agent=dataclasses.replace(state.agent, policy=policy)), report, warnings)

    def _clone_controller(self, controller: Controller, policy: Policy) -> tuple[Cloner, Table]:
        """DAgger (Ross et al. 2011): the controller labels the states that the clone visits. The best round wins."""
        limits = self.config.algorithm.num_envs, self.config.run.eval_max_steps
        with contextlib.closing(Demonstrator(self.placement(), controller, self.clock, *limits)) as teacher:
            data, _ = teacher.play(None, self._key(3), 1, 2 * EFFORT.round_steps)
            cloner, clones = self._cloner(policy, data), list[tuple[float, int, Policy]]()
            for index in range(EFFORT.relabellings + 1):
                if index:
                    driver = _with_noise(cloner, _RELABELLING_NOISE, cloner.noise_unit)
                    more, _ = teacher.play(driver, self._key(4 + index), 1, EFFORT.round_steps, sample=True)
                    data = Demonstrations.joined([data, more])
                cloner.fit(data, EFFORT.gradient_steps // (2 * EFFORT.relabellings if index else 2))
                _, returns = teacher.play(cloner.policy, self._key(4), EFFORT.episodes // 2)
                clones.append((float(np.mean(returns)), len(data), cloner.policy))
            # A controller's integral winds up while another acts, and its labels can then make the clone worse.
            _, rows, cloner.policy = max(clones, key=lambda clone: clone[:2])
            held_out, returns = teacher.play(None, self._key(2), EFFORT.episodes)
            visited, own_returns = teacher.play(cloner.policy, self._key(2), EFFORT.episodes)
        copies = ControllerCopies(controller, policy.observation_layout, policy.action_layout, 2)
        return cloner, {
            "source": controller.name,
            "kind": "controller",
            **_fit_report(cloner, rows, held_out),
            "fit_on_clone_episodes": _fit(cloner, visited),
            "has_state": clone_report.has_state(copies, held_out),
            "clone_return": float(np.mean(own_returns)),
            "source_return": float(np.mean(returns)),
            "left_out": {},
            "env_steps": teacher.steps,
        }

    def _clone_log(self, log: StepLog, policy: Policy) -> tuple[Cloner, Table]:
        whole = Demonstrations(log.observation, log.action, log.starts)
        is_held_out = hold_out(log.starts, np.random.default_rng(self._key(2)))
        data = whole.take(np.flatnonzero(~is_held_out))
        cloner = self._cloner(policy, data)
        cloner.fit(data, EFFORT.gradient_steps)
        return cloner, {
            "source": Path(references.name_of(self.config.run.imitate)).name,
            "kind": "log",
            **_fit_report(cloner, len(data), whole.take(np.flatnonzero(is_held_out))),
            "has_state": None,
            "source_return": log.mean_return,
            "left_out": dict(log.left_out),
            "env_steps": 0,
            "notes": log.notes,
        }

    def _cloner(self, policy: Policy, first: Demonstrations) -> Cloner:
        return Cloner(policy, first, self.config.network.memory_span, self._key(1), self.clock)

    def _key(self, index: int) -> np.ndarray:
        return stream_key(self.config.run.seed, Stream.START, index)


def hold_out(starts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mark a tenth of the episodes, or the last tenth of the rows if those episodes would take over a third of them."""
    episode = np.cumsum(starts) - 1
    count = episode[-1] + 1
    marked = np.isin(episode, rng.permutation(count)[: int(np.ceil(_HELD_OUT_SHARE * count))])
    return marked if marked.mean() <= 1 / 3 else np.arange(len(starts)) >= int((1 - _HELD_OUT_SHARE) * len(starts))


def _fit(cloner: Cloner, data: Demonstrations) -> Table:
    return clone_report.measure_fit(cloner.policy.action_layout, cloner.predict(data)[0], data.action)


def _fit_report(cloner: Cloner, rows: int, held_out: Demonstrations) -> Table:
    return {"rows": rows, "held_out_rows": len(held_out), "fit": _fit(cloner, held_out)}


def _with_noise(cloner: Cloner, noise: float, unit: np.ndarray | float) -> Policy:
    """The clone with this deviation, and with logits that are flatter the larger it is. Its own action is the same."""
    policy, actor = cloner.policy, cloner.policy.actor
    sharpness = [np.full(x.outputs, 1 if isinstance(x, BoxHead) else (0.15 / noise) ** 0.5) for x in policy.heads]
    factors = np.concatenate(sharpness, dtype=np.float32)
    log_std = np.full(actor.log_std.shape, np.log(noise * unit), np.float32)
    changed = np.asarray(actor.output.weight) * factors, np.asarray(actor.output.bias) * factors, log_std
    return eqx.tree_at(lambda x: (x.actor.output.weight, x.actor.output.bias, x.actor.log_std), policy, changed)
