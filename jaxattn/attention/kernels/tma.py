"""The pipeline that copies tiles from the cache to shared memory on Hopper, by TMA."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.attention.kernels import transpose
from jaxattn.attention.kernels.tiles import Tile, TileMap
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.device import mosaic
from jaxattn.device.mosaic import Ref


class TilePipeline(NamedTuple):
    """Each stage holds a tile as the cache stores it. Every copy into a stage arrives on its `loaded` barrier."""

    k_smem: Ref  # [stages, TILE, columns]
    v_smem: Ref  # [stages, TILE, columns]
    scales_smem: Ref  # [stages, 2 * TILE]
    loaded: Ref

    @classmethod
    def declare(cls, format: CacheFormat, stages: int) -> Self:
        return cls._with_barriers(format, stages, *_buffers(format, stages))

    @classmethod
    def declare_apart(cls, format: CacheFormat, stages: int) -> tuple[Self, Self]:
        """One pipeline for keys and scales and one for values, so that each can be refilled on its own."""
        k, v, scales = _buffers(format, stages)
        return cls._with_barriers(format, stages, k, None, scales), cls._with_barriers(format, stages, None, v, None)

    @classmethod
    def _with_barriers(cls, format: CacheFormat, stages: int, k: Any, v: Any, scales: Any) -> Self:
        filled = (k, v, scales) if format.is_quantized else (k, v)
        copies = TILE // format.strip * sum(buffer is not None for buffer in filled)
        return cls(k, v, scales, plgpu.Barrier(num_arrivals=copies, num_barriers=stages))

    def fetch(self, tiles: TileMap, tile: Tile, stage: jax.Array | int) -> None:
        """Starts the copies."""
        format = tiles.cache.format
        for i, strip in enumerate(tiles.strips(tile)):
            tokens = stage, pl.ds(i * format.strip, format.strip)
            places = tokens, tokens, (stage, pl.ds(i * 2 * format.strip, 2 * format.strip))
            for gmem, smem, place in zip(tiles.kv_gmem, self, places, strict=False):
                if smem is not None:
                    mosaic.tma_load(gmem.at[strip], smem.at[place], self.loaded.at[stage])


def _buffers(format: CacheFormat, stages: int) -> tuple[Any, Any, Any]:
    k = mosaic.swizzled_smem((stages, TILE, format.key_shape[1]), format.dtype)
    v = transpose.declare((stages, TILE, format.value_shape[1]), format.dtype)
    return k, v, plgpu.SMEM((stages, 2 * TILE), jnp.float32)
