"""Recurrent cells, run for one step of many lanes or along sequences of consecutive steps."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from upswing.core import references
from upswing.core.errors import SettingError, describe_exception
from upswing.core.stored import stored
from upswing.maths.kernels import tanh
from upswing.networks.layers import Builder, Dense, UserModule
from upswing.settings.fields import load_code
from upswing.settings.run import MEMORIES

Hidden = Float[Array, "n width"]
States = Float[Array, "n state"]


class Sequences(eqx.Module):
    """Says that a batch's rows come in sequences of `length` consecutive steps of one lane."""

    follows: Bool[Array, " n"]
    """Whether a row continues the one before it, in the same sequence and the same episode."""
    length: int = eqx.field(static=True)


@stored("from_input", "from_state")
class GRU(eqx.Module):
    """A gated recurrent unit (Cho et al. 2014)."""

    from_input: Dense
    from_state: Dense

    @property
    def state_size(self) -> int:
        return len(self.from_state.weight)

    def step(self, projected: Array, state: States) -> tuple[Hidden, States]:
        recurrent, width = self.from_state(state), self.state_size
        gates = _sigmoid(projected[:, : 2 * width] + recurrent[:, : 2 * width])
        keep, reset = gates[:, :width], gates[:, width:]
        state = keep * state + (1 - keep) * tanh(projected[:, 2 * width :] + reset * recurrent[:, 2 * width :])
        return state, state


@stored("from_input", "from_state")
class LSTM(eqx.Module):
    """Long short-term memory (Hochreiter and Schmidhuber 1997), with a forget gate. Its state is [h, c]."""

    from_input: Dense
    from_state: Dense

    @property
    def state_size(self) -> int:
        return 2 * len(self.from_state.weight)

    def step(self, projected: Array, state: States) -> tuple[Hidden, States]:
        hidden, cell = jnp.split(state, 2, axis=1)
        forget, write, read, candidate = jnp.split(projected + self.from_state(hidden), 4, axis=1)
        cell = _sigmoid(forget) * cell + _sigmoid(write) * tanh(candidate)
        hidden = _sigmoid(read) * tanh(cell)
        return hidden, jnp.concatenate([hidden, cell], axis=1)


@stored("module")
class UserCell(eqx.Module):
    """A user's cell, which maps one input and one state to an output and the next state."""

    module: UserModule
    state_size: int = eqx.field(static=True)

    def from_input(self, x: Hidden) -> Hidden:
        return x

    def step(self, x: Hidden, state: States) -> tuple[Hidden, States]:
        return jax.vmap(self.module.combined)(x, state)


Cell = GRU | LSTM | UserCell


def create_cell(width: int, builder: Builder) -> Cell | None:
    """The cell that the setting `memory` asks for, with inputs and outputs of this width."""
    name = builder.settings.memory
    if make := load_code("memory", name, MEMORIES):
        try:
            cell = make(width, builder.key())
            x, state = np.zeros(width, np.float32), np.zeros(cell.state_size, np.float32)
            shapes = [getattr(array, "shape", None) for array in eqx.filter_eval_shape(cell, x, state)]
            if None in shapes:
                raise TypeError("it gave something other than two arrays")
            if shapes != [x.shape, state.shape]:
                raise ValueError(f"it gave the shapes {shapes} and not {[x.shape, state.shape]}")
        except Exception as error:
            raise SettingError(
                "memory(size, key) must give an Equinox module with a state_size, which maps (input, state) to "
                "(output, state). The state is one vector, so concatenate a tuple such as an LSTM's. "
                f"{references.short_name(name)} failed with {describe_exception(error)}"
            ) from error
        return UserCell(UserModule.of(cell), int(cell.state_size))
    if name == "none":
        return None
    kind, gates = (GRU, 3) if name == "gru" else (LSTM, 4)
    from_input, from_state = (builder.dense(width, gates * width, 1) for _ in range(2))
    bias = np.zeros((gates, width), np.float32)
    # Units start out holding their state for 2 to 20 steps, so that a gradient can reach a distant cue.
    bias[0] = np.linspace(0, 3, width, dtype=np.float32)
    # An LSTM's output gate starts open, so that what it holds reaches the policy.
    bias[2] = 2 * (kind is LSTM)
    return kind(Dense(from_input.weight, from_input.bias + bias.ravel()), from_state)


def run_cell(cell: Cell, x: Hidden, before: States, sequences: Sequences | None) -> tuple[Hidden, States]:
    """The output and the state after each row. A row that continues a sequence starts from the last row's state."""
    projected = cell.from_input(x)
    if sequences is None:
        return cell.step(projected, before)

    def step(carried: States, row: list[Array]) -> tuple[States, tuple[Hidden, States]]:
        own_input, own_state, follows = row
        output, state = cell.step(own_input, jnp.where(follows[:, None], carried, own_state))
        return state, (output, state)

    by_time = [
        a.reshape(-1, sequences.length, *a.shape[1:]).swapaxes(0, 1) for a in (projected, before, sequences.follows)
    ]
    output, state = jax.lax.scan(step, by_time[1][0], by_time)[1]
    return output.swapaxes(0, 1).reshape(x.shape), state.swapaxes(0, 1).reshape(before.shape)


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * tanh(0.5 * x)
