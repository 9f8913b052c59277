"""Symmetric quantisation: x ≈ stored · scale."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jaxattn.checks import as_broadcastable, check_shape

type Rounding = Literal["even", "away"]
"""Where a tie goes: to the even integer, or away from zero."""

MIN_SCALE = 1e-30  # keeps a row of zeros from dividing by zero


def check_rounding(rounding: object) -> None:
    if rounding not in ("even", "away"):
        raise ValueError(f'rounding={rounding!r} must be "even" or "away"')


def largest(dtype: DTypeLike) -> float:
    """The largest magnitude that is stored: 127 for int8, 448 for fp8 e4m3."""
    return float(jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype).max)


def absmax_scale(absmax: jax.Array, dtype: DTypeLike) -> jax.Array:
    return jnp.maximum(absmax / largest(dtype), MIN_SCALE)


def saturate(x: jax.Array, dtype: DTypeLike, rounding: Rounding = "even") -> jax.Array:
    """Rounds float32 `x` to `dtype`. A plain cast would cut integers toward zero and turn fp8's overflow into NaN."""
    # NaN is stored as 0, and lives on in the token's scale. So kernels need not look for it among unused values.
    x = jnp.where(x == x, jnp.clip(x, -largest(dtype), largest(dtype)), 0)
    if jnp.issubdtype(dtype, jnp.integer):
        x = lax.round(
            x, lax.RoundingMethod.TO_NEAREST_EVEN if rounding == "even" else lax.RoundingMethod.AWAY_FROM_ZERO
        )
    return x.astype(dtype)


def quantize_matrix(
    x: Float[Array, "rows channels"], *, bits: int = 8, absmax: ArrayLike | None = None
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
        return saturate(127 * x / absmax, jnp.int8), absmax
    nibbles = jnp.clip(jnp.round(7 * x / absmax), -8, 7).astype(jnp.int8).view(jnp.uint8) & 0xF
    nibbles = jnp.pad(nibbles, ((0, 0), (0, x.shape[1] % 2)))
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, absmax
