"""Appending on Hopper: conditioning, quantisation and the writes in one launch, where XLA needs seven.

A block takes one head of one token, in pieces of 64 channels that stay in registers. It uses no shared memory of its own.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxattn import hopper
from jaxattn.cache.conditioning import hadamard_norm, hadamard_signs
from jaxattn.cache.kv_cache import KVCache
from jaxattn.cache.quantize import absmax_scale, saturate
from jaxattn.hopper import PER_COLUMN, PER_ROW, WGMMA, Ref, load, spread

PIECE = 64


def supports(cache: KVCache) -> bool:
    return cache.head_dim % PIECE == 0 and cache.head_dim <= 256


def write_tokens(
    cache: KVCache, k: jax.Array, v: jax.Array, page: jax.Array, offset: jax.Array, is_lost: jax.Array
) -> KVCache:
    """Writes `[tokens, kv_heads, head_dim]` at `offset` in `page`. A page must be in the pool, or -1 to skip the token."""
    pieces = [pl.ds(start, PIECE) for start in range(0, cache.head_dim, PIECE)]
    keys_gmem, values_gmem, scales_gmem, overflowed_gmem = jax.tree.map(
        jax.new_ref, (cache._keys, cache._values, cache._scales, cache._overflowed)
    )

    def load_pieces(ref: Ref, layout: object) -> list[jax.Array]:
        return [load(ref.at[piece], layout).astype(jnp.float32) for piece in pieces]

    def conditioned(k_gmem: Ref, mean_gmem: Ref, scale_gmem: Ref, signs_gmem: Ref) -> list[jax.Array]:
        """The Hadamard matrix is a Kronecker product: one small matrix mixes the pieces, and one mixes within each."""
        loaded = zip(*(load_pieces(ref, PER_COLUMN) for ref in (k_gmem, mean_gmem, scale_gmem)), strict=True)
        k = [(x - mean) / scale for x, mean, scale in loaded]
        signs = load(signs_gmem, WGMMA)
        across = hadamard_signs(cache.head_dim)[::PIECE, ::PIECE] * hadamard_norm(cache.head_dim)
        mixed = (functools.reduce(jnp.add, (x * float(w) for x, w in zip(k, row, strict=True))) for row in across)
        return [(signs * spread(x, signs.shape, 1)).sum(axis=1) for x in mixed]

    def encode(x: list[jax.Array]) -> tuple[list[jax.Array], jax.Array | None]:
        if scales_gmem is None:
            return [piece.astype(cache.dtype) for piece in x], None
        scale = absmax_scale(functools.reduce(jnp.maximum, map(jnp.abs, x)).max(), cache.dtype)
        return [saturate(piece / scale, cache.dtype, cache._rounding) for piece in x], scale

    def append(k_gmem: Ref, v_gmem: Ref, places_gmem: Ref, conditioning_gmem: tuple[Ref, Ref, Ref] | None) -> None:
        hopper.await_inputs()
        block = lax.axis_index("block")
        token, head = lax.div(block, cache.kv_heads), lax.rem(block, cache.kv_heads)
        page, strip, slot, is_lost = (places_gmem[token, i] for i in range(4))
        v = load_pieces(v_gmem.at[token, head], PER_ROW)
        if conditioning_gmem is None:
            k = load_pieces(k_gmem.at[token, head], PER_ROW)
        else:
            mean_gmem, scale_gmem, signs_gmem = conditioning_gmem
            k = conditioned(k_gmem.at[token, head], mean_gmem.at[head], scale_gmem.at[head], signs_gmem)
        (k, k_scale), (v, v_scale) = encode(k), encode(v)

        @pl.when(page >= 0)
        def write() -> None:
            for piece, k_piece, v_piece in zip(pieces, k, v, strict=True):
                hopper.store(keys_gmem.at[page, head, strip, slot, piece], k_piece)
                hopper.store(values_gmem.at[page, head, strip, piece, slot], v_piece)
            if scales_gmem is not None:
                scales_gmem[page, head, strip, slot] = k_scale
                scales_gmem[page, head, strip, cache._strip + slot] = v_scale

        @pl.when((block == 0) & (is_lost != 0))
        def report() -> None:
            overflowed_gmem[0] = jnp.int32(1)

    places = jnp.stack(jnp.broadcast_arrays(page, *jnp.divmod(offset, cache._strip), is_lost.astype(jnp.int32)), axis=1)
    conditioning = cache._conditioning and (cache._conditioning.mean, cache._conditioning.scale, hadamard_signs(PIECE))
    hopper.launch(append, blocks=len(k) * cache.kv_heads)(k, v, places, conditioning)
    keys, values, scales, overflowed = jax.tree.map(jax.freeze, (keys_gmem, values_gmem, scales_gmem, overflowed_gmem))
    return dataclasses.replace(cache, _keys=keys, _values=values, _scales=scales, _overflowed=overflowed)
