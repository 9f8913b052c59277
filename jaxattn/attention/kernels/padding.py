"""Pads the kernels' operands to the sizes that the tensor cores take."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxattn.attention.blocks import QueryBlocks
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.cache.kv_cache import KVCache


def key_channels(format: CacheFormat) -> int:
    """The channels of a query that meet a stored key, inside a kernel: a multiple of the tensor cores' 64 rows."""
    return pl.align_to(format.key_dim, 64)


def value_channels(format: CacheFormat) -> int:
    """The same for an output."""
    return pl.align_to(format.value_dim, 64)


def query_channels(format: CacheFormat) -> int:
    """The same for a whole query."""
    return key_channels(format) + value_channels(format) * format.is_latent


def padded_key_scale(cache: KVCache) -> jax.Array | None:
    """What a conditioned cache's queries are multiplied by. In XLA that would take a launch, and a float32 copy."""
    return pad_to(cache.conditioning.scale, 1, query_channels(cache.format)) if cache.format.is_conditioned else None


def padded_bias(blocks: QueryBlocks, page_size: int) -> jax.Array | None:
    """The bias with an entry for each of the table's slots, in whole tiles."""
    if blocks.bias is None:
        return None
    keys = blocks.page_table.shape[1] * page_size
    return pad_to(jnp.broadcast_to(blocks.bias, (*blocks.bias.shape[:3], keys)), 3, pl.align_to(keys, TILE))


def pad_to(x: jax.Array, axis: int, size: int) -> jax.Array:
    return jnp.pad(x, [(0, size - n if i == axis else 0) for i, n in enumerate(x.shape)])
