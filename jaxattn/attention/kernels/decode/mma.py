"""The decode kernel for every card since Ampere: a `DecodeCTA` on ordinary loads and `mma`.

No asynchronous copy works on all of these cards, so the next tile is prefetched into registers. Each iteration stores
it to shared memory, starts loading the one after, and then multiplies. Going through shared memory rearranges the tile
into the layout that `mma` wants. Mosaic inserts the barriers around each store.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxattn.attention.kernels import unpack
from jaxattn.attention.kernels.decode import hadamard, terms
from jaxattn.attention.kernels.decode.cta import DecodeCTA, Operands, Results, Split
from jaxattn.attention.kernels.decode.softmax import Softmax
from jaxattn.attention.kernels.decode.stream_k import Footprint, Schedule
from jaxattn.attention.kernels.padding import query_channels
from jaxattn.attention.kernels.tiles import Cursor, Tile
from jaxattn.attention.scoring import NOWHERE
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.device import card, mosaic
from jaxattn.device.mosaic import Ref


class Scratch(NamedTuple):
    k_smem: Ref
    v_smem: Ref
    scales_smem: Ref
    transpose_smem: Ref  # for a split's queries, and then for its output
    q_terms: Ref
    weight_terms: Ref
    hadamard_smem: Ref | None
    piece_terms: Ref | None


class Prefetch(NamedTuple):
    """Data is loaded one tile ahead and pages are looked up two ahead, so that no load waits for another."""

    tile: Tile
    data: list[jax.Array]  # its keys, values and any scales
    following: Tile
    cursor: Cursor  # of `following`


class MmaCTA(DecodeCTA):
    cores = terms.ON_MMA
    smem: Scratch

    @staticmethod
    def max_queries(head_dim: int) -> int:
        return 32 if head_dim <= 128 else 8

    @staticmethod
    def ctas_per_multiprocessor(footprint: Footprint) -> int:
        # On the H100, three are faster than two or four. They fit with int8 tiles in one strip and few queries.
        # Head size 128 only just fits: with one option on Ampere and Ada, and none on Hopper. Later cards take more.
        format, (major, _) = footprint.format, card.capability() or (8, 0)
        max_accumulators = 1024 if footprint.score_options <= 9 - major else 512
        is_light = format.dtype == jnp.int8 and format.strip == TILE and footprint.columns == 8
        wanted = 3 if is_light and footprint.accumulators <= max_accumulators else 2
        smem_bytes = footprint.tile_bytes + 16 * footprint.accumulators + 4096  # an upper estimate
        return max(1, min(wanted, card.shared_memory_bytes() // smem_bytes))

    @staticmethod
    def scratch(operands: Operands, format: CacheFormat, schedule: Schedule, out_dtype: DTypeLike) -> Scratch:
        columns, channels, dtype, fold = schedule.columns, query_channels(format), format.dtype, format.fold
        v_width = max(fold * format.strip, 256 // format.bits)  # no swizzle spans fewer than 256 bits
        return Scratch(
            k_smem=mosaic.swizzled_smem((TILE, format.key_shape[1]), dtype),
            v_smem=mosaic.swizzled_smem((unpack.value_buffer_rows(format), fold * TILE), dtype, contracted=v_width),
            scales_smem=plgpu.SMEM((2 * TILE,), jnp.float32),
            transpose_smem=plgpu.SMEM((columns, channels), jnp.float32),
            q_terms=terms.buffer(channels, columns, dtype, contracted=format.key_width),
            weight_terms=terms.buffer(TILE, columns, dtype),
            hadamard_smem=hadamard.matrix_buffer(format),
            piece_terms=hadamard.terms_buffer(format, columns),
        )

    @property
    def lhs_layout(self) -> Any:
        return plgpu.Layout.MMA_LHS(self.format.dtype)

    def load_operand(self, ref: Ref) -> jax.Array:
        return plgpu.load(ref, layout=self.lhs_layout)

    def start_prefetch(self, first: Cursor) -> Prefetch:
        tile = self.tiles.look_up(first)
        following = self.look_up_next(tile, first)
        data = self.fetch(tile, self.partition.tiles > 0)
        hadamard.store_signs(self.format, self.smem.hadamard_smem)
        return Prefetch(tile, data, *following)

    def look_up_next(self, tile: Tile, cursor: Cursor) -> tuple[Tile, Cursor]:
        after = self.tiles.advance(cursor, tile.plan)
        plan = lax.cond(after.nth == 0, lambda: self.tiles.read_plan(after.block), lambda: tile.plan)
        return self.tiles.look_up(after, plan), after

    def fetch(self, tile: Tile, is_needed: jax.Array) -> list[jax.Array]:
        # Past its partition, every CTA reads the cache's first strip, which stays in L2. That saves a branch.
        strips = [jnp.where(is_needed, strip, 0) for strip in self.tiles.strips(tile)]
        return [
            jnp.concatenate([mosaic.load(gmem.at[strip], self.copy_layout(gmem)) for strip in strips], axis)
            for gmem, axis in zip(self.tiles.kv_gmem, (0, 1, 0), strict=False)
        ]

    def store_tile(self, tile: Tile, k: jax.Array, v: jax.Array, scales: jax.Array | None = None) -> None:
        if scales is None:  # An unused slot may hold NaN, which a weight of 0 would not remove.
            positions = self.tiles.positions(tile, v.shape, 1, self.copy_layout(self.tiles.kv_gmem[1]))
            v = jnp.where(positions != NOWHERE, v, 0)
        else:
            mosaic.store(self.smem.scales_smem, scales)
        self.smem.k_smem[...] = k
        self.smem.v_smem[unpack.stored_value_rows(self.format)] = v

    def load_q(self, block: jax.Array) -> Ref:
        _copy(self.gmem.q.at[block, self.head], self.smem.transpose_smem.at[pl.ds(0, self.schedule.queries)])
        return self.smem.transpose_smem

    def hadamard_matrix(self) -> jax.Array:
        return self.load_operand(self.smem.hadamard_smem)

    def process_tile(
        self, split: Split, i: jax.Array, softmax: Softmax, prefetch: Prefetch
    ) -> tuple[Softmax, Prefetch]:
        keys = self.describe_keys(split, prefetch.tile)
        self.store_tile(prefetch.tile, *prefetch.data)
        further = self.look_up_next(prefetch.following, prefetch.cursor)
        data = self.fetch(prefetch.following, split.tiles_before + i + 1 < self.partition.tiles)
        k = unpack.keys(self.format, self.load_operand(self.smem.k_smem), self.lhs_layout)
        softmax = self.add_tile(softmax, split, keys, k, self.smem.scales_smem, self.weighted_values)
        return softmax, Prefetch(prefetch.following, data, *further)

    def weighted_values(self, weights: jax.Array) -> list[jax.Array]:
        """Vᵀ · weights, as one block."""
        terms.write(self.smem.weight_terms, weights, self.cores)
        folded = unpack.values(self.format, lambda rows: self.load_operand(self.smem.v_smem.at[rows]), self.lhs_layout)
        v = jnp.concatenate(mosaic.split(folded, self.format.fold, axis=1))
        return [terms.multiply(v, self.smem.weight_terms, self.cores)]

    def write(self, results: Results, index: jax.Array, out: jax.Array, lse: jax.Array, is_partial: bool) -> None:
        out_smem = self.smem.transpose_smem.at[:, : len(out)]
        mosaic.store(out_smem.transpose((1, 0)), plgpu.layout_cast(out, plgpu.Layout.WGMMA_TRANSPOSED))
        _copy(out_smem.at[pl.ds(0, self.schedule.queries)], results.out.at[index, self.head])
        mosaic.store(results.lse.at[index, self.head], lse)

    def copy_layout(self, gmem: Ref) -> Any:
        if gmem.ndim == 2:  # the scales
            return mosaic.vector_layout(gmem.shape[1])
        return mosaic.coalesced_layout(gmem.shape[1:], self.format.bits)


def _copy(source: Ref, target: Ref) -> None:
    mosaic.store(target, mosaic.load(source, mosaic.vector_layout(source.shape[-1])).astype(target.dtype))
