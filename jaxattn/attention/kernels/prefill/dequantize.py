"""How the prefill kernels turn a quantised cache's tiles into float16 operands, so that the products need no scales.

To stay within float16's range, a step's keys are divided by a *common scale*, and so are its values.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxattn.attention.kernels import inline, unpack
from jaxattn.attention.kernels.tiles import Tile, TileMap
from jaxattn.attention.scoring import NOWHERE
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.device.mosaic import Ref, spread

MAX_FACTOR = 128  # of a token's scale over the common scale; times fp8's 448, it still fits in a float16
MIN_COMMON_SCALE = 1e-25  # its reciprocal can be summed over any row without overflow
_IN_EVERY_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((TILE,), (2,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
)


def operand_dtype(format: CacheFormat) -> DTypeLike:
    return jnp.float16 if format.is_quantized else format.dtype


class StepInfo(NamedTuple):
    """What scoring needs to know of a step's tiles."""

    k_scale: jax.Array  # the common scales
    v_scale: jax.Array
    missing: jax.Array  # a bit for each strip whose page is invalid; a float, as the others are

    @classmethod
    def of(cls, tile_map: TileMap, tiles: Sequence[Tile], scales_smem: Sequence[Ref]) -> Self:
        k_scale = v_scale = jnp.float32(1)
        if tile_map.cache.format.is_quantized:
            is_present = [tile_map.positions(tile, (TILE,), 0, _IN_EVERY_WARP) != NOWHERE for tile in tiles]
            k_scales, v_scales = zip(*(tile_map.load_scales(ref, _IN_EVERY_WARP) for ref in scales_smem), strict=True)
            # A key of NaN must spoil only the queries that see it, so it has no part in the common scale.
            k_scale = _common_scale([jnp.where(x < jnp.inf, x, 0.0) for x in k_scales], is_present)
            v_scale = _common_scale(v_scales, is_present)
        pages = (page for tile in tiles for page in tile.pages)
        missing = sum(jnp.where(tile_map.cache.has_page(page), 0.0, 2.0**i) for i, page in enumerate(pages))
        return cls(k_scale, v_scale, jnp.float32(missing))

    def k_factors(self, scales: jax.Array) -> jax.Array:
        """What the keys with these scales are multiplied by."""
        return _factors(scales, self.k_scale, jnp.nan)

    def v_factors(self, scales: jax.Array) -> jax.Array:
        return _factors(scales, self.v_scale, 0.0)


def dequantize(stored: jax.Array, packing: int, factors: jax.Array, layout: Any) -> jax.Array:
    x = inline.to_float16(unpack.channels(stored, packing, layout), layout)
    return x * spread(factors, x.shape, 0, layout)


def _common_scale(scales: Sequence[jax.Array], is_present: Sequence[jax.Array]) -> jax.Array:
    # Magnitudes sort as their bits do, and a warp finds the largest integer in one instruction.
    bits = (lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF for x in scales)
    largest = functools.reduce(jnp.maximum, (jnp.where(*x, 0) for x in zip(is_present, bits, strict=True))).max()
    return jnp.maximum(lax.bitcast_convert_type(largest, jnp.float32) * (1 / MAX_FACTOR), MIN_COMMON_SCALE)


def _factors(scales: jax.Array, common_scale: jax.Array, fill: float) -> jax.Array:
    """`scales / common_scale`. What had no part in the common scale may be out of range, and then gets `fill`."""
    factors = scales * (1 / common_scale)
    return jnp.where(jnp.abs(factors) < MAX_FACTOR + 1, factors, fill).astype(jnp.float16)
