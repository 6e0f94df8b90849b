import itertools

import numpy as np
import pytest
from fake_envs import TINY, Counter
from gymnasium.vector import SyncVectorEnv

import upswing
from upswing.envs.info import InfoTally, InfoTotals

JOBS = itertools.count()


class Chatty(Counter):
    """Each episode names 20 keys of its own, before those that stay. `late` first comes in the ninth episode."""

    episodes = 0

    def step(self, action):
        *rest, _ = super().step(action)
        if self.count == 1:
            self.job, self.episodes = next(JOBS), self.episodes + 1
        info = {f"job{self.job}_{part}": 1 for part in range(20)} | {"level": np.nan if self.count == 2 else self.count}
        return *rest, info | ({"late": 7} if self.episodes > 8 and self.count == 3 else {})


@pytest.mark.parametrize("make", [lambda: Chatty, lambda: SyncVectorEnv([Chatty] * 2)])
def test_passing_keys_are_bounded_over_a_run_and_crowd_out_no_steady_one(make, tmp_path):
    first = upswing.train(make(), steps=120, out=tmp_path, **TINY).metrics
    np.testing.assert_array_equal(first["info/level"], 2)
    assert first["final_info/late"][-1] == 7
    resumed = upswing.resume(tmp_path, 168, env=make(), progress=False).metrics
    assert resumed.keys() == first.keys()
    assert sum("job" in name for name in resumed) == 128 - len(["info/level", "final_info/level"])


def test_a_batch_leaves_out_what_is_not_finite():
    totals = InfoTotals()
    totals.add_batch("gap", np.array([1, np.nan, 5, np.inf]), np.ones(4, bool), np.array([0, 1, 1, 0], bool))
    assert totals.means() == {"info/gap": 3, "final_info/gap": 5}


def test_a_number_that_becomes_an_array_and_is_changed_in_place_is_read_at_once():
    tally, work = InfoTally(), 0.0
    for _ in range(5):
        tally.add({"work": work}, done=False)
        work += np.ones(1)
    assert tally.take().means() == {"info/work": 2}


def test_a_tally_gives_the_sums_in_the_order_of_the_steps():
    rng, tally, expected = np.random.default_rng(0), InfoTally(), {}
    kinds = float, np.float32, np.array, lambda x: int(x > 0), lambda x: np.nan, str
    for _ in range(20):
        length = rng.integers(1, 40)
        for step in range(length):
            keys = rng.permutation(list("abc"))[: rng.integers(4)] if rng.random() < 0.1 else "abc"
            info = {str(key): kinds[rng.choice(6, p=[0.5, 0.3] + [0.05] * 4)](rng.normal()) for key in keys}
            tally.add(info, done := step == length - 1 and rng.random() < 0.5)
            for key, value in info.items():
                if not isinstance(value, str) and np.isfinite(value):
                    for name in [f"info/{key}"] + [f"final_info/{key}"] * int(done):
                        total, count = expected.get(name, (0.0, 0))
                        expected[name] = [total + float(value), count + 1]
        assert tally.take() == expected
        expected = {}
