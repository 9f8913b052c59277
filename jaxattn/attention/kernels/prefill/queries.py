"""What the prefill kernels share: the attention of some of a query block's tokens, all but its products.

Queries lie on the tensor cores' rows, and each step of keys takes two 16-bit products:

    dots = Q · Kᵀ   [rows, keys]          out += weights · V   [rows, channels]
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxattn.attention.kernels.padding import value_channels
from jaxattn.attention.kernels.softmax import LOG2_E, LOWEST, reciprocal_or_zero
from jaxattn.attention.kernels.tiles import BlockPlan, Cursor, TileMap
from jaxattn.attention.scoring import NOWHERE, Scoring
from jaxattn.cache.format import TILE
from jaxattn.cache.hadamard import norm
from jaxattn.cache.kv_cache import KVCache
from jaxattn.cache.quantize import MIN_SCALE
from jaxattn.device import mosaic, rows
from jaxattn.device.mosaic import PER_COLUMN, PER_ROW, WGMMA, Ref, load, scale_rows, spread
from jaxattn.device.rows import COLUMNS

WIDTH = 128  # query tokens of a block
LOG2_MAX_WEIGHT = 8  # Weights go up to 256 rather than 1, so that float16 keeps more of the small ones.
HEADROOM = 6  # They may grow by this many more powers of two before a row is rescaled.


class Operands(NamedTuple):
    """A kernel's inputs. Any axis of `bias` but the last may have size 1."""

    q: Ref  # [tokens, q_heads, channels]
    key_scale: Ref | None  # [kv_heads, channels], of a conditioned cache
    blocks: Ref  # for each, a `BlockPlan`, a `QueryPlan` and its pages; XLA makes one table in one launch
    slopes: Ref | None  # [q_heads]
    dot_offset: Ref | None  # [blocks, q_heads, WIDTH]
    bias: Ref | None  # [blocks, q_heads, WIDTH, keys]

    @property
    def max_pages(self) -> int:
        return self.blocks.shape[1] - len(BlockPlan._fields) - len(QueryPlan._fields)

    def tile_map(self, cache: KVCache, scoring: Scoring, kv_gmem: list[Ref], head: jax.Array) -> TileMap:
        """Of this query head."""
        kv_head = lax.div(head, self.q.shape[1] // cache.kv_heads)
        return TileMap(cache, scoring, kv_head, kv_gmem, self.blocks.at[:, -self.max_pages :], self.blocks)


class QueryPlan(NamedTuple):
    """A block's tokens, which are consecutive."""

    first_token: jax.Array  # its index in `q` and in the output
    size: jax.Array
    position: jax.Array  # of the first; NOWHERE if they are padding
    unmasked_start: jax.Array  # of the slots that all of them see
    unmasked_end: jax.Array

    @classmethod
    def read(cls, gmem: Operands, block: jax.Array) -> Self:
        return mosaic.load_record(cls, gmem.blocks.at[:, len(BlockPlan._fields) :], block)


class Results(NamedTuple):
    out: Ref  # [tokens, q_heads, channels]
    lse: Ref  # [blocks, q_heads, WIDTH], in base 2


class Softmax(NamedTuple):
    """A head's online softmax, in base 2. Its running maximum may lag behind the true one by `HEADROOM`."""

    out: jax.Array
    running_max: jax.Array
    running_sum: jax.Array  # in `rows.partial_sums`


@dataclasses.dataclass
class Queries(abc.ABC):
    """A warpgroup's share of a query block: `rows` tokens from `first_row` on, which read `step_tiles` at a time."""

    gmem: Operands
    tiles: TileMap
    block: jax.Array
    plan: BlockPlan
    first_row: jax.Array
    rows: int
    step_tiles: int

    def __post_init__(self) -> None:
        self.format, self.scoring = self.tiles.cache.format, self.tiles.scoring
        self.own, self.scores_shape = pl.ds(self.first_row, self.rows), (self.rows, self.step_tiles * TILE)
        *_, self.unmasked_start, self.unmasked_end = self.queries
        self.has_score_modifier = self.scoring.has_score_modifier(self.gmem.slopes, self.gmem.bias)

    @property
    def queries(self) -> QueryPlan:
        """Read again for each use, since the loop over steps has no registers to keep it in."""
        return QueryPlan.read(self.gmem, self.block)

    @abc.abstractmethod
    def hadamard(self, xs: Sequence[jax.Array], size: int, q_smem: Ref) -> list[jax.Array]:
        """The Hadamard transform of each row's `size` channels, but for its `norm`. It may overwrite `q_smem`."""

    def tokens(self, layout: Any) -> jax.Array:
        """The index of each row in `q` and in the output, or -1 for none."""
        first, size, *_ = self.queries
        return self._count_from(first, size, -1, layout)

    def positions(self) -> jax.Array:
        _, size, first, *_ = self.queries
        return self._count_from(first, jnp.where(first == NOWHERE, 0, size), NOWHERE, WGMMA)

    def _count_from(self, first: jax.Array, size: jax.Array, fill: int, layout: Any) -> jax.Array:
        """Our rows' part of `size` numbers from `first` on. The barriers keep them from being hoisted out of a loop."""
        row = mosaic.iota((self.rows,), 0, layout.reduce(1)) + lax.optimization_barrier(self.first_row)
        return lax.optimization_barrier(mosaic.signed(jnp.where(row < size, first + row, fill)))

    def gather(self, first_head: jax.Array, heads: int) -> list[jax.Array]:
        """The queries of each head, as the caller gave them."""
        tokens = jnp.maximum(self.tokens(WGMMA), 0)
        return [rows.gather(self.gmem.q, (tokens, first_head + i, COLUMNS), WGMMA) for i in range(heads)]

    def scatter(self, out_gmem: Ref, first_head: jax.Array, i: int, out: jax.Array) -> None:
        """Stores the output of the CTA's head `i`. It may overwrite that head's queries."""
        rows.scatter(out_gmem, (self.tokens(WGMMA), first_head + i, COLUMNS), out, WGMMA)

    def in_range(
        self, xs: list[jax.Array], hadamard_size: int | None, q_smem: Ref
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Each array scaled to fit 16 bits, and transformed if there is a size; and the scales of its rows."""
        xs, scales = map(list, zip(*(_normalize_rows(x, q_smem.dtype) for x in xs), strict=True))
        if hadamard_size is None:
            return xs, scales
        return self.hadamard(xs, hadamard_size, q_smem), [scale * norm(hadamard_size) for scale in scales]

    def start(self, first_head: jax.Array, q_smems: Sequence[Ref]) -> tuple[list[jax.Array], list[Softmax]]:
        """Leaves each head's queries in shared memory, in the basis of the stored keys.

        Returns their scales, and their softmax before any key.
        """
        scale_gmem = self.gmem.key_scale
        key_scale = None if scale_gmem is None else load(scale_gmem.at[self.tiles.kv_head], PER_COLUMN)
        qs = [q.astype(jnp.float32) for q in self.gather(first_head, len(q_smems))]
        qs = qs if key_scale is None else [q * spread(key_scale, q.shape, 1) for q in qs]
        size = self.format.head_dim if self.format.is_conditioned else None
        qs, scales = self.in_range(qs, size, q_smems[0])
        for q, q_smem in zip(qs, q_smems, strict=True):
            # The maximum is taken before the dots are scaled, so a negative scale's sign goes into the queries.
            q_smem[...] = (-q if self.scoring.scale < 0 and not self.has_score_modifier else q).astype(q_smem.dtype)

        scales = [jnp.where(self.positions() == NOWHERE, 1.0, scale) for scale in scales]  # Padding may hold NaN.
        zeros = mosaic.full((self.rows, value_channels(self.format)), 0)
        # The sums start at 0, or at NaN for a query of NaN, so that it gives NaN even if it sees no key.
        return scales, [Softmax(zeros, mosaic.full((self.rows,), LOWEST, PER_ROW), scale * 0) for scale in scales]

    def write(self, results: Results, first_head: jax.Array, i: int, softmax: Softmax, q_smem: Ref) -> None:
        """The results of the CTA's head `i`. It overwrites that head's queries."""
        total = rows.complete_sums(softmax.running_sum)
        out, factor = softmax.out, reciprocal_or_zero(total)
        if self.format.has_hadamard_values:
            (out,), (scale,) = self.in_range([out], self.format.value_dim, q_smem)
            factor *= scale
        self.scatter(results.out, first_head, i, scale_rows(out, factor).astype(results.out.dtype))
        mosaic.store(results.lse.at[self.block, first_head + i, self.own], softmax.running_max + jnp.log2(total))

    def scores(
        self, step: jax.Array, head: jax.Array, dots: jax.Array, dot_scale: jax.Array, missing: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Masked scores, and the positive factor for each row that turns them into base-2 logits.

        The factor is left to the softmax, where it joins the subtraction of the maximum in one fused multiply-add.
        """
        nths = [step * self.step_tiles + i for i in range(self.step_tiles)]
        slots = [self.tiles.first_slot(nth, self.plan) for nth in nths]
        if self.has_score_modifier:
            logits = self.logits(nths, slots, head, scale_rows(dots, dot_scale))
            return logits, mosaic.full((self.rows,), LOG2_E, PER_ROW)

        # Nearly every step of a long prompt needs no mask.
        is_unmasked = (self.unmasked_start <= slots[0]) & (slots[-1] + TILE <= self.unmasked_end) & (missing == 0)
        scores = lax.cond(is_unmasked, lambda: dots, lambda: self.mask(dots, slots, missing.astype(jnp.int32)))
        return scores, jnp.maximum(dot_scale * (abs(float(self.scoring.scale)) * LOG2_E), MIN_SCALE)

    def logits(self, nths: list[jax.Array], slots: list[jax.Array], head: jax.Array, dots: jax.Array) -> jax.Array:
        gmem, tiles, iota = self.gmem, self.tiles, _iota_within(nths[0], self.rows)
        keys = [tiles.positions_at(tiles.look_up(Cursor(self.block, nth), self.plan), iota, 1) for nth in nths]
        positions = spread(self.positions(), self.scores_shape, 0), jnp.concatenate(keys, axis=1)
        dot_offset = None if gmem.dot_offset is None else self.per_query(gmem.dot_offset.at[self.block, head])
        slope = None if gmem.slopes is None else gmem.slopes[head]
        bias = None if gmem.bias is None else jnp.concatenate([self.bias(head, slot) for slot in slots], axis=1)
        return self.scoring.logits(dots, *positions, dot_offset, slope, bias)

    def mask(self, dots: jax.Array, slots: list[jax.Array], missing: jax.Array) -> jax.Array:
        """A query sees one range of a strip's slots, and any sink tokens. Each end takes one comparison for a dot."""
        plan, query, strip = self.tiles.read_plan(self.block), self.positions(), self.format.strip
        scoring, page_size, shape = self.scoring, self.tiles.cache.page_size, (self.rows, 8)
        sinks, seen = scoring.keys_seen(query, plan.end)
        seen_end = mosaic.signed(jnp.where(query == NOWHERE, 0, seen.end))

        def mask_strip(dots: jax.Array, first_slot: jax.Array, is_missing: jax.Array) -> list[jax.Array]:
            def distance_to(slot: jax.Array) -> jax.Array:
                """From each of the strip's first eight keys."""
                return spread(jnp.maximum(slot, 0) - first_slot, shape, 0) - mosaic.iota(shape, 1)

            is_moved = first_slot >= scoring.sink_chunks(page_size) * page_size
            dropped = jnp.where(is_moved, plan.dropped, 0) if scoring.sliding_window else 0
            to_end = distance_to(jnp.minimum(seen_end - dropped, jnp.where(is_missing, 0, plan.end)))
            to_start = distance_to(seen.start - dropped) if scoring.sliding_window else None
            to_sinks_end = distance_to(sinks.end) if scoring.sink_chunks(1) else None

            def mask_eight(x: jax.Array, offset: int) -> jax.Array:
                if to_start is not None:
                    before = -jnp.inf if to_sinks_end is None else jnp.where(offset < to_sinks_end, x, -jnp.inf)
                    x = jnp.where(offset < to_start, before, x)
                return jnp.where(offset < to_end, x, -jnp.inf)

            return list(map(mask_eight, mosaic.split(dots, strip // 8, axis=1), range(0, strip, 8)))

        starts = [slot + offset for slot in slots for offset in range(0, TILE, strip)]
        strips = enumerate(zip(mosaic.split(dots, len(starts), axis=1), starts, strict=True))
        pieces = [x for i, (part, start) in strips for x in mask_strip(part, start, missing >> i & 1 != 0)]
        return jnp.concatenate(pieces, axis=1)

    def update_softmax(
        self, scores: jax.Array, factor: jax.Array, v_scale: jax.Array, softmax: Softmax
    ) -> tuple[jax.Array, Softmax]:
        """A step's weights, which are probabilities times the values' common scale, and the state that has their sum.

        As in FlashAttention-4, a row is rescaled only when it outgrows its headroom, which after the first step is
        rare. The other steps need neither the shuffles that complete a maximum, nor a pass over the output.
        """
        log_v_scale = jnp.log2(v_scale)
        own_max = rows.partial_maxima(scores) * factor + (log_v_scale - LOG2_MAX_WEIGHT)

        def outgrows(step_max: jax.Array) -> jax.Array:
            return ~(step_max - softmax.running_max <= HEADROOM)  # also for NaN, or the row's weights would overflow

        def rescaled() -> Softmax:
            step_max = rows.complete_maxima(own_max)
            new_max = jnp.where(outgrows(step_max), step_max, softmax.running_max)  # A row's neighbours move no bit.
            rescale = jnp.exp2(softmax.running_max - new_max)
            return Softmax(scale_rows(softmax.out, rescale), new_max, softmax.running_sum * rescale)

        out, running_max, running_sum = lax.cond(rows.any_in_warp(outgrows(own_max)), rescaled, lambda: softmax)
        exponents = scale_rows(scores, factor) + spread(log_v_scale - running_max, scores.shape, 0)
        if self.has_score_modifier:  # Under a bias such as -1e9, the rounding of the maximum could overflow float16.
            exponents = jnp.minimum(exponents, 15.0)
        weights = jnp.exp2(exponents)
        return weights, Softmax(out, running_max, running_sum + rows.partial_sums(weights) * jnp.exp2(-log_v_scale))

    def per_query(self, ref: Ref) -> jax.Array:
        return spread(load(ref.at[self.own], PER_ROW), self.scores_shape, 0)

    def bias(self, head: jax.Array, first_slot: jax.Array) -> jax.Array:
        assert self.gmem.bias is not None
        blocks, heads, width, keys = self.gmem.bias.shape
        slots = pl.ds(pl.multiple_of(jnp.minimum(first_slot, keys - TILE), TILE), TILE)
        ref = self.gmem.bias.at[self.block if blocks > 1 else 0, head if heads > 1 else 0, :, slots]
        return load(ref.at[self.own], WGMMA) if width > 1 else spread(load(ref.at[0], PER_COLUMN), (self.rows, TILE), 1)


def in_two_terms(x: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """A sum of two 16-bit arrays that is nearly the float32 `x`, so that its transform is rounded only once."""
    high = x.astype(dtype)
    return high, (x - high.astype(jnp.float32)).astype(dtype)


def _iota_within(step: jax.Array, queries: int) -> jax.Array:
    """`iota((queries, TILE), 1)`, made to depend on `step`. Hoisted out of the loop, it would hold 16 registers."""
    first = lax.optimization_barrier(mosaic.iota((queries, 8), 1) + step * 0)
    return jnp.concatenate([first + column for column in range(0, TILE, 8)], axis=1)


def _normalize_rows(x: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """`x` with each row scaled to fit the range of `dtype`, and the scales that restore it: NaN for a row with NaN."""
    scale = jnp.maximum(jnp.abs(x).max(axis=1), MIN_SCALE)
    if dtype == jnp.bfloat16:  # It has float32's range, and scaling would round bfloat16 queries a second time.
        return x, scale * 0 + 1
    return scale_rows(x, 1 / scale), scale
