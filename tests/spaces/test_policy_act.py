import equinox as eqx
import jax
import numpy as np
import pytest
from fake_envs import EVERY_ACTION, EVERY_OBSERVATION, OPEN_ACTION, assert_legal, counter_policy, policy_for
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from upswing import UpswingError

POLICY = policy_for(EVERY_OBSERVATION, EVERY_ACTION)
ONE = {
    "image": np.full((2, 2, 1), 3, np.uint8),
    "scalar": 0.5,
    "counts": [1, -2],
    "mode": -1,
    "parts": ([6, -2], {"bits": [[0], [1]]}),
}
OTHER = ONE | {"scalar": -0.9, "mode": 1, "counts": [-4, 4]}


def with_outputs(policy, outputs):
    """The policy whose network always gives `outputs`."""
    layer = policy.actor.output
    return eqx.tree_at(
        lambda p: (p.actor.output.weight, p.actor.output.bias), policy, (0 * layer.weight, np.float32(outputs))
    )


def assert_close(one, two):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), one, two)


def assert_same_action(one, two):
    """To a millionth of each range, since a value near zero has the rounding of the offset that it came from."""
    for leaf in POLICY.action_layout.leaves:
        span = np.subtract(leaf.high, leaf.low).reshape(leaf.shape)
        np.testing.assert_allclose(leaf.find(one) / span, leaf.find(two) / span, rtol=0, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("distribution", "outputs", "expected"),
    [
        ("gaussian", [0, 0, 0], [400, 0, 0]),
        ("gaussian", [0.5, 7, -7], [450, 7, -7]),
        ("gaussian", [-3, -7, 1e4], [300, 0, 1e4]),
        ("squashed", [0.5, 7, -7], [400 + 100 * np.tanh(0.5), 7, -7]),
        ("squashed", [50, -7, 1e4], [500, 0, 1e4]),
    ],
)
def test_only_finite_ranges_are_rescaled(distribution, outputs, expected):
    action = with_outputs(policy_for(Discrete(2), OPEN_ACTION, distribution=distribution), outputs).act(0)
    np.testing.assert_allclose(action, expected, rtol=1e-6)
    assert_legal(OPEN_ACTION, action)


def test_beta_acts_by_its_mean_and_needs_finite_bounds():
    policy = policy_for(Discrete(2), Box(300, 500, (1,)), distribution="beta")
    # α = 1 + softplus(29) = 30 and β = 1 + softplus(19) = 20.
    assert with_outputs(policy, [29, 19]).act(0) == pytest.approx([300 + 200 * 30 / 50])
    with pytest.raises(UpswingError, match="finite bounds"):
        policy_for(Discrete(2), OPEN_ACTION, distribution="beta")


def test_an_integer_box_gives_each_value_an_equal_share():
    policy = policy_for(Discrete(2), Box(1, 4, (8,), np.int16))
    action = with_outputs(policy, [-1, -0.51, -0.49, -0.01, 0.01, 0.49, 0.51, 1]).act(0)
    assert action.tolist() == [1, 1, 2, 2, 3, 3, 4, 4]


CHOICES = with_outputs(
    policy_for(Discrete(2), Tuple((Discrete(3, start=-1), MultiDiscrete([2, 4], start=[10, -3])))),
    [3, 2, 1, 0, 1, 0, 1, 3, 2],
)


def test_discrete_actions_count_from_their_starts():
    assert_close(CHOICES.act(0), (-1, np.array([11, -1])))


def test_a_mask_removes_options():
    mask = [0, 1, 1, 1, 0, 1, 1, 0, 1]
    assert_close(CHOICES.act(0, mask), (0, np.array([10, 0])))
    assert_close(CHOICES.act(0, (mask[:3], mask[3:5], mask[5:])), (0, np.array([10, 0])))
    assert_close(CHOICES.act([0, 0], [mask, [1] * 9]), (np.array([0, -1]), np.array([[10, 0], [11, -1]])))
    first, rest = CHOICES.act(np.zeros(500, int), mask, sample=True, seed=0)
    assert (set(first), set(rest[:, 0]), set(rest[:, 1])) == ({0, 1}, {10}, {-3, -2, 0})


@pytest.mark.parametrize(
    ("policy", "mask", "message"),
    [
        (CHOICES, [1, 1, 1, 0, 0, 1, 1, 1, 1], "no legal action"),
        (CHOICES, [1, 1, 1], "needs 9 entries"),
        (CHOICES, ([1, 1], [1, 1, 1], [1, 1, 1, 1]), "needs 9 entries"),
        (counter_policy(), [1], "no discrete actions"),
    ],
)
def test_a_bad_mask_is_explained(policy, mask, message):
    with pytest.raises(UpswingError, match=message):
        policy.act(0, mask)


def test_a_batch_gives_the_actions_of_its_rows():
    singles = [POLICY.act(ONE), POLICY.act(OTHER)]
    for action in singles:
        assert_legal(EVERY_ACTION, action)
    assert singles[0]["valve"] != singles[1]["valve"]
    expected = jax.tree.map(lambda *rows: np.stack(rows), *singles)
    stacked = jax.tree.map(lambda *rows: np.array(rows), ONE, OTHER, is_leaf=lambda part: isinstance(part, list))
    assert_same_action(POLICY.act(stacked), expected)
    assert_same_action(POLICY.act([ONE, OTHER]), expected)


def test_a_list_of_tuples_is_a_batch_of_rows():
    policy = policy_for(Tuple((Discrete(3), Discrete(3))), Box(-1, 1, (1,)))
    assert_close(policy.act([(0, 1), (2, 2)]), np.stack([policy.act((0, 1)), policy.act((2, 2))]))
    assert_close(policy.act([0, 1]), policy.act((0, 1)))


def test_a_tuple_of_dicts_may_come_as_a_list():
    policy = policy_for(Tuple((Dict({"a": Discrete(3)}), Dict({"b": Discrete(3)}))), Box(-1, 1, (1,)))
    assert_close(policy.act([{"a": 1}, {"b": 2}]), policy.act(({"a": 1}, {"b": 2})))


def test_an_empty_batch_gives_no_actions():
    assert counter_policy().act(np.zeros((0, 1))).shape == (0, 1)


def test_the_order_of_keys_and_extra_keys_change_nothing():
    assert_close(POLICY.act({"mission": "text", **dict(reversed(ONE.items()))}), POLICY.act(ONE))


def test_samples_repeat_only_with_a_seed():
    draw = [counter_policy().act(np.zeros((20, 1)), sample=True, seed=seed).tolist() for seed in (1, 1, 2, None, None)]
    assert draw[0] == draw[1] != draw[2]
    assert draw[3] != draw[4]


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (ONE | {"scalar": np.nan}, "'scalar' holds nan"),
        (ONE | {"mode": 2}, "'mode' holds 2, which is outside"),
        (ONE | {"mode": 0.5}, "'mode' is discrete"),
        (ONE | {"image": np.full((2, 2, 1), 0.5)}, "'image' holds 0.5, but its space is uint8"),
        (ONE | {"image": np.full((2, 2, 1), 256)}, "'image' holds 256"),
        (ONE | {"counts": [1, 2, 3]}, r"'counts' has shape \(3,\)"),
        (ONE | {"counts": [[1, 2]] * 2}, "but a batch of 2"),
        (ONE | {"counts": [1, [2]]}, "'counts' is ragged"),
        (ONE | {"scalar": "hot"}, "'scalar' is not an array of numbers"),
        (ONE | {"parts": ([6, -2],)}, "'parts.1.bits' is missing"),
        ((ONE, {}), "'counts' is missing"),
        (None, "'counts' is missing"),
    ],
)
def test_a_bad_observation_is_explained(observation, message):
    with pytest.raises(UpswingError, match=message):
        POLICY.act(observation)
