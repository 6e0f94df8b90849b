import jax
import numpy as np
import pytest
from fake_envs import TINY, Counter, counter_policy, policy_for
from fake_jax_envs import JaxCounter, RandomGoal
from fake_teams import Auction, Relay

import upswing
from upswing.collect import evaluate
from upswing.core.seeding import Stream, env_seeds, stream_key


class ShortOrLong(Counter):
    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.choice([1, 100])
        return result


class JaxShortOrLong(JaxCounter):
    def reset(self, key):
        return (0, 1 + 99 * jax.random.bernoulli(key)), np.zeros(1)

    def step(self, key, state, action):
        count = state[0] + 1
        return (count, state[1]), np.zeros(1), count, count == state[1], False


@pytest.mark.parametrize("env", [ShortOrLong, JaxShortOrLong])
def test_short_episodes_are_not_favoured(env):
    result = upswing.evaluate(counter_policy(), env, episodes=203, workers=0)
    assert set(zip(result.lengths, result.returns, strict=True)) == {(1, 1), (100, 5050)}
    assert (len(result.returns), result.capped) == (203, 0)
    # Half of them, within four standard deviations.
    assert abs(result.lengths.count(100) - 101.5) < 4 * np.sqrt(203) / 2


@pytest.mark.parametrize("env", [Counter, JaxCounter])
def test_an_env_that_never_ends_is_cut_at_a_stated_cap(env, caplog):
    settings = {"episodes": 3, "max_steps": 20, "env_kwargs": {"length": -1}, "workers": 0}
    result = upswing.evaluate(counter_policy(), env, **settings)
    assert (result.returns, result.lengths, result.capped) == ([210] * 3, [20] * 3, 3)
    assert "3 of 3 evaluation episodes had not ended after 20 steps" in caplog.text
    limited = upswing.evaluate(counter_policy(), env, max_episode_steps=30, **settings)
    assert (limited.lengths, limited.capped) == ([30] * 3, 0)


@pytest.fixture
def small_caps(monkeypatch):
    monkeypatch.setattr(evaluate, "_SHORT_CAP", 10)
    monkeypatch.setattr(evaluate, "_LONG_CAP", 50)


def test_a_year_of_quarter_hours_is_scored_whole():
    result = upswing.evaluate(counter_policy(), JaxCounter(35_040, pay=0.0), episodes=1)
    assert (result.lengths, result.capped) == ([35_040], 0)


@pytest.mark.parametrize("env", [Counter, JaxCounter])
def test_with_no_cap_given_only_an_endless_episode_is_cut(env, small_caps):
    whole, endless = (upswing.evaluate(counter_policy(), env, 12, env_kwargs={"length": n}) for n in (40, -1))
    assert (whole.returns, whole.capped, "cut" in str(whole)) == ([820] * 12, 0, False)
    assert (endless.returns, endless.capped) == ([55] * 12, 12)
    assert str(endless).endswith("over 12 episodes, 12 cut at 10 steps")


def test_episodes_of_which_some_end_late_and_some_never_are_cut_alike(small_caps):
    class Mixed(Counter):
        def reset(self, *, seed=None, options=None):
            self.length = -1 if seed == last else 20
            return super().reset(seed=seed)

    last = env_seeds(stream_key(0, Stream.SCORE), 3)[-1]
    assert upswing.evaluate(counter_policy(), Mixed, 3, workers=0).lengths == [10] * 3


def test_one_episode_finds_out_that_an_env_is_endless_and_only_once(small_caps):
    counts = []

    class Endless(Counter):
        def observe(self):
            counts.append(self.count)
            return super().observe()

    settings = TINY | {"eval_every": 24, "eval_episodes": 4, "env_kwargs": {"length": -1}}
    assert upswing.train(Endless, steps=72, **settings).metrics["eval_return"].tolist() == [55] * 3
    assert counts.count(50) == 1


@pytest.mark.parametrize("env", [ShortOrLong, JaxShortOrLong])
def test_the_share_of_episodes_that_terminated_stands_beside_the_score(env):
    result = upswing.evaluate(counter_policy(), env, episodes=20, max_episode_steps=5, workers=0)
    assert 0 < result.terminated == result.lengths.count(1) / 20 < 1
    assert str(result).endswith(f", {5 * result.lengths.count(1)}% terminated")
    assert "terminated" not in str(upswing.evaluate(counter_policy(), Counter(truncate=True), episodes=2))


def test_an_episode_of_several_agents_terminated_if_its_last_agents_did():
    class Runners(Relay):
        def observation_space(self, agent):
            return Counter.observation_space

        def action_space(self, agent):
            return Counter.action_space

    bidder = policy_for(Auction().observation_space("north"), Auction().action_space("north"))
    assert upswing.evaluate(counter_policy(), Runners, 2).terminated == 0

    class Open(Auction):
        def step(self, actions):
            return super().step(dict.fromkeys(actions, 0))

    assert upswing.evaluate(bidder, Open, 2).terminated == 1


def test_neighbouring_seeds_share_no_stream_in_training_or_evaluation():
    def seeds_used(seed):
        used = []

        class Recorded(Counter):
            def reset(self, *, seed=None, options=None):
                used.append(seed)
                return super().reset(seed=seed)

        settings = TINY | {"num_envs": 8, "eval_every": 96, "eval_episodes": 8, "score_episodes": 8}
        upswing.train(Recorded, steps=96, seed=seed, **settings)
        # The checks at the start use seed 0, on an env that is then thrown away.
        return [seed for seed in used if seed not in (None, 0)]

    first, second = seeds_used(0), seeds_used(1)
    assert len(first) == len(second) == 24
    assert len({*first, *second}) == 48
    assert seeds_used(0) == first


def test_compiled_episodes_are_distinct_and_repeat_with_their_seed():
    first, again, second = (upswing.evaluate(counter_policy(), RandomGoal, 12, seed=s).returns for s in (0, 0, 1))
    assert first == again
    assert len({*first, *second}) == 24


def test_a_runs_env_arguments_hold_until_they_are_replaced(tmp_path):
    upswing.save_policy(counter_policy(), tmp_path / "policy.safetensors")
    (tmp_path / "config.toml").write_text('env = "fake_envs:Counter"\nenv_kwargs = { length = 2, pay = 10 }')

    def score(*env, **settings):
        return upswing.evaluate(tmp_path, *env, episodes=1, **settings).mean_return

    assert (score(), score(Counter), score(env_kwargs={"length": 1}), score(Counter())) == (30, 30, 10, 6)
