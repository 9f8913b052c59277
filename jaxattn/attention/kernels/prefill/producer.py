"""The Hopper prefill kernel's producer: the warpgroup that turns tiles into 16-bit operands for the consumers.

A step's tiles arrive by TMA (tma.py), pass through registers, and go to an `OperandPipeline`. On the way a quantised
tile is dequantised (dequantize.py), so that the consumers have nothing to do for each key.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.attention.kernels.padding import query_channels, value_channels
from jaxattn.attention.kernels.prefill.dequantize import StepInfo, dequantize, operand_dtype
from jaxattn.attention.kernels.tiles import BlockPlan, Cursor, Tile, TileMap
from jaxattn.attention.kernels.tma import TilePipeline
from jaxattn.attention.scoring import NOWHERE
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.device import mosaic
from jaxattn.device.mosaic import WGMMA, Ref

# A thread has one token of a tile, and so one factor, in vectors of eight channels. Eight neighbouring lanes have eight
# tokens, so that neither load nor store has bank conflicts.
BY_TOKEN = plgpu.Layout.TILED(
    plgpu.Tiling(((TILE, 16), (16, 16), (8, 16), (8,))), warp_dims=(-7,), lane_dims=(-5, -2, -3), vector_dim=-1
)


class Steps(NamedTuple):
    """Those of one query block. The pipelines count on from the CTA's earlier blocks, so they never run dry."""

    before: jax.Array
    own: jax.Array


class OperandPipeline(NamedTuple):
    """One or two stages, each with a step's keys or values.

    The producer arrives on a stage's `full` barrier when it has written it, and each consumer on `empty` when it has
    finished reading.
    """

    smem: Ref
    full: Ref
    empty: Ref

    @classmethod
    def declare(cls, smem: Any, consumers: int) -> "OperandPipeline":
        full, empty = (plgpu.Barrier(num_arrivals=n, num_barriers=smem.shape[0]) for n in (1, consumers))
        return cls(smem, full, empty)

    @property
    def stages(self) -> int:
        return self.smem.shape[0]

    def stage(self, step: jax.Array) -> jax.Array:
        return step & (self.stages - 1)

    def at(self, step: jax.Array) -> Ref:
        return self.smem.at[self.stage(step)]

    @contextlib.contextmanager
    def produce(self, step: jax.Array) -> Iterator[Ref]:
        stage = self.stage(step)
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self.empty.at[stage]))
        yield self.at(step)
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.full.at[stage])

    def wait(self, step: jax.Array) -> None:
        plgpu.barrier_wait(self.full.at[self.stage(step)])

    def release(self, step: jax.Array) -> None:
        plgpu.barrier_arrive(self.empty.at[self.stage(step)])

    def drain(self, steps: jax.Array) -> None:
        """Waits for the last releases, so that the kernel leaves no barrier halfway."""
        for stage in range(self.stages):
            pl.when(stage < steps)(functools.partial(plgpu.barrier_wait, self.empty.at[stage]))


class Pipelines(NamedTuple):
    """The shared memory that the producer fills. Each of the TMA pipelines has a stage for every tile of one step."""

    k_tiles: TilePipeline
    v_tiles: TilePipeline
    keys: OperandPipeline  # of [keys, channels]
    values: OperandPipeline  # of the same
    info_smem: Ref  # a `StepInfo` for each stage of `keys`, whose barriers it shares

    @classmethod
    def declare(cls, format: CacheFormat, consumers: int) -> "Pipelines":
        channels, dtype = query_channels(format), operand_dtype(format)
        step_tiles = 2 if channels <= 128 else 1  # as many as the consumers' registers hold
        stages = 2 if channels * format.bits <= 2048 else 1  # as many as the shared memory holds
        keys = mosaic.swizzled_smem((stages, step_tiles * TILE, format.key_width), dtype)
        values = mosaic.swizzled_smem((stages, step_tiles * TILE, value_channels(format)), dtype, format.value_width)
        return cls(
            *TilePipeline.declare_apart(format, step_tiles),
            OperandPipeline.declare(keys, consumers),
            OperandPipeline.declare(values, consumers),
            plgpu.SMEM((stages, len(StepInfo._fields)), jnp.float32),
        )

    @property
    def step_tiles(self) -> int:
        return self.k_tiles.k_smem.shape[0]

    def info(self, step: jax.Array) -> StepInfo:
        return mosaic.load_record(StepInfo, self.info_smem, self.keys.stage(step))


class Producer:
    def __init__(self, tiles: TileMap, smem: Pipelines) -> None:
        self.tiles, self.format, self.smem = tiles, tiles.cache.format, smem

    def run(self, block: jax.Array, plan: BlockPlan, steps: Steps) -> None:
        smem = self.smem

        def look_up(step: jax.Array) -> list[Tile]:
            nths = (step * smem.step_tiles + i for i in range(smem.step_tiles))
            return [self.tiles.look_up(Cursor(block, nth), plan) for nth in nths]

        def fetch(pipeline: TilePipeline, tiles: list[Tile]) -> None:
            for i, tile in enumerate(tiles):
                pipeline.fetch(self.tiles, tile, i)

        def produce(step: jax.Array, tiles: list[Tile]) -> list[Tile]:
            upcoming, unless_last = look_up(step + 1), pl.when(step + 1 < steps.own)
            info = self.wait_for_keys(tiles)
            # The values' factors are read now, since the next keys' copy overwrites all scales.
            factors = [self.factors(i, info) for i in range(len(tiles))]
            with smem.keys.produce(steps.before + step) as k_smem:
                for i, (k_factors, _) in enumerate(factors):
                    k_smem[pl.ds(i * TILE, TILE)] = self.k(i, k_factors)
                for i, field in enumerate(info):
                    smem.info_smem[smem.keys.stage(steps.before + step), i] = field
            # The fence that ends `produce` also orders our reads of the tiles before the next copies.
            unless_last(lambda: fetch(smem.k_tiles, upcoming))
            with smem.values.produce(steps.before + step) as v_smem:
                for i, (_, v_factors) in enumerate(factors):
                    v_smem[pl.ds(i * TILE, TILE), pl.ds(0, self.format.value_width)] = self.v(i, tiles[i], v_factors)
            unless_last(lambda: fetch(smem.v_tiles, upcoming))
            return upcoming

        first = look_up(jnp.int32(0))
        fetch(smem.k_tiles, first)
        fetch(smem.v_tiles, first)
        lax.fori_loop(0, steps.own, produce, first)

    def wait_for_keys(self, tiles: list[Tile]) -> StepInfo:
        for i in range(len(tiles)):
            plgpu.barrier_wait(self.smem.k_tiles.loaded.at[i])
        return StepInfo.of(self.tiles, tiles, [self.smem.k_tiles.scales_smem.at[i] for i in range(len(tiles))])

    def factors(self, i: int, info: StepInfo) -> tuple[jax.Array | None, jax.Array | None]:
        """What each of tile i's keys and values is multiplied by."""
        if not self.format.is_quantized:
            return None, None
        k_scales, v_scales = self.tiles.load_scales(self.smem.k_tiles.scales_smem.at[i], BY_TOKEN.reduce(1))
        return info.k_factors(k_scales), info.v_factors(v_scales)

    def k(self, i: int, factors: jax.Array | None) -> jax.Array:
        """An absent key may stay NaN, since the mask replaces its logit."""
        return _operand(self.smem.k_tiles.k_smem.at[i], self.format.key_packing, factors)

    def v(self, i: int, tile: Tile, factors: jax.Array | None) -> jax.Array:
        plgpu.barrier_wait(self.smem.v_tiles.loaded.at[i])
        v = _operand(self.smem.v_tiles.v_smem.at[i], self.format.value_packing, factors)
        # An unused slot may hold NaN, which a weight of 0 would not remove. A quantised cache has NaN only in scales.
        return v if self.format.is_quantized else jnp.where(self.tiles.positions(tile, v.shape, 0) != NOWHERE, v, 0)


def _operand(stored_smem: Ref, packing: int, factors: jax.Array | None) -> jax.Array:
    if factors is None:
        return mosaic.load(stored_smem, WGMMA)
    return dequantize(mosaic.load(stored_smem, BY_TOKEN), packing, factors, BY_TOKEN)
