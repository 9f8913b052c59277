"""The prefill kernel for every card since Ampere, on ordinary loads and `mma`.

A CTA (thread block) is one warpgroup, with up to 128 tokens of one query head. A step has two phases with a barrier
after each, as in FlashAttention-2. The first multiplies the keys and dequantises the values into shared memory. The
second multiplies the values and dequantises the next keys. What a phase dequantises was loaded into registers during
the phase before, and a second CTA on the multiprocessor fills the gaps.
"""

import functools
from collections.abc import Callable, Sequence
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
from jaxattn.attention.kernels.tiles import Cursor, Tile
from jaxattn.attention.scoring import NOWHERE, Scoring
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.cache.hadamard import PIECE, piece_signs, signs_across
from jaxattn.cache.kv_cache import KVCache
from jaxattn.device import card, mosaic
from jaxattn.device.mosaic import Ref


class Scratch(NamedTuple):
    q_smem: Ref  # [rows, channels]
    k_smem: Ref  # [TILE, channels]
    v_smem: Ref  # [TILE, channels]
    scales_smem: Ref  # of two tiles in turn


type Stored = list[jax.Array]
"""The keys or the values of each of a tile's strips, in registers, as they are stored."""

KEYS, VALUES, SCALES = range(3)  # among the cache's strips


def reads(format: CacheFormat) -> bool:
    """A tile of 16-bit heads over 128 would not fit in the registers."""
    return not format.is_wide and format.head_dim * format.bits <= 2048


def launch(operands: Operands, cache: KVCache, scoring: Scoring, results: Results) -> None:
    blocks, q_heads, format = len(operands.blocks), operands.q.shape[1], cache.format
    rows, dtype = _rows(format, scoring.has_score_modifier(operands.slopes, operands.bias)), operand_dtype(format)
    scratch = Scratch(
        mosaic.swizzled_smem((rows, query_channels(format)), dtype, format.key_width),
        mosaic.swizzled_smem((TILE, format.key_width), dtype, format.key_shape[1]),
        mosaic.swizzled_smem((TILE, value_channels(format)), dtype, format.value_shape[1]),
        plgpu.SMEM((2, 2 * TILE), jnp.float32),
    )

    def prefill_mma(gmem: Operands, kv_gmem: list[Ref], smem: Scratch) -> None:
        nth, part, head = mosaic.block_indices(WIDTH // rows, q_heads)
        block = blocks - 1 - nth  # The last blocks see the most keys, so they start first.
        tiles = gmem.tile_map(cache, scoring, kv_gmem, head)
        plan = tiles.read_plan(block)
        pl.when(plan.tiles > 0)(lambda: MmaCTA(gmem, tiles, block, plan, part * rows, rows, 1).run(head, results, smem))

    ctas = blocks * WIDTH // rows * q_heads
    mosaic.launch(prefill_mma, blocks=ctas, barriers=False, scratch_types=[scratch])(operands, cache.strips())


def _rows(format: CacheFormat, has_score_modifier: bool) -> int:
    """Of a CTA. Each warp reads the whole tile from shared memory, so it takes as many as its registers hold."""
    is_b200 = (card.capability() or (0,))[0] == 10  # whose code takes more of them
    return WIDTH // 2 if has_score_modifier or format.head_dim > (64 if is_b200 else 128) else WIDTH


class Progress(NamedTuple):
    """A CTA's state before a tile, whose keys are in shared memory."""

    softmax: Softmax
    info: StepInfo
    v: Stored
    pages: list[jax.Array]
    next_pages: list[jax.Array]  # They are looked up a step early, so that the loads need not wait.


class MmaCTA(Queries):
    def run(self, head: jax.Array, results: Results, smem: Scratch) -> None:
        zero, q_smem = jnp.int32(0), smem.q_smem.at[:, pl.ds(0, self.format.key_width)]
        first = self.tile(zero, self.pages(zero))
        k, scales = self.fetch(first, KEYS), self.fetch(first, SCALES)
        (q_scale,), (empty,) = self.start(head, [smem.q_smem])
        self.store_scales(scales, smem.scales_smem.at[0])
        inline.barrier()
        v = self.fetch(first, VALUES)
        info = self.store_k(first, k, smem.scales_smem.at[0], smem.k_smem)
        inline.barrier()

        def add_tile(nth: jax.Array, progress: Progress) -> Progress:
            softmax, info, v, pages, next_pages = progress
            scales_smem, next_scales_smem = (smem.scales_smem.at[x & 1] for x in (nth, nth + 1))
            # The last step loads a tile for nothing, which saves a branch.
            tile, following = self.tile(nth, pages), self.tile(nth + 1, next_pages)
            scales = self.fetch(following, SCALES)
            q = plgpu.load(q_smem, layout=plgpu.Layout.MMA_LHS(q_smem.dtype))
            dots = plgpu.mma(mosaic.full(self.scores_shape, 0), q, _transposed(smem.k_smem))
            scores, factor = self.scores(nth, head, dots, q_scale * info.k_scale, info.missing)
            self.store_v(tile, v, info, scales_smem, smem.v_smem)
            self.store_scales(scales, next_scales_smem)
            k, later_pages = self.fetch(following, KEYS), self.pages(nth + 2)
            weights, softmax = self.update_softmax(scores, factor, info.v_scale, softmax)
            inline.barrier()

            v, out = self.fetch(following, VALUES), _add_product(softmax.out, weights, smem.v_smem)
            info = self.store_k(following, k, next_scales_smem, smem.k_smem)
            inline.barrier()
            return Progress(softmax._replace(out=out), info, v, next_pages, later_pages)

        start = Progress(empty, info, v, first.pages, self.pages(zero + 1))
        self.write(results, head, 0, lax.fori_loop(0, self.plan.tiles, add_tile, start).softmax, smem.q_smem)

    def pages(self, nth: jax.Array) -> list[jax.Array]:
        return self.tiles.look_up(Cursor(self.block, nth), self.plan).pages

    def tile(self, nth: jax.Array, pages: list[jax.Array]) -> Tile:
        return Tile(self.plan, self.tiles.first_slot(nth, self.plan), pages)

    def fetch(self, tile: Tile, part: int) -> Stored:
        if part == SCALES and not self.format.is_quantized:
            return []
        layout = (*self.layouts(), mosaic.vector_layout(2 * self.format.strip))[part]
        return [mosaic.load(self.tiles.kv_gmem[part].at[i], layout) for i in self.tiles.strips(tile)]

    def store_scales(self, scales: Stored, scales_smem: Ref) -> None:
        if scales:
            mosaic.store(scales_smem, jnp.concatenate(scales))

    def store_k(self, tile: Tile, k: Stored, scales_smem: Ref, k_smem: Ref) -> StepInfo:
        info = StepInfo.of(self.tiles, [tile], [scales_smem])
        mosaic.store(k_smem, self.operand(k, KEYS, scales_smem, info.k_factors))
        return info

    def store_v(self, tile: Tile, v: Stored, info: StepInfo, scales_smem: Ref, v_smem: Ref) -> None:
        x = self.operand(v, VALUES, scales_smem, info.v_factors)
        if not self.format.is_quantized:  # An unused slot may hold NaN, which a weight of 0 would not remove.
            x = jnp.where(self.tiles.positions(tile, x.shape, 0, self.layouts()[VALUES]) != NOWHERE, x, 0)
        mosaic.store(v_smem.at[:, pl.ds(0, self.format.value_width)], x)

    def operand(
        self, strips: Stored, part: int, scales_smem: Ref, factors: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        """A tile's keys or values in 16 bits."""
        format, size, layout = self.format, self.format.strip, self.layouts()[part]

        def dequantized(i: int, strip: jax.Array) -> jax.Array:
            scales = mosaic.load(scales_smem.at[pl.ds((2 * i + part) * size, size)], layout.reduce(1))
            return dequantize(strip, (format.key_packing, format.value_packing)[part], factors(scales), layout)

        return jnp.concatenate([dequantized(*x) for x in enumerate(strips)] if format.is_quantized else strips)

    def layouts(self) -> tuple[Any, Any]:
        """Of a strip's keys and values. Eight channels to a thread become one 16-byte store."""
        format = self.format
        shapes = format.key_shape, format.value_shape
        k, v = (mosaic.coalesced_layout(shape, format.bits, format.bits) for shape in shapes)
        return k, v

    def hadamard(self, xs: Sequence[jax.Array], size: int, q_smem: Ref) -> list[jax.Array]:
        scratch_smem = q_smem.at[pl.ds(0, PIECE), pl.ds(0, PIECE)]
        mosaic.store(scratch_smem, piece_signs(size).astype(q_smem.dtype))
        inline.barrier()
        signs = _transposed(scratch_smem)  # They are symmetric.
        inline.barrier()

        def transform(piece: jax.Array) -> jax.Array:
            terms = map(inline.as_mma_lhs, in_two_terms(piece, q_smem.dtype))
            return functools.reduce(lambda acc, term: plgpu.mma(acc, term, signs), terms, mosaic.full(piece.shape, 0))

        pieces = (signs_across(mosaic.split(x, x.shape[1] // PIECE, axis=1), size) for x in xs)
        return [jnp.concatenate(list(map(transform, x)), axis=1) for x in pieces]


def _add_product(out: jax.Array, weights: jax.Array, v_smem: Ref) -> jax.Array:
    """In two halves, for which ptxas spills less."""
    for i, half in enumerate(mosaic.split(weights, 2, axis=1)):
        v = plgpu.load(v_smem.at[pl.ds(i * TILE // 2, TILE // 2)], layout=plgpu.Layout.MMA_RHS(v_smem.dtype))
        out = plgpu.mma(out, inline.as_mma_lhs(half.astype(v.dtype)), v)
    return out


def _transposed(smem: Ref) -> jax.Array:
    return plgpu.load(smem.transpose((1, 0)), layout=plgpu.Layout.MMA_RHS(smem.dtype))
