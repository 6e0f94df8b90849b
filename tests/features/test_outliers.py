"""One absurd reading or reward changes little, and is named. Real rare events are still learned from."""

import dataclasses
import functools
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box
from probes import BOX, COMMON, OWN, ROLLOUT, train

from upswing.core.programs import as_key
from upswing.core.seeding import Stream, env_seeds, stream_key
from upswing.core.spaces import Layout
from upswing.learning.outliers import worst_readings
from upswing.networks.encoder import Encoder

UPDATES, LANES, HOLD = 30, COMMON["num_envs"], 8
STEPS = UPDATES * ROLLOUT
PHASES = {"first rollout": (0, ROLLOUT), "middle": (0.4 * STEPS, 0.6 * STEPS), "last tenth": (0.9 * STEPS, STEPS)}
# Nearer replay's defaults. With the probes' settings, even an ordinary change of one reading moves its cost by 30%.
STEADY = {
    "penalty-ppo-replay": {
        "target_entropy": "exponential:1:0.2",
        "learning_rate": "linear:3e-3:0",
        "critic_learning_rate": "linear:1e-2:1e-4",
        "update_ratio": 8,
        "buffer_size": 8192,
    }
}


class Valve:
    """A level to bring to zero, which is knocked off every 8 steps. At the run's step `at`, `field` reads `value`."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), BOX

    def __init__(self, at=0, field=None, value=0.0):
        (self.time, self.lane), self.field, self.value = divmod(at - 1, LANES), field, value

    def advance(self, xp, time, is_faulty, level, knock, action):
        level = level + action[0] / 2
        reward, level = -xp.abs(level), xp.where(time % HOLD == HOLD - 1, knock, level)
        hit = is_faulty & (time == self.time)
        reading = xp.where(hit & (self.field == "'observation'"), self.value, level)
        return level, reading[None].astype("float32"), xp.where(hit & (self.field == "the reward"), self.value, reward)


class CompiledValve(Valve):
    def reset(self, key):
        faulty = jax.random.split(as_key(stream_key(0, Stream.RESET)), LANES)[self.lane]
        return (0, key == faulty, 1.0), jnp.ones(1)

    def step(self, key, state, action):
        knock = jax.random.uniform(key, minval=-2, maxval=2)
        level, reading, reward = self.advance(jnp, *state, knock, action)
        return (state[0] + 1, state[1], level), reading, reward, False, False


class HostValve(Valve, gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.state = 0, seed == env_seeds(stream_key(0, Stream.RESET), LANES)[self.lane], 1.0
        return np.ones(1, "f"), {}

    def step(self, action):
        level, reading, reward = self.advance(np, *self.state, self.np_random.uniform(-2, 2), action)
        self.state = self.state[0] + 1, self.state[1], level
        return reading, reward, False, False, {}


def cost(env, algo, **fault):
    """The trained policy's summed distance from zero over 8 steps, from levels spread evenly over ±2."""
    policy = train(env, algo, UPDATES, env_kwargs=fault, workers=0, **STEADY.get(algo, {})).policy
    level, total = np.linspace(-2, 2, 101), 0
    for _ in range(HOLD):
        level = level + policy.act(level[:, None])[:, 0] / 2
        total += np.abs(level).mean()
    return total


clean_cost = functools.cache(cost)


def draw_fault(rng, phase):
    field = ("'observation'", "the reward")[rng.integers(2)]
    value = float(rng.choice([-1, 1]) * 10 ** rng.uniform(*((3, 7), (7, 37))[rng.integers(2)]))
    return {"at": 1 + int(rng.uniform(*PHASES[phase])), "field": field, "value": value}


@pytest.mark.parametrize("env", [CompiledValve, HostValve])
@pytest.mark.parametrize("algo", OWN)
def test_one_absurd_value_costs_under_15_percent_and_is_named(algo, env, caplog):
    clean = clean_cost(env, algo)
    # Doing nothing costs 8, and the best there is 0.9.
    assert clean < 2 and "usual range" not in caplog.text
    rng = np.random.default_rng([list(OWN).index(algo), env is HostValve])
    for fault in (draw_fault(rng, phase) for phase in PHASES):
        caplog.clear()
        assert cost(env, algo, **fault) < 1.15 * clean, fault
        assert caplog.text.count("usual range") == 1, fault
        assert f"At step {fault['at']:,}, {fault['field']} was " in caplog.text


@pytest.mark.parametrize(("reading", "is_named"), [(5.0, False), (25.0, False), (31.0, True)])
def test_a_sparse_feature_is_judged_by_the_size_of_its_events(reading, is_named):
    # Events of 1 on a share p of the steps: 20 widths are 80√p, and the density is 2√p / 0.7, so the limit is 28.
    p, encoder = 1e-3, Encoder.create(Layout.of(Box(-np.inf, np.inf, (1,)), "observation"), normalise=True)
    moments = encoder.moments._replace(seen=jnp.float32(1e5), mean=jnp.full(1, p), variance=jnp.full(1, p))
    encoder = dataclasses.replace(encoder, moments=moments, absolute_deviation=jnp.full(1, 2 * p))
    seen = {"observation": jnp.array([[[0.0], [reading]]])}
    rollout = SimpleNamespace(observation=seen, final_observation=seen, valid_rows=jnp.ones(2))
    [[(absurdity, _, value)]] = worst_readings(SimpleNamespace(encoders=[encoder]), rollout)
    assert value == reading and (absurdity > 1) == is_named
