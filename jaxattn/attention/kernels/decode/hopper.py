"""The Hopper decode kernel: a `DecodeCTA` on TMA and `wgmma`.

Tiles are copied to shared memory two ahead of their use, also across splits, and the first product reads keys there,
unless they are in 4 bits. Values go through registers, to be transposed. The next split's queries are copied ahead
too, and arrive on `q_loaded`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxattn.attention.kernels import unpack
from jaxattn.attention.kernels.decode import hadamard, terms
from jaxattn.attention.kernels.decode.cta import DecodeCTA
from jaxattn.attention.kernels.decode.partition import Operands, Results, Split, by_token
from jaxattn.attention.kernels.decode.softmax import Softmax
from jaxattn.attention.kernels.decode.stream_k import Footprint, Schedule
from jaxattn.attention.kernels.inline import BYTE_OPERAND
from jaxattn.attention.kernels.padding import query_channels
from jaxattn.attention.kernels.tiles import Cursor
from jaxattn.attention.kernels.tma import TilePipeline
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.device import mosaic
from jaxattn.device.mosaic import WGMMA, Ref

STAGES = 2  # of the pipeline; on the H100, more are no faster on large batches and slower on small ones
LARGE_BATCH = 128  # tokens, from which a CTA's start and end hardly count
SMEM_BYTES = 224 * 1024  # of a multiprocessor, less what is reserved for its CTAs


class Scratch(NamedTuple):
    pipeline: TilePipeline
    q_smem: Ref
    q_loaded: Ref
    q_terms: Ref
    weight_terms: Ref
    out_smem: Ref  # a pair in the same memory: for a final result, and for a partial one
    hadamard_smem: Ref | None
    piece_terms: Ref | None


class HopperCTA(DecodeCTA):
    """Its prefetch state is the cursor of the next tile to fetch."""

    cores = terms.ON_WGMMA
    smem: Scratch

    @staticmethod
    def max_queries(head_dim: int) -> int:
        return 32 if head_dim <= 128 else 16

    @staticmethod
    def ctas_per_multiprocessor(footprint: Footprint) -> int:
        # CTAs on one multiprocessor hide each other's latency. Two nearly saturate the memory when a tile is 16 kB in
        # one strip, and more pay only in a large batch. Smaller copies need four, or as many as the registers allow.
        format, wanted, has_few_queries = footprint.format, 2, footprint.accumulators <= 1024
        is_small = footprint.tile_bytes < 16384 or format.strip < TILE
        # Appending counts as an option, and with small tiles as two.
        is_plain = format.dtype == jnp.int8 and footprint.score_options + footprint.appends * (1 + is_small) <= 1
        # It also lengthens a split's start and end, so more CTAs pay sooner.
        is_large = footprint.tokens >= (LARGE_BATCH // 2 if is_plain and footprint.appends else LARGE_BATCH)
        if has_few_queries and (is_small or (is_large and footprint.tile_bytes == 16384)):
            wanted = 4 if is_plain or (format.is_quantized and footprint.accumulators <= 512) else 3
        smem_bytes = STAGES * footprint.tile_bytes + 16 * footprint.accumulators + 8192  # an upper estimate
        return max(1, min(wanted, SMEM_BYTES // smem_bytes))

    @staticmethod
    def scratch(operands: Operands, format: CacheFormat, schedule: Schedule, out_dtype: DTypeLike) -> Scratch:
        columns, channels, dtype = schedule.columns, schedule.channels, format.dtype
        _, tokens, _, queries, _ = operands.q.shape
        return Scratch(
            pipeline=TilePipeline.declare(format, STAGES),
            q_smem=plgpu.SMEM((max(columns, tokens * queries), query_channels(format)), operands.q.dtype),
            q_loaded=plgpu.Barrier(num_arrivals=tokens),
            q_terms=terms.buffer(query_channels(format), columns, dtype, contracted=format.key_width),
            weight_terms=terms.buffer(TILE, columns, dtype),
            out_smem=plgpu.RefUnion(*(plgpu.SMEM((columns, channels), x) for x in (out_dtype, jnp.float32))),
            hadamard_smem=hadamard.matrix_buffer(format),
            piece_terms=hadamard.terms_buffer(format, columns),
        )

    def run(self, final: Results, partials: Results) -> None:
        super().run(final, partials)
        plgpu.wait_smem_to_gmem(0)

    def start_prefetch(self, first: Cursor) -> Cursor:
        tiles, count, cursor = self.tiles, self.partition.tiles, first
        # The queries go first, or they would queue behind every CTA's tiles.
        pl.when(count > 0)(lambda: self.prefetch_q(first.block))
        for stage in range(STAGES):
            pl.when(stage < count)(functools.partial(self.smem.pipeline.fetch, tiles, tiles.look_up(cursor), stage))
            cursor = tiles.advance(cursor)
        hadamard.store_signs(self.format, self.smem.hadamard_smem)
        return cursor

    def prefetch_q(self, block: jax.Array) -> None:
        for target, source in by_token(self.smem.q_smem, self.gmem.q, block, self.head):
            mosaic.tma_load(source, target, self.smem.q_loaded)

    def load_q(self, block: jax.Array) -> Ref:
        plgpu.barrier_wait(self.smem.q_loaded)
        return self.smem.q_smem

    def hadamard_matrix(self) -> Ref:
        return self.smem.hadamard_smem

    def process_tile(self, split: Split, i: jax.Array, softmax: Softmax, prefetch: Cursor) -> tuple[Softmax, Cursor]:
        tiles, pipeline, index = self.tiles, self.smem.pipeline, split.tiles_before + i
        stage = lax.rem(index, STAGES)
        # These look-ups load from global memory, so they come before the wait and overlap it.
        tile = tiles.look_up(Cursor(split.first.block, split.first.nth + i))
        upcoming, next_prefetch = tiles.look_up(prefetch), tiles.advance(prefetch)
        keys = self.describe_keys(split, tile)
        plgpu.barrier_wait(pipeline.loaded.at[stage])

        k, scales_smem = pipeline.k_smem.at[stage], pipeline.scales_smem.at[stage]
        if self.format.key_packing > 1:
            k = unpack.channels(plgpu.load(k, layout=BYTE_OPERAND), self.format.key_packing, BYTE_OPERAND)

        def weighted_values(weights: jax.Array) -> list[jax.Array]:
            # The fence after the terms also orders this read of the stage before the next copy into it.
            layout = BYTE_OPERAND if self.format.is_quantized else WGMMA
            values = unpack.transposed_values(tiles, tile, pipeline.v_smem.at[stage], layout)
            terms.write(self.smem.weight_terms, weights, self.cores)
            return [terms.multiply(values, self.smem.weight_terms, self.cores)]

        softmax = self.add_tile(softmax, split, keys, k, scales_smem, weighted_values)
        pl.when(index + STAGES < self.partition.tiles)(lambda: pipeline.fetch(tiles, upcoming, stage))
        return softmax, next_prefetch

    def write(self, results: Results, index: jax.Array, out: jax.Array, lse: jax.Array, is_partial: bool) -> None:
        out_smem = self.smem.out_smem[is_partial]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        out = plgpu.layout_cast(out, plgpu.Layout.WGMMA_TRANSPOSED).astype(out_smem.dtype)
        mosaic.store(out_smem.transpose((1, 0)), out)
        plgpu.commit_smem()
        for source, target in by_token(out_smem, results.out, index, self.head):
            plgpu.copy_smem_to_gmem(source, target)
        mosaic.store(results.lse.at[index, self.head], lse)
