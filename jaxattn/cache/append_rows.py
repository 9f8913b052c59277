"""The append kernel: the Hadamard transform, quantisation and all the writes in one launch.

A CTA takes one head of 16 consecutive tokens, as the rows of a matrix in registers.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxattn.cache import nibbles
from jaxattn.cache.append_kernel import Place, Writer, fits
from jaxattn.cache.encoding import encode_pieces
from jaxattn.cache.format import CacheFormat
from jaxattn.cache.hadamard import PIECE, hadamard_across
from jaxattn.cache.kv_cache import KVCache
from jaxattn.cache.slots import Writes
from jaxattn.device import card, mosaic, rows
from jaxattn.device.mosaic import Ref
from jaxattn.device.rows import COLUMNS

TOKENS = 16  # of a CTA. More would leave most of the card idle in a small append.
VECTOR = 8  # neighbouring channels of a thread
BY_CHANNEL = mosaic.warp_layout((TOKENS, PIECE), (TOKENS // 4, PIECE), VECTOR, lane_dims=(-3, -2))
PER_TOKEN = BY_CHANNEL.reduce(1)


def supports(format: CacheFormat) -> bool:
    """Whether the append kernel can write this format on the default device."""
    return fits(format) and card.is_since_ampere() and not (format.dtype == jnp.float8_e4m3fn and card.lacks_fp8())


@jax.named_scope("append")
def write_tokens(cache: KVCache, writes: Writes) -> KVCache:
    format, writer = cache.format, Writer(cache, writes)
    keys_gmem, values_gmem, *scales_gmem = writer.strips
    places = jnp.pad(writer.places, ((0, -len(writer.places) % TOKENS), (0, 0)), constant_values=-1)

    def append(k_gmem: Ref, v_gmem: Ref, places_gmem: Ref) -> None:
        group, head = mosaic.block_indices(cache.kv_heads)
        tokens = jnp.minimum(group * TOKENS + mosaic.iota((TOKENS,), 0, PER_TOKEN), len(writes.k) - 1)
        k, v = (rows.gather(gmem, (tokens, head, COLUMNS), BY_CHANNEL) for gmem in (k_gmem, v_gmem))
        place = Place._make(mosaic.load(places_gmem.at[pl.ds(group * TOKENS, TOKENS), i], PER_TOKEN) for i in range(3))
        strip, slot = jnp.where(place.strip >= 0, writer.strip(place, head), place.strip), place.slot
        k, k_scale = _encode(format, format.key_dtype, k, transformed=format.is_conditioned)
        v, v_scale = _encode(format, format.value_dtype, v, transformed=format.has_hadamard_values)

        rows.scatter(keys_gmem, (strip, slot, COLUMNS), k, BY_CHANNEL)
        rows.scatter(values_gmem, (strip, slot, COLUMNS), v, BY_CHANNEL)
        if k_scale is not None and v_scale is not None:
            rows.scatter(scales_gmem[0], (strip, slot), k_scale, PER_TOKEN)
            rows.scatter(scales_gmem[0], (strip, format.strip + slot), v_scale, PER_TOKEN)
        writer.report(places_gmem, (group == 0) & (head == 0))

    mosaic.launch(append, blocks=len(places) // TOKENS * cache.kv_heads)(*writer.kv, places)
    return writer.finish()


def _encode(
    format: CacheFormat, dtype: DTypeLike, x: jax.Array, *, transformed: bool
) -> tuple[jax.Array, jax.Array | None]:
    """Each row as it is stored, and its scale."""
    pieces = mosaic.split(x.astype(jnp.float32), x.shape[1] // PIECE, axis=1)
    if transformed:
        pieces = hadamard_across(list(map(_hadamard_within, pieces)), x.shape[1])
    pieces, scale = encode_pieces(format, dtype, pieces, lambda x: mosaic.spread(x, (TOKENS, PIECE), 0, BY_CHANNEL))
    return jnp.concatenate(nibbles.packed(pieces, 2 if dtype == jnp.int4 else 1), axis=1), scale


def _hadamard_within(x: jax.Array) -> jax.Array:
    """Each row times `piece_signs`. The butterfly stages come in the order of a `Token`'s, for the same bits."""
    column = mosaic.iota(x.shape, 1, BY_CHANNEL)
    for distance in (32, 16, 8, 1, 2, 4):
        x = rows.swap_columns(x, distance, BY_CHANNEL) + x * jnp.where((column & distance) == 0, 1.0, -1.0)
    return x
