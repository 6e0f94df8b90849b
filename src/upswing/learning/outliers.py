"""Finding a rollout's farthest outliers among its observations and rewards, and warning the user of them."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from upswing.core.rollout import Rollout
from upswing.core.spaces import Arrays
from upswing.maths.outliers import cut_rewards
from upswing.networks.agent import Agent
from upswing.networks.encoder import Encoder, density
from upswing.networks.previous_action import is_previous
from upswing.networks.vision import Range, channel_extremes

# In widths of a reading's usual range, and in usual sizes of the reward. Heavy tails are worth no warning.
_ABSURD_READING, _ABSURD_REWARD = 20.0, 50.0
# After a warning, a field needs a value this many times as far out for another.
_ESCALATION = 10.0

WorstValues = Float[Array, "fields 3"]
"""For each field: how far out its worst value is, where 1 is worth a warning, then that value's row, and the value."""


class Field(NamedTuple):
    name: str
    origin: float
    remedy: str
    from_env: bool = True
    """False for the policy's own previous action, which is never the env's fault."""


def worst_reward(rollout: Rollout, usual_reward: Scalar, is_cut: bool) -> WorstValues:
    """Rewards that training does not cut are worth no warning."""
    rewards = rollout.reward.reshape(-1, 1)
    is_far = cut_rewards(rewards, rollout.terminated.reshape(-1, 1), usual_reward, _ABSURD_REWARD) != rewards
    absurdity = jnp.where(is_far & is_cut, jnp.abs(rewards) / (_ABSURD_REWARD * usual_reward), 0)
    return _worst(rewards, absurdity, rollout.valid_rows)


def worst_readings(agent: Agent, rollout: Rollout) -> Iterator[WorstValues]:
    """Those of the observation's fields, judged by the statistics from before the rollout."""
    for encoder in _normalising(agent):
        pairs = zip(_readings(encoder, rollout.final_observation), _readings(encoder, rollout.observation), strict=True)
        for (statistics, after), (_, before) in pairs:
            # A reading belongs to the step that gave it. Only an episode's first is in `before` alone.
            both, usual = jnp.concatenate([after, before]), statistics.usual_range(before, rollout.valid_rows)
            absurdity = usual.absurdity(both) / _ABSURD_READING
            if isinstance(statistics, Encoder):
                # A sparse feature's range is far narrower than its events, which are what a reading should be like.
                absurdity *= density(statistics.absolute_deviation, statistics.moments)
            yield _worst(both, absurdity, jnp.tile(rollout.valid_rows, 2))


def _normalising(agent: Agent) -> list[Encoder]:
    return [encoder for encoder in agent.encoders if encoder.normalise]


def _fields(agent: Agent) -> list[Field]:
    """In the order of `worst_reward` and `worst_readings`."""
    fields = [Field("the reward", 0, "Until such rewards recur, it is cut to a few times the usual largest")]
    remedy = "Unless such readings keep coming, the normaliser leaves them out"
    for encoder in _normalising(agent):
        for leaf in (leaf for leaf in encoder.flat if not leaf.discrete):
            origins = np.ravel(encoder.origins.get(leaf.name, np.zeros(leaf.size))).tolist()
            each, from_env = zip(leaf.element_names, origins, strict=True), not is_previous(leaf)
            fields += encoder.frames_of(leaf) * [Field(f"'{name}'", x, remedy, from_env) for name, x in each]
        for image in encoder.image_leaves:
            fields += [Field(f"a pixel of '{image.name}'", 0, remedy)] * (0 if image.in_bytes else 2 * image.channels)
    return fields


class OutlierWarnings:
    """Words one warning for a rollout's worst reading and one for its reward, unless the user has had them already."""

    def __init__(self) -> None:
        self._warned: dict[str, float] = {}

    def of(self, worst: np.ndarray, agent: Agent, steps: np.ndarray) -> tuple[str, ...]:
        """`steps` is the run's step count at each row."""
        messages, fields = [], _fields(agent)
        readings = [index for index, field in enumerate(fields) if index and field.from_env]
        for index in {0, max(readings, key=lambda index: worst[index, 0], default=0)}:
            (absurdity, row, value), (name, origin, remedy, _) = worst[index].tolist(), fields[index]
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
    for own, image in zip(encoder.ranges, encoder.image_leaves, strict=True):
        if not image.in_bytes:
            yield own, channel_extremes(image.arrange(view[image.name]))


def _worst(values: Float[Array, "n d"], absurdity: Float[Array, "n d"], weight: Float[Array, " n"]) -> WorstValues:
    absurdity = jnp.where(weight[:, None] > 0, absurdity, 0)
    row, column = jnp.argmax(absurdity, axis=0), jnp.arange(values.shape[1])
    return jnp.stack([absurdity[row, column], row.astype(jnp.float32), values[row, column]], axis=1)
