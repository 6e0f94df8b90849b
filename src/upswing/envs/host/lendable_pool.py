"""The only copy of an env, which training lends to evaluation and then takes back as it was."""

import logging
import pickle
import zlib

import numpy as np

from upswing.core.seeding import env_seeds
from upswing.core.types import Table
from upswing.envs.contract import Flags, GroupArrays, Reflex, Seeds, Step, arrays_in
from upswing.envs.host.local_pool import EpisodeStart
from upswing.envs.host.split_pool import SplitPool

_MOST_REPLAYED = 200_000
_ACTIVE = np.ones(1, bool)


class LendablePool:
    """A `Pool` of one env that resumes its episode after `lend`.

    An env that cannot save its state is given the episode's actions again, for as long as it answers as it did.
    """

    num_envs = 1

    def __init__(self, pool: SplitPool) -> None:
        self._pool = pool
        self.take_info, self.save, self.restore, self.close = pool.take_info, pool.save, pool.restore, pool.close
        self._before_lending: tuple[list[str] | None, EpisodeStart] | None = None
        self._seed, self._steps, self._warned, self._has_begun = 0, 0, False, False
        self._is_lost = False
        self._begin_episode({})

    def lend(self) -> SplitPool:
        """The inner pool, to be used freely until the next `step`."""
        if self._has_begun and not self._before_lending:
            self._before_lending = self._pool.save(), self._pool.episode_start()
        return self._pool

    def reset(self, seeds: Seeds, active: Flags | None = None) -> GroupArrays:
        self._seed, self._before_lending, self._has_begun = seeds[0] or 0, None, True
        self._is_lost = False
        self._begin_episode(observations := self._pool.reset(seeds))
        return observations

    def step(self, actions: GroupArrays, active: Flags | None = None, reflex: Reflex | None = None) -> Step:
        self._steps += 1
        if self._is_lost or (self._before_lending and not self._take_back(*self._before_lending)):
            return self._drop_episode()
        step = self._pool.step(actions)
        if step.done[0]:
            self._begin_episode(step.observations)
        elif len(self._episode) <= _MOST_REPLAYED:
            self._episode.append((pickle.dumps(actions), _checksum(step)))
        return step

    def set_attributes(self, values: Table) -> None:
        # The env is taken back first, or its saved state would undo the change.
        if self._before_lending and not self._take_back(*self._before_lending):
            self._is_lost = True
        self._pool.set_attributes(values)

    def _begin_episode(self, observations: GroupArrays) -> None:
        self._first = _checksum(observations)
        self._episode: list[tuple[bytes, int]] = []

    def _take_back(self, states: list[str] | None, start: EpisodeStart) -> bool:
        self._before_lending = None
        first = _checksum(self._pool.reset_to(start))
        if states:
            self._pool.restore(states)
            return True
        if first != self._first or len(self._episode) > _MOST_REPLAYED:
            return False
        return all(_checksum(self._pool.step(pickle.loads(taken), _ACTIVE)) == was for taken, was in self._episode)

    def _drop_episode(self) -> Step:
        if not self._warned:
            self._warned = True
            logging.getLogger("upswing").warning(
                f"With num_envs=1, evaluation borrows the one copy of {self._pool.name}. It could not be put back as "
                "it was, so each evaluation ends the training episode. Let it save its state, or set eval_every=0."
            )
        return Step.dropping(self._pool.groups, self.reset(env_seeds(np.array([self._seed, self._steps]), 1)), 1)


def _checksum(value: Step | GroupArrays) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in arrays_in(value)))
