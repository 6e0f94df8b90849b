"""Matrix products that XLA writes out itself, as they must be in a program that is one kernel.

A matrix library takes about a quarter longer on a product of 64 × 64 × 64, since it plans and packs on every call. XLA
has a tiled product of its own, but uses it only if neither side is transposed, and by default only up to 32 rows.
"""

import contextlib
import functools
import math
import os
import platform
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jaxlib import xla_client

from upswing.core.equations import array_types

# Four rows by two vectors make the eight sums that keep an x86 core's two multipliers busy.
_ANY_SIZE = "xla_force_enable_experimental_llvm_ir_gemm"
ANY_SIZE_FLAG = f"--xla_backend_extra_options={_ANY_SIZE}=1,xla_llvm_ir_gemm_tile_size=4:2:2*vectwidth"
# XLA's own limits.
_MOST_ROWS, _MOST_COLUMNS = 32, 128
# Of a product's three lengths. Past these its sides outgrow the first cache, and a library is the faster.
_MOST_SHORTEST, _MOST_MIDDLE = 64, 128


@contextlib.contextmanager
def asking_for_any_size() -> Iterator[None]:
    """If XLA starts within this, it lifts its limits. It takes that option only from `XLA_FLAGS`.

    The option acts only where Eigen's threads are off, so the user's programs keep their libraries. Flags that the
    user has set are left as they are.
    """
    is_tried = jaxlib.__version__.startswith("0.10.") and platform.machine() == "x86_64"
    if "XLA_FLAGS" in os.environ or not is_tried:
        yield
        return
    os.environ["XLA_FLAGS"] = ANY_SIZE_FLAG
    try:
        yield
    finally:
        del os.environ["XLA_FLAGS"]


@functools.cache
def has_any_size() -> bool:
    return _ANY_SIZE.encode() in xla_client.CompileOptions().SerializeAsString()


def is_small_product(equation: JaxprEqn) -> bool:
    """Whether XLA can write it out itself, once it has been through `with_plain_products`."""
    left, right = array_types(equation.invars)
    (summed, _), (batch, _) = equation.params["dimension_numbers"]
    is_plain = equation.params["dimension_numbers"][0] == ((left.ndim - 1,), (0,))
    if batch or len(summed) > 1 or right.ndim > 2 or not left.dtype == right.dtype == jnp.float32:
        return False
    if has_any_size():
        terms = max(math.prod(left.shape[axis] for axis in summed), 1)
        shortest, middle, _ = sorted([terms, left.size // terms, right.size // terms])
        return (is_plain or left.ndim <= 2) and shortest <= _MOST_SHORTEST and middle <= _MOST_MIDDLE
    return is_plain and math.prod(left.shape[:-1]) <= _MOST_ROWS and all(side <= _MOST_COLUMNS for side in right.shape)


def with_plain_products(value: Any) -> Any:
    """A traced program, or any part of one, in which no product of two matrices has a transposed side."""
    match value:
        case ClosedJaxpr():
            return value.replace(jaxpr=with_plain_products(value.jaxpr))
        case Jaxpr():
            return value.replace(eqns=[with_plain_products(one) for one in value.eqns])
        case JaxprEqn() if _is_matrix_product(value):
            (left,), (right,) = value.params["dimension_numbers"][0]
            shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in array_types(value.invars)]
            (call,) = jax.make_jaxpr(lambda *sides: _plain_product(*sides, left, right))(*shapes).eqns
            return call.replace(invars=value.invars, outvars=value.outvars)
        case JaxprEqn():
            return value.replace(params={name: with_plain_products(x) for name, x in value.params.items()})
        case (ClosedJaxpr(), *_):
            return tuple(map(with_plain_products, value))
    return value


def _is_matrix_product(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "dot_general" or not equation.params["dimension_numbers"][0][0]:
        return False
    return all(x.ndim == 2 and min(x.shape) > 1 for x in array_types(equation.invars))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _plain_product(left: jax.Array, right: jax.Array, left_axis: int, right_axis: int) -> jax.Array:
    """A·B or (Bᵀ·Aᵀ)ᵀ, whichever transposes less. Without the barriers XLA would fold each transpose back in."""
    barrier = jax.lax.optimization_barrier
    swaps = 2 * (left.size * (left_axis == 0) + right.size * (right_axis == 1)) > left.size + right.size
    if swaps:
        left, right, left_axis, right_axis = right, left, right_axis, left_axis
    product = barrier(barrier(jnp.moveaxis(left, left_axis, 1)) @ barrier(jnp.moveaxis(right, right_axis, 0)))
    return product.T if swaps else product
