"""How the replay buffer holds its steps: once, in place, and in checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kill_and_resume import fingerprint
from numpy.testing import assert_allclose, assert_array_equal
from probes import Match, train
from small_runs import same_arrays

import upswing
from upswing.algorithms.replay.buffer import ReplayBuffer
from upswing.algorithms.replay.ring import Ring, with_nothing_pending, without_items, write_over
from upswing.core.rollout import CostPrices, Rollout
from upswing.core.spaces import MEMORY
from upswing.learning.learner import Learner
from upswing.networks.history import History
from upswing.storage.checkpoint import Checkpoint, write_checkpoint
from upswing.storage.replay_arrays import SavedBuffer, Version1Buffer

HISTORY, STEPS, LANES, ROWS = History(3, 1), 4, 2, 48


def experience(ending, padding, rollouts=30):
    """Views as a collector makes them. A step's reward is its number, and no two frames are alike."""
    rng, rows = np.random.default_rng(0), []

    def frame():
        return {"x": rng.random((LANES, 2), np.float32)}

    view = HISTORY.begin(frame())
    for time in range(STEPS * rollouts):
        ends, valid = rng.random(LANES) < ending, rng.random(LANES) >= padding
        final = HISTORY.follow(view, frame(), rng.random((LANES, 1), np.float32), {})
        reward = np.float32(LANES * time + np.arange(LANES))
        rows.append(Rollout(view, (), None, reward, np.zeros(LANES, bool), ends, final, valid))
        view = HISTORY.restart(final, frame(), ends | ~valid)
    return jax.tree.map(lambda *steps: np.stack(steps), *rows)


def part(steps, index):
    return jax.tree.map(lambda array: array[STEPS * index :][:STEPS], steps)._replace(reward_scale=np.float32(1))


@jax.jit
def update(buffer, rollout):
    """As the learner's program: it adds, draws, and gives back only what is new."""
    before = with_nothing_pending(buffer)
    after = before.add(rollout)
    return without_items(after, before), after.draw(jax.random.key(0), 2, 600, 0.0, 1.0)


@pytest.mark.parametrize(("ending", "padding"), [(0, 0), (0.1, 0), (0.3, 0.2), (1, 0)])
def test_every_drawn_step_is_as_it_was_given_and_a_saved_buffer_goes_on_alike(ending, padding, tmp_path):
    steps = experience(ending, padding)
    empty = jax.jit(ReplayBuffer.empty, static_argnums=(1, 2))
    buffer = twin = empty(part(steps, 0), ROWS * LANES, HISTORY)
    memory = buffer.frames.items["x"].unsafe_buffer_pointer()
    for index in range(30):
        if index % 7 == 0:
            write_checkpoint(tmp_path / "file", {}, {"buffer": buffer})
            twin = Checkpoint.read(tmp_path / "file").restore({"buffer": empty(part(steps, 0), ROWS * LANES, HISTORY)})
            twin = twin["buffer"]
        (after, drawn), (twin_after, twin_drawn) = (update(one, part(steps, index)) for one in (buffer, twin))
        buffer, twin, drawn = write_over(after, buffer), write_over(twin_after, twin), jax.device_get(drawn)
        time, lane = np.divmod(drawn.reward[drawn.valid].astype(int), LANES)
        for name in ("x", MEMORY):
            assert_array_equal(drawn.observation[name][drawn.valid], steps.observation[name][time, lane])
            assert_array_equal(drawn.final_observation[name][drawn.valid], steps.final_observation[name][time, lane])
        added, held = STEPS * (index + 1), int(buffer.held)
        assert set(time) == {t for t in range(added - held, added) if steps.valid[t].any()}
        assert held == min(added, ROWS) if ending < 1 / 8 else held >= min(added, ROWS / 2)
        assert same_arrays(drawn, twin_drawn)
    assert buffer.frames.items["x"].unsafe_buffer_pointer() == memory
    assert buffer.has_seen(10**6)


def test_a_frame_is_saved_once_and_version_1_is_read_oldest_first():
    steps = experience(0.1, 0, rollouts=12)
    ring = jax.tree.map(lambda array: np.roll(array, 8, axis=0), steps)
    empty = ReplayBuffer.empty(part(steps, 0), ROWS * LANES, HISTORY)
    saved = SavedBuffer.of(Version1Buffer(ring, np.int32(ROWS), np.int32(8)).into(empty))
    episodes = LANES + steps.truncated[:-1].sum()
    assert len(saved.frames["x"]) == ROWS * LANES + episodes
    assert_array_equal(saved.steps.rollout.reward, steps.reward)
    assert_array_equal(saved.frames["x"][saved.steps.places[..., 1:]], steps.final_observation["x"])


def test_each_seed_keeps_its_own_items_when_an_update_appends_twice_or_is_undone():
    """A subclass of the algorithm may treat its state as any other pytree."""

    def append_twice(ring, first, keeps):
        before = with_nothing_pending(ring)
        after = before.append(first + np.arange(2), 2).append(first + np.arange(2, 4), 1)
        return without_items(jax.tree.map(lambda new, old: jnp.where(keeps, new, old), after, before), before)

    rings = jax.vmap(lambda batch: Ring.empty(batch, 4))(np.zeros((2, 2), np.int32))
    for first, keeps in (([10, 50], [True, True]), ([20, 60], [True, False])):
        rings = write_over(jax.jit(jax.vmap(append_twice))(rings, np.int32(first), np.array(keeps)), rings)
    assert rings.items.tolist() == [[21, 22, 12, 20], [50, 51, 52, 0]]


def test_a_replayed_cost_has_the_present_price():
    rollout = part(experience(0, 0, rollouts=1), 0)
    costs, raw = np.ones((STEPS, LANES, 2), np.float32), rollout.reward
    first, later = CostPrices(*np.float32([[1, 2], [0, 0.5]])), CostPrices(*np.float32([[0.25, 0], [3, 9]]))
    rollout = rollout._replace(reward=raw - 2, costs=costs, cost_prices=first)

    @jax.jit
    def rewards(rollout):
        buffer = ReplayBuffer.empty(rollout, 8, HISTORY).add(rollout)
        return buffer.draw(jax.random.key(0), STEPS, 20, 0.0, 2.0, cost_prices=later).reward

    assert_allclose(np.unique(rewards(rollout)), raw.ravel() / 2 + 0.5)


def test_a_run_that_fails_after_an_update_saves_the_buffer_from_before_it(tmp_path, monkeypatch):
    read_metrics = Learner.read_metrics

    def fail_late(self, learned, progress, step):
        if step == 7 * 256:
            raise KeyboardInterrupt
        return read_metrics(self, learned, progress, step)

    train(Match(), "penalty-ppo-replay", updates=8, out=tmp_path / "whole", report=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "read_metrics", fail_late)
        train(Match(), "penalty-ppo-replay", updates=8, out=tmp_path / "parts", report=False)
    with pytest.raises(upswing.UpswingError, match="buffer_size"):
        upswing.resume(tmp_path / "parts", env=Match(), buffer_size=2048, progress=False)
    upswing.resume(tmp_path / "parts", env=Match(), progress=False)
    assert fingerprint(tmp_path / "parts") == fingerprint(tmp_path / "whole")
