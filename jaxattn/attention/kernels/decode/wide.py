"""The Hopper decode kernel for latent caches and for heads over 256 channels, whose tiles fill the shared memory.

To leave them room, queries and results go between registers and global memory directly, and values are multiplied a
block of channels at a time. Keys and values have a pipeline each, so that even with a single stage one of them is
always being copied.

A latent tile (cache/format.py) takes part in both products. It is read in place for the dots,

    dots = latent · Q_latentᵀ + rotary · Q_rotaryᵀ

and transposed as the values. The tensor cores can do that for 16 bits, and 8 bits go through registers (transpose.py).
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxattn.attention.kernels import transpose
from jaxattn.attention.kernels.decode import hadamard, terms
from jaxattn.attention.kernels.decode.cta import DecodeCTA
from jaxattn.attention.kernels.decode.hopper import SMEM_BYTES
from jaxattn.attention.kernels.decode.partition import Operands, Results, Split
from jaxattn.attention.kernels.decode.softmax import Softmax
from jaxattn.attention.kernels.decode.stream_k import Footprint, Schedule
from jaxattn.attention.kernels.inline import BYTE_OPERAND
from jaxattn.attention.kernels.padding import key_channels
from jaxattn.attention.kernels.tiles import Cursor, Tile
from jaxattn.attention.kernels.tma import TilePipeline
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.device import mosaic
from jaxattn.device.mosaic import Ref

MAX_HEAD_DIM = 576
BLOCK = 128  # channels of the values that one product takes


class Scratch(NamedTuple):
    k_tiles: TilePipeline
    v_tiles: TilePipeline
    q_terms: Ref
    latent_terms: Ref | None
    weight_terms: Ref
    hadamard_smem: Ref | None
    piece_terms: Ref | None


class WideCTA(DecodeCTA):
    """Its prefetch state is the cursor of the next tile to fetch."""

    cores = terms.ON_WGMMA
    moves_whole_columns = True
    smem: Scratch

    @staticmethod
    def unsupported(format: CacheFormat) -> str | None:
        kind = "a latent cache" if format.is_latent else "heads over 256 channels"
        if format.value_packing > 1:
            return f"{kind} in 4 bits (it takes 8 and 16)"
        if format.head_dim > MAX_HEAD_DIM:
            return f"head_dim={format.head_dim} (it takes up to {MAX_HEAD_DIM})"
        if format.value_dim % BLOCK:
            return f"{kind} with value_dim={format.value_dim} (it takes multiples of {BLOCK})"
        if format.is_latent and format.key_dim not in (16, 32, 64, 128):
            return f"{kind} with {format.key_dim} rotary channels (it takes 16, 32, 64 and 128)"
        if not format.is_latent and (format.head_dim % 64 or format.strip != TILE):
            return f"head_dim={format.head_dim} with page_size={format.page_size} (over 256, it takes multiples of 64)"
        return None

    @staticmethod
    def max_queries(head_dim: int) -> int:
        return 16

    @staticmethod
    def ctas_per_multiprocessor(footprint: Footprint) -> int:
        format, columns = footprint.format, footprint.columns
        term_bytes = terms.count(format.dtype) * format.bits // 8
        smem_bytes = (
            _stages(format) * footprint.tile_bytes + term_bytes * (footprint.accumulators + TILE * columns) + 4096
        )
        return max(1, min(2, SMEM_BYTES // (smem_bytes + hadamard.smem_bytes(format))))

    @staticmethod
    def scratch(operands: Operands, format: CacheFormat, schedule: Schedule, out_dtype: DTypeLike) -> Scratch:
        columns, dtype = schedule.columns, format.dtype
        return Scratch(
            *TilePipeline.declare_apart(format, _stages(format)),
            q_terms=terms.buffer(key_channels(format), columns, dtype, contracted=format.key_width),
            latent_terms=terms.buffer(format.value_dim, columns, dtype) if format.is_latent else None,
            weight_terms=terms.buffer(TILE, columns, dtype),
            hadamard_smem=hadamard.matrix_buffer(format),
            piece_terms=hadamard.terms_buffer(format, columns),
        )

    def start_prefetch(self, first: Cursor) -> Cursor:
        cursor = first
        for stage in range(_stages(self.format)):
            tile = self.tiles.look_up(cursor)
            for pipeline in (self.smem.k_tiles, self.smem.v_tiles):
                pl.when(stage < self.partition.tiles)(functools.partial(pipeline.fetch, self.tiles, tile, stage))
            cursor = self.tiles.advance(cursor)
        hadamard.store_signs(self.format, self.smem.hadamard_smem)
        return cursor

    def load_q(self, block: jax.Array) -> Ref:
        return self.gmem.q.at[block, 0, self.head]

    def hadamard_matrix(self) -> Ref:
        return self.smem.hadamard_smem

    def process_tile(self, split: Split, i: jax.Array, softmax: Softmax, prefetch: Cursor) -> tuple[Softmax, Cursor]:
        tiles, k_tiles, v_tiles, index = self.tiles, self.smem.k_tiles, self.smem.v_tiles, split.tiles_before + i
        stages, is_latent = _stages(self.format), self.format.is_latent
        # With one stage the compiler would hoist every operand's address out of the loop, and run out of registers.
        stage = lax.optimization_barrier(lax.rem(index, stages))
        tile = tiles.look_up(Cursor(split.first.block, split.first.nth + i))
        upcoming, next_prefetch = tiles.look_up(prefetch), tiles.advance(prefetch)
        keys = self.describe_keys(split, tile)

        def refill(pipeline: TilePipeline) -> None:
            pl.when(index + stages < self.partition.tiles)(lambda: pipeline.fetch(tiles, upcoming, stage))

        def weighted_values(weights: jax.Array) -> Iterator[jax.Array]:
            terms.write(self.smem.weight_terms, weights, self.cores)
            refill(k_tiles)  # The fence after the terms also orders our reads of the scales before this.
            if not is_latent:
                plgpu.barrier_wait(v_tiles.loaded.at[stage])
            return (terms.multiply(v, self.smem.weight_terms, self.cores) for v in self.value_blocks(tile, v_smem))

        for pipeline in (k_tiles, v_tiles) if is_latent else (k_tiles,):
            plgpu.barrier_wait(pipeline.loaded.at[stage])
        k_smem, scales_smem, v_smem = k_tiles.k_smem.at[stage], k_tiles.scales_smem.at[stage], v_tiles.v_smem.at[stage]
        latent_smem = v_smem if is_latent else None
        softmax = self.add_tile(softmax, split, keys, k_smem, scales_smem, weighted_values, latent_smem)
        plgpu.commit_smem()  # orders our reads of the values before the next copy
        refill(v_tiles)
        return softmax, next_prefetch

    def value_blocks(self, tile: Tile, v_smem: Ref) -> Iterable[Ref | jax.Array]:
        """Vᵀ, in blocks of `[BLOCK, TILE]` that the tensor cores can take."""
        format = self.format
        refs = [v_smem.at[:, pl.ds(start, BLOCK)] for start in range(0, format.value_dim, BLOCK)]
        if format.is_quantized:
            return (transpose.load(ref, BYTE_OPERAND) for ref in refs)
        self.zero_unused_slots(tile, refs)
        return [ref.transpose((1, 0)) for ref in refs]

    def write(self, results: Results, index: jax.Array, out: jax.Array, lse: jax.Array, is_partial: bool) -> None:
        out = plgpu.layout_cast(out, plgpu.Layout.WGMMA_TRANSPOSED).astype(results.out.dtype)
        mosaic.store(results.out.at[index, 0, self.head].transpose((1, 0)), out)
        mosaic.store(results.lse.at[index, self.head], lse)


def _stages(format: CacheFormat) -> int:
    """Two, unless they would leave the queries no room."""
    return 2 if Footprint(format, 0, 0).tile_bytes <= 80 * 1024 else 1
