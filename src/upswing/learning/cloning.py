"""Behaviour cloning: fitting a policy's deterministic action to demonstrations."""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree, Scalar

from upswing.algorithms.parts.optimisers import AdamState, adam_state, adam_step, clip_norm
from upswing.core.clock import Clock
from upswing.core.programs import Program
from upswing.core.spaces import MASK, MEMORY, Arrays
from upswing.learning.demonstrations import Demonstrations
from upswing.maths.distributions import Beta, Categorical, Gaussian, Joint
from upswing.networks.encoder import Encoder
from upswing.networks.heads import BoxHead
from upswing.networks.policy import Memory, Policy
from upswing.networks.recurrent import Sequences

_LEARNING_RATE, _BATCH, _IMAGE_BATCH, _CHUNK = 5e-3, 256, 64, 512
# Errors beyond this share of an action's spread count linearly, so that a jump is not smeared over its neighbours.
_QUADRATIC_WITHIN = 0.1
# The share of each label that is spread over all the legal options, which RL could otherwise never try.
_LABEL_SMOOTHING = 0.03
# tanh and a Beta's mean reach a bound only in the limit.
_NEAREST_BOUND = 0.98
# A Beta's α + β, which gives a deviation of up to 7% of the range.
_CONCENTRATION = 50.0


class Minibatch(NamedTuple):
    view: Arrays
    follows: np.ndarray
    """Whether a row continues the episode of the one before it."""
    memory: Memory
    """For a recurrent policy, the state before each of the sequences that the rows come in."""


def _respond(policy: Policy, batch: Minibatch) -> tuple[Joint, Memory]:
    """The action distribution of each row, and the recurrent state after it."""
    before, sequences, encoder = None, None, policy.encoder
    if batch.memory is not None:
        sequences = Sequences(jnp.asarray(batch.follows), length := len(batch.follows) // len(batch.memory))
        before = jnp.repeat(batch.memory, length, axis=0) * batch.follows[:, None]
    hidden, after = policy.hidden(encoder(batch.view), encoder.images(batch.view), before, sequences)
    return policy.distribution_from(policy.output(hidden, None), batch.view.get(MASK)), after


def _box_loss(head: BoxHead, distribution: Gaussian | Beta, target: Array, spread: Array) -> Scalar:
    action, loss = distribution.mode(), jnp.zeros(())
    if isinstance(distribution, Beta):
        action = 2 * action - 1
        loss = 0.1 * jnp.mean(jnp.square(jnp.log((distribution.alpha + distribution.beta) / _CONCENTRATION)))
    elif head.family == "squashed":
        action = jnp.where(head.bounded, jnp.tanh(action), action)
    return loss + jnp.mean(jnp.sum(jnp.hypot((action - _reachable(head, target)) / spread, _QUADRATIC_WITHIN), axis=1))


def _reachable(head: BoxHead, target: Array) -> Array:
    return jnp.where(head.bounded & (head.family != "gaussian"), target.clip(-_NEAREST_BOUND, _NEAREST_BOUND), target)


def _choice_loss(distribution: Categorical, target: Array) -> Scalar:
    legal = distribution.log_probs > -1e8
    wanted = jax.nn.one_hot(target, legal.shape[-1]) * (1 - _LABEL_SMOOTHING)
    wanted += _LABEL_SMOOTHING / legal.sum(axis=-1, keepdims=True)
    return -jnp.mean(jnp.sum(jnp.where(legal, wanted * distribution.log_probs, 0), axis=(1, 2)))


@jax.jit
def _descend(
    policy: Policy, adam: AdamState, batch: Minibatch, targets: PyTree, spread: Array, rates: Array
) -> tuple[Policy, AdamState, Memory]:
    trained, rest = eqx.partition(policy.actor, eqx.is_inexact_array)
    vector, unflatten = ravel_pytree(trained)

    def with_vector(vector: Array) -> Policy:
        return dataclasses.replace(policy, actor=eqx.combine(unflatten(vector), rest))

    def loss(vector: Array) -> tuple[Scalar, Memory]:
        distribution, memory = _respond(with_vector(vector), batch)
        terms = [
            _box_loss(head, part, target, spread) if isinstance(head, BoxHead) else _choice_loss(part, target)
            for head, part, target in zip(policy.heads, distribution.parts, targets, strict=True)
        ]
        return sum(terms[1:], terms[0]), memory

    gradient, memory = jax.grad(loss, has_aux=True)(vector)
    vector, adam = adam_step(vector, clip_norm(gradient, 1.0), adam, rates, 1e-8)
    return with_vector(vector), adam, memory


@jax.jit
def _predict(policy: Policy, batch: Minibatch) -> tuple[Arrays, Memory]:
    distribution, memory = _respond(policy, batch)
    return policy.to_env(distribution.mode(), batch.view), memory


@jax.jit
def _observe(encoder: Encoder, view: Arrays, valid: Array) -> Encoder:
    return encoder.observe(view, valid)


class Cloner:
    """Trains an untrained policy, whose normaliser and output layer are first fitted to the demonstrations `first`."""

    def __init__(self, policy: Policy, first: Demonstrations, span: int, key: np.ndarray, clock: Clock) -> None:
        self._span, self._rng, self._clock = span if policy.actor.memory else 1, np.random.default_rng(key), clock
        self._descend, self._predict = Program(_descend, clock), Program(_predict, clock)
        policy = dataclasses.replace(policy, encoder=self._fitted(policy.encoder, first))
        self._encoder: Encoder = jax.device_get(policy.encoder)
        bias, gain = np.zeros_like(policy.actor.output.bias), np.ones_like(policy.actor.output.bias)
        self._spread, self.noise_unit = np.zeros(0, np.float32), np.ones_like(policy.actor.log_std)
        """For each Gaussian, the size that stands for half of its range."""
        if isinstance(head := policy.heads[0], BoxHead):
            target = first.targets(policy)[0]
            self._spread = np.maximum(target.std(axis=0), 0.02)
            if head.family == "beta":
                bias[: head.outputs], gain[: head.outputs] = _CONCENTRATION / 2, _CONCENTRATION / 4
            else:
                # An action that is not rescaled can be far from zero, and of any size.
                bias[: head.outputs], gain[: head.outputs] = target.mean(axis=0), np.maximum(self._spread, 1)
                self.noise_unit = gain[: head.outputs]
        self.policy = eqx.tree_at(lambda own: own.actor.output.bias, policy, bias)
        ones = jax.tree.map(np.ones_like, eqx.filter(policy.actor, eqx.is_inexact_array))
        rates = eqx.tree_at(lambda own: (own.output.weight, own.output.bias), ones, replace_fn=lambda x: x * gain)
        self._rates = _LEARNING_RATE * np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(rates)])
        self._adam = adam_state(jnp.asarray(self._rates))

    def fit(self, data: Demonstrations, steps: int) -> None:
        """Take gradient steps at a rate that falls to zero. With memory, this is truncated backpropagation in time."""
        policy, targets, span = self.policy, data.targets(self.policy), self._span
        lanes = max((_IMAGE_BATCH if policy.encoder.image_leaves else _BATCH) // span, min(span, 8))
        cursors, memory = self._rng.integers(len(data), size=lanes), self._no_memory(lanes)
        with self._clock.measure("learning"):
            for step in range(steps):
                rows = (cursors[:, None] + np.arange(span)).ravel() % len(data)
                rates = self._rates * np.float32(min((step + 1) / 50, (1 + math.cos(math.pi * step / steps)) / 2))
                given = self._minibatch(data, rows, memory), [part[rows] for part in targets], self._spread, rates
                policy, self._adam, after = self._descend(policy, self._adam, *given)
                if after is None:
                    cursors = self._rng.integers(len(data), size=lanes)
                else:
                    cursors, memory = cursors + span, np.asarray(after)[span - 1 :: span]
        self.policy = policy

    def predict(self, data: Demonstrations) -> tuple[Arrays, Arrays]:
        """The policy's action for each row, and under `MEMORY` any recurrent state that it has before the row."""
        memory, actions, states = self._no_memory(1), [], []
        for first in range(0, len(data), _CHUNK):
            rows = np.arange(first, first + _CHUNK) % len(data)
            action, after = jax.device_get(self._predict(self.policy, self._minibatch(data, rows, memory)))
            actions.append(action)
            if memory is not None:
                states.append(np.concatenate([memory, after[:-1]]) * ~data.starts[rows, None])
                memory = after[-1:]
        joined = jax.tree.map(lambda *parts: np.concatenate(parts)[: len(data)], *actions)
        return joined, {MEMORY: np.concatenate(states)[: len(data)]} if states else {}

    def _minibatch(self, data: Demonstrations, rows: np.ndarray, memory: Memory) -> Minibatch:
        return Minibatch(self._encoder.centred(data.views(rows, self._encoder.frames)), ~data.starts[rows], memory)

    def _no_memory(self, lanes: int) -> PyTree:
        return np.zeros((lanes, width), np.float32) if (width := self.policy.history.width) else None

    def _fitted(self, encoder: Encoder, data: Demonstrations) -> Encoder:
        """The normaliser of all the rows. Each chunk is spread over them all, as the first says what is an outlier."""
        count, observe = -(-len(data) // _CHUNK), Program(_observe, self._clock)
        for first in range(count):
            rows = first + count * np.arange(_CHUNK)
            view, valid = data.views(rows % len(data), encoder.frames), rows < len(data)
            if not first:
                encoder = encoder.with_origins_from(view, valid)
            encoder = observe(encoder, encoder.centred(view), valid[:, None])
        return encoder


def as_samples(policy: Policy, data: Demonstrations) -> tuple[np.ndarray, ...]:
    """The raw samples from which the policy would have made the demonstrated actions."""
    first, *rest = data.targets(policy)
    if isinstance(head := policy.heads[0], BoxHead) and head.family != "gaussian":
        inside = first.clip(-1 + 1e-5, 1 - 1e-5)
        first = (inside + 1) / 2 if head.family == "beta" else np.where(head.bounded, np.arctanh(inside), first)
    return first, *rest
