import functools

import jax
import numpy as np
import pytest
from scipy import stats

from upswing.maths.shuffle import shuffled_grid

DRAWS = 4000
SIGNIFICANCE = 1e-4


@functools.cache
def shuffles(rows, columns):
    keys = np.random.default_rng(0).integers(2**32, size=(DRAWS, 2), dtype=np.uint32)
    draw = jax.vmap(lambda data: shuffled_grid(jax.random.wrap_key_data(data), rows, columns))
    return np.asarray(jax.jit(draw)(keys)).reshape(DRAWS, -1)


@pytest.mark.parametrize(("rows", "columns"), [(1, 5), (2, 33), (6, 4)])
def test_every_shuffle_is_a_permutation(rows, columns):
    assert (np.sort(shuffles(rows, columns)) == np.arange(rows * columns)).all()


@pytest.mark.parametrize(("rows", "columns"), [(2, 33), (6, 4)])
def test_a_sample_is_equally_likely_to_land_anywhere(rows, columns):
    places = np.argsort(shuffles(rows, columns))
    worst = min(stats.chisquare(np.bincount(place, minlength=rows * columns)).pvalue for place in places.T)
    assert worst > SIGNIFICANCE / (rows * columns)


@pytest.mark.parametrize(("rows", "columns"), [(2, 33), (6, 4)])
def test_any_two_samples_share_a_minibatch_as_often_as_chance_has_it(rows, columns):
    minibatch = np.argsort(shuffles(rows, columns)) // columns
    first, second = np.triu_indices(rows * columns, 1)
    together = (minibatch[:, first] == minibatch[:, second]).sum(axis=0)
    chance = (columns - 1) / (rows * columns - 1)
    least, most = stats.binom.interval(1 - SIGNIFICANCE / len(first), DRAWS, chance)
    assert least <= together.min() and together.max() <= most
