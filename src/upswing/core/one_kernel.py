"""Compiling a program of small operations, such as a rollout of a few envs or an update's epochs, as one CPU kernel.

XLA otherwise launches a kernel for each operation, and the launches take much of such a program's time. XLA joins them
itself only in loops of under a kilobyte. The mark that it then sets is not a public interface, and a wrong use of it
aborts the process. So it is used only for the release and the operations that it was tried on, and `Program` never
uses it for the user's code.
"""

import jax
import jax.numpy as jnp
import jaxlib
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

from upswing.core.equations import all_equations, array_types
from upswing.core.keys import plain_data
from upswing.core.small_products import is_small_product, with_plain_products
from upswing.core.types import Table

ONE_KERNEL_OPTIONS: Table = {
    # One kernel can call neither of the two matrix libraries. Without them XLA writes small products out itself.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_multi_thread_eigen": False,
}
_LOOPS = ("scan", "while")
_OPERATIONS = """
    scan while cond jit custom_jvp_call stop_gradient dot_general gather iota convert_element_type bitcast_convert_type
    add add_any sub mul div rem neg abs sign max min clamp floor ceil round square sqrt rsqrt pow integer_pow
    exp expm1 log log1p sin cos tan tanh atan2 logistic erf_inv is_finite select_n eq ne lt le gt ge and or xor not
    reduce_sum reduce_max reduce_min reduce_and reduce_or argmax argmin shift_left shift_right_logical
    broadcast_in_dim reshape squeeze transpose concatenate stack unstack split slice pad dynamic_slice
    random_wrap random_unwrap random_seed random_split random_fold_in random_bits optimization_barrier
"""
# Past these limits, one kernel is slow to run or to compile.
_MOST_ELEMENTS, _MOST_OPERATIONS = 4096, 2000


def can_be_one_kernel(jaxpr: Jaxpr) -> bool:
    """Whether a program has some work, and only plain operations and small products."""
    every, known = list(all_equations(jaxpr)), set(_OPERATIONS.split())
    return (
        jaxlib.__version__.startswith("0.10.")
        and 0 < len(every) <= _MOST_OPERATIONS
        and all(one.primitive.name in known for one in every)
        and all(is_small_product(one) for one in every if one.primitive.name == "dot_general")
    )


def is_small_loop(jaxpr: Jaxpr) -> bool:
    """Whether a program has a loop, and nothing large inside its loops."""
    loops = (one for one in all_equations(jaxpr) if one.primitive.name in _LOOPS)
    looped = [one for loop in loops for body in jaxprs_in_params(loop.params) for one in all_equations(body)]
    return bool(looped) and all(x.size <= _MOST_ELEMENTS for one in looped for x in array_types(one.outvars))


def run_as_one_kernel(program: ClosedJaxpr, values: list[jax.Array]) -> list[jax.Array]:
    """A program's results, within a function that will be compiled with `ONE_KERNEL_OPTIONS`."""
    jaxpr = with_plain_products(program.jaxpr)
    read = {id(x) for one in jaxpr.eqns for x in one.invars} | set(map(id, jaxpr.outvars))
    is_given = [id(x) in read and value.size > 0 for x, value in zip(jaxpr.invars, values, strict=True)]

    # XLA aborts if it finds an argument of the kernel unused. So idle ones stay out, and `used` reads the rest.
    @jax.jit
    def kernel(given: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
        rest = iter(given)
        whole = [next(rest) if own else jnp.zeros(x.shape, x.dtype) for own, x in zip(is_given, values, strict=True)]
        firsts = [plain_data(x).ravel()[0].astype(jnp.float32) for x in given]
        return jax.core.eval_jaxpr(jaxpr, program.consts, *whole), jnp.stack(firsts)

    results, used = kernel([x for own, x in zip(is_given, values, strict=True) if own])
    used = set_xla_metadata(used, xla_cpu_small_call="true", inlineable="false")
    return jax.lax.optimization_barrier((results, used))[0]
