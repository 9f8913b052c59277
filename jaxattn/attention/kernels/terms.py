"""Precise products on narrow tensor cores.

One operand is a tile of the cache, and goes to the tensor cores as it is stored. The other is small, so it can be
written as a sum of terms of the tile's type, side by side as extra columns. Nothing large is ever widened.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxattn import gpu, hopper
from jaxattn.cache.quantize import MIN_SCALE
from jaxattn.gpu import Ref

INT8_ONE = 127 * 256  # 1.0, as a high and a low byte
FLOAT_ONE, FLOAT_RADIX = 256, 16  # these keep every term inside fp8's range


def _count(dtype: DTypeLike) -> int:
    """Enough terms for 12 bits or more."""
    return 3 if dtype == jnp.float8_e4m3fn else 2


def buffer(rows: int, columns: int, dtype: DTypeLike, contracted: int | None = None) -> Any:
    """Shared memory for the terms of a `[rows, columns]` operand."""
    return hopper.operand((_count(dtype) * columns, rows), dtype, contracted)


def write(terms_smem: Ref, x: jax.Array) -> None:
    """Writes the terms of `x`, which is float32 and within ±1."""
    columns, dtype = x.shape[1], terms_smem.dtype
    x = plgpu.layout_cast(x, plgpu.Layout.WGMMA_TRANSPOSED)
    if dtype == jnp.int8:
        fixed = jnp.round(x * INT8_ONE).astype(jnp.int32)
        terms = [(fixed + 128) >> 8, fixed]  # the cast keeps the low byte, whose sign the 128 makes up for
    else:
        terms = [x * FLOAT_ONE]
        while len(terms) < _count(dtype):
            terms.append((terms[-1] - terms[-1].astype(dtype).astype(jnp.float32)) * FLOAT_RADIX)
    for i, term in enumerate(terms):
        gpu.store(terms_smem.at[pl.ds(i * columns, columns)].transpose((1, 0)), term.astype(dtype))
    plgpu.commit_smem()


def write_scaled(terms_smem: Ref, x: jax.Array) -> jax.Array:
    """Writes each column of `x` divided by its largest magnitude, and returns those."""
    largest = jnp.maximum(jnp.abs(x).max(axis=0), MIN_SCALE)
    write(terms_smem, x * gpu.spread(1 / largest, x.shape, 1))
    return largest


def multiply(a: Ref | jax.Array, terms_smem: Ref) -> jax.Array:
    """`a @ x` in float32, for the `x` that was written."""
    width, is_int8 = terms_smem.shape[0], terms_smem.dtype == jnp.int8

    def on_tensor_cores(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, a, terms_smem.transpose((1, 0)))
        return acc[...]

    products = pl.run_scoped(on_tensor_cores, plgpu.ACC((a.shape[0], width), jnp.int32 if is_int8 else jnp.float32))
    total, *lower = gpu.split(products, _count(terms_smem.dtype), axis=1)
    for product in lower:
        total = total * (256 if is_int8 else FLOAT_RADIX) + product
    return total.astype(jnp.float32) * (1 / (INT8_ONE if is_int8 else FLOAT_ONE * FLOAT_RADIX ** len(lower)))
