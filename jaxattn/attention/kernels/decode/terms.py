"""Precise products on low-precision tensor cores, by splitting one operand.

One operand is a tile of the cache, and goes to the tensor cores as it is stored. The other is small, so it is split
into a sum of *terms* of the tile's type, which sit side by side as extra columns. The tile is never dequantised.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxattn.cache.quantize import MIN_SCALE
from jaxattn.device import mosaic
from jaxattn.device.mosaic import Ref

INT8_ONE = 127 * 256  # 1.0, as a high and a low byte
ROUNDER = 1.5 * 2**23  # added to a small float32, it leaves the nearest integer in the low bits
MAX_INT8_SUM = 512  # products of that and a byte that an int32 holds
FLOAT_ONE, FLOAT_RADIX = 256, 16  # these keep every term inside fp8's range


class TensorCores(NamedTuple):
    """A matrix instruction, and the fence that it needs between a store to shared memory and its read."""

    product: Callable[[Any, Ref, DTypeLike], jax.Array]
    commit: Callable[[], None]


def _wgmma(a: Ref | jax.Array, b_smem: Ref, dtype: DTypeLike) -> jax.Array:
    def on_tensor_cores(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, a, b_smem)
        return acc[...]

    return pl.run_scoped(on_tensor_cores, plgpu.ACC((a.shape[0], b_smem.shape[1]), dtype))


def _mma(a: jax.Array, b_smem: Ref, dtype: DTypeLike) -> jax.Array:
    zeros = plgpu.layout_cast(jnp.zeros((a.shape[0], b_smem.shape[1]), dtype), mosaic.WGMMA)
    return plgpu.mma(zeros, a, plgpu.load(b_smem, layout=plgpu.Layout.MMA_RHS(a.dtype)))


ON_WGMMA = TensorCores(_wgmma, plgpu.commit_smem)
ON_MMA = TensorCores(_mma, lambda: None)  # its operands come by ordinary loads


def count(dtype: DTypeLike) -> int:
    """Enough terms for 12 bits or more."""
    return 3 if dtype == jnp.float8_e4m3fn else 2


def buffer(rows: int, columns: int, dtype: DTypeLike, contracted: int | None = None) -> Any:
    """Shared memory for the terms of a `[rows, columns]` operand."""
    return mosaic.swizzled_smem((count(dtype) * columns, rows), dtype, contracted)


def unit(dtype: DTypeLike) -> float:
    """What `multiply` counts in. Its callers have a factor for each column anyway, which takes this one in."""
    return 1 / (INT8_ONE if dtype == jnp.int8 else FLOAT_ONE * FLOAT_RADIX ** (count(dtype) - 1))


def write(terms_smem: Ref, x: jax.Array, cores: TensorCores) -> None:
    """Writes the terms of `x`, which is float32 and within ±1."""
    x, dtype = plgpu.layout_cast(x, plgpu.Layout.WGMMA_TRANSPOSED), terms_smem.dtype
    if dtype == jnp.int8:
        fixed = lax.bitcast_convert_type(x * INT8_ONE + ROUNDER, jnp.int32)
        terms = [(fixed + 128) >> 8, fixed]  # The low byte is read as signed, so the high byte rounds to nearest.
    else:
        terms = [x * FLOAT_ONE]
        while len(terms) < count(dtype):
            terms.append((terms[-1] - terms[-1].astype(dtype).astype(jnp.float32)) * FLOAT_RADIX)
    mosaic.store(terms_smem.transpose((1, 0)), jnp.concatenate([term.astype(dtype) for term in terms], axis=1))
    cores.commit()


def write_scaled(terms_smem: Ref, x: jax.Array, cores: TensorCores) -> jax.Array:
    """Writes `x` with each column scaled to fit. Returns the factors that turn `multiply` into `a @ x`."""
    largest = jnp.maximum(jnp.abs(x).max(axis=0), MIN_SCALE)
    write(terms_smem, x * mosaic.spread(1 / largest, x.shape, 1), cores)
    return largest * unit(terms_smem.dtype)


def multiply(a: Ref | jax.Array, terms_smem: Ref, cores: TensorCores) -> jax.Array:
    """`a @ x / unit` in float32, for the `x` that was written."""
    is_int8 = terms_smem.dtype == jnp.int8
    products = cores.product(a, terms_smem.transpose((1, 0)), jnp.int32 if is_int8 else jnp.float32)
    if a.shape[1] > MAX_INT8_SUM:
        products = products.astype(jnp.float32)
    total, *lower = mosaic.split(products, count(terms_smem.dtype), axis=1)
    for product in lower:
        total = total * (256 if is_int8 else FLOAT_RADIX) + product
    return total.astype(jnp.float32)
