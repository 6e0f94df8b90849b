"""The replay buffer: the newest rollouts, from which sequences of consecutive steps are drawn.

It keeps each observation once, as a *frame*. With k stacked frames, a step holds the places of k + 1 of them: the first
k are the view that it acted on, and the last k are the view that it led to. So an episode needs one frame for each step
and one for its start, and a truncated one has its true final observation.
"""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, PyTree, Scalar, ScalarLike

from upswing.algorithms.replay.ring import Ring, with_nothing_pending
from upswing.core.rollout import CostPrices, Rollout
from upswing.core.spaces import Arrays
from upswing.core.stored import stored
from upswing.maths.outliers import cut_rewards
from upswing.networks.history import History

SHORTEST_EPISODE = 8
"""There are frames for episodes of this mean length. With shorter ones the oldest steps go sooner, by up to half."""


@stored("rollout", "places")
class Steps(NamedTuple):
    rollout: Rollout
    """With empty views."""
    places: Int[Array, "*time lane frames"]
    """Where each step's frames are."""

    @classmethod
    def of(cls, rollout: Rollout, places: Array) -> "Steps":
        return cls(_kept(rollout)._replace(observation={}, final_observation={}), places)


class ReplayBuffer(eqx.Module):
    """Observations, rewards, bonuses and costs are in the env's units, since their scales change."""

    steps: Ring
    """Of `Steps`. An item is a row: one step of every lane."""
    frames: Ring
    held: Int[Array, ""]
    """How many of the newest rows can be drawn."""
    seen: Int[Array, ""]
    """How many rows have been added, up to as many as there is room for."""
    history: History = eqx.field(static=True)

    @classmethod
    def empty(cls, example: Rollout, samples: int, history: History) -> "ReplayBuffer":
        (steps, lanes), depth = example.reward.shape, history.frames + 1
        length = steps * -(-samples // (steps * lanes))
        rows = Steps.of(example, jnp.zeros((steps, lanes, depth), jnp.int32))
        frames = jax.tree.map(lambda array: array.reshape(-1, *array.shape[3:]), _frames_of(example, history))
        # The last term is the most that one rollout and the views that it continues can need.
        room = lanes * (length + length // SHORTEST_EPISODE + depth * (steps + history.frames))
        return cls(Ring.empty(rows, length), Ring.empty(frames, room), jnp.int32(0), jnp.int32(0), history)

    @property
    def shape(self) -> tuple[int, int]:
        """The rows that there is room for, and the lanes."""
        return self.steps.items.places.shape[:2]

    def add(self, rollout: Rollout, bonus_weight: ScalarLike | None = None) -> "ReplayBuffer":
        assert rollout.reward_scale is not None
        reward = rollout.reward - _bonus(rollout, bonus_weight) + rollout.penalty(rollout.cost_prices)
        # No return may run on past a rollout's end: what follows is the oldest row, or a resumed run's new episode.
        truncated = jnp.asarray(rollout.truncated).at[-1].set(True)
        return self._append(rollout._replace(reward=reward * rollout.reward_scale, truncated=truncated))

    @jax.jit
    def extended(self, raw: Rollout) -> "ReplayBuffer":
        """A copy with many rollouts' worth of rows added as they are, in the env's units. Nothing may be pending."""

        def add(buffer: ReplayBuffer, rollout: Rollout) -> tuple[ReplayBuffer, None]:
            buffer = with_nothing_pending(buffer)._append(rollout)
            return dataclasses.replace(buffer, steps=buffer.steps.written(), frames=buffer.frames.written()), None

        steps = len(self.steps.pending.places)
        return jax.lax.scan(add, self, jax.tree.map(lambda a: a.reshape(-1, steps, *a.shape[1:]), _kept(raw)))[0]

    def has_seen(self, samples: int) -> Bool[Array, ""]:
        """Whether it has been given that many samples, or as many as it has room for."""
        length, lanes = self.shape
        return self.seen >= min(-(-samples // lanes), length)

    def rows(self, units: Rollout) -> tuple[Rollout, Int[Array, "time 1"]]:
        """All the rows in the ring's order, with rewards as in `units` but for any bonus, and each row's age.

        They have no views, and those that cannot be drawn are padding.
        """
        rows, length = self.steps.written().items.rollout, self.shape[0]
        age = (self.steps.next - 1 - jnp.arange(length, dtype=jnp.int32)[:, None]) % length
        reward = rows.reward / units.reward_scale - rows.penalty(units.cost_prices)
        return rows._replace(reward=reward, valid=rows.valid & (age < self.held)), age

    def episodes_begun(self, rows: Int[Array, ""]) -> Scalar:
        """How many began in the newest `rows`, in the mean lane. Each took one frame more than its steps."""
        length, lanes = self.shape
        ends = self.steps.take((self.steps.next - 1 - jnp.stack([rows, 0])) % length).places[:, -1, -1]
        return (ends[1] - ends[0]) % self.frames.capacity / lanes - rows

    def draw(
        self,
        key: PRNGKeyArray,
        steps: int,
        count: int,
        recency: ScalarLike,
        reward_scale: Array,
        bonus_weight: ScalarLike | None = None,
        usual_reward: Array | None = None,
        cost_prices: CostPrices | None = None,
    ) -> Rollout:
        """`count` sequences as the lanes of a rollout. Each ends u^(1 + recency) of the way back, for a uniform u.

        Rewards are cut to `usual_reward`: one that is replayed hundreds of times needs no headroom to be learned from.
        """
        (age_key, lane_key), (length, lanes) = jax.random.split(key), self.shape
        age = (self.held * jax.random.uniform(age_key, (count,), jnp.float32) ** (1 + recency)).astype(jnp.int32)
        time = (self.steps.next - self.held + (jnp.arange(-steps, 0)[:, None] - age) % self.held) % length
        drawn, places = self.steps.take(time, jax.random.randint(lane_key, (count,), 0, lanes))
        before, after = self._views(places[..., :-1]), self._views(places[..., 1:])
        reward = drawn.reward if usual_reward is None else cut_rewards(drawn.reward, drawn.terminated, usual_reward, 1)
        reward = reward / reward_scale + _bonus(drawn, bonus_weight) - drawn.penalty(cost_prices)
        drawn = drawn._replace(observation=before, final_observation=after)
        return drawn._replace(reward=reward, reward_scale=reward_scale, cost_prices=cost_prices)

    def _views(self, places: Int[Array, "*batch frames"]) -> Arrays:
        stacked, newest = self.frames.take(places), self.frames.take(places[..., -1])
        return {name: (stacked if self.history.stacks(name) else newest)[name] for name in newest}

    def _append(self, rollout: Rollout) -> "ReplayBuffer":
        (length, _), steps = self.shape, len(rollout.reward)
        last, frames = self.steps.take((self.steps.next - 1) % length), _frames_of(rollout, self.history)
        begins = self._begins(rollout, last)
        # An episode's first view repeats one frame, which is stored once.
        differs = _differ([a[:, :, 1:-1] for a in frames.values()], [a[:, :, :-2] for a in frames.values()], axes=3)
        is_new = jnp.dstack([begins, begins[..., None] & differs, jnp.ones_like(begins)])
        own = (self.frames.next + jnp.cumsum(is_new).reshape(is_new.shape) - 1) % self.frames.capacity

        def follow(earlier: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            places = jnp.where(row[0][:, None], row[1], jnp.concatenate([earlier[:, 1:], row[1][:, -1:]], axis=1))
            return places, places

        places = jax.lax.scan(follow, last.places, (begins, own.astype(jnp.int32)))[1]
        chosen, count = jnp.nonzero(is_new, size=is_new.size), is_new.sum(dtype=jnp.int32)
        return ReplayBuffer(
            self.steps.append(Steps.of(rollout, places), steps),
            self.frames.append(jax.tree.map(lambda array: array[chosen], frames), count),
            self._survivors(jnp.minimum(self.held, length - steps), count, steps) + steps,
            jnp.minimum(self.seen + steps, length),
            self.history,
        )

    def _begins(self, rollout: Rollout, last: Steps) -> Bool[Array, "time lane"]:
        """Where a step's view is not the one that the step before led to. Padding needs no view of its own."""
        first = self._views(last.places[:, 1:]), last.rollout.valid
        rest = rollout.final_observation, rollout.valid
        led_to, was_valid = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b[:-1]]), first, rest)
        begins = rollout.valid & (~was_valid | _differ(rollout.observation, led_to, axes=2))
        return begins.at[0].set(begins[0] | (self.held == 0))

    def _survivors(self, rows: Array, new_frames: Array, steps: int) -> Array:
        """How many of the newest `rows` lose no frame to so many new ones. Only a few of the oldest can."""
        oldest = jnp.arange((self.history.frames + 1) * (steps + 1))
        places = self.steps.take((self.steps.next - rows + oldest) % self.shape[0]).places[..., 0]
        is_lost = ((places - self.frames.next) % self.frames.capacity < new_frames).any(axis=1)
        return rows - jnp.sum(is_lost & (oldest < rows), dtype=jnp.int32)


def _frames_of(rollout: Rollout, history: History) -> Arrays:
    """Each step's frames, oldest first, as [time, lane, frames + 1]. A leaf that is not stacked is repeated."""
    frames = {}
    for name, before in rollout.observation.items():
        after = rollout.final_observation[name]
        if not history.stacks(name):
            before, after = jnp.repeat(before[:, :, None], history.frames, axis=2), after[:, :, None]
        frames[name] = jnp.concatenate([before, after[:, :, -1:]], axis=2)
    return frames


def _differ(first: PyTree, second: PyTree, axes: int) -> Array:
    """Whether any array differs, for each index of the leading `axes`."""
    each = jax.tree.map(lambda a, b: (a != b).any(axis=tuple(range(axes, a.ndim))), first, second)
    return functools.reduce(jnp.logical_or, jax.tree.leaves(each))


def _bonus(rollout: Rollout, weight: ScalarLike | None) -> ArrayLike:
    return 0 if weight is None or rollout.bonus is None else weight * rollout.bonus


def _kept(rollout: Rollout) -> Rollout:
    return rollout._replace(distribution=None, reward_scale=None, usual_reward=None, signals=None, cost_prices=None)
