"""Dense layers and MLPs over a batch. Their first weights come from NumPy, so building one compiles nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, PyTreeDef

from upswing.core import references
from upswing.core.errors import SettingError, describe_exception
from upswing.core.stored import stored
from upswing.maths.kernels import affine, normalised_relu, tanh
from upswing.settings.run import NetworkSettings

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": tanh,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "normalised-relu": normalised_relu,
}
_FIRST_BIAS = 0.2


@stored("weight", "bias")
class Dense(eqx.Module):
    """A linear layer: x·W + b."""

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n outputs"]:
        return affine(x, self.weight, self.bias)

    def no_larger_than(self, size: float) -> "Dense":
        """The layer, scaled down if the root mean square of its weights and biases is over `size`."""
        mean_square = (jnp.square(self.weight).sum() + jnp.square(self.bias).sum()) / (
            self.weight.size + self.bias.size
        )
        factor = size * jax.lax.rsqrt(jnp.maximum(mean_square, size**2))
        return Dense(factor * self.weight, factor * self.bias)


@stored("layers")
class MLP(eqx.Module):
    """Hidden layers, each followed by the activation."""

    layers: tuple[Dense, ...]
    activation: str = eqx.field(static=True)
    width: int = eqx.field(static=True)

    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n width"]:
        for layer in self.layers:
            x = _ACTIVATIONS[self.activation](layer(x))
        return x

    def ignoring(self, inputs: Bool[Array, " first"]) -> "MLP":
        """The MLP with zero weights on those of its first inputs that are marked."""
        if not self.layers:
            return self
        weight = self.layers[0].weight
        marked = jnp.pad(inputs, (0, len(weight) - len(inputs)))
        return eqx.tree_at(lambda own: own.layers[0].weight, self, jnp.where(marked[:, None], 0, weight))

    def begin(self, head: Float[Array, "n head"]) -> Float[Array, "n begun"]:
        """The first layer's work on its first inputs, such as a state, which `finish` completes for each action."""
        if not self.layers:
            return head
        return affine(head, _rows(self.layers[0].weight, 0, head.shape[1]), self.layers[0].bias)

    def finish(self, begun: Float[Array, "n begun"], tail: Float[Array, "n tail"]) -> Float[Array, "n width"]:
        if not self.layers:
            return jnp.concatenate([begun, tail], axis=1)
        weight = self.layers[0].weight
        first = affine(
            tail, _rows(weight, len(weight) - tail.shape[1], len(weight)), jnp.zeros(begun.shape[1], begun.dtype)
        )
        return MLP(self.layers[1:], self.activation, self.width)(_ACTIVATIONS[self.activation](begun + first))


def _rows(weight: Array, start: int, stop: int) -> Array:
    """`weight[start:stop]`, cut from the flat array, since XLA vectorises the padding of its gradient only there."""
    width = weight.shape[1]
    return weight.ravel()[start * width : stop * width].reshape(-1, width)


@stored("arrays")
class UserModule(eqx.Module):
    """A user's pytree, split into its arrays and a static rest, such as activation functions, that `jax.jit` skips."""

    arrays: PyTree
    rest: tuple[tuple[object, ...], PyTreeDef] = eqx.field(static=True)

    @staticmethod
    def of(module: PyTree) -> "UserModule":
        arrays, rest = eqx.partition(module, eqx.is_array)
        leaves, structure = jax.tree.flatten(rest)
        return UserModule(arrays, (tuple(leaves), structure))

    @property
    def combined(self) -> PyTree:
        leaves, structure = self.rest
        return eqx.combine(self.arrays, jax.tree.unflatten(structure, leaves))


@stored("arrays")
class UserNetwork(UserModule):
    """A user's module that maps one vector to another, in place of an MLP."""

    inputs: int = eqx.field(static=True)
    width: int = eqx.field(static=True)

    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n width"]:
        return jax.vmap(self.combined)(x)

    def ignoring(self, inputs: Bool[Array, " first"]) -> "UserNetwork":
        """As `MLP.ignoring`, for a module in which one `Linear` alone is as wide as the input."""

        def readers(own: UserNetwork) -> list[Array]:
            parts = jax.tree.leaves(own.arrays, is_leaf=lambda part: isinstance(part, eqx.nn.Linear))
            return [x.weight for x in parts if isinstance(x, eqx.nn.Linear) and x.in_features == self.inputs]

        if len(readers(self)) != 1:
            return self
        marked = jnp.pad(inputs, (0, self.inputs - len(inputs)))
        return eqx.tree_at(readers, self, replace_fn=lambda weight: jnp.where(marked, 0, weight))

    def begin(self, head: Float[Array, "n head"]) -> Float[Array, "n head"]:
        return head

    def finish(self, head: Float[Array, "n head"], tail: Float[Array, "n tail"]) -> Float[Array, "n width"]:
        return self(jnp.concatenate([head, tail], axis=1))


Body = MLP | UserNetwork


@dataclass(frozen=True)
class Builder:
    """Makes layers as the settings say. With no generator the weights are zeros, for a file to fill."""

    settings: NetworkSettings
    rng: np.random.Generator | None

    def key(self) -> PRNGKeyArray:
        """A key with which a user's module can draw its first weights."""
        return jax.random.key(0 if self.rng is None else self.rng.integers(2**31))

    def dense(self, inputs: int, outputs: int, gain: float) -> Dense:
        weight, bias = np.zeros((inputs, outputs), np.float32), np.zeros(outputs, np.float32)
        if self.rng is not None and self.settings.weight_init == "uniform":
            weight[:], bias[:] = (self.rng.uniform(-1, 1, part.shape) / np.sqrt(inputs) for part in (weight, bias))
        elif self.rng is not None and gain:
            q, r = np.linalg.qr(self.rng.normal(size=(max(inputs, outputs), min(inputs, outputs))))
            q *= gain * np.sign(np.diag(r))
            weight[:] = q if inputs >= outputs else q.T
        return Dense(weight, bias)  # type: ignore[arg-type]

    def mlp(self, inputs: int, hidden_sizes: Sequence[int]) -> MLP:
        sizes, builder = [inputs, *hidden_sizes], self
        if self.settings.activation == "normalised-relu":
            # Without random biases, a normalised layer could not tell an input's size.
            builder = Builder(replace(self.settings, weight_init="uniform"), self.rng)
        layers = [builder.dense(sizes[i], sizes[i + 1], np.sqrt(2)) for i in range(len(hidden_sizes))]
        if layers and not layers[0].bias.any():
            # With zero biases an input of zero would give zero features, from which no later layer can learn.
            bias: PyTree = np.linspace(-_FIRST_BIAS, _FIRST_BIAS, sizes[1], dtype=np.float32)
            layers[0] = Dense(layers[0].weight, bias)
        return MLP(tuple(layers), self.settings.activation, sizes[-1])

    def normalised_mlp(self, inputs: int, hidden_sizes: Sequence[int]) -> MLP:
        """An MLP with RMS-normalised layers, whose outputs are bounded however far an input is from the data."""
        return Builder(replace(self.settings, activation="normalised-relu"), self.rng).mlp(inputs, hidden_sizes)

    def body(self, inputs: int) -> Body:
        """The hidden layers of an actor or a critic: an MLP, or the user's `network`."""
        if self.settings.network is None:
            return self.mlp(inputs, self.settings.hidden_sizes)
        make = references.load(self.settings.network)
        try:
            module = make(inputs, self.key())
            (width,) = eqx.filter_eval_shape(lambda m, x: m(x), module, np.zeros(inputs, np.float32)).shape
        except Exception as error:
            raise SettingError(
                "network(in_size, key) must give an Equinox module that maps one vector to another, but "
                f"{references.short_name(self.settings.network)} failed with {describe_exception(error)}"
            ) from error
        split = UserModule.of(module)
        return UserNetwork(split.arrays, split.rest, inputs, width)
