import re
import runpy
import shutil
import subprocess

import equinox as eqx
import jax
import numpy as np
import pytest
from c_programs import CORTEX_M4, Program, build
from fake_envs import EVERY_ACTION, EVERY_OBSERVATION, OPEN_ACTION, policy_for
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from small_runs import ROOT

import upswing
from upswing.cli.main import run
from upswing.inference.export.c.syntax import identifiers, literals

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

FIXTURES = ROOT / "tests" / "fixtures"
BAD_READING, EMPTY_MASK, OVERFLOW = 1, 2, 4
VECTOR = Box(-3, 3, (3,), np.float32)
AWKWARD_KEYS = [
    "int",
    "class",
    "a b",
    "a_b",
    "a-b",
    "1st",
    "NAN",
    "__LINE__",
    "*/ clip( ??/\n#error",
    "",
    "température",
]
UNUSUAL = Tuple((Box(0, 1, (2,), bool), Box(0.1, 0.1 + 1e-12, (1,), np.float64), Box(-2, 2, (2,), np.float16)))
MIXED = Dict({"gear": Discrete(3, start=1), "turns": Box(-20, 20, (1,), np.int16), "valve": Box(10, 30, (2,))})


def rule(observation):
    """A controller that does not keep to the bounds."""
    return {"gear": 1 + int(observation[0] > 0), "turns": [9.3 * observation[1]], "valve": 20 + 5 * observation[1:]}


def masked(policy):
    policy = jax.tree.map(lambda array: array, policy)
    object.__setattr__(policy, "masked", True)
    return policy


def with_offset(policy):
    """Its first reading lies near 1e9, and its second never varied."""
    variance = policy.encoder.moments.variance * np.float32([1, 0])
    parts = {"observation": np.float32([1e9, 0])}, variance
    return eqx.tree_at(lambda p: (p.encoder.origins, p.encoder.moments.variance), policy, parts)


def with_action_scale(policy):
    """Its normaliser suits previous actions of up to 4,000, which would otherwise saturate the network."""
    variance = np.where(["valve" in x or "force" in x for x in policy.encoder.input_names()], 1e6, 4).astype("f4")
    parts = variance, np.sqrt(variance)
    return eqx.tree_at(lambda p: (p.encoder.moments.variance, p.encoder.absolute_deviation), policy, parts)


# The observation space, the action space, the settings, and any change to the policy.
CASES = {
    "every": (EVERY_OBSERVATION, EVERY_ACTION, {"distribution": "beta", "memory": "lstm", "frame_stack": 3}, masked),
    "open": (Box(-200, 200, (3,)), OPEN_ACTION, {"distribution": "squashed", "activation": "silu"}, None),
    "discrete": (Discrete(5, start=2), Discrete(4, start=-1), {"activation": "normalised-relu"}, None),
    "offset": (
        Box(np.array([1e9 - 3, -3]), np.array([1e9 + 3, 3]), dtype=np.float64),
        VECTOR,
        {"memory": "gru", "hidden_sizes": (16, 12), "rescale_actions": False},
        with_offset,
    ),
    "raw": (
        Dict({key: Box(-1, 1, (1,), np.float16) for key in AWKWARD_KEYS}),
        UNUSUAL,
        {"normalise_observations": False, "hidden_sizes": ()},
        None,
    ),
    "improved": (VECTOR, MIXED, {"improve": rule, "activation": "relu", "frame_stack": 2}, masked),
    "smooth": (VECTOR, EVERY_ACTION, {"previous_action": True, "frame_stack": 2, "memory": "gru"}, with_action_scale),
    "previous": (Discrete(3), UNUSUAL, {"previous_action": True}, None),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("c"), {}

    def case(name):
        if name not in cases:
            observations, actions, settings, change = CASES[name]
            policy = (change or (lambda same: same))(policy_for(observations, actions, **settings))
            (export,) = upswing.export_c(policy, folder / f"{name}.c")
            cases[name] = policy, export, Program(export)
        cases[name][2].reset()
        return cases[name]

    return case


def assert_agrees(policy, program, space, steps=120):
    actor, rng, counts = policy.stateful(), np.random.default_rng(0), np.array(policy.action_layout.choices, int)
    space.seed(0)
    for step in range(steps):
        if step % 40 == 0:
            actor.reset()
            program.reset()
        observation, mask = space.sample(), None
        readings = [leaf.find(observation) for leaf in policy.observation_layout.leaves]
        readings += rule(observation).values() if policy.correction else []
        if policy.masked:
            mask = rng.random(counts.sum()) < 0.5
            mask[np.cumsum(counts) - 1 - rng.integers(counts)] = True
            readings.append(mask)
        expected, (action, status) = actor.act(observation, mask), program.act(*readings)
        assert status == 0
        assert_legal(policy, action)
        for leaf, found in zip(policy.action_layout.leaves, action, strict=True):
            wanted, span = np.ravel(leaf.find(expected)), np.subtract(leaf.high, leaf.low)
            # An open range has no width, so there the error is relative to the action.
            span = np.where(np.isfinite(span), span, np.maximum(np.abs(wanted), 1))
            assert (np.abs(found.astype(float) - wanted) <= 1e-5 * span).all()


def assert_legal(policy, action):
    for leaf, found in zip(policy.action_layout.leaves, action, strict=True):
        assert (np.isfinite(found) & (found >= np.array(leaf.low)) & (found <= np.array(leaf.high))).all()


@pytest.mark.parametrize("name", CASES)
def test_the_c_matches_act_and_passes_its_own_test(name, built):
    policy, export, program = built(name)
    assert_agrees(policy, program, CASES[name][0])
    assert program.call("self_test") == 0
    for file in (export.source, export.header, export.test):
        assert set(re.findall(r"^#include (.*)", file.read_text(), re.MULTILINE)) <= {"<math.h>", f'"{name}.h"'}


@pytest.mark.parametrize("name", CASES)
def test_any_bytes_give_a_legal_action_and_a_finite_state(name, built):
    (policy, _, program), rng = built(name), np.random.default_rng(0)
    for _ in range(300):
        junk = np.frombuffer(rng.choice([0, 1, 127, 128, 255], program.observation.nbytes).astype("u1"), "u1")
        junk = junk.view(program.observation.dtype)
        assert_legal(policy, program.act(*(junk[member] for member in junk.dtype.names))[0])
    assert_agrees(policy, program, CASES[name][0], steps=2)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_reading_counts_as_its_mean_and_is_not_remembered(bad, built):
    policy, _, program = built("offset")
    program.act([1e9 + 1, 0])
    before = program.memory.copy()
    action, status = program.act([bad, 0])
    assert status == BAD_READING
    np.testing.assert_array_equal(program.memory, before)
    np.testing.assert_allclose(action, program.act([1e9 + float(policy.encoder.moments.mean[0]), 0])[0], atol=1e-6)


def test_the_previous_action_is_the_one_given_even_after_a_fault(built):
    program = built("smooth")[2]
    assert program.act([np.nan, 1, 1])[1] == BAD_READING
    assert program.memory[: program.size].tobytes().endswith(program.action.tobytes())
    assert program.observation.dtype.names == ("observation",)


def test_an_improved_policy_falls_back_on_its_controller(built):
    program, mask = built("improved")[2], [1, 1, 1]
    action, status = program.act([np.nan, 1, 1], 3, 6.8, [12.5, 99], mask)
    assert ([part.tolist() for part in action], status) == ([[3], [7], [12.5, 30]], BAD_READING)
    action, status = program.act([1, 1, 1], 77, np.nan, [np.inf, 11], [0, 1, 1])
    assert ([part.tolist() for part in action], status) == ([[2], [0], [20, 11]], BAD_READING)


def test_the_largest_correction_of_an_integer_is_no_tie(tmp_path):
    """Half of the 41 values is 20.5, which rounding to even would take up from one action and down from the next."""
    policy = policy_for(VECTOR, MIXED["turns"], improve=lambda observation: observation[:1])
    policy = eqx.tree_at(lambda p: p.actor.output.bias, policy, np.float32([100]))
    program, actor = Program(*upswing.export_c(policy, tmp_path / "tie.c")), policy.stateful()
    for own in range(-20, 0):
        assert program.act([own, 0, 0], own)[0] == actor.act([own, 0, 0]) == own + 20


def test_an_empty_mask_is_reported_and_ignored(built):
    program, readings = built("improved")[2], ([1, 2, 3], 2, 0, [20, 20])
    (empty, status), (full, _) = program.act(*readings, [0, 0, 0]), program.act(*readings, [1, 1, 1])
    assert (empty[0], status) == (full[0], EMPTY_MASK)


def test_an_overflow_gives_the_middle_of_the_range(tmp_path):
    policy = policy_for(VECTOR, Box(2, 6, (1,)), normalise_observations=False, hidden_sizes=())
    policy = eqx.tree_at(lambda p: p.actor.output.weight, policy, np.full((3, 1), 100, np.float32))
    program = Program(*upswing.export_c(policy, tmp_path / "huge.c"))
    assert program.act([1e37, -1e37, 0]) == ([4], OVERFLOW)


def test_a_policy_of_version_1_keeps_its_clipped_readings(tmp_path):
    policy = upswing.load_policy(FIXTURES / "v1")
    assert policy.encoder.tail == 0
    space = Box(-30, 30, policy.observation_layout.leaves[0].shape)
    assert_agrees(policy, Program(*upswing.export_c(policy, tmp_path / "old.c")), space)


def test_the_self_test_notices_a_wrong_weight(built, tmp_path):
    export = built("open")[1]
    wrong = re.sub(r"(OUTPUTS_BIAS\[3\] = {\s*)[^,]+", r"\g<1>0.01f", export.source.read_text())
    (tmp_path / "wrong.c").write_text(wrong)
    build("-DOPEN_TEST_MAIN", "-I", export.header.parent, "wrong.c", export.test, "-lm", folder=tmp_path)
    assert subprocess.run([tmp_path / "a.out"]).returncode > 0


def test_fast_math_is_refused(built):
    with pytest.raises(AssertionError, match="remove its checks for NaN"):
        build("-ffast-math", "-fsyntax-only", built("open")[1].source)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_two_policies_link_into_one_cpp_program(built, tmp_path):
    exports = [built(name)[1] for name in ("every", "raw")]
    program = '#include "every.h"\n#include "raw.h"\n'
    program += f'static_assert(sizeof(every_memory) == {exports[0].footprint.memory}, "");\n'
    (tmp_path / "main.cpp").write_text(program + "int main() { return every_self_test() + raw_self_test(); }\n")
    build("-c", *(file for export in exports for file in (export.source, export.test)), folder=tmp_path)
    build("-I", exports[0].header.parent, "main.cpp", *tmp_path.glob("*.o"), compiler="g++", folder=tmp_path)
    assert subprocess.run([tmp_path / "a.out"]).returncode == 0


@pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="needs arm-none-eabi-gcc")
@pytest.mark.parametrize("name", ["every", "offset", "improved"])
def test_it_builds_for_a_cortex_m4_in_the_space_that_it_says(name, built, tmp_path):
    export = built(name)[1]
    files = export.source, export.test
    build(*CORTEX_M4, "-Os", "-fstack-usage", "-c", *files, compiler="arm-none-eabi-gcc", folder=tmp_path)
    sizes = subprocess.check_output(["arm-none-eabi-size", tmp_path / f"{name}.o"], text=True).splitlines()[1]
    text, data, bss = map(int, sizes.split()[:3])
    stack = sum(int(line.split()[1]) for line in (tmp_path / f"{name}.su").read_text().splitlines())
    assert (data, bss) == (0, 0)
    assert 0.6 <= text / (export.footprint.constants + export.footprint.code) <= 1
    assert 0.4 <= stack / export.footprint.stack <= 1


def test_the_example_in_the_docs_builds(tmp_path):
    env = runpy.run_path(str(ROOT / "examples" / "thermostat.py"))["Thermostat"]
    upswing.export_c(policy_for(env.observation_space, env.action_space), tmp_path / "heater.c")
    page = (ROOT / "docs" / "exporting.md").read_text(encoding="utf-8")
    (tmp_path / "control.c").write_text(re.search(r"```c\n(.*?)```", page, re.DOTALL)[1])
    build("-fsyntax-only", tmp_path / "control.c")


def test_members_are_named_as_in_onnx(built):
    program = built("every")[2]
    inputs = "counts", "image", "mode", "parts_0", "parts_1_bits", "scalar", "action_mask"
    assert program.observation.dtype.names == inputs
    assert program.action.dtype.names[:3] == ("action_force", "action_mode", "action_more_0")
    assert built("improved")[2].observation.dtype.names[:2] == ("observation", "controller_action_gear")
    names = {"a.b": "a_b_2", "a_b": "a_b", "int": "int_", "0": "_0", "_X": "x_X", "T": "T"}
    assert identifiers(names) == names


def test_floats_are_read_back_exactly():
    values = np.random.default_rng(0).integers(2**32, size=5000, dtype=np.uint32).view(np.float32)
    values = np.append(values[np.isfinite(values)], np.float32([0, 1, 1e16, 16777216]))
    texts = literals(values, "float")
    assert all(re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?e[+-]\d+)f", text) for text in texts)
    np.testing.assert_array_equal(np.float32([text[:-1] for text in texts]), values)


def test_the_command_says_what_it_wrote_and_what_it_needs(built, tmp_path, capsys):
    upswing.save_policy(built("open")[0], tmp_path / "policy.safetensors")
    for _ in range(2):
        assert run(["export", str(tmp_path / "policy.safetensors"), "--c", str(tmp_path / "new" / "tank.c")]) == 0
    printed, header = capsys.readouterr().out, (tmp_path / "new" / "tank.h").read_text()
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["tank.c", "tank.h", "tank_test.c"]
    assert "void tank_act(const tank_observation *observation, tank_action *action);" in header
    # 31 weights and biases, 6 numbers of the normaliser and 12 of the action, and 3 bytes.
    assert all(words in text for words in ("NaN or infinite", "199 of constants") for text in (printed, header))
    assert run(["export", str(tmp_path / "policy.safetensors")]) != 0
    assert "--c FILE.c or --onnx" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tank.c", "tank.h", "tank_test.c"])
def test_a_users_own_file_is_never_overwritten(name, built, tmp_path):
    (tmp_path / name).write_text("int mine;")
    with pytest.raises(upswing.UpswingError, match=f"{name} exists and upswing did not write it"):
        upswing.export_c(built("open")[0], tmp_path / "tank.c")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "int mine;"}


@pytest.mark.parametrize("name", ["tank", "policy.safetensors", "2tank.c", 'a"b.c', "math.c"])
def test_a_name_that_c_cannot_use_is_refused(name, built, tmp_path):
    with pytest.raises(upswing.UpswingError, match=r"Give a name like tank\.c"):
        upswing.export_c(built("open")[0], tmp_path / name)


def test_each_group_of_a_team_has_its_own_files(built, tmp_path):
    policy = built("discrete")[0]
    team = upswing.Team(dict.fromkeys(["Red 1", "red/1", "red_1_test"], policy), ())
    exports = upswing.export_c(team, tmp_path / "tank.c")
    assert [export.source.stem for export in exports] == ["tank_Red_1", "tank_red_1_2", "tank_red_1_test_2"]
    assert len(list(tmp_path.iterdir())) == 9
    assert Program(exports[1]).call("self_test") == 0


def own_network(size, key):
    return eqx.nn.Linear(size, 4, key=key)


class OwnCell(eqx.Module):
    state_size: int = eqx.field(static=True)

    def __init__(self, size, key):
        self.state_size = size

    def __call__(self, x, state):
        return x, state


@pytest.mark.parametrize(
    ("observation", "settings", "named"),
    [
        (Dict({"camera": Box(0, 255, (36, 36, 3), np.uint8)}), {}, "the image 'camera'"),
        (MultiDiscrete([2, 3]), {"network": own_network}, "your network .*own_network"),
        (VECTOR, {"memory": OwnCell}, "your recurrent cell .*OwnCell"),
    ],
)
def test_what_cannot_be_exported_is_named(observation, settings, named, tmp_path):
    with pytest.raises(upswing.UpswingError, match=named):
        upswing.export_c(policy_for(observation, VECTOR, **settings), tmp_path / "tank.c")
    assert not list(tmp_path.iterdir())


def test_onnx_takes_the_controllers_action_as_an_input(tmp_path):
    pytest.importorskip("jax2onnx")
    policy = policy_for(VECTOR, MIXED, improve=rule)
    upswing.export_onnx(policy, tmp_path / "policy.onnx")
    session, actor = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "policy.onnx"), policy.stateful()
    for observation in np.random.default_rng(0).uniform(-3, 3, (30, 3)).astype(np.float32):
        own = {f"controller_action.{key}": np.float32([value]) for key, value in rule(observation).items()}
        own["controller_action.gear"] = own["controller_action.gear"].astype(np.int64)
        action = session.run(None, {"observation": observation[None]} | own)
        for found, wanted in zip(action, actor.act(observation).values(), strict=True):
            np.testing.assert_allclose(found[0], wanted, rtol=0, atol=2e-4)
