"""The decode kernel for every card since Ampere: a `DecodeCTA` on ordinary loads and `mma`.

No asynchronous copy works on all of these cards, so the next tile is prefetched into registers, and the one after it
into L2. Each iteration stores a tile to shared memory, starts those loads, and then multiplies. Going through shared
memory rearranges the tile into the layout that `mma` wants. Mosaic inserts the barriers around each store.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxattn.attention.kernels import inline, transpose, unpack
from jaxattn.attention.kernels.decode import hadamard, terms
from jaxattn.attention.kernels.decode.cta import DecodeCTA
from jaxattn.attention.kernels.decode.partition import Operands, Results, Split, by_token
from jaxattn.attention.kernels.decode.softmax import Softmax
from jaxattn.attention.kernels.decode.stream_k import Footprint, Schedule
from jaxattn.attention.kernels.padding import query_channels
from jaxattn.attention.kernels.tiles import Cursor, Tile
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
        # Three fit in the registers only with small int8 heads in one strip, and few queries.
        format = footprint.format
        wanted = 3 if format.dtype == jnp.int8 and format.strip == TILE and footprint.accumulators <= 512 else 2
        smem_bytes = footprint.tile_bytes + 16 * footprint.accumulators + 8192  # an upper estimate
        return max(1, min(wanted, card.shared_memory_bytes() // smem_bytes))

    @staticmethod
    def scratch(operands: Operands, format: CacheFormat, schedule: Schedule, out_dtype: DTypeLike) -> Scratch:
        columns, channels, dtype = schedule.columns, query_channels(format), format.dtype
        return Scratch(
            k_smem=mosaic.swizzled_smem((TILE, format.key_shape[1]), dtype),
            v_smem=transpose.declare((TILE, format.value_shape[1]), dtype),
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
        following, cursor = self.look_up_next(tile, first)
        data = self.fetch(tile, self.partition.tiles > 0)
        self.prefetch(following, self.partition.tiles > 1)
        hadamard.store_signs(self.format, self.smem.hadamard_smem)
        return Prefetch(tile, data, following, cursor)

    def look_up_next(self, tile: Tile, cursor: Cursor) -> tuple[Tile, Cursor]:
        after = self.tiles.advance(cursor, tile.plan)
        plan = lax.cond(after.nth == 0, lambda: self.tiles.read_plan(after.block), lambda: tile.plan)
        return self.tiles.look_up(after, plan), after

    def strips(self, tile: Tile, is_needed: jax.Array) -> list[jax.Array]:
        # Past its partition, every CTA reads the cache's first strip, which stays in L2. That saves a branch.
        return [jnp.where(is_needed, strip, 0) for strip in self.tiles.strips(tile)]

    def fetch(self, tile: Tile, is_needed: jax.Array) -> list[jax.Array]:
        strips = self.strips(tile, is_needed)
        return [
            jnp.concatenate([mosaic.load(gmem.at[strip], self.copy_layout(gmem)) for strip in strips])
            for gmem in self.tiles.kv_gmem
        ]

    def prefetch(self, tile: Tile, is_needed: jax.Array) -> None:
        for strip, gmem in itertools.product(self.strips(tile, is_needed), self.tiles.kv_gmem):
            inline.prefetch(gmem.at[strip])

    def store_tile(self, k: jax.Array, v: jax.Array, scales: jax.Array | None = None) -> None:
        if scales is not None:
            mosaic.store(self.smem.scales_smem, scales)
        self.smem.k_smem[...] = k
        mosaic.store(self.smem.v_smem, v)

    def load_q(self, block: jax.Array) -> Ref:
        targets, sources = zip(*by_token(self.smem.transpose_smem, self.gmem.q, block, self.head), strict=True)
        _copy(sources, targets)
        return self.smem.transpose_smem

    def hadamard_matrix(self) -> jax.Array:
        return self.load_operand(self.smem.hadamard_smem)

    def process_tile(
        self, split: Split, i: jax.Array, softmax: Softmax, prefetch: Prefetch
    ) -> tuple[Softmax, Prefetch]:
        keys, left = self.describe_keys(split, prefetch.tile), self.partition.tiles - split.tiles_before - i - 1
        further, cursor = self.look_up_next(prefetch.following, prefetch.cursor)
        self.store_tile(*prefetch.data)
        data = self.fetch(prefetch.following, left > 0)

        def weighted_values(weights: jax.Array) -> list[jax.Array]:
            self.prefetch(further, left > 1)  # By now its pages are known.
            terms.write(self.smem.weight_terms, weights, self.cores)
            values = unpack.transposed_values(self.tiles, prefetch.tile, self.smem.v_smem, self.lhs_layout)
            return [terms.multiply(values, self.smem.weight_terms, self.cores)]

        k = unpack.channels(self.load_operand(self.smem.k_smem), self.format.key_packing, self.lhs_layout)
        softmax = self.add_tile(softmax, split, keys, k, self.smem.scales_smem, weighted_values)
        return softmax, Prefetch(prefetch.following, data, further, cursor)

    def write(self, results: Results, index: jax.Array, out: jax.Array, lse: jax.Array, is_partial: bool) -> None:
        out_smem = self.smem.transpose_smem.at[:, : len(out)]
        mosaic.store(out_smem.transpose((1, 0)), plgpu.layout_cast(out, plgpu.Layout.WGMMA_TRANSPOSED))
        _copy(*zip(*by_token(out_smem, results.out, index, self.head), strict=True))
        mosaic.store(results.lse.at[index, self.head], lse)

    def copy_layout(self, gmem: Ref) -> Any:
        if gmem.ndim == 2:  # the scales
            return mosaic.vector_layout(gmem.shape[1])
        return mosaic.coalesced_layout(gmem.shape[1:], self.format.bits)


def _copy(sources: Sequence[Ref], targets: Sequence[Ref]) -> None:
    """The loads all come first, or each would wait behind the barriers that Mosaic puts around a store."""
    loaded = [mosaic.load(source, mosaic.vector_layout(source.shape[-1])) for source in sources]
    for x, target in zip(loaded, targets, strict=True):
        mosaic.store(target, x.astype(target.dtype))
