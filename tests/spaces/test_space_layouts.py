import json

import jax
import numpy as np
import pytest
from fake_envs import EVERY_OBSERVATION, Strict, assert_legal, policy_for, source_of
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from upswing.core.errors import EnvError, SettingError
from upswing.core.spaces import Layout
from upswing.networks.encoder import Encoder


def random_box(rng, shape):
    dtype = np.dtype(rng.choice(["f2", "f4", "f8", "i1", "i4", "i8", "u1", "u4"]))
    if dtype.kind == "f":
        low = rng.normal() * 10.0 ** rng.integers(-3, 4)
        high, top = low + rng.choice([0, 1e-12, 0.1, 1000]), np.finfo(dtype).max
        lows, highs = [low, low, -top, -np.inf], [high, high, top, np.inf]
    else:
        limits = np.iinfo(dtype)
        low, high = np.sort(rng.integers(max(limits.min, -(2**24)), min(limits.max, 2**24), 2)).tolist()
        lows, highs = [low, limits.min], [high, limits.max]
    return Box(*(np.array(rng.choice(np.array(ends, dtype), shape)) for ends in (lows, highs)), shape, dtype)


def random_space(rng, depth=0):
    shape = tuple(rng.integers(1, 4, rng.integers(3)).tolist())
    match rng.integers(0 if depth else 2, 8 if depth < 2 else 6):
        case 0 | 1 | 2:
            return random_box(rng, shape)
        case 3:
            return Discrete(rng.integers(1, 5), start=rng.integers(-100, 100))
        case 4:
            return MultiDiscrete(rng.integers(1, 5, shape or 1), start=rng.integers(-100, 100, shape or 1))
        case 5:
            return MultiBinary(shape or 2)
        case 6:
            return Tuple(random_space(rng, depth + 1) for _ in range(rng.integers(1, 4)))
    keys = rng.choice(["z", "a", "0", "é"], rng.integers(1, 4), replace=False).tolist()
    return Dict([(key, random_space(rng, depth + 1)) for key in keys])


@pytest.mark.parametrize("seed", range(30))
def test_any_output_of_a_network_becomes_a_legal_action(seed):
    rng = np.random.default_rng(seed)
    space = Tuple((random_space(rng), random_box(rng, (3,))))
    policy = policy_for(Discrete(2), space, distribution=["gaussian", "squashed"][seed % 2])
    size = sum(head.outputs for head in policy.heads)
    outputs = np.float32(rng.normal(size=(4, size)) * [[0], [1], [1e3], [1e12]])
    decide = jax.jit(lambda outputs: policy.to_env(policy.distribution_from(outputs).mode(), {}))
    actions = policy.in_env_types(decide(outputs))
    for row in range(4):
        assert_legal(space, policy.action_layout.join_row(actions, row))
    assert all(np.isfinite(array).all() for array in actions.values())


@pytest.mark.parametrize("seed", range(60))
def test_any_space_survives_being_taken_apart_and_stored(seed):
    space = random_space(np.random.default_rng(seed))
    layout = Layout.of(space, "action")
    assert Layout.from_json(json.loads(json.dumps(layout.to_json()))) == layout
    value = member_of(space)
    arrays = layout.zeros(2)
    layout.write(value, arrays, 1)
    found = layout.join_row(arrays, 1)
    assert jax.tree.structure(found) == jax.tree.structure(value)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6, strict=False), found, value)


def member_of(space):
    if isinstance(space, Dict):
        return {key: member_of(part) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(map(member_of, space))
    if isinstance(space, Box):
        return np.clip(7, space.low, space.high)
    space.seed(0)
    return space.sample()


def test_leaves_are_named_by_their_place_in_sorted_order():
    names = [leaf.name for leaf in Layout.of(EVERY_OBSERVATION, "observation").leaves]
    assert names == ["counts", "image", "mode", "parts.0", "parts.1.bits", "scalar"]
    parts = [("b", Discrete(2)), ("a", Box(0, 1))]
    assert Layout.of(Dict(parts), "action") == Layout.of(Dict(parts[::-1]), "action")


def test_discrete_observations_are_one_hot_from_their_starts():
    space = Tuple((Discrete(3, start=-1), MultiDiscrete([2, 3], start=[5, -2]), Box(0, 9, (1,)), MultiBinary(1)))
    layout = Layout.of(space, "observation")
    arrays = layout.zeros(1)
    layout.write((-1, [6, 0], [4.5], [1]), arrays, 0)
    features = jax.jit(Encoder.create(layout, normalise=False).__call__)(arrays)
    assert features.tolist() == [[4.5, 1, 0, 0, 0, 1, 0, 0, 1, 0, 1]]


@pytest.mark.parametrize("role", ["observation", "action"])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(5),
        spaces.Sequence(Discrete(2)),
        spaces.Graph(Box(0, 1), None),
        spaces.OneOf([Discrete(2), Box(0, 1)]),
        Dict({}),
        Box(0, 1, (0,)),
    ],
    ids=lambda space: type(space).__name__,
)
def test_an_unsupported_space_is_named_with_its_place(space, role):
    with pytest.raises(EnvError, match=rf"'a\.1' in the {role} space is a gymnasium {type(space).__name__}"):
        Layout.of(Dict({"a": Tuple((Discrete(2), space))}), role)


@pytest.mark.parametrize("space", [Box(2**24 + 1, 2**24 + 1, (1,), np.int64), Discrete(2, start=2**40)])
def test_integers_that_32_bits_cannot_follow_are_refused(space):
    with pytest.raises(EnvError, match="Move the range to zero"):
        Layout.of(space, "action")


def test_keys_that_would_share_a_name_are_refused():
    with pytest.raises(EnvError, match="same dotted name"):
        Layout.of(Dict({"a.b": Discrete(2), "a": Dict({"b": Discrete(2)})}), "observation")


@pytest.mark.parametrize(
    ("keys", "hidden", "seen", "recorded"),
    [
        (("parts", "mode"), (), "mode parts.0 parts.1.bits", "mode parts.0 parts.1.bits"),
        (("parts.1",), ("image",), "parts.1.bits", "image parts.1.bits"),
        ((), ("parts", "image"), "counts mode scalar", "counts image mode parts.0 parts.1.bits scalar"),
    ],
)
def test_observation_keys_and_critic_keys_choose_the_leaves(keys, hidden, seen, recorded):
    source = source_of(Strict, observation_keys=keys, critic_keys=hidden)
    assert [leaf.name for leaf in source.spec.policy.leaves] == seen.split()
    assert [leaf.name for leaf in source.spec.observation.leaves] == recorded.split()


def test_observation_keys_leave_out_an_unsupported_part():
    space = Dict({"mission": spaces.Text(5), "position": Box(0, 1)})
    with pytest.raises(EnvError, match="observation_keys"):
        Layout.of(space, "observation")
    assert [leaf.name for leaf in Layout.of(space, "observation", ["position"]).leaves] == ["position"]


def test_wrong_keys_are_explained():
    with pytest.raises(SettingError, match=r"no key 'imag'\. Did you mean 'image'"):
        _ = source_of(Strict, observation_keys=("imag",)).spec
    with pytest.raises(SettingError, match="nothing to see"):
        _ = source_of(Strict, observation_keys=("mode",), critic_keys=("mode",)).spec
