"""The prefill kernel for every card since Ampere, on ordinary loads and `mma`.

A CTA (thread block) is one warpgroup, with up to 128 tokens of one query head. A step dequantises a tile from registers
into shared memory, and multiplies. The next tile's loads are in flight during the second product, when the dots have
freed their registers. A second CTA on the multiprocessor fills the gaps, and Mosaic inserts the barriers.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.attention.kernels import inline
from jaxattn.attention.kernels.padding import query_channels, value_channels
from jaxattn.attention.kernels.prefill.dequantize import StepInfo, dequantize, operand_dtype
from jaxattn.attention.kernels.prefill.queries import WIDTH, Operands, Queries, Results, Softmax, in_two_terms
from jaxattn.attention.kernels.tiles import Cursor, Tile, TileMap
from jaxattn.attention.scoring import NOWHERE, Scoring
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.cache.hadamard import PIECE, hadamard_across, piece_signs
from jaxattn.cache.kv_cache import KVCache
from jaxattn.device import card, mosaic
from jaxattn.device.mosaic import Ref


class Scratch(NamedTuple):
    q_smem: Ref  # [rows, channels]
    k_smem: Ref  # [TILE, channels]
    v_smem: Ref  # [TILE, channels]
    scales_smem: Ref


class Strip(NamedTuple):
    """One of a tile's strips in registers, as it is stored."""

    k: jax.Array
    v: jax.Array
    scales: list[jax.Array]  # one array, if the cache is quantised


def reads(format: CacheFormat) -> bool:
    """A tile of 16-bit heads over 128 would not fit in the registers."""
    return not format.is_wide and format.head_dim * format.bits <= 2048


def launch(operands: Operands, cache: KVCache, scoring: Scoring, results: Results) -> None:
    blocks, q_heads, format = len(operands.positions), operands.q.shape[1], cache.format
    rows, dtype = _rows(format, scoring.has_score_modifier(operands.slopes, operands.bias)), operand_dtype(format)
    scratch = Scratch(
        mosaic.swizzled_smem((rows, query_channels(format)), dtype, format.key_width),
        mosaic.swizzled_smem((TILE, format.key_width), dtype, format.key_shape[1]),
        mosaic.swizzled_smem((TILE, value_channels(format)), dtype, format.value_shape[1]),
        plgpu.SMEM((2 * TILE,), jnp.float32),
    )

    def prefill_mma(gmem: Operands, kv_gmem: list[Ref], smem: Scratch) -> None:
        nth, part, head = mosaic.block_indices(WIDTH // rows, q_heads)
        block = blocks - 1 - nth  # The last blocks see the most keys, so they start first.
        kv_head = lax.div(head, q_heads // cache.kv_heads)
        tiles = TileMap(cache, scoring, kv_head, kv_gmem, gmem.page_table, gmem.block_plan)
        plan = tiles.read_plan(block)
        pl.when(plan.tiles > 0)(lambda: MmaCTA(gmem, tiles, block, plan, part * rows, rows, 1).run(head, results, smem))

    ctas = blocks * WIDTH // rows * q_heads
    mosaic.launch(prefill_mma, blocks=ctas, scratch_types=[scratch])(operands, cache.strips())


def _rows(format: CacheFormat, has_score_modifier: bool) -> int:
    """Of a CTA. Each warp reads the whole tile from shared memory, so it takes as many as its registers hold."""
    is_b200 = (card.capability() or (0,))[0] == 10  # whose code takes more of them
    return WIDTH // 2 if has_score_modifier or format.head_dim > (64 if is_b200 else 128) else WIDTH


class Progress(NamedTuple):
    """A CTA's state between steps."""

    softmax: Softmax
    info: StepInfo  # of the tile in shared memory
    pages: list[jax.Array]  # of the next, which are looked up a step early so that its loads need not wait


class MmaCTA(Queries):
    def run(self, head: jax.Array, results: Results, smem: Scratch) -> None:
        first = self.look_up(jnp.int32(0))
        strips, q_smem = self.fetch(first), smem.q_smem.at[:, pl.ds(0, self.format.key_width)]
        (q_scale,), (empty,) = self.start([self.store_q(q, smem.q_smem) for q in self.load_q(head, 1)])

        def add_tile(nth: jax.Array, progress: Progress) -> Progress:
            softmax, info, pages = progress
            q = plgpu.load(q_smem, layout=plgpu.Layout.MMA_LHS(q_smem.dtype))
            dots = plgpu.mma(mosaic.full(self.scores_shape, 0), q, _transposed(smem.k_smem))
            scores, factor = self.scores(nth, head, dots, q_scale * info.k_scale, info.has_pages)
            weights, softmax = self.update_softmax(scores, factor, info.v_scale, softmax)
            # The last step loads a tile for nothing, which saves a branch.
            following = Tile(self.plan, self.tiles.first_slot(nth + 1, self.plan), pages)
            strips, pages = self.fetch(following), self.look_up(nth + 2).pages
            inline.barrier()  # or ptxas would put those loads off until the product is nearly done
            v = plgpu.load(smem.v_smem, layout=plgpu.Layout.MMA_RHS(q.dtype))
            out = plgpu.mma(softmax.out, inline.as_mma_lhs(weights.astype(q.dtype)), v)
            return Progress(softmax._replace(out=out), self.store_tile(following, strips, smem), pages)

        start = Progress(empty, self.store_tile(first, strips, smem), self.look_up(jnp.int32(1)).pages)
        self.write(results, head, lax.fori_loop(0, self.plan.tiles, add_tile, start).softmax, smem.q_smem)

    def look_up(self, nth: jax.Array) -> Tile:
        return self.tiles.look_up(Cursor(self.block, nth), self.plan)

    def fetch(self, tile: Tile) -> list[Strip]:
        (k_gmem, v_gmem, *scales_gmem), size = self.tiles.kv_gmem, self.format.strip
        k_layout, v_layout = self.layouts()
        return [
            Strip(
                mosaic.load(k_gmem.at[i], k_layout),
                mosaic.load(v_gmem.at[i], v_layout),
                [mosaic.load(gmem.at[i], mosaic.vector_layout(2 * size)) for gmem in scales_gmem],
            )
            for i in self.tiles.strips(tile)
        ]

    def store_tile(self, tile: Tile, strips: list[Strip], smem: Scratch) -> StepInfo:
        """Leaves the tile in shared memory as 16-bit operands."""
        format = self.format
        if format.is_quantized:
            mosaic.store(smem.scales_smem, jnp.concatenate([x for strip in strips for x in strip.scales]))
        info = StepInfo.of(self.tiles, [tile], [smem.scales_smem])
        ks, vs = zip(*(self.operands(strip, i, info, smem) for i, strip in enumerate(strips)), strict=True)
        v = jnp.concatenate(vs)
        if not format.is_quantized:  # An unused slot may hold NaN, which a weight of 0 would not remove.
            v = jnp.where(self.tiles.positions(tile, v.shape, 0, self.layouts()[1]) != NOWHERE, v, 0)
        mosaic.store(smem.k_smem, jnp.concatenate(ks))
        mosaic.store(smem.v_smem.at[:, pl.ds(0, format.value_width)], v)
        return info

    def operands(self, strip: Strip, i: int, info: StepInfo, smem: Scratch) -> tuple[jax.Array, jax.Array]:
        """K and V of the tile's strip `i`."""
        format, size, (k_layout, v_layout) = self.format, self.format.strip, self.layouts()
        if not format.is_quantized:
            return strip.k, strip.v
        k_scales, v_scales = (smem.scales_smem.at[pl.ds((2 * i + nth) * size, size)] for nth in range(2))
        k_factors = info.k_factors(mosaic.load(k_scales, k_layout.reduce(1)))
        v_factors = info.v_factors(mosaic.load(v_scales, v_layout.reduce(1)))
        k = dequantize(strip.k, format.key_packing, k_factors, k_layout)
        return k, dequantize(strip.v, format.value_packing, v_factors, v_layout)

    def layouts(self) -> tuple[Any, Any]:
        """Of a strip's keys and values. Eight channels to a thread become one 16-byte store."""
        format = self.format
        shapes = format.key_shape, format.value_shape
        k, v = (mosaic.coalesced_layout(shape, format.bits, format.bits) for shape in shapes)
        return k, v

    def hadamard(self, x: jax.Array, size: int, q_smem: Ref) -> jax.Array:
        scratch_smem = q_smem.at[pl.ds(0, PIECE), pl.ds(0, PIECE)]
        mosaic.store(scratch_smem, piece_signs(size).astype(q_smem.dtype))
        signs = _transposed(scratch_smem)  # They are symmetric.

        def transform(piece: jax.Array) -> jax.Array:
            terms = map(inline.as_mma_lhs, in_two_terms(piece, q_smem.dtype))
            return functools.reduce(lambda acc, term: plgpu.mma(acc, term, signs), terms, mosaic.full(piece.shape, 0))

        pieces = hadamard_across(mosaic.split(x, x.shape[1] // PIECE, axis=1), size)
        return jnp.concatenate(list(map(transform, pieces)), axis=1)


def _transposed(smem: Ref) -> jax.Array:
    return plgpu.load(smem.transpose((1, 0)), layout=plgpu.Layout.MMA_RHS(smem.dtype))
