"""Quantisation on either side of attention: scales for what goes into the cache, and an 8-bit output."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from jaxattn.cache.quantize import Rounding, absmax_scale, check_rounding, saturate
from jaxattn.checks import FLOAT_DTYPES, as_broadcastable, as_indices, check_dtype
from jaxattn.packing import token_layout

_BYTE_DTYPES = (jnp.int8, jnp.float8_e4m3fn)


def sequence_scales(
    x: Float[ArrayLike, "*tokens kv_heads head_dim"], q_lengths: Int[ArrayLike, " batch"], dtype: DTypeLike = jnp.int8
) -> Float[Array, "batch kv_heads"]:
    """The `k_scale` or `v_scale` at which the largest value of each row and head just fits a cache of `dtype`.

    `x` is padded or packed, as in `append_kv`, and its padding does not count.
    """
    x = jnp.asarray(x)
    check_dtype("x", x.dtype, FLOAT_DTYPES)
    check_dtype("the cache", dtype, _BYTE_DTYPES)
    if x.ndim not in (3, 4):
        raise ValueError(
            f"x has shape {x.shape}; it must be [batch, q_len, kv_heads, head_dim] or [tokens, kv_heads, head_dim]"
        )
    counts = as_indices("q_lengths", q_lengths, batch=len(x) if x.ndim == 4 else None)
    row, _, is_real = token_layout(counts, x.shape[:-2])
    by_token = jnp.where(is_real[..., None], jnp.abs(x).max(axis=-1).astype(jnp.float32), 0)
    return absmax_scale(jnp.zeros((len(counts), x.shape[-2]), jnp.float32).at[row].max(by_token), dtype)


def quantize_output(
    out: Float[ArrayLike, "..."], multiplier: ArrayLike, dtype: DTypeLike = jnp.int8, *, rounding: Rounding = "even"
) -> jax.Array:
    """`out * multiplier`, formed in float32 and rounded to int8 (within ±127) or float8_e4m3fn (within ±448).

    `multiplier` broadcasts to `out`. `rounding` is where int8 sends a tie, and NaN becomes 0.
    """
    out = jnp.asarray(out)
    check_dtype("out", out.dtype, FLOAT_DTYPES)
    check_dtype("the result", dtype, _BYTE_DTYPES)
    check_rounding(rounding)
    multiplier = as_broadcastable("multiplier", multiplier, **{f"axis {n}": size for n, size in enumerate(out.shape)})
    return saturate(out.astype(jnp.float32) * multiplier, dtype, rounding)
