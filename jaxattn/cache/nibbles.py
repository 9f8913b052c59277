"""4-bit channels, for XLA and for kernels.

A 4-bit channel is the high nibble of an int8, and stands for the middle of the 16 integers that share it: -120, -104,
..., 120. These levels are symmetric, so there is no zero point, and once unpacked they are ordinary int8 operands.
Byte i of a head holds channel i in its low nibble and channel i + channels / 2 in its high one.
"""

import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

from jaxattn.cache.quantize import MIN_SCALE, Spread, largest_magnitude

STEP, LARGEST = 16, 120
CLIP = 0.9  # of a head's largest magnitude. Cutting that one short makes the steps finer for all the others.


def quantize(pieces: Sequence[jax.Array], spread: Spread) -> tuple[list[jax.Array], jax.Array]:
    """The levels of heads that come in float32 pieces, as int32, and their scales, which are NaN if any channel is."""

    def sum_heads(parts: Iterable[jax.Array]) -> jax.Array:
        return functools.reduce(jnp.add, parts).sum(axis=-1)

    unit = jnp.maximum(largest_magnitude(pieces) * (CLIP / LARGEST), MIN_SCALE)
    scaled = [x / spread(unit) for x in pieces]
    levels = [_nearest_level(x) for x in scaled]
    # With this scale the rounding error is orthogonal to the head, so a query that is aligned with a key, and gives it
    # a large logit, sees none of it.
    energy = sum_heads(x * x for x in scaled)
    overlap = sum_heads(x * level for x, level in zip(scaled, levels, strict=True))
    return [x.astype(jnp.int32) for x in levels], unit * (energy / jnp.maximum(overlap, MIN_SCALE))


def _nearest_level(x: jax.Array) -> jax.Array:
    x = jnp.where(x == x, jnp.clip(x, -LARGEST, LARGEST), 0)
    return jnp.round((x - STEP / 2) / STEP) * STEP + STEP / 2


def pack(low: jax.Array, high: jax.Array) -> jax.Array:
    """Bytes from the int32 levels of a head's two halves."""
    return ((high & -16) | ((low >> 4) & 15)).astype(jnp.int8)


def packed(pieces: list[jax.Array], packing: int) -> list[jax.Array]:
    """A head's rounded pieces as they are stored, with `packing` channels to an element."""
    half = len(pieces) // 2
    return pieces if packing == 1 else list(map(pack, pieces[:half], pieces[half:]))


def unpack(packed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The int8 levels of the two halves."""
    return (packed << 4) | 8, (packed & -16) | 8
