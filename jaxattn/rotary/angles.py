"""The cosine and sine of position × frequency, cheap enough to work out again for every head.

XLA will not fuse `jnp.cos` and `jnp.sin` into the rotation: they get a kernel and a table of their own. It does fuse
this, which also avoids rounding the product: a float32 angle is off by up to 0.004 at position 100,000.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

# Angles are counted in 2³²ths of a turn, so that int32 overflow drops the whole turns.
_TURN = 2.0**32


def cos_sin(
    positions: Int[Array, "..."], frequencies: Float[Array, "..."]
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """`cos` and `sin` of int32 `positions` times float32 `frequencies`, broadcast together, to within 1e-6."""
    whole, fraction = _fixed_point(frequencies / math.tau)
    positions, whole, fraction = jnp.broadcast_arrays(positions, whole, fraction)
    turns = (positions * whole + _mulhi(positions, fraction)).astype(jnp.float32) / _TURN
    # Half the angle needs shorter polynomials. Both carry a factor of √2, for the double-angle formulas.
    half_sin = turns * _even_polynomial(lambda t: math.sqrt(2) * np.sin(np.pi * t) / t, turns)
    half_cos = _even_polynomial(lambda t: math.sqrt(2) * np.cos(np.pi * t), turns)
    return 1 - half_sin * half_sin, half_sin * half_cos


def _mulhi(a: Int[Array, "..."], b: Int[Array, "..."]) -> Int[Array, "..."]:
    """The high 32 bits of a product. JAX 0.11.2 cannot compile `lax.mulhi` for several devices."""
    if jax.__version_info__ >= (0, 12) or jax.device_count() == 1:
        return jax.lax.mulhi(a, b)
    (a_high, a_low), (b_high, b_low) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    first = a_high * b_low + ((a_low * b_low) >> 16 & 0xFFFF)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def _fixed_point(turns: Float[Array, "..."]) -> tuple[Int[Array, "..."], Int[Array, "..."]]:
    """The first and the second 32 bits after the binary point, as signed digits."""
    first = (turns - jnp.round(turns)) * _TURN
    second = (first - jnp.round(first)) * _TURN
    return jnp.round(first).astype(jnp.int32), second.astype(jnp.int32)


def _even_polynomial(function: Callable[[np.ndarray], np.ndarray], t: Float[Array, "..."]) -> Float[Array, "..."]:
    """Approximates an even `function` for `|t| <= 1/2` by the polynomial of degree 8 through its Chebyshev points."""
    squares = (1 + np.polynomial.chebyshev.chebpts1(5)) / 8
    result, *coefficients = np.polyfit(squares, function(np.sqrt(squares)), 4).tolist()
    for coefficient in coefficients:
        result = result * (t * t) + coefficient
    return result
