"""Subclasses of the built-in algorithms: more loss terms, modules and phases, and other optimisers."""

import dataclasses
import functools
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from dynamics_head import DynamicsPPO
from extra_loss_term import AnchoredPPO
from kill_and_resume import fingerprint
from numpy.testing import assert_allclose, assert_array_equal
from probes import (
    BOX,
    OWN,
    Match,
    Probe,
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
from small_runs import stop_at

import upswing
from upswing import extend
from upswing.algorithms.registry import ALGORITHMS
from upswing.extend import PPO, Phase, critic_loss, setting
from upswing.networks.focus import focus
from upswing.settings.presets import preset_in
from upswing.training.config import resolve_config

ONE_STEP = {"returns": "monte-carlo", "minibatch_size": 32, "epochs": 1, "max_grad_norm": None, "learning_rate": 0.01}
AGENT = make_agent(BOX, PPO().critic_design)
ROLLOUT = make_rollout(AGENT)
PARTS = ("actor", "critic")


@traced
def update(algorithm, agent):
    agent = agent.with_auxiliary(algorithm.create_auxiliary(agent, jax.random.key(0)))
    rollout = jax.tree.map(jnp.asarray, ROLLOUT._replace(reward_scale=1.0))
    agent, _, metrics = algorithm.update(agent, algorithm.init(agent, rollout), rollout, jax.random.key(0))
    return agent, metrics


def test_an_algorithm_is_a_pytree_whose_floats_are_leaves():
    first, second = (resolve_config({"env": "Acrobot-v1", "algo": "ppo", "gamma": x}) for x in (0.5, "linear:1:0"))
    assert jax.tree.structure(first.algorithm) == jax.tree.structure(second.algorithm)
    assert jax.tree.structure(first.algorithm) != jax.tree.structure(dataclasses.replace(first.algorithm, epochs=2))
    assert second.algorithm.at(0.25).gamma == 0.75
    assert jax.grad(lambda algorithm: algorithm.gamma**2)(first.algorithm.at(0)).gamma == 1


def test_a_subclass_keeps_its_parents_settings_and_presets():
    own, plain = (resolve_config({"env": "Pendulum-v1", "algo": x, "epochs": 3}).stored() for x in (AnchoredPPO, "ppo"))
    assert own["gamma"] == 0.95 and "gamma" in preset_in(own)
    assert own == plain | {"algo": "extra_loss_term:AnchoredPPO", "anchor_weight": 0.1}


def test_one_more_loss_term_changes_nothing_at_weight_zero_and_acts_otherwise():
    plain = train(Match(), "ppo", updates=3)
    off, on = (train(Match(), AnchoredPPO, updates=3, anchor_weight=x, **OWN["ppo"]) for x in (0.0, 100.0))
    assert_allclose(flatten(off.policy), flatten(plain.policy), atol=1e-5)
    assert (on.metrics["reverse_kl"] < 0.1 * off.metrics["reverse_kl"]).all()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_built_in_algorithm_trains_a_subclasss_own_parameter(name):
    @dataclass(frozen=True)
    class Own(getattr(extend, ALGORITHMS[name].__name__)):
        goal: float = setting(3.0, "")

        def create_auxiliary(self, agent, key):
            return {"x": jnp.zeros(())}

        def loss(self, agent, batch):
            loss, metrics = super().loss(agent, batch)
            error = (agent.auxiliary["x"] - self.goal) ** 2
            return loss + error, metrics | {"error": error}

    replay = {"returns": "gae", "update_ratio": 1, "buffer_size": 32, "critic_sizes": (3,)} if "replay" in name else {}
    algorithm = Own(**ONE_STEP | replay)
    agent, metrics = update(algorithm, make_agent(BOX, algorithm.critic_design))
    # Adam's first step is the learning rate.
    assert_allclose([agent.auxiliary["x"], metrics["error"]], [0.01, 2.99**2], rtol=1e-4)


class Drift(Probe):
    """The action moves the state, which is to be brought to zero in 8 steps."""

    def reset(self, key):
        position = jax.random.uniform(key, (1,), minval=-1)
        return (position, 0), position

    def step(self, key, state, action):
        position = state[0] + 0.3 * action
        return (position, state[1] + 1), position, -(position[0] ** 2), False, state[1] == 7


def test_a_dynamics_head_learns_beside_the_policy_and_is_resumed(tmp_path):
    options = {"updates": 24, "tensorboard": False, **OWN["ppo"]}
    run = train(Drift(), DynamicsPPO, out=tmp_path / "whole", report=False, **options)
    untrained = train(Drift(), DynamicsPPO, dynamics_weight=0.0, **options).metrics["dynamics_loss"]
    assert run.metrics["dynamics_loss"][-1] < 0.05 * untrained[-1]
    assert run.policy.act([0.8])[0] < -0.5 < 0.5 < run.policy.act([-0.8])[0]
    train(Drift(), DynamicsPPO, out=tmp_path / "parts", report=False, callback=stop_at(5), **options)
    upswing.resume(tmp_path / "parts", env=Drift(), progress=False)
    assert fingerprint(tmp_path / "parts") == fingerprint(tmp_path / "whole")
    # The policy stands alone, and a warm start takes the head along.
    assert_array_equal(upswing.load_policy(run.folder).act([0.8]), run.policy.act([0.8]))
    warm = train(Drift(), DynamicsPPO, warm_start=run.folder, **options | {"updates": 1, "learning_rate": 0.0})
    assert warm.metrics["dynamics_loss"][0] < 0.05 * untrained[-1]


def test_the_dynamics_heads_target_keeps_its_units_under_focus():
    agent = make_agent(BOX, PPO().critic_design, normalise_observations=True)
    rollout = ROLLOUT._replace(observation={name: x / 4 for name, x in ROLLOUT.observation.items()})

    @traced
    def targets(algorithm, agent, rollout):
        agent = agent.with_encoders(agent.policy.encoder.observe(ROLLOUT.observation, ROLLOUT.valid))
        both = agent, focus(agent, rollout.observation, jnp.ones(32))
        batches = [algorithm.prepare(one, rollout, jax.random.key(0)) for one in both]
        return [(batch.inputs.features.std(), batch.extra["change"]) for batch in batches]

    (spread, plain), (focused_spread, focused) = targets(DynamicsPPO(), agent, rollout)
    assert_allclose([spread, focused_spread], [0.25, 1], rtol=1e-2)
    assert_allclose(focused, plain, atol=1e-5)


def test_a_further_phase_has_its_own_parts_rate_and_metrics():
    @dataclass(frozen=True)
    class Phasic(PPO):
        def phases(self):
            def loss(agent, batch):
                return critic_loss(agent, batch), {"late_loss": critic_loss(agent, batch)}

            return super().phases() | {"late": Phase(loss, ("critic",), epochs=3, learning_rates={"critic": 1e-4})}

    (plain, _), (phasic, metrics) = (update(kind(**ONE_STEP), AGENT) for kind in (PPO, Phasic))
    assert_array_equal(flatten(phasic.policy), flatten(plain.policy))
    assert_allclose(np.abs(flatten(phasic.critic) - flatten(plain.critic)).max(), 3e-4, rtol=0.02)
    assert metrics["late_loss"] == metrics["value_loss"] and metrics["gradient_steps"] == 1


def test_adam_takes_the_same_steps_on_each_part_as_on_the_flat_vector():
    settings = ONE_STEP | {"epochs": 5, "minibatch_size": 8, "max_grad_norm": 0.5, "critic_learning_rate": 0.003}
    ours, theirs = (
        update(PPO(**settings, optimiser=x), AGENT)[0] for x in ("adam", functools.partial(optax.adam, eps=1e-5))
    )
    assert np.abs(flatten(ours) - flatten(AGENT)).max() > 0.05
    assert_allclose(flatten(theirs), flatten(ours), atol=1e-5)


def test_plain_gradient_descent_moves_the_critic_down_its_gradient():
    states, _, returns = samples_of(ROLLOUT)
    gradient = derivative(lambda critic: 0.5 * np.mean((returns - forward(critic, states)[:, 0]) ** 2), AGENT.critic)
    after, _ = update(PPO(**ONE_STEP, optimiser="optax:sgd"), AGENT)
    assert_allclose(flatten(after.critic), flatten(AGENT.critic) - 0.01 * gradient, atol=1e-6)


def test_an_optimiser_with_a_line_search_is_given_the_loss():
    algorithms = (PPO(**ONE_STEP | {"learning_rate": x}, optimiser=optax.lbfgs) for x in (0.0, 1.0))
    still, moved = (update(algorithm, AGENT)[1]["value_loss"] for algorithm in algorithms)
    assert moved < 0.99 * still


def test_a_line_search_is_given_a_loss_and_a_gradient_that_agree_with_its_function():
    def probe(rate):
        def update(updates, state, params, *, value, grad, value_fn):
            own, slope = jax.value_and_grad(value_fn)(params)
            return jax.tree.map(lambda a, b: rate + jnp.abs(a - b) + jnp.abs(own - value), slope, grad), state

        return optax.GradientTransformationExtraArgs(lambda params: (), update)

    after, _ = update(PPO(**ONE_STEP | {"max_grad_norm": 0.01}, optimiser=probe), AGENT)
    assert_allclose(flatten(after.parts(PARTS)) - flatten(AGENT.parts(PARTS)), 0.01, atol=1e-6)


def test_an_optimiser_that_keeps_its_rate_in_its_state_is_given_each_parts_rate():
    def injected(rate):
        return optax.chain(optax.identity(), optax.inject_hyperparams(optax.adam)(rate))

    after, _ = update(PPO(**ONE_STEP, critic_learning_rate=0.003, optimiser=injected), AGENT)
    moved = [
        np.abs(flatten(new) - flatten(old)).max()
        for new, old in zip(after.parts(PARTS), AGENT.parts(PARTS), strict=True)
    ]
    assert_allclose(moved, [0.01, 0.003], rtol=1e-3)


def test_a_part_that_stands_still_has_no_share_in_the_clip():
    settings = ONE_STEP | {"learning_rate": 1.0, "max_grad_norm": 0.01, "critic_learning_rate": 0.0}
    after, _ = update(PPO(**settings, optimiser="optax:sgd"), AGENT)
    assert_allclose(np.linalg.norm(flatten(after.policy) - flatten(AGENT.policy)), 0.01, rtol=1e-3)
    assert_array_equal(flatten(after.critic), flatten(AGENT.critic))


def test_weight_decay_leaves_a_fixed_standard_deviation_alone():
    agent = make_agent(BOX, PPO().critic_design, learn_std=False, initial_std=0.5)
    after, _ = update(PPO(**ONE_STEP, optimiser=lambda rate: optax.add_decayed_weights(-rate)), agent)
    assert_array_equal(after.policy.actor.log_std, np.float32([np.log(0.5)]))
    assert not np.array_equal(after.policy.actor.output.weight, agent.policy.actor.output.weight)


def test_a_layer_wise_optimiser_learns_and_resumes(tmp_path):
    options = {"optimiser": "optax.contrib:muon", "report": False}
    assert_solves_match(train(Match(), "ppo", out=tmp_path / "whole", **options).policy)
    train(Match(), "ppo", out=tmp_path / "parts", callback=stop_at(5), **options)
    for other in ("adam", "optax:sgd"):
        with pytest.raises(upswing.UpswingError, match=r"The optimiser, .* are fixed"):
            upswing.resume(tmp_path / "parts", env=Match(), optimiser=other, progress=False)
    upswing.resume(tmp_path / "parts", env=Match(), progress=False)
    assert fingerprint(tmp_path / "parts") == fingerprint(tmp_path / "whole")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimiser": "adamw"}, "optax:adamw"),
        ({"optimiser": optax.adam(1e-3)}, "optax.adamw, and not optax.adamw"),
        ({"optimiser": abs}, "gave no optimiser"),
        ({"optimizer": "optax:adam"}, "Did you mean 'optimiser'"),
        ({"memory": "lsmt"}, "Did you mean 'lstm'"),
    ],
)
def test_a_wrong_optimiser_or_cell_is_explained(settings, words):
    with pytest.raises(upswing.UpswingError, match=words):
        resolve_config({"env": "Acrobot-v1", **settings})


@pytest.mark.parametrize("sizes", [(3,), (20, 16, 2)])
def test_forward_mode_derivatives_pass_through_the_networks(sizes):
    agent, states = make_agent(BOX, PPO().critic_design, hidden_sizes=sizes), samples_of(ROLLOUT)[0]
    direction = np.random.default_rng(0).normal(size=flatten(agent.critic).size)

    def values(critic):
        own = eqx.tree_at(lambda a: a.critic, agent, critic)
        return own.state_value(own.inputs(ROLLOUT.observation), None)

    tangent = jax.tree.map(np.float32, unflatten(agent.critic, direction))
    found = jax.jit(lambda: jax.jvp(values, (agent.critic,), (tangent,))[1])()
    sides = [forward(unflatten(agent.critic, flatten(agent.critic) + s * direction), states) for s in (1e-6, -1e-6)]
    assert_allclose(found, np.subtract(*sides)[:, 0] / 2e-6, atol=1e-4)
