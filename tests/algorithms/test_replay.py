"""penalty-ppo-replay: its buffer, and its surrogate against a float64 NumPy twin."""

import dataclasses

import equinox as eqx
import jax
import numpy as np
import pytest
from gymnasium import spaces
from kill_and_resume import fingerprint
from numpy.testing import assert_allclose, assert_array_equal
from probes import (
    BOX,
    DISCRETE,
    Match,
    assert_solves_match,
    derivative,
    flatten,
    forward,
    make_agent,
    make_rollout,
    samples_of,
    traced,
    train,
    unflatten,
)
from probes import log_prob as twin_log_prob
from scipy import special, stats
from small_runs import stop_at

import upswing
from upswing.algorithms.parts.batch import Batch
from upswing.algorithms.replay.algorithm import PenaltyPPOReplay, follow_critic, keep_critic_small, outcomes_of
from upswing.algorithms.replay.buffer import ReplayBuffer
from upswing.core.rollout import Rollout
from upswing.core.spaces import Layout
from upswing.maths.distributions import Gaussian
from upswing.maths.returns import RewardScaler
from upswing.networks.agent import Agent, Inputs
from upswing.networks.focus import focus
from upswing.networks.heads import heads_of
from upswing.networks.history import History
from upswing.networks.layers import Builder
from upswing.networks.policy import Policy
from upswing.networks.recurrent import Sequences
from upswing.settings.run import NetworkSettings
from upswing.training.config import resolve_config

REPLAY = "penalty-ppo-replay"
ALGORITHM = PenaltyPPOReplay(
    critic_sizes=(3,),
    value_samples=0,
    target_entropy=None,
    penalty_weight=0.3,
    forecast_weight=2.0,
    centring_weight=0.4,
)
add, draw = jax.jit(ReplayBuffer.add), jax.jit(ReplayBuffer.draw, static_argnums=(2, 3))


def numbered(first, scale=1.0):
    """4 steps of 2 lanes. The observation and the raw reward are 10 × the step's number, plus the lane."""
    number, no = np.float32(10 * np.arange(first, first + 4)[:, None] + np.arange(2)), np.zeros((4, 2), bool)
    return Rollout({"x": number}, (), None, number / scale, no, no, {"x": number + 10}, ~no, np.float32(scale))


def filled(rollouts, samples):
    buffer = ReplayBuffer.empty(numbered(0), samples, History(1, 0))
    for index in range(rollouts):
        buffer = add(buffer, numbered(4 * index, scale=index + 1))
    return buffer


@pytest.mark.parametrize(("rollouts", "kept"), [(1, range(4)), (3, range(12)), (5, range(8, 20))])
def test_the_buffer_keeps_the_newest_whole_rollouts_in_raw_units(rollouts, kept):
    drawn = jax.device_get(draw(filled(rollouts, samples=17), jax.random.key(0), 6, 4000, 0.0, 8.0))
    number = drawn.observation["x"]
    assert set(number.ravel()) == {10 * step + lane for step in kept for lane in (0, 1)}
    assert_allclose(drawn.reward, number / 8, rtol=1e-6)
    assert_array_equal(drawn.truncated, number // 10 % 4 == 3)
    assert (np.diff(number, axis=0) == 10)[~drawn.truncated[:-1]].all()


@pytest.mark.parametrize("recency", [0.0, 1.0, 3.0])
def test_a_stretch_ends_at_an_age_that_follows_recency(recency):
    drawn = draw(filled(5, samples=17), jax.random.key(0), 6, 4000, recency, 1.0)
    ages = np.bincount(19 - np.int32(drawn.observation["x"][-1]) // 10, minlength=12)
    expected = 4000 * np.diff((np.arange(13) / 12) ** (1 / (1 + recency)))
    assert stats.chisquare(ages, expected).pvalue > 1e-3


def test_a_replayed_bonus_has_the_present_weight_and_not_the_rewards_scale():
    rollout = numbered(0, scale=2.0)
    rollout = rollout._replace(reward=rollout.reward + 3 * 0.5, bonus=np.full((4, 2), 0.5, np.float32))
    drawn = draw(
        add(ReplayBuffer.empty(rollout, 8, History(1, 0)), rollout, 3.0), jax.random.key(0), 4, 3, 0.0, 10.0, 0.2
    )
    assert_allclose(drawn.reward, drawn.observation["x"] / 10 + 0.2 * 0.5, rtol=1e-6)


def critic_outputs(critic, inputs, head="output"):
    (layer,) = critic.body.layers
    hidden = np.float64(inputs) @ layer.weight + layer.bias
    hidden = np.maximum(hidden / np.sqrt(np.mean(hidden**2, axis=1, keepdims=True) + 1e-6), 0)
    return hidden @ getattr(critic, head).weight + getattr(critic, head).bias


def q_values(critic, space, states, actions):
    if space == BOX:
        return critic_outputs(critic, np.c_[states, actions.clip(-1, 1)])[:, 0]
    outputs = critic_outputs(critic, states)
    return outputs[:, 0] + np.take_along_axis(outputs[:, 1:], actions, axis=1)[:, 0]


@traced
def batch_and_gradient(algorithm, old, agent, rollout):
    batch = algorithm.prepare(old, rollout, jax.random.key(0))
    return batch, *jax.grad(algorithm.loss, has_aux=True)(agent, batch)


@pytest.mark.parametrize("space", [BOX, DISCRETE], ids=["sampled", "exact"])
def test_the_surrogate_goes_over_every_choice_and_pays_the_critic_nothing(space):
    old = make_agent(space, ALGORITHM.critic_design)
    start, rollout = flatten(old), make_rollout(old)
    rollout = rollout._replace(final_observation=jax.tree.map(np.square, rollout.observation))
    agent = unflatten(old, start + np.random.default_rng(1).normal(0, 0.3, start.size))
    batch, gradient, metrics = batch_and_gradient(ALGORITHM, old, agent, rollout)
    all_states, taken, returns = samples_of(rollout)
    states = all_states[:16]
    if space == BOX:
        choices, weight = [choice[0][:16] for choice in batch.extra["sampled_actions"]], np.full((4, 16), 1 / 4)
        assert_allclose(np.mean(choices, axis=0), forward(old.policy.actor, states), atol=1e-6)
    else:
        choices = [np.full((16, 1), action) for action in range(3)]
        weight = special.softmax(forward(old.policy.actor, states), axis=1).T
    values = np.array([q_values(agent.average_critic, space, states, action) for action in choices])
    advantage = values - (weight * values).sum(axis=0)
    spread = np.sqrt((weight * advantage**2).sum(axis=0))
    advantage /= spread + 0.1 * spread.mean()
    advantage /= np.sqrt((weight * advantage**2).sum(axis=0).mean())

    def surrogate(actor):
        logs = [[twin_log_prob(one, states, action) for action in choices] for one in (actor, old.policy.actor)]
        ratio = np.exp(np.subtract(*logs))
        return -(weight * np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)).sum(axis=0).mean()

    def overshoot(actor):
        return np.mean(np.maximum(np.abs(forward(actor, states)) - 1, 0) ** 2) * (space == BOX)

    def centring(actor):
        if space == DISCRETE:
            return 0
        return np.sum((forward(actor, states) ** 2).mean(axis=0) / np.exp(agent.policy.actor.log_std))

    def critic_term(critic):
        return np.mean((returns - q_values(critic, space, all_states, taken)) ** 2)

    def forecast_term(critic):
        if space == DISCRETE:
            return 0
        outcomes = stats.zscore(np.c_[returns, all_states**2 - all_states])
        return np.mean((outcomes - critic_outputs(critic, np.c_[all_states, taken.clip(-1, 1)], "forecaster")) ** 2)

    assert 0 < metrics["clip_fraction"] < 1
    assert_allclose(metrics["policy_loss"], surrogate(agent.policy.actor), atol=1e-4)
    assert_allclose(metrics["td_error"], np.sqrt(critic_term(agent.critic)) / returns.std(), rtol=1e-4)
    expected = derivative(lambda actor: surrogate(actor) + overshoot(actor) + 0.4 * centring(actor), agent.policy.actor)
    assert_allclose(flatten(gradient.policy.actor), expected, atol=1e-4)
    forecast_weight = 2 * critic_term(agent.critic)
    expected = derivative(lambda critic: critic_term(critic) + forecast_weight * forecast_term(critic), agent.critic)
    assert_allclose(flatten(gradient.critic), 0.3 * expected, atol=1e-4)
    assert not flatten(gradient.average_critic).any()


def test_the_pull_keeps_its_share_of_the_gradient_when_advantages_are_not_normalised():
    agent = make_agent(BOX, ALGORITHM.critic_design)
    rollout = make_rollout(agent)

    def pull(factor):
        critic = agent.average_critic
        larger = eqx.tree_at(lambda x: x.average_critic.output.weight, agent, factor * critic.output.weight)
        both = (dataclasses.replace(ALGORITHM, normalise_advantages=False, centring_weight=c) for c in (0.4, 0.0))
        return np.subtract(*(flatten(batch_and_gradient(x, agent, larger, rollout)[1].policy.actor) for x in both))

    once = pull(1)
    assert np.abs(once).max() > 1e-3
    assert_allclose(pull(3), 3 * once, atol=1e-4)


@pytest.mark.parametrize(("rescale", "middle", "half_range"), [(True, 0, 1), (False, 30, 20)])
def test_only_a_bounded_element_is_pulled_to_its_middle(rescale, middle, half_range):
    box = spaces.Box(np.float32([10, 0, -np.inf, 5]), np.float32([50, np.inf, np.inf, 5]))
    (head,) = heads_of(Layout.of(box, "action"), "gaussian", rescale)
    mean = np.float32([middle + half_range * np.array([1, -0.5, 0])] + [[7, 7, 7]] * 3).T
    distribution = Gaussian(mean, np.full_like(mean, np.log(0.1 * half_range)))
    assert_allclose(head.off_centre(distribution), [10, 2.5, 0], rtol=1e-5)


@pytest.mark.parametrize(("space", "before", "after"), [(BOX, 3, 0.1), (DISCRETE, 3, 0.1), (BOX, 0.08, 0.08)])
def test_a_critic_that_has_grown_is_scaled_down_and_keeps_its_values(space, before, after):
    def size(layer):
        return np.sqrt(np.mean(flatten(layer) ** 2))

    agent = make_agent(space, ALGORITHM.critic_design)
    factor = float(before / size(agent.critic.body))
    grown = eqx.tree_at(lambda own: own.critic.body, agent, jax.tree.map(lambda x: factor * x, agent.critic.body))
    small = keep_critic_small(grown)
    assert size(small.critic.body) == pytest.approx(after)
    states, taken, _ = samples_of(make_rollout(agent))
    old, new = (q_values(one.critic, space, states, taken) for one in (grown, small))
    assert old.std() > 0.01
    assert_allclose(new, old, atol=1e-3)


def test_a_critic_with_layers_that_are_not_normalised_is_left_as_it_is():
    agent = make_agent(BOX, ALGORITHM.critic_design._replace(normalised_sizes=None))
    assert flatten(agent.critic.body).std() > 0.1
    assert_array_equal(flatten(keep_critic_small(agent).critic), flatten(agent.critic))


def test_focus_leaves_an_agent_alone_whose_critic_has_no_hidden_layer():
    agent = make_agent(BOX, ALGORITHM.critic_design._replace(normalised_sizes=()), normalise_observations=True)
    rollout = make_rollout(agent)
    assert focus(agent, rollout.observation, rollout.valid_rows) is agent


@pytest.mark.parametrize(("updates", "share"), [(0, 1), (10, 1), (40, 0.25), (5000, 0.1)])
def test_the_average_critic_follows_closely_early_in_a_run(updates, share):
    old, new = (make_agent(BOX, ALGORITHM.critic_design, seed) for seed in (0, 1))
    followed = follow_critic(dataclasses.replace(old, critic=new.critic), updates)
    expected = (1 - share) * flatten(old.critic) + share * flatten(new.critic)
    assert_allclose(flatten(followed.average_critic), expected, atol=1e-6)
    assert_array_equal(flatten(followed.critic), flatten(new.critic))


@pytest.mark.parametrize("space", [BOX, DISCRETE], ids=["sampled", "exact"])
def test_a_replayed_return_is_the_weighted_mean_of_n_step_returns_that_end_in_the_present_policy(space):
    agent = make_agent(space, ALGORITHM.critic_design)
    rollout = make_rollout(agent)
    states, _, reward = samples_of(rollout)
    following = jax.tree.map(lambda array: np.roll(array, -1, axis=0), rollout.observation)
    never = np.zeros_like(rollout.terminated)
    rollout = rollout._replace(distribution=None, final_observation=following, terminated=never, truncated=never)
    after = np.roll(states, -4, axis=0)
    outputs = forward(agent.policy.actor, after)
    if space == BOX:
        value = q_values(agent.critic, space, after, outputs)
    else:
        every = [q_values(agent.critic, space, after, np.full((32, 1), action)) for action in range(3)]
        value = (special.softmax(outputs, axis=1).T * every).sum(axis=0)
    reward, value, expected = reward.reshape(8, 4), value.reshape(8, 4), []
    for start in range(8):
        discounts = ALGORITHM.gamma ** np.arange(8 - start)[:, None]
        n_step = np.cumsum(discounts * reward[start:], axis=0) + ALGORITHM.gamma * discounts * value[start:]
        reached = ALGORITHM.gae_lambda ** np.arange(8 - start)
        expected.extend(-np.diff(reached, append=0) @ n_step)
    assert_allclose(batch_and_gradient(ALGORITHM, agent, agent, rollout)[0].target, expected, atol=1e-4)


def test_the_update_ratio_sets_the_work_and_a_resumed_run_has_its_buffer(tmp_path):
    whole = train(Match(), REPLAY, updates=8, out=tmp_path / "whole", report=False)
    assert_array_equal(whole.metrics["gradient_steps"], 4 * 256 / 64)
    train(Match(), REPLAY, updates=8, out=tmp_path / "parts", report=False, callback=stop_at(5))
    upswing.resume(tmp_path / "parts", env=Match(), progress=False)
    assert fingerprint(tmp_path / "parts") == fingerprint(tmp_path / "whole")


def test_in_the_warm_up_only_the_critic_learns_and_no_rule_adapts():
    """A rollout is 256 steps, so the third is the first after which the buffer holds 600."""
    metrics = train(Match(), REPLAY, updates=4, warm_up_steps=600, surrogate="kl-adaptive").metrics
    assert_array_equal(metrics["kl"] > 1e-8, [False, False, True, True])
    assert_array_equal(metrics["kl_weight"][:3], 1)
    assert metrics["td_error"][1] < 0.8 * metrics["td_error"][0]


@pytest.mark.parametrize(("rollouts", "samples", "seen"), [(1, 8, True), (1, 9, False), (2, 99, False), (3, 99, True)])
def test_a_full_buffer_ends_the_warm_up_too(rollouts, samples, seen):
    assert filled(rollouts, samples=17).has_seen(samples) == seen


@pytest.mark.parametrize(("steps", "given", "expected"), [(50_000, None, 3000), (10**7, None, 15_000), (900, 800, 800)])
def test_the_warm_up_follows_the_runs_length_unless_it_is_given(steps, given, expected):
    config = resolve_config({"env": "Acrobot-v1", "algo": REPLAY, "steps": steps, "warm_up_steps": given})
    assert config.stored()["warm_up_steps"] == expected


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_of_an_image_only_the_reward_is_forecast_and_its_rows_are_the_batchs(memory):
    camera = Layout.of(spaces.Box(0, 255, (6, 6, 1), np.uint8), "observation")
    builder = Builder(NetworkSettings(hidden_sizes=(2,), conv_width=1, memory=memory, memory_span=2), None)
    policy = Policy.create(camera, Layout.of(BOX, "action"), builder)
    agent = Agent.create(policy, camera.without(camera), ALGORITHM.critic_design, builder)
    view, rollout = {camera.leaves[0].name: np.zeros((4, 2, 6, 6, 1), np.uint8)}, numbered(0)
    outcomes = outcomes_of(agent, rollout._replace(observation=view, final_observation=view))
    rewards = [0, 10, 1, 11, 20, 30, 21, 31] if memory == "gru" else [0, 1, 10, 11, 20, 21, 30, 31]
    assert agent.critic.forecaster.bias.shape == (1,)
    assert_allclose(outcomes, stats.zscore(rewards)[:, None], atol=1e-5)


def test_a_clocks_rounding_is_not_forecast_and_a_tiny_real_change_is():
    agent = make_agent(BOX, ALGORITHM.critic_design)
    rollout = make_rollout(agent)
    states = samples_of(rollout)[0]

    def changes(step):
        return outcomes_of(agent, rollout._replace(final_observation=jax.tree.map(step, rollout.observation)))[:, 1:]

    assert_array_equal(changes(lambda state: state + np.float32(0.0173)), 0)
    assert_allclose(changes(lambda state: state * np.float32(1.001)), stats.zscore(states), atol=1e-3)


@pytest.mark.parametrize(
    ("first", "then", "expected"), [(0, 1e4, 1), (1, 7, 0.2), (1e-6, 7e-6, 0.2), (7, 1, 1)], ids=str
)
def test_values_shrink_as_the_reward_scale_grows_but_not_at_a_first_reward(first, then, expected):
    """Rewards of ±1 and then ±7 have a deviation of 1 and then of √((1 + 49) / 2) = 5."""
    scalers, ended = [RewardScaler.empty(2)], np.ones((1, 2), bool)
    for size in (first, then):
        scalers.append(scalers[-1].observe(np.float32([[size, -size]]), ended, ended, 0.9)[0])
    assert_allclose(scalers[2].shrinkage_since(scalers[1]), expected, rtol=1e-5)


def test_half_a_batch_is_whole_runs_whose_real_rows_share_the_mean():
    inputs = Inputs(np.arange(6.0)[:, None], (), None, (), None, None, Sequences(np.arange(6) % 2 > 0, 2))
    half = Batch(inputs, *[None] * 6, weight=np.float32([1, 0, 1, 1, 1, 1]) / 5, advantage=None).first_half()
    assert_array_equal(half.inputs.features[:, 0], [0, 1, 2, 3])
    assert_allclose(half.weight, [1 / 3, 0, 1 / 3, 1 / 3], rtol=1e-6)


def test_its_own_network_defaults_give_way_to_the_users():
    network = resolve_config({"env": "Acrobot-v1", "algo": REPLAY, "hidden_sizes": [7]}).network
    assert (network.hidden_sizes, network.activation) == ((7,), "normalised-relu")
    assert resolve_config({"env": "Acrobot-v1", "algo": "ppo"}).network.activation == "tanh"


def test_it_learns_a_discrete_action():
    assert_solves_match(train(Match(DISCRETE), REPLAY).policy, DISCRETE)


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(upswing.UpswingError, match="its returns must be gae"):
        train(Match(), REPLAY, returns="monte-carlo")
    with pytest.raises(upswing.UpswingError, match="needs epochs over 1"):
        train(Match(), REPLAY, target_kl=0.02)
    with pytest.raises(upswing.UpswingError, match="buffer_size"):
        train(Match(), REPLAY, buffer_size=10**12)
    with pytest.raises(upswing.UpswingError, match="Lower hidden_sizes or critic_sizes"):
        train(Match(), REPLAY, critic_sizes=(10**6, 10**6))
    with pytest.raises(upswing.UpswingError, match=r"warm_up_steps \(512\) must be under steps \(512\)"):
        train(Match(), REPLAY, updates=2, warm_up_steps=512)
