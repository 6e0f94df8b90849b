"""The compiled half of an iteration: scale the rewards, update, then move the normaliser."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upswing.algorithms.base import Algorithm, Metrics
from upswing.core import references
from upswing.core.clock import Clock
from upswing.core.errors import DivergenceError, UpswingError, describe_exception
from upswing.core.programs import Program, as_key
from upswing.core.rollout import Rollout
from upswing.envs.spec import AgentSpec
from upswing.learning.outliers import Reporter, fields_of, find_candidates
from upswing.learning.state import LearnerState
from upswing.maths.reward_limit import HEADROOM, RewardLimit, cut_rewards
from upswing.networks.agent import Agent
from upswing.networks.encoder import Encoder
from upswing.networks.focus import carry_over, focus, reward_unit, scale_values, silence_new_inputs, unfocus
from upswing.settings.schedule import Schedule


@jax.tree_util.register_pytree_node_class
class _Packed:
    """Named scalars as one array, because each array that crosses into or out of a program has a cost."""

    def __init__(self, names: tuple[str, ...], values: Any) -> None:
        """Any values beyond the named ones are `rest`."""
        self.names, self.values = names, values

    @property
    def rest(self) -> np.ndarray:
        return np.asarray(self.values)[len(self.names) :]

    def unpack(self) -> dict[str, Any]:
        return {name: self.values[index] for index, name in enumerate(self.names)}

    def tree_flatten(self) -> tuple[tuple[Any], tuple[str, ...]]:
        return (self.values,), self.names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], children: tuple[Any]) -> "_Packed":
        return cls(names, *children)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _init(algorithm: Algorithm, layouts: AgentSpec, coefficients: _Packed, agent: Agent) -> Any:
    view = agent.policy.history.begin(agent.centred(jax.tree.map(jnp.asarray, layouts.blank(1))))
    flag, reward = jnp.zeros(1, bool), jnp.zeros(1, jnp.float32)
    distribution, bonus = agent.policy.distribution(view), None if algorithm.novelty_weight is None else reward
    row = Rollout(view, distribution.mode(), distribution, reward, flag, flag, view, flag, bonus=bonus)
    shape = algorithm.rollout_steps, algorithm.num_envs
    example = jax.tree.map(lambda array: jnp.zeros((*shape, *array.shape[1:]), array.dtype), row)
    return algorithm.with_values(coefficients.unpack()).init(agent, example._replace(reward_scale=jnp.float32(1)))


@functools.partial(jax.jit, static_argnums=0)
def learn(
    algorithm: Algorithm, coefficients: _Packed, state: LearnerState, rollout: Rollout, key: Any
) -> tuple[LearnerState, _Packed]:
    algorithm = algorithm.with_values(coefficients.unpack())
    agent, rewards, unit = state.agent, state.rewards, jnp.float32(1)
    metrics: Metrics = {}
    if algorithm.clip_rewards:
        rollout = rollout._replace(reward=jnp.sign(rollout.reward))
    assert state.reward_limit
    reward_limit = state.reward_limit.observe(rollout.reward, rollout.valid)
    candidates = find_candidates(_normalising(agent), rollout, reward_limit.usual if algorithm.scale_rewards else None)
    if algorithm.scale_rewards:
        reward = cut_rewards(rollout.reward, rollout.terminated, reward_limit.usual, HEADROOM)
        rollout = rollout._replace(reward=reward, usual_reward=reward_limit.usual)
        rewards = rewards.rescaled(reward_limit.correction_since(state.reward_limit))
        rewards, local_scale = rewards.observe(rollout.reward, rollout.done, rollout.valid, algorithm.gamma)
        # A bonus keeps its own size, so the values that were learned from it cannot change their unit.
        unit = reward_unit(local_scale, rewards.scale) if algorithm.focus and state.novelty is None else unit
        metrics = {"reward_scale": rewards.scale * unit}
        if algorithm.replay:
            # Replay would take long to unlearn inflated values. A falling scale is left: it may be a first reward's.
            agent = scale_values(agent, rewards.shrinkage_since(state.rewards))
    scale = jnp.float32(metrics.get("reward_scale", 1))
    rollout = rollout._replace(reward=rollout.reward / scale, reward_scale=scale)
    weight = rollout.valid.reshape(-1).astype(jnp.float32)
    observed = [encoder and encoder.observe(rollout.observation, rollout.valid) for encoder in agent.encoders]
    # The normaliser stays as it was in the rollout. But the first had seen nothing, and a policy whose output layer is
    # still zero would have acted the same under any other.
    unfitted = ~jnp.any(agent.policy.actor.output.weight)

    def freeze(before: Any, after: Any) -> Any:
        return jax.tree.map(functools.partial(jnp.where, unfitted & (before.moments.seen == 0)), after, before)

    agent = agent.with_encoders(*(old and freeze(old, new) for old, new in zip(agent.encoders, observed, strict=True)))
    if (novelty := state.novelty) and algorithm.novelty_weight is not None:
        novelty_key = jax.random.fold_in(as_key(key), 2**30)
        novelty, bonus, metrics["novelty"] = novelty.reward(agent.policy.encoder, rollout, algorithm.gamma, novelty_key)
        rollout = rollout._replace(reward=rollout.reward + algorithm.novelty_weight * bonus, bonus=bonus)
    if algorithm.focus:
        agent = scale_values(focus(agent, rollout.observation, weight), 1 / unit)
    agent, own, logged = algorithm.update(agent, state.algorithm, rollout, as_key(key))
    if algorithm.focus:
        agent = scale_values(unfocus(agent), unit)
    agent = silence_new_inputs(agent, observed[0])
    if algorithm.focus:
        agent = carry_over(agent, observed[0], rollout.observation, weight)
    agent = agent.with_encoders(*observed)
    finite = jnp.isfinite(jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves((agent, scale))])).all()
    metrics = {**logged, **metrics, "finite": finite}
    values = jnp.stack([jnp.asarray(value, jnp.float32) for value in metrics.values()])
    packed = _Packed(tuple(metrics), jnp.concatenate([values, candidates.ravel()]))
    return LearnerState(agent, own, rewards, novelty, reward_limit), packed


def centred(agent: Agent, rollout: Rollout) -> Rollout:
    """A collector's rollout as `learn` takes it."""
    seen, final = agent.centred(rollout.observation), agent.centred(rollout.final_observation)
    return rollout._replace(observation=seen, final_observation=final)


def _normalising(agent: Agent) -> list[Encoder]:
    return [encoder for encoder in agent.encoders if encoder and encoder.normalise]


def _with_origins(agent: Agent, rollout: Rollout) -> Agent:
    """An encoder that has seen nothing gave zero features, so its origins can still be chosen."""
    if not any(encoder.origins and not encoder.moments.seen for encoder in _normalising(agent)):
        return agent
    valid = np.asarray(rollout.valid)
    return agent.with_encoders(
        *(x if not x or x.moments.seen else x.with_origins_from(rollout.observation, valid) for x in agent.encoders)
    )


class Learner:
    """The programs see the algorithm with its floats blanked, so a new value of any of them compiles nothing."""

    def __init__(self, algorithm: Algorithm, layouts: AgentSpec, first: LearnerState, clock: Clock) -> None:
        """`first` lacks the algorithm's own state, which takes compiling."""
        self.algorithm, self.clock, self._reporter = algorithm, clock, Reporter()
        self.first = first._replace(reward_limit=RewardLimit.around(float(first.rewards.moments.variance[0]) ** 0.5))
        blank = algorithm.with_values(dict.fromkeys(algorithm.coefficients(0), 0.0))
        self._init = Program(_init, clock, blank, layouts)
        self.program = Program(learn, clock, blank)

    def start(self) -> LearnerState:
        return self.first._replace(algorithm=self._call(self._init, self.coefficients(0), self.first.agent))

    def coefficients(self, progress: float) -> _Packed:
        values = self.algorithm.coefficients(progress)
        return _Packed(tuple(values), np.array(list(values.values()), np.float32))

    def learn(self, state: LearnerState, rollout: Rollout, progress: float, key: np.ndarray) -> Any:
        with self.clock.measure("learning"):
            state = state._replace(agent=_with_origins(state.agent, rollout))
            rollout = centred(state.agent, rollout)
            return jax.block_until_ready(self._call(self.program, self.coefficients(progress), state, rollout, key))

    def read_metrics(self, packed: _Packed, progress: float, step: int) -> dict[str, float]:
        """An update's metrics, with the value that each schedule had."""
        metrics = dict(zip(packed.names, np.asarray(packed.values)[: len(packed.names)].tolist(), strict=True))
        if not metrics.pop("finite"):
            raise DivergenceError(
                f"Training diverged at step {step}: the networks are no longer finite. Lower learning_rate, keep "
                "max_grad_norm and the normalisation on, and check that the env's values stay under 1e15."
            )
        values = self.algorithm.coefficients(progress)
        logged = [
            name for name in values if name == "learning_rate" or isinstance(getattr(self.algorithm, name), Schedule)
        ]
        return metrics | {name: values[name] for name in logged if name not in metrics}

    def warnings(self, learned: Any, first_step: int, envs: int) -> tuple[str, ...]:
        """What was amiss in the rollout of `envs` envs, which began after `first_step` steps."""
        state, candidates = learned[0], learned[1].rest.reshape(-1, 3)
        if not (candidates[:, 0] > 1).any():
            return ()
        rows = np.arange(self.algorithm.rollout_steps * self.algorithm.num_envs)
        steps = first_step + 1 + rows // (self.algorithm.num_envs // envs)
        return self._reporter.warnings(candidates, fields_of(_normalising(state.agent)), steps)

    def _call(self, program: Program, *arguments: Any) -> Any:
        try:
            return program(*arguments)
        except Exception as error:
            name = references.short_name(type(self.algorithm))
            raise UpswingError(f"The update of {name} failed with {describe_exception(error)}") from error
