"""A gated recurrent unit (Cho et al. 2014), for one step of many lanes or for runs of consecutive steps."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from upswing.maths.kernels import tanh
from upswing.networks.layers import Builder, Dense

States = Float[Array, "n width"]


class Sequences(eqx.Module):
    """Says that rows come in runs of `span` consecutive steps of one lane."""

    follows: Bool[Array, " n"]
    """Whether a row goes on from the one before it, in the same run and the same episode."""
    span: int = eqx.field(static=True)


class GRU(eqx.Module):
    from_input: Dense
    from_state: Dense

    @classmethod
    def create(cls, width: int, builder: Builder) -> "GRU":
        from_input, from_state = (builder.dense(width, 3 * width, 1) for _ in range(2))
        # Units start out holding their state for 2 to 20 steps, so that a gradient can reach a distant cue.
        keep = np.pad(np.linspace(0, 3, width, dtype=np.float32), (0, 2 * width))
        return cls(Dense(from_input.weight, from_input.bias + keep), from_state)

    @property
    def width(self) -> int:
        return len(self.from_state.weight)

    def __call__(self, x: States, before: States, runs: Sequences | None = None) -> States:
        """The state after each row. A row that follows another starts from that one's result, and not from `before`."""
        driven = self.from_input(x)
        if runs is None:
            return self._step(driven, before)

        def step(carried: States, row: tuple[Array, States, Array]) -> tuple[States, States]:
            after = self._step(row[0], jnp.where(row[2][:, None], carried, row[1]))
            return after, after

        rows = tuple(a.reshape(-1, runs.span, *a.shape[1:]).swapaxes(0, 1) for a in (driven, before, runs.follows))
        return jax.lax.scan(step, rows[1][0], rows)[1].swapaxes(0, 1).reshape(before.shape)  # type: ignore[arg-type]

    def _step(self, driven: Array, state: States) -> States:
        recurrent, width = self.from_state(state), self.width
        gates = 0.5 + 0.5 * tanh(0.5 * (driven[:, : 2 * width] + recurrent[:, : 2 * width]))
        keep, reset = gates[:, :width], gates[:, width:]
        return keep * state + (1 - keep) * tanh(driven[:, 2 * width :] + reset * recurrent[:, 2 * width :])
