"""Turns a tile as it is stored into the tensor cores' operands, in registers. 4-bit channels become int8."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.attention.kernels import inline, transpose
from jaxattn.attention.kernels.tiles import Tile, TileMap
from jaxattn.attention.scoring import NOWHERE
from jaxattn.device import mosaic
from jaxattn.device.mosaic import Ref


def channels(stored: jax.Array, packing: int, layout: Any) -> jax.Array:
    """`[tokens, channels]` from keys or values with `packing` channels to an element (cache/nibbles.py)."""
    return stored if packing == 1 else jnp.concatenate(inline.unpack_nibbles(stored, layout), axis=1)


def transposed_values(tiles: TileMap, tile: Tile, v_smem: Ref, layout: Any) -> jax.Array:
    """Vᵀ, whose rows are interleaved (transpose.py) if the cache is quantised."""
    format, v = tiles.cache.format, transpose.load(v_smem, layout)
    if not format.is_quantized:
        # An unused slot may hold NaN, which a weight of 0 would not remove. A quantised cache has NaN only in scales.
        return jnp.where(tiles.positions(tile, v.shape, 1, layout) != NOWHERE, v, 0)
    if format.value_packing == 1:
        return v
    low, high = inline.unpack_nibbles(v, layout)
    if len(v) == v_smem.shape[1]:
        return jnp.concatenate([low, high])
    # 64 channels pack into 32 rows, which were loaded twice.
    # The barrier comes before the narrowing, as Mosaic's (JAX 0.12.1) shuffles vectors of more than four bytes.
    is_low = mosaic.iota(v.shape[:1], 0, layout.reduce(1)) < v_smem.shape[1]
    is_low = mosaic.spread(jax.lax.optimization_barrier(jnp.where(is_low, -1, 0)), v.shape, 0, layout).astype(jnp.int8)
    return (low & is_low) | (high & ~is_low)  # Mosaic cannot select bytes
