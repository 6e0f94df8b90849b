"""Finding the most absurd reading and reward of a rollout, and telling the user of them."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from upswing.core.rollout import Rollout
from upswing.core.spaces import Arrays
from upswing.maths.reward_limit import cut_rewards
from upswing.networks.encoder import Encoder
from upswing.networks.vision import Range, channel_extremes

# In widths of a reading's usual range, and in usual sizes of the reward. Heavy tails are worth no warning.
_ABSURD_READING, _ABSURD_REWARD = 20.0, 50.0
# After a warning, a field needs a value this many times as far out for another.
_ESCALATION = 10.0

Candidates = Float[Array, "fields 3"]
"""For each field: how absurd its worst value is, where 1 is worth a warning, then the row of the value, and itself."""


class Field(NamedTuple):
    name: str
    origin: float
    remedy: str


def find_candidates(encoders: list[Encoder], rollout: Rollout, usual_reward: Scalar | None) -> Candidates:
    """In the order of `fields_of`. The encoders are as they were before the rollout."""
    weight = rollout.valid.ravel().astype(jnp.float32)
    rewards = rollout.reward.reshape(-1, 1)
    absurdity = jnp.zeros_like(rewards)
    if usual_reward is not None:
        is_cut = cut_rewards(rewards, rollout.terminated.reshape(-1, 1), usual_reward, _ABSURD_REWARD) != rewards
        absurdity = jnp.where(is_cut, jnp.abs(rewards) / (_ABSURD_REWARD * usual_reward), 0)
    found = [_worst(rewards, absurdity, weight)]
    for encoder in encoders:
        pairs = zip(_readings(encoder, rollout.final_observation), _readings(encoder, rollout.observation), strict=True)
        for (statistics, after), (_, before) in pairs:
            # A reading belongs to the step that gave it. Only an episode's first is in `before` alone.
            both, usual = jnp.concatenate([after, before]), statistics.usual_range(before, weight)
            found.append(_worst(both, usual.absurdity(both) / _ABSURD_READING, jnp.tile(weight, 2)))
    return jnp.concatenate(found)


def fields_of(encoders: list[Encoder]) -> list[Field]:
    fields = [Field("the reward", 0, "Until such rewards recur, it is cut to a few times the usual largest")]
    remedy = "Unless such readings keep coming, the normaliser leaves them out"
    for encoder in encoders:
        leaves = [leaf for leaf in encoder.flat if not leaf.discrete]
        origins = [np.ravel(encoder.origins.get(leaf.name, np.zeros(leaf.size))).tolist() for leaf in leaves]
        each = [origin for own in origins for origin in encoder.frames * own]
        fields += [Field(f"'{name}'", x, remedy) for name, x in zip(encoder.input_names(), each, strict=True)]
        for picture in encoder.pictures:
            fields += [Field(f"a pixel of '{picture.name}'", 0, remedy)] * (
                0 if picture.in_bytes else 2 * picture.channels
            )
    return fields


class Reporter:
    """Words one warning for a rollout's worst reading and one for its reward, unless the user has had them already."""

    def __init__(self) -> None:
        self._warned: dict[str, float] = {}

    def warnings(self, candidates: np.ndarray, fields: list[Field], steps: np.ndarray) -> tuple[str, ...]:
        """`steps` is the run's step count at each row."""
        messages = []
        for index in {0, int(np.argmax(candidates[1:, 0])) + 1} if len(fields) > 1 else {0}:
            (absurdity, row, value), (name, origin, remedy) = candidates[index].tolist(), fields[index]
            leaf = name.partition("[")[0]
            if absurdity > _ESCALATION * self._warned.get(leaf, 1 / _ESCALATION):
                self._warned[leaf] = absurdity
                messages.append(
                    f"At step {steps[int(row) % len(steps)]:,}, {name} was {origin + value:.6g}, far outside its usual "
                    f"range. {remedy}. If it is a fault, mend it in the env."
                )
        return tuple(messages)


def _readings(encoder: Encoder, view: Arrays) -> Iterator[tuple[Encoder | Range, Float[Array, "n d"]]]:
    if encoder.moments.mean.size:
        yield encoder, encoder.boxes(view)
    for own, picture in zip(encoder.ranges, encoder.pictures, strict=True):
        if not picture.in_bytes:
            yield own, channel_extremes(picture.arrange(view[picture.name]))


def _worst(values: Float[Array, "n d"], absurdity: Float[Array, "n d"], weight: Float[Array, " n"]) -> Candidates:
    absurdity = jnp.where(weight[:, None] > 0, absurdity, 0)
    row, column = jnp.argmax(absurdity, axis=0), jnp.arange(values.shape[1])
    return jnp.stack([absurdity[row, column], row.astype(jnp.float32), values[row, column]], axis=1)
