"""Symmetric quantisation: x ≈ stored · scale."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from jaxattn.batch import token_shape
from jaxattn.checks import as_broadcastable, as_float_array, as_indices, check_dtype, check_shape
from jaxattn.packing import token_layout

type Rounding = Literal["even", "away"]
"""Where a tie goes: to the even integer, or away from zero."""

type Spread = Callable[[jax.Array], jax.Array]
"""Makes a number for each head meet that head's channels. A kernel has to give the result a layout."""

QUANTIZED_DTYPES = (jnp.int8, jnp.float8_e4m3fn)
MIN_SCALE = 1e-30  # keeps a row of zeros from dividing by zero


def check_rounding(rounding: object) -> None:
    if rounding not in ("even", "away"):
        raise ValueError(f'rounding={rounding!r} must be "even" or "away"')


def largest(dtype: DTypeLike) -> float:
    """The largest magnitude that is stored: 127 for int8, 448 for fp8 e4m3."""
    return float(jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype).max)


def largest_magnitude(pieces: Sequence[jax.Array]) -> jax.Array:
    """Of each head that lies along these pieces' last axis. It is NaN if any channel is, in a kernel too."""
    return functools.reduce(jnp.maximum, map(jnp.abs, pieces)).max(axis=-1)


def absmax_scale(absmax: jax.Array, dtype: DTypeLike) -> jax.Array:
    return jnp.maximum(absmax / largest(dtype), MIN_SCALE)


def saturate(x: jax.Array, dtype: DTypeLike, rounding: Rounding = "even") -> jax.Array:
    """Rounds float32 `x` to `dtype`. NaN becomes 0.

    A plain cast would cut integers toward zero, and turn fp8's overflow into NaN.
    """
    x = jnp.where(x == x, jnp.clip(x, -largest(dtype), largest(dtype)), 0)
    if jnp.issubdtype(dtype, jnp.integer):
        x = lax.round(
            x, lax.RoundingMethod.TO_NEAREST_EVEN if rounding == "even" else lax.RoundingMethod.AWAY_FROM_ZERO
        )
    return x.astype(dtype)


def quantize_matrix(
    x: Float[ArrayLike, "rows channels"], *, bits: int = 8, absmax: ArrayLike | None = None
) -> tuple[jax.Array, Float[Array, " channels"]]:
    """Quantises each column of `x` to 8 or 4 bits, and returns the integers and each column's `absmax`.

    With 8 bits the result is int8 and x ≈ result · absmax / 127. With 4 bits x ≈ nibble · absmax / 7, and the result is
    uint8 `[rows, ⌈channels / 2⌉]`: two's-complement nibbles, the even column in the low one.
    """
    x = jnp.asarray(x).astype(jnp.float32)
    check_shape("x", x, rows=None, channels=None)
    if bits not in (4, 8):
        raise ValueError(f"bits={bits!r} must be 8 or 4")
    absmax = jnp.abs(x).max(axis=0) if absmax is None else as_broadcastable("absmax", absmax, channels=x.shape[1])
    absmax = jnp.maximum(jnp.broadcast_to(absmax, x.shape[1:]), MIN_SCALE)
    if bits == 8:
        return saturate(127 * x / absmax[None], jnp.int8), absmax
    nibbles = jnp.clip(jnp.round(7 * x / absmax[None]), -8, 7).astype(jnp.int8).view(jnp.uint8) & 0xF
    nibbles = jnp.pad(nibbles, ((0, 0), (0, x.shape[1] % 2)))
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, absmax


def sequence_scales(
    x: Float[ArrayLike, "*tokens kv_heads head_dim"], q_lengths: Int[ArrayLike, " batch"], dtype: DTypeLike = jnp.int8
) -> Float[Array, "batch kv_heads"]:
    """The `k_scale` or `v_scale` at which the largest value of each row and head just fits a cache of `dtype`.

    `x` is padded or packed, as in `append_kv`, and neither its padding nor a head that is not finite counts.
    """
    x = as_float_array("x", x)
    check_dtype("the cache", dtype, QUANTIZED_DTYPES)
    shape = token_shape("x", x)
    counts = as_indices("q_lengths", q_lengths, batch=shape[0] if len(shape) == 2 else None)
    row, _, is_real = token_layout(counts, shape)
    is_counted = is_real[..., None] & jnp.isfinite(x).all(axis=-1)
    by_token = jnp.where(is_counted, jnp.abs(x).max(axis=-1).astype(jnp.float32), 0)
    return absmax_scale(jnp.zeros((len(counts), x.shape[-2]), jnp.float32).at[row].max(by_token), dtype)


def quantize_output(
    out: Float[ArrayLike, "..."], multiplier: ArrayLike, dtype: DTypeLike = jnp.int8, *, rounding: Rounding = "even"
) -> jax.Array:
    """`out * multiplier`, formed in float32 and rounded to int8 (within ±127) or float8_e4m3fn (within ±448).

    `multiplier` broadcasts to `out`. `rounding` is where int8 sends a tie, and NaN becomes 0.
    """
    out = as_float_array("out", out)
    check_dtype("the result", dtype, QUANTIZED_DTYPES)
    check_rounding(rounding)
    multiplier = as_broadcastable("multiplier", multiplier, **{f"axis {n}": size for n, size in enumerate(out.shape)})
    return saturate(out.astype(jnp.float32) * multiplier, dtype, rounding)
