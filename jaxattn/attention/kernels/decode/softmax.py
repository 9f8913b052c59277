"""The decode kernels' online softmax. Keys lie along the rows, and queries along the columns."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxattn.attention.kernels.softmax import LOWEST, reciprocal_or_zero
from jaxattn.device.mosaic import PER_COLUMN, full, spread

type WeightedValues = Callable[[jax.Array], Iterable[jax.Array]]
"""Gives Vᵀ · weights, `[channels, columns]`, in blocks of channels. Made one at a time, they need fewer registers."""


class Key(NamedTuple):
    """A key that is in no tile."""

    logits: jax.Array  # [columns], in base 2
    log_v_scale: jax.Array | float
    value: jax.Array  # [channels]


class Softmax(NamedTuple):
    out: jax.Array  # [channels, columns]
    running_max: jax.Array  # [columns]
    running_sum: jax.Array  # [TILE, columns]; its rows are added only at the end, since that crosses warps

    @classmethod
    def start(cls, channels: int, running_sum: jax.Array) -> "Softmax":
        columns = running_sum.shape[1]
        return cls(full((channels, columns), 0), full((columns,), LOWEST, PER_COLUMN), running_sum)

    def add(
        self, logits: jax.Array, log_v_scale: jax.Array | float, weighted_values: WeightedValues, unit: float
    ) -> "Softmax":
        """Takes in a tile's base-2 logits. The weighted values count in `unit`.

        A key's weight is its probability times its value's scale. The weights are rounded to fixed point, so they are
        relative to the tile's largest. Relative to the running maximum, a long tail of small ones would be lost.
        """
        log_weights = logits + log_v_scale
        tile_max = jnp.maximum(log_weights.max(axis=0), LOWEST)
        blocks = weighted_values(jnp.exp2(log_weights - spread(tile_max, logits.shape, 1)))
        new_max = jnp.maximum(self.running_max, tile_max)
        rescale, tile_rescale = jnp.exp2(self.running_max - new_max), jnp.exp2(tile_max - new_max) * unit
        outs = []
        for i, block in enumerate(blocks):
            old = self.out[i * len(block) : (i + 1) * len(block)]
            outs.append(old * spread(rescale, block.shape, 1) + block * spread(tile_rescale, block.shape, 1))
        old_sum = self.running_sum * spread(rescale, logits.shape, 1)
        return Softmax(jnp.concatenate(outs), new_max, old_sum + jnp.exp2(logits - spread(new_max, logits.shape, 1)))

    def add_key(self, key: Key) -> "Softmax":
        new_max = jnp.maximum(self.running_max, key.logits + key.log_v_scale)
        rescale, weight = jnp.exp2(self.running_max - new_max), jnp.exp2(key.logits + key.log_v_scale - new_max)
        by_channel, by_key = self.out.shape, self.running_sum.shape
        value = spread(key.value, by_channel, 0) * spread(weight, by_channel, 1)
        share = spread(jnp.exp2(key.logits - new_max) * (1 / len(self.running_sum)), by_key, 1)
        out = self.out * spread(rescale, by_channel, 1) + value
        return Softmax(out, new_max, self.running_sum * spread(rescale, by_key, 1) + share)

    def result(self) -> tuple[jax.Array, jax.Array]:
        """The normalised output and the log-sum-exp."""
        total = self.running_sum.sum(axis=0)
        return self.out * spread(reciprocal_or_zero(total), self.out.shape, 1), self.running_max + jnp.log2(total)
