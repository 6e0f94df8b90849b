import contextlib

import gymnasium
import jax
import numpy as np
import pytest
from cue import Cue
from fake_envs import TINY, Counter, collector_for, policy_for, source_of
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal
from probes import DISCRETE, OWN, SEPARATE, forward, make_agent, make_rollout, samples_of, traced
from scipy import special, stats

import upswing
from upswing.algorithms.parts.batch import make_batch
from upswing.algorithms.parts.terms import diagnostics
from upswing.algorithms.penalty_ppo import PenaltyPPO
from upswing.core.seeding import Stream, stream_key
from upswing.core.spaces import MASK


class InInfo(Counter):
    """In each element, the one legal option is the count, wrapped round."""

    action_space = MultiDiscrete([2, 3], start=[5, -1])

    def legal(self):
        return np.r_[np.arange(2) == self.count % 2, np.arange(3) == self.count % 3]

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info()

    def step(self, action):
        assert action.tolist() == [5 + self.count % 2, self.count % 3 - 1]
        return *super().step(action)[:4], self.info()

    def info(self):
        return {"action_mask": self.legal().astype(np.int8)}


class ByMethod(InInfo):
    action_masks = InInfo.legal

    def info(self):
        return {}


class InObservation(ByMethod):
    observation_space, action_masks = Dict(count=Counter.observation_space, action_mask=MultiBinary(5)), None

    def observe(self):
        return {"count": super().observe(), "action_mask": self.legal().astype(np.int8)}


@pytest.mark.parametrize("mode", [None, *AutoresetMode], ids=lambda mode: mode.name if mode else "single")
@pytest.mark.parametrize("env", [InInfo, ByMethod, InObservation])
def test_a_mask_is_found_and_honoured_wherever_it_is_given(env, mode):
    def wrapped():
        return gymnasium.wrappers.TimeLimit(env(), 9)

    source = source_of(SyncVectorEnv([wrapped] * 2, autoreset_mode=mode) if mode else wrapped)
    keys = ("count",) if env is InObservation else ()
    policy = policy_for(env.observation_space, env.action_space, keys)
    assert source.spec.policy == policy.encoder.layout
    with contextlib.closing(collector_for(source, {"all": policy}, 2, 12)) as collector:
        state = collector.start(stream_key(0, Stream.RESET))
        rollout = collector.collect({"all": policy}, state, stream_key(0, Stream.COLLECT), 0).rollouts["all"]
    assert_array_equal(rollout.observation[MASK][:3, 0], [[1, 0, 1, 0, 0], [0, 1, 0, 1, 0], [1, 0, 0, 0, 1]])
    assert_array_equal(np.asarray(rollout.distribution.entropy())[rollout.valid], 0)


def test_entropy_kl_and_v_hat_are_over_the_legal_actions():
    algorithm = PenaltyPPO(**OWN["penalty-ppo"] | SEPARATE | {"returns": "monte-carlo"})
    old, new = (make_agent(DISCRETE, algorithm.critic_design, seed) for seed in (0, 1))
    rollout = make_rollout(old)
    states, actions, _ = samples_of(rollout)
    legal = np.arange(3) != (actions + 1) % 3
    rollout = rollout._replace(observation=rollout.observation | {MASK: legal.reshape(8, 4, 3)}, distribution=None)

    @traced
    def measure(algorithm, old, new):
        batch = make_batch(algorithm, old, rollout, jax.random.key(0))
        return batch.value, diagnostics(new, batch)

    value, metrics = measure(algorithm, old, new)
    before, after = (special.softmax(forward(a.policy.actor, states)[legal].reshape(-1, 2), 1) for a in (old, new))
    outputs = forward(old.critic, states)
    assert_allclose(value, outputs[:, 0] + (before * outputs[:, 1:][legal].reshape(-1, 2)).sum(axis=1), atol=1e-6)
    assert_allclose(metrics["entropy"], stats.entropy(after, axis=1).mean(), atol=1e-6)
    assert_allclose(metrics["kl"], stats.entropy(before, after, axis=1).mean(), atol=1e-6)


class OneOfMany(Counter):
    action_space = Discrete(1400)

    def __init__(self, empty_at=None):
        super().__init__(length=40)
        self.empty_at = empty_at

    def action_masks(self):
        return (np.arange(1400) == 30 * self.count) & (self.count != self.empty_at)

    def step(self, action):
        assert action == 30 * self.count
        return super().step(action)


def test_one_legal_action_of_1400_and_then_none():
    settings = TINY | {"algo": "penalty-ppo", "steps": 96, "entropy_weight": 0.1}
    run = upswing.train(OneOfMany, **settings | {"score_episodes": 1})
    assert run.score == 820
    assert_array_equal([run.metrics["entropy"], run.metrics["kl"]], 0)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.policy))
    with pytest.warns(UserWarning, match="trained with action masks"):
        run.policy.act([0.0])
    with pytest.raises(upswing.UpswingError, match=r"OneOfMany.*step.*leaves no legal action"):
        upswing.train(OneOfMany, env_kwargs={"empty_at": 30}, **settings)


def test_a_jax_envs_logit_mask_is_not_taken_for_its_opposite():
    class Logits(Cue):
        def action_masks(self, state):
            return np.float32([0, 0, 0, -np.inf])

    ((level, message),) = upswing.check(Logits, steps=5).findings
    assert level == "error" and "must be 1 or true where an action is legal" in message


def test_a_check_says_which_mask_is_used_and_which_is_not():
    class Attribute(Counter):
        action_space, action_masks = Discrete(2), (True, False)

    assert ("note", "Actions are masked by action_masks().") in upswing.check(ByMethod, steps=5).findings
    assert upswing.check(Attribute, steps=5).findings[0].message.startswith("No mask is used.")
