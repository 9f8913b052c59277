"""Turns a tile's 4-bit channels (cache/nibbles.py) into int8 operands, in registers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxattn.attention.kernels import inline
from jaxattn.attention.kernels.padding import value_channels
from jaxattn.cache.format import CacheFormat
from jaxattn.device import mosaic

ROWS = 64  # of the smallest array in the tensor cores' layouts


def keys(format: CacheFormat, stored: jax.Array, layout: Any) -> jax.Array:
    """`[TILE, key_width]` from a tile's keys as they are stored."""
    return stored if format.key_packing == 1 else jnp.concatenate(inline.unpack_nibbles(stored, layout), axis=1)


def values(format: CacheFormat, load: Callable[[Any], jax.Array], layout: Any) -> jax.Array:
    """Vᵀ, still folded, given a function that loads some rows of a buffer of `value_buffer_rows`."""
    if format.value_packing == 1:
        return load(slice(None))
    margin = _margin(format)
    if not margin:
        return jnp.concatenate(inline.unpack_nibbles(load(slice(None)), layout))
    low, _ = inline.unpack_nibbles(load(pl.ds(margin, ROWS)), layout)
    _, high = inline.unpack_nibbles(load(pl.ds(0, ROWS)), layout)
    # The barrier comes before the narrowing, as Mosaic's (JAX 0.12.1) shuffles vectors of more than four bytes.
    is_low = jax.lax.optimization_barrier(jnp.where(mosaic.iota((ROWS,), 0, layout.reduce(1)) < margin, -1, 0))
    is_low = mosaic.spread(is_low, low.shape, 0, layout).astype(jnp.int8)
    return (low & is_low) | (high & ~is_low)  # Mosaic cannot select bytes


def value_buffer_rows(format: CacheFormat) -> int:
    """The rows of shared memory for a strip's values."""
    return value_channels(format) // format.fold // format.value_packing + 2 * _margin(format)


def stored_value_rows(format: CacheFormat) -> Any:
    """Those of them that the stored values go to."""
    return pl.ds(_margin(format), format.value_shape[0])


def _margin(format: CacheFormat) -> int:
    """64 channels pack into 32 rows, too few to load. Between margins, they are the top or the bottom half of 64."""
    return ROWS // 2 if format.value_packing == 2 and format.value_dim == ROWS else 0
