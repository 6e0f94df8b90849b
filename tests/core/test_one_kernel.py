import os
import platform
import subprocess
import sys

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest

import upswing
from upswing.core import programs, small_products
from upswing.core.clock import Clock
from upswing.core.one_kernel import can_be_one_kernel, is_small_loop

pytestmark = pytest.mark.skipif(not jaxlib.__version__.startswith("0.10."), reason="Other releases run plain loops.")


def looped(step, *shape):
    return jax.make_jaxpr(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: step(x), x))(np.zeros(shape, "f")).jaxpr


def test_only_plain_operations_and_small_products_become_one_kernel(monkeypatch):
    def fits(rows, width):
        return can_be_one_kernel(looped(lambda x: jnp.sin(x @ np.ones((width, width), "f")), rows, width))

    transposed = looped(lambda x: jnp.tensordot(x, x, (1, 1)), 8, 8)
    assert fits(64, 128) and fits(4096, 64) and can_be_one_kernel(transposed)
    assert not (fits(65, 128) or fits(2, 129) or can_be_one_kernel(looped(lambda x: x @ x, 2, 8, 8)))
    for step in (jnp.sort, lambda x: x.at[0].set(1), jnp.linalg.inv, lambda x: jax.debug.print("{}", x) or x):
        assert not can_be_one_kernel(looped(step, 2, 2))
    monkeypatch.setattr(small_products, "has_any_size", lambda: False)
    assert fits(32, 128) and not (fits(33, 8) or fits(2, 129) or can_be_one_kernel(transposed))


def test_a_small_loop_has_no_large_array_inside_it():
    assert is_small_loop(looped(jnp.sin, 4096))
    assert not (is_small_loop(looped(jnp.sin, 4097)) or is_small_loop(jax.make_jaxpr(jnp.sin)(1.0).jaxpr))


def test_products_with_any_side_transposed_give_numpys_results(monkeypatch):
    rng = np.random.default_rng(0)
    pairs = [(rng.normal(size=(rows, 67)), rng.normal(size=(67, columns))) for rows, columns in ((70, 5), (3, 45))]

    @jax.jit
    def products(sides):
        def step(*_):
            return 0, [jnp.tensordot(a[i], b[j], (1 - i, j)) for a, b in sides for i in (0, 1) for j in (0, 1)]

        return jax.lax.scan(lambda *_: (0, jax.tree.map(jnp.sum, step())[1]), 0, length=2)[1], step()[1]

    program = programs.Program(products, Clock(), effort="one-kernel")
    monkeypatch.setattr(program, "_key", lambda arguments: True)
    sums, whole = program([[(np.float32(x), np.float32(x.T)) for x in pair] for pair in pairs])
    assert "xla_cpu_small_call" in program._compiled.as_text()
    for total, result, wanted in zip(sums, whole, [a @ b for a, b in pairs for _ in range(4)], strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-4)
        np.testing.assert_allclose(total, wanted.sum(), atol=1e-2)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The tiles were chosen for x86.")
def test_xla_takes_the_flag_and_the_environment_is_left_as_it_was():
    script = "import os; from upswing.core import devices, small_products as s; devices.start_backend()"
    variables = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-c", f"{script}; print(s.has_any_size(), 'XLA_FLAGS' in os.environ)"]
    assert subprocess.check_output(command, env=variables, text=True) == "True False\n"


def test_one_kernel_gives_the_loops_result_with_unused_empty_and_forwarded_arguments(monkeypatch):
    @jax.jit
    def loop(x, weight, unused, empty, key):
        def step(carry):
            count, x, unused = carry
            x = jax.lax.cond(count == 1, lambda: jnp.ones_like(x), lambda: x @ weight + empty.sum())
            return count + 1, x, unused * 2

        return jax.lax.while_loop(lambda carry: carry[0] < 4, step, (0, x, unused))[1], weight, empty, key

    weight = np.random.default_rng(0).normal(size=(20, 20)).astype("f")
    arguments = np.zeros((3, 20), "f"), weight, np.ones(5, "f"), np.ones(0, "f"), jax.random.key(7)
    theirs, program = (programs.Program(loop, Clock(), effort="one-kernel") for _ in range(2))
    theirs(*arguments)
    assert "xla_cpu_small_call" not in theirs._compiled.as_text()
    # With a key, a program counts as upswing's own.
    monkeypatch.setattr(program, "_key", lambda arguments: True)
    x, same, empty, key = program(*arguments)
    assert "xla_cpu_small_call" in program._compiled.as_text()
    np.testing.assert_allclose(x, np.ones((3, 20)) @ weight @ weight, atol=1e-4)
    assert np.array_equal(same, weight) and empty.shape == (0,) and key == jax.random.key(7)


@pytest.mark.parametrize(("env", "algo"), [("Pendulum-v1", "penalty-ppo"), ("CartPole-v1", "trpo")])
def test_a_run_in_single_kernels_learns_as_a_plain_one_does(env, algo, monkeypatch):
    def metrics():
        quick = {"eval_every": 0, "score_episodes": 0, "compilation_cache": False, "progress": False, "preset": False}
        return upswing.train(env, algo, 256, num_envs=2, rollout_steps=64, minibatch_size=64, **quick).metrics

    plain, compiled, compile_one = metrics(), [], programs._compile
    monkeypatch.setattr(programs, "LIGHT_OPTIONS", {"xla_backend_optimization_level": 0})
    monkeypatch.setattr(programs, "_compile", lambda *given: compiled.append(given[1].as_text()) or compile_one(*given))
    joined = metrics()
    # They are the rollout, the epochs and what follows those.
    assert sum("xla_cpu_small_call" in text for text in compiled) == 3
    for name in ("kl", "entropy", "value_loss"):
        np.testing.assert_allclose(joined[name], plain[name], rtol=1e-2)
