"""The learning half of an iteration: the stages and the algorithm's update, traced as one program."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from upswing.algorithms.algorithm import Algorithm, Metrics, join_metrics
from upswing.algorithms.replay.ring import with_nothing_pending, without_items, write_over
from upswing.core import references
from upswing.core.clock import Clock
from upswing.core.errors import DivergenceError, SettingError, UpswingError, describe_exception
from upswing.core.programs import Program, as_key
from upswing.core.rollout import Rollout
from upswing.core.seeding import child_key
from upswing.core.stored import stored
from upswing.envs.spec import AgentSpec
from upswing.learning.outliers import OutlierWarnings, WorstValues
from upswing.learning.stages import Context, Stage
from upswing.learning.stages.constraints import CostStatistics, Penalties, penalise_costs
from upswing.learning.stages.focus import with_focus
from upswing.learning.stages.normaliser import update_normaliser
from upswing.learning.stages.novelty import Novelty, add_novelty_bonus
from upswing.learning.stages.relevance import judge_relevance, no_evidence
from upswing.learning.stages.rewards import RewardStatistics, clip_rewards, scale_rewards, shrink_values
from upswing.learning.stages.stakes import no_usual_loss, shorten_quiet_updates
from upswing.maths.returns import RewardScaler
from upswing.networks.agent import Agent
from upswing.networks.layers import Builder
from upswing.networks.policy import Policy
from upswing.networks.previous_action import require_free_name
from upswing.settings.fields import settings_of
from upswing.settings.run import NetworkSettings
from upswing.settings.schedule import Schedule

STAGES = (
    Stage("clip", clip_rewards, lambda algorithm: algorithm.clip_rewards),
    Stage("rewards", scale_rewards, init=RewardStatistics.create),
    Stage("shrink", shrink_values, lambda algorithm: algorithm.scale_rewards and algorithm.reuse.stored > 0),
    Stage("normaliser", update_normaliser),
    Stage("novelty", add_novelty_bonus, lambda algorithm: algorithm.novelty_weight is not None, Novelty.create),
    Stage("focus", with_focus, lambda algorithm: algorithm.focuses_on_rollout),
    Stage("constraints", penalise_costs, lambda algorithm: False),
    Stage("stakes", shorten_quiet_updates, init=no_usual_loss),
    Stage("relevance", judge_relevance, init=no_evidence),
)
"""From the outermost to the one next to the algorithm's update."""

# The columns of metrics.csv that are filled in outside the update.
_RUN_COLUMNS = (
    *("step", "episodes", "episode_return", "episode_length", "eval_return", "learning_rate"),
    *("seconds", "cpu_seconds", "compile_seconds", "env_restarts", "eval_episodes", "eval_length", "update_share"),
)


@stored("agent", "algorithm", "stages")
class LearnerState(NamedTuple):
    agent: Agent
    algorithm: PyTree
    """The algorithm's own state, such as its optimiser's. It is None until `Learner.start` has compiled its `init`."""
    stages: dict[str, PyTree]
    """Each stage's state, by its name."""

    @classmethod
    def create(cls, algorithm: Algorithm, network: NetworkSettings, spec: AgentSpec, key: np.ndarray) -> "LearnerState":
        """Untrained networks for agents with these spaces. `algorithm.num_envs` is the number of their lanes."""
        if network.previous_action:
            require_free_name(spec.observation)
        builder = Builder(network, np.random.default_rng(key))
        policy = Policy.create(spec.policy, spec.action, builder, masked=bool(spec.mask))
        agent = Agent.create(policy, spec.observation.without(spec.policy), algorithm.critic_design, builder)
        agent = agent.with_auxiliary(algorithm.create_auxiliary(agent, as_key(child_key(key, 0))))
        stages = {x.name: x.init(agent, algorithm.num_envs, builder) for x in STAGES if x.applies(algorithm)}
        if spec.costs:
            stages["constraints"] = CostStatistics.create(spec.costs, algorithm.num_envs)
        return cls(agent, None, stages)

    def with_penalties(self, penalties: Penalties) -> "LearnerState":
        """The state with the constraints' multipliers for the next update."""
        stage = dataclasses.replace(self.stages["constraints"], penalties=penalties)
        return self._replace(stages=self.stages | {"constraints": stage})

    def with_episodes_restarted(self) -> "LearnerState":
        """The state without the discounted returns of the episodes that were under way."""

        def restart(part: PyTree) -> PyTree:
            return part._replace(discounted=jnp.zeros_like(part.discounted)) if isinstance(part, RewardScaler) else part

        return self._replace(stages=jax.tree.map(restart, self.stages, is_leaf=lambda x: isinstance(x, RewardScaler)))


class Learned(NamedTuple):
    """The result of one update."""

    state: LearnerState
    """Any replay buffer in it has only the new steps, until `Learner.commit`."""
    metrics: dict[str, Array]
    worst_values: WorstValues
    is_finite: Array


@jax.jit
def _learn(algorithm: Algorithm, state: LearnerState, rollout: Rollout, key: np.ndarray) -> Learned:
    stages, states, own = [x for x in STAGES if x.name in state.stages], dict(state.stages), state.algorithm
    before = own = with_nothing_pending(own)

    def run_from(index: int, context: Context) -> Context:
        nonlocal own
        if index == len(stages):
            agent, own, metrics = algorithm.update(context.agent, own, context.rollout, context.key)
            return context._replace(agent=agent, metrics=_checked(metrics, context.metrics))
        stage = stages[index]
        states[stage.name], context = stage.run(states[stage.name], context, functools.partial(run_from, index + 1))
        return context

    done = run_from(0, Context(algorithm, state.agent, rollout, as_key(key), {}))
    checked = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves((done.agent, done.rollout.reward_scale))])
    # JAX would sort the keys of a plain dict, and with them the columns of metrics.csv.
    metrics = collections.OrderedDict((name, jnp.float32(x).reshape(())) for name, x in done.metrics.items())
    worst_values, is_finite = jnp.concatenate(done.worst_values), jnp.isfinite(checked).all()
    own = without_items(own, before) if algorithm.reuse.stored else own
    return Learned(LearnerState(done.agent, own, states), metrics, worst_values, is_finite)


def _checked(own: Metrics, from_stages: Metrics) -> Metrics:
    """The metrics of the algorithm and the stages, if each of the algorithm's can be a column."""
    for name, value in own.items():
        if np.size(value) != 1:
            raise SettingError(
                f"The metric '{name}' has the shape {np.shape(value)}, and must be one number. Use batch.mean."
            )
    from_info = [name for name in own if name.startswith(("info/", "final_info/"))]
    return join_metrics(own, from_stages, (*_RUN_COLUMNS, *from_info))


def learn_traced(algorithm: Algorithm, state: LearnerState, rollout: Rollout, key: np.ndarray) -> Learned:
    """`Learner.learn` for use inside another program, such as one that is vmapped over seeds."""
    return _learn(algorithm, state, _centred(state.agent, rollout), key)


@functools.partial(jax.jit, static_argnums=0)
def _init(spec: AgentSpec, algorithm: Algorithm, agent: Agent) -> PyTree:
    blank = agent.policy.encoder.layout.zeros(1) | spec.blank(1)
    view = agent.policy.history.begin(agent.centred(jax.tree.map(jnp.asarray, blank)))
    flag, reward = jnp.zeros(1, bool), jnp.zeros(1, jnp.float32)
    distribution, bonus = agent.policy.distribution(view), None if algorithm.novelty_weight is None else reward
    row = Rollout(view, distribution.mode(), distribution, reward, flag, flag, view, flag, bonus=bonus)
    row = row._replace(costs=jnp.zeros((1, len(spec.costs.quantities)), jnp.float32) if spec.costs else None)
    shape = algorithm.rollout_steps, algorithm.num_envs
    example = jax.tree.map(lambda array: jnp.zeros((*shape, *array.shape[1:]), array.dtype), row)
    return algorithm.init(agent, example._replace(reward_scale=jnp.float32(1)))


class Learner:
    """Runs one policy's compiled update, and reads its results. `first` is the state that it starts from."""

    def __init__(self, algorithm: Algorithm, spec: AgentSpec, first: LearnerState, clock: Clock) -> None:
        self.algorithm, self.first, self._clock = algorithm, first, clock
        self._init, self._learn = Program(_init, clock, spec, effort="light"), Program(_learn, clock, effort="split")
        self._outliers = OutlierWarnings()
        self.meanwhile: Callable[[], None] | None = None
        """Work for this thread to do while another compiles or loads the first update."""

    def start(self) -> LearnerState:
        return self.first._replace(algorithm=self._call(self._init, self.algorithm.at(0), self.first.agent))

    def learn(self, algorithm: Algorithm, state: LearnerState, rollout: Rollout, key: np.ndarray) -> Learned:
        """One update. `algorithm` is `self.algorithm.at(progress)`, which has each schedule's present value."""
        with self._clock.measure("learning"):
            state = state._replace(agent=_with_origins(state.agent, rollout))
            if meanwhile := self.meanwhile:
                self.meanwhile = None
                # The real calls meet the same error, and say where it is.
                with contextlib.suppress(Exception), self._clock.measure("compiling"):
                    self.compile_ahead(algorithm, state, rollout, key)
                    meanwhile()
            learned = self._call(self._learn, algorithm, state, _centred(state.agent, rollout), key)
            learned.is_finite.block_until_ready()
            return learned

    def compile_ahead(self, algorithm: Algorithm, state: LearnerState, rollout: Rollout, key: np.ndarray) -> None:
        self._learn.compile_ahead(algorithm, state, _centred(state.agent, rollout), key)

    def commit(self, after: LearnerState, before: LearnerState) -> LearnerState:
        """Accept the update from `before` to `after`. Any replay buffer is written in place, so `before` loses it."""
        if not self.algorithm.reuse.stored:
            return after
        with self._clock.measure("learning"):
            return after._replace(algorithm=write_over(after.algorithm, before.algorithm))

    def read_metrics(self, learned: Learned, progress: float, step: int) -> dict[str, float]:
        """An update's metrics, with the learning rate and the value of each schedule. Raises if it diverged."""
        if not learned.is_finite:
            raise DivergenceError(
                f"Training diverged at step {step}: the networks are no longer finite. Lower learning_rate, keep "
                "max_grad_norm and the normalisation on, and check that the env's values stay under 1e15."
            )
        metrics = {name: np.asarray(value).item() for name, value in learned.metrics.items()}
        for name in settings_of(type(self.algorithm)):
            if isinstance(value := getattr(self.algorithm, name), Schedule) or name == "learning_rate":
                metrics.setdefault(name, value.at(progress) if isinstance(value, Schedule) else value)
        return metrics

    def warnings(self, learned: Learned, first_step: int, envs: int) -> tuple[str, ...]:
        """Any new warnings of outliers in the rollout, which was of `envs` envs and began after `first_step` steps."""
        worst = np.asarray(learned.worst_values)
        if not (worst[:, 0] > 1).any():
            return ()
        rows = np.arange(self.algorithm.rollout_steps * self.algorithm.num_envs)
        return self._outliers.of(worst, learned.state.agent, first_step + 1 + rows // (self.algorithm.num_envs // envs))

    def _call(self, program: Program, *arguments: PyTree) -> PyTree:
        try:
            return program(*arguments)
        except SettingError:
            raise
        except Exception as error:
            name = references.short_name(type(self.algorithm))
            raise UpswingError(f"The update of {name} failed with {describe_exception(error)}") from error


def _centred(agent: Agent, rollout: Rollout) -> Rollout:
    if not any(encoder.origins for encoder in agent.encoders):
        return rollout
    seen, final = agent.centred(rollout.observation), agent.centred(rollout.final_observation)
    return rollout._replace(observation=seen, final_observation=final)


def _with_origins(agent: Agent, rollout: Rollout) -> Agent:
    """Fit the encoders' origins to the first rollout. Until then their features were zero, whatever the origins."""
    if not any(x.normalise and x.origins and not x.moments.seen for x in agent.encoders):
        return agent
    valid = np.asarray(rollout.valid)
    return agent.with_encoders(
        *(x if x.moments.seen else x.with_origins_from(rollout.observation, valid) for x in agent.encoders)
    )
