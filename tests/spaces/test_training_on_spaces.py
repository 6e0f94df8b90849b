import jax
import numpy as np
import pytest
from fake_envs import EVERY_ACTION, TINY, Strict, assert_legal
from gymnasium.spaces import Box, Dict, Discrete

import upswing


class Paying(Strict):
    """Pays for a high valve, and for the mode that it last showed."""

    def __init__(self):
        super().__init__()
        self.observation_space.seed(0)
        # Seeding and sampling this space at every step would take most of the test's time.
        self.observations = [self.observation_space.sample() for _ in range(200)]

    def observe(self):
        self.seen = self.observations[self.np_random.integers(len(self.observations))]
        return self.seen

    def step(self, action):
        reward = action["valve"] / 5000 + (action["mode"] == self.seen["mode"])
        observation, _, *rest = super().step(action)
        return observation, reward, *rest


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "vpg", "distribution": "gaussian", "initial_std": 5.0, "policy_learning_rate": 0.05},
        {"algo": "trpo", "distribution": "squashed", "max_kl": 0.1},
        {"algo": "ppo", "distribution": "beta"},
        {"algo": "penalty-ppo", "distribution": "gaussian", "critic_keys": ["image", "parts.1"], "score_episodes": 2},
    ],
    ids=lambda settings: settings["algo"],
)
def test_every_algorithm_learns_on_every_kind_of_space(settings):
    shape = {"rollout_steps": 64, "minibatch_size": 64, "epochs": 2, "hidden_sizes": (16,), "gamma": 0.0}
    run = upswing.train(Paying, steps=3840, **TINY | shape | settings)
    assert run.metrics["step"].tolist() == list(range(128, 3841, 128))
    assert np.isfinite(run.metrics["entropy"]).all()
    # The output layer starts at zero, so each column that has moved is an output that gets a gradient.
    assert np.abs(np.asarray(run.policy.actor.output.weight)).max(axis=0).min() > 0
    observation = Strict().reset(seed=0)[0]
    if "critic_keys" in settings:
        dark, bright = (observation | {"image": np.full((2, 2, 1), level, np.uint8)} for level in (0, 255))
        assert run.value(dark) != run.value(bright)
        assert run.evaluation.lengths == [5, 5]
        del observation["image"]
    actions = [run.policy.act(observation | {"mode": mode}) for mode in (-1, 0, 1)]
    assert_legal(EVERY_ACTION, actions[0])
    assert [action["mode"] for action in actions] == [-1, 0, 1]
    # An untrained policy gives the middle of the range.
    assert np.mean([action["valve"] for action in actions]) > 1500


def test_each_feature_gets_unit_scale_whatever_its_size():
    space = Dict(
        {
            "kelvin": Box(289, 291, (1,), np.float64),
            "price": Box(1e-5, 2e-5, (1,), np.float64),
            "joules": Box(1e7, 3e7, (1,), np.float64),
            "constant": Box(1000, 1000, (1,), np.float64),
            "mode": Discrete(2),
        }
    )
    seen = []

    class Recorded(Strict):
        def step(self, action):
            seen.append(action[0])
            return super().step(action)

    run = upswing.train(lambda: Recorded(space, Box(-1000, 4000, (1,))), steps=960, **TINY | {"learning_rate": 0.0})
    space.seed(0)
    fresh = jax.tree.map(lambda *rows: np.array(rows), *(space.sample() for _ in range(2000)))
    features = np.asarray(jax.jit(run.policy.encoder.__call__)(fresh))
    assert not features[:, 0].any()
    # 960 and 2000 samples put the standard error of a mean at 0.04.
    np.testing.assert_allclose(features[:, 1:4].mean(axis=0), 0, atol=0.16)
    np.testing.assert_allclose(features[:, 1:4].std(axis=0), 1, atol=0.1)
    assert (min(seen), max(seen)) == (-1000, 4000)
