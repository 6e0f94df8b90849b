"""A network of your own, in place of the hidden layers.

    upswing train Pendulum-v1 --network examples/custom_network.py:ResidualNetwork

`network(in_size, key)` gives an Equinox module that maps one vector to another. The actor and the critic each get
their own, and upswing adds their output layers. A saved policy needs this code again:

    upswing.load_policy(folder, network=ResidualNetwork)
"""

import equinox as eqx
import jax
from jax import Array

WIDTH = 64


class ResidualNetwork(eqx.Module):
    embed: eqx.nn.Linear
    norm: eqx.nn.LayerNorm
    block: eqx.nn.Linear

    def __init__(self, in_size: int, key: Array) -> None:
        embed_key, block_key = jax.random.split(key)
        self.embed = eqx.nn.Linear(in_size, WIDTH, key=embed_key)
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.block = eqx.nn.Linear(WIDTH, WIDTH, key=block_key)

    def __call__(self, features: Array) -> Array:
        hidden = self.embed(features)
        return hidden + jax.nn.silu(self.block(self.norm(hidden)))
