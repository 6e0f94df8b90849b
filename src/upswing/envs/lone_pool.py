"""The one copy of an env, which training lends to evaluation and then takes back as it was."""

import logging
import pickle
import zlib
from typing import Any

import jax
import numpy as np

from upswing.core.seeding import env_seeds
from upswing.envs.agents_pool import dropped_step
from upswing.envs.split_pool import SplitPool

_MOST_REPLAYED = 200_000
_ACTIVE = np.ones(1, bool)


class LonePool:
    """An env that cannot save its state gets the episode's actions again, for as long as it answers as it did."""

    lanes = 1

    def __init__(self, pool: SplitPool) -> None:
        self.pool = pool
        self.take_info, self.save, self.restore, self.close = pool.take_info, pool.save, pool.restore, pool.close
        self._bookmark: tuple[list[str] | None, Any] | None = None
        self._seed, self._steps, self._warned = 0, 0, False
        self._begin_episode(())

    def lend(self) -> SplitPool:
        """The pool, to be used freely until the next `step`."""
        self._bookmark = self._bookmark or (self.pool.save(), self.pool.origin())
        return self.pool

    def reset(self, seeds: list[int]) -> Any:
        self._seed, self._bookmark = seeds[0], None
        self._begin_episode(observation := self.pool.reset(seeds))
        return observation

    def step(self, actions: Any) -> Any:
        self._steps += 1
        if self._bookmark and not self._take_back(*self._bookmark):
            return self._drop_episode()
        step = self.pool.step(actions)
        if step.over.any():
            self._begin_episode(step.observation)
        elif len(self._episode) <= _MOST_REPLAYED:
            self._episode.append((pickle.dumps(actions), _digest(step)))
        return step

    def _begin_episode(self, observation: Any) -> None:
        self._first = _digest(observation)
        self._episode: list[tuple[bytes, int]] = []

    def _take_back(self, states: list[str] | None, origin: Any) -> bool:
        self._bookmark = None
        first = _digest(self.pool.reset_to(origin))
        if states:
            self.pool.restore(states)
            return True
        if first != self._first or len(self._episode) > _MOST_REPLAYED:
            return False
        return all(_digest(self.pool.step(pickle.loads(taken), _ACTIVE)) == digest for taken, digest in self._episode)

    def _drop_episode(self) -> Any:
        if not self._warned:
            self._warned = True
            logging.getLogger("upswing").warning(
                f"With num_envs=1, evaluation borrows the one copy of {self.pool.name}. It could not be put back as it "
                "was, so each evaluation ends the training episode. Let it save its state, or set eval_every=0."
            )
        observation = self.reset(env_seeds(np.array([self._seed, self._steps]), 1))
        return dropped_step(self.pool.form, observation, 1)


def _digest(arrays: Any) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in jax.tree.leaves(arrays)))
