"""A recurrent cell of your own: the minimal GRU of Feng et al. 2024, whose gate reads only the input.

    upswing train examples/cue.py:Cue --memory examples/custom_memory.py:MinimalGRU

`memory(size, key)` gives an Equinox module with a `state_size`. It maps one input of `size` numbers and one state to an
output of `size` numbers and the next state. A saved policy needs this code again:

    upswing.load_policy(folder, memory=MinimalGRU)
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array


class MinimalGRU(eqx.Module):
    linear: eqx.nn.Linear
    state_size: int

    def __init__(self, size: int, key: Array) -> None:
        self.linear, self.state_size = eqx.nn.Linear(size, 2 * size, key=key), size

    def __call__(self, x: Array, state: Array) -> tuple[Array, Array]:
        gate, candidate = jnp.split(self.linear(x), 2)
        # The offset makes the cell start out keeping its state for about eight steps.
        write = jax.nn.sigmoid(gate - 2)
        state = (1 - write) * state + write * candidate
        return state, state
