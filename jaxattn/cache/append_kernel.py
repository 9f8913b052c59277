"""Writing to a cache from inside a kernel, which keeps a head in registers, in *pieces* of 64 channels.

Hopper's decode kernel appends one `Token` at a time. The append kernel (append_rows.py) takes several.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxattn.cache import nibbles
from jaxattn.cache.encoding import encode_pieces
from jaxattn.cache.format import CacheFormat
from jaxattn.cache.hadamard import PIECE, hadamard_across, piece_signs
from jaxattn.cache.kv_cache import KVCache
from jaxattn.cache.slots import Writes
from jaxattn.device import mosaic
from jaxattn.device.mosaic import PER_COLUMN, PER_ROW, Ref, load, spread

MAX_CHANNELS = 576


def fits(format: CacheFormat) -> bool:
    """Whether a kernel can write heads of these sizes."""
    # The two channels of a byte must be in different pieces, since those share a thread.
    sizes = (format.key_dim, format.key_packing), (format.value_dim, format.value_packing)
    return all(size % (PIECE * packing) == 0 and size <= MAX_CHANNELS for size, packing in sizes)


class Token(NamedTuple):
    """One head of a token inside a kernel, in the stored basis. 4-bit channels are still an int32 each."""

    k: list[jax.Array]
    k_scale: jax.Array | None
    v: list[jax.Array]
    v_scale: jax.Array | None

    @classmethod
    def encode(cls, format: CacheFormat, k_ref: Ref, v_ref: Ref) -> Self:
        """From float32 channels."""
        v = _load_pieces(v_ref, format.value_dim, transformed=format.has_hadamard_values)
        k = _load_pieces(k_ref, format.key_dim, transformed=format.is_conditioned)
        return cls(*encode_pieces(format, format.key_dtype, k), *encode_pieces(format, format.value_dtype, v))


class Place(NamedTuple):
    """Where a token goes."""

    strip: jax.Array  # of its first head, among `cache.strips()`; or -1 for nowhere
    slot: jax.Array
    overflows: jax.Array  # 1 if the call must set `cache.overflowed`


class Writer:
    """Lends a cache to one kernel, which makes these writes.

    Attributes:
        kv: Their keys and values.
        strips: As in the cache, for the kernel to close over.
        places: A table of each token's `Place`, for the kernel to take.
    """

    def __init__(self, cache: KVCache, writes: Writes) -> None:
        k, v, page, offset, overflows, *_ = writes
        self._cache, self._page_strips = cache, cache.page_size // cache.format.strip
        keys, values, *scales = cache.strips()
        self.kv = k, v
        # Under a jit that creates the cache, XLA may see one array of zeros in both, and log a warning for every layer.
        self.strips: list[Ref] = [jax.new_ref(x) for x in (*jax.lax.optimization_barrier((keys, values)), *scales)]
        self._overflowed_gmem = jax.new_ref(cache._overflowed)
        nth, slot = jnp.divmod(offset, cache.format.strip)
        strip = jnp.where(page >= 0, page * cache.kv_heads * self._page_strips + nth, -1)
        self.places = jnp.stack(jnp.broadcast_arrays(*Place(strip, slot, overflows.astype(jnp.int32))), axis=1)

    def strip(self, place: Place, head: jax.Array) -> jax.Array:
        """The strip of this head, if the token has a place."""
        return place.strip + head * self._page_strips

    def write(self, place: Place, head: jax.Array, token: Token) -> None:
        """Inside the kernel."""
        format, (keys_gmem, values_gmem, *scales_gmem) = self._cache.format, self.strips
        strip, slot = self.strip(place, head), place.slot

        @pl.when(place.strip >= 0)
        def write() -> None:
            _store_pieces(keys_gmem.at[strip, slot], nibbles.packed(token.k, format.key_packing))
            _store_pieces(values_gmem.at[strip, slot], nibbles.packed(token.v, format.value_packing))
            for gmem in scales_gmem:
                gmem[strip, slot], gmem[strip, format.strip + slot] = token.k_scale, token.v_scale

    def report(self, places_gmem: Ref, is_reporter: jax.Array) -> None:
        """Inside the kernel, sets `cache.overflowed` if need be. One CTA is enough."""

        def set_flag() -> None:
            self._overflowed_gmem[0] = jnp.int32(1)

        @pl.when(is_reporter)
        def report() -> None:
            pl.when(mosaic.load_record(Place, places_gmem, jnp.int32(0)).overflows != 0)(set_flag)

    def finish(self) -> KVCache:
        """After the kernel, the new cache."""
        old, frozen = self._cache._storage, map(jax.freeze, self.strips)
        # If a later scatter saw an array in both shapes, XLA would copy it.
        storage = jax.tree.map(lambda x: jax.lax.optimization_barrier(next(frozen).reshape(x.shape)), old)
        return dataclasses.replace(self._cache._with_storage(storage), _overflowed=jax.freeze(self._overflowed_gmem))


def _load_pieces(head_gmem: Ref, size: int, *, transformed: bool) -> list[jax.Array]:
    refs = [head_gmem.at[pl.ds(start, PIECE)] for start in range(0, size, PIECE)]
    return hadamard_across(list(map(_hadamard_within, refs)), size) if transformed else [load(x, PER_ROW) for x in refs]


def _store_pieces(head_gmem: Ref, pieces: Sequence[jax.Array]) -> None:
    for i, piece in enumerate(pieces):
        mosaic.store(head_gmem.at[pl.ds(i * len(piece), len(piece))], piece)


def _hadamard_within(piece_gmem: Ref) -> jax.Array:
    """`piece_signs` times a piece. Three butterfly stages leave 8 columns, which saves most of the products."""
    x = spread(load(piece_gmem, PER_COLUMN), (PIECE, PIECE), 1)
    for half in (32, 16, 8):
        low, high = mosaic.split(x, 2, axis=1)
        x = low + high * jnp.where((mosaic.iota(low.shape, 0) & half) == 0, 1.0, -1.0)
    return (x * piece_signs(PIECE)[:, :8]).sum(axis=1)
