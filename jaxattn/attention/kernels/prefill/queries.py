"""What the prefill kernels share: the attention of some of a query block's tokens, all but its products.

Queries lie on the tensor cores' rows, and each step of keys takes two 16-bit products:

    dots = Q · Kᵀ   [rows, keys]          out += weights · V   [rows, channels]
"""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxattn.attention.kernels.padding import value_channels
from jaxattn.attention.kernels.softmax import LOG2_E, LOWEST, reciprocal_or_zero
from jaxattn.attention.kernels.tiles import BlockPlan, Cursor, TileMap
from jaxattn.attention.scoring import NOWHERE
from jaxattn.cache.format import TILE
from jaxattn.cache.quantize import MIN_SCALE
from jaxattn.device import mosaic, rows
from jaxattn.device.mosaic import PER_COLUMN, PER_ROW, WGMMA, Ref, load, scale_rows, spread
from jaxattn.device.rows import COLUMNS

WIDTH = 128  # query tokens of a block
LOG2_MAX_WEIGHT = 8  # Weights go up to 256 rather than 1, so that float16 keeps more of the small ones.


class Operands(NamedTuple):
    """A kernel's inputs. Any axis of `bias` but the last may have size 1."""

    q: Ref  # [tokens, q_heads, channels]
    key_scale: Ref | None  # [kv_heads, channels], of a conditioned cache
    tokens: Ref  # [blocks, WIDTH]: the index of each query in `q` and in the output, or -1 for none
    page_table: Ref  # [blocks, max_pages]
    block_plan: Ref
    unmasked_slots: Ref  # [blocks, 2]: the start and end of the slots that all of a block's queries see
    positions: Ref  # [blocks, WIDTH]
    slopes: Ref | None  # [q_heads]
    dot_offset: Ref | None  # [blocks, q_heads, WIDTH]
    bias: Ref | None  # [blocks, q_heads, WIDTH, keys]


class Results(NamedTuple):
    out: Ref  # [tokens, q_heads, channels]
    lse: Ref  # [blocks, q_heads, WIDTH], in base 2


class Softmax(NamedTuple):
    """A head's online softmax, in base 2."""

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
        self.unmasked_start, self.unmasked_end = (self.gmem.unmasked_slots[self.block, i] for i in range(2))
        self.is_real = load(self.gmem.positions.at[self.block, self.own], PER_ROW) != NOWHERE
        self.has_score_modifier = self.scoring.has_score_modifier(self.gmem.slopes, self.gmem.bias)

    @abc.abstractmethod
    def hadamard(self, x: jax.Array, size: int, q_smem: Ref) -> jax.Array:
        """The Hadamard transform of each row's `size` channels, on the tensor cores. It may overwrite `q_smem`."""

    def tokens(self, layout: Any) -> jax.Array:
        return load(self.gmem.tokens.at[self.block, self.own], layout.reduce(1))

    def gather(self, first_head: jax.Array, heads: int) -> list[jax.Array]:
        """The queries of each head, as the caller gave them."""
        return self.gather_in(WGMMA, first_head, heads)

    def gather_in(self, layout: Any, first_head: jax.Array, heads: int) -> list[jax.Array]:
        tokens = jnp.maximum(self.tokens(layout), 0)
        return [rows.gather(self.gmem.q, (tokens, first_head + i, COLUMNS), layout) for i in range(heads)]

    def scatter(self, out_gmem: Ref, head: jax.Array, out: jax.Array, q_smem: Ref) -> None:
        """Stores a head's output. It may overwrite `q_smem`."""
        rows.scatter(out_gmem, (self.tokens(WGMMA), head, COLUMNS), out, WGMMA)

    def load_q(self, first_head: jax.Array, heads: int) -> list[jax.Array]:
        """The queries of each head in float32, times the key scale of a conditioned cache."""
        scale_gmem = self.gmem.key_scale
        key_scale = None if scale_gmem is None else load(scale_gmem.at[self.tiles.kv_head], PER_COLUMN)
        qs = [q.astype(jnp.float32) for q in self.gather(first_head, heads)]
        return qs if key_scale is None else [q * spread(key_scale, q.shape, 1) for q in qs]

    def store_q(self, q: jax.Array, q_smem: Ref) -> jax.Array:
        """Leaves a head's queries in `q_smem`, in the basis of the stored keys, and returns each one's scale."""
        q, scale = _normalize_rows(q, q_smem.dtype)
        if self.format.is_conditioned:
            q = self.hadamard(q, self.format.head_dim, q_smem)
        # The maximum is taken before the dots are scaled, so a negative scale's sign goes into the queries.
        q_smem[...] = (-q if self.scoring.scale < 0 and not self.has_score_modifier else q).astype(q_smem.dtype)
        return scale

    def start(self, q_scales: list[jax.Array]) -> tuple[list[jax.Array], list[Softmax]]:
        """For each head, the scales with 1 for padding, which may hold NaN, and the softmax before any key."""
        q_scales = [jnp.where(self.is_real, scale, 1.0) for scale in q_scales]
        zeros = mosaic.full((self.rows, value_channels(self.format)), 0)
        # The sums start at 0, or at NaN for a query of NaN, so that it gives NaN even if it sees no key.
        return q_scales, [Softmax(zeros, mosaic.full((self.rows,), LOWEST, PER_ROW), scale * 0) for scale in q_scales]

    def write(self, results: Results, head: jax.Array, softmax: Softmax, q_smem: Ref) -> None:
        """A head's results. It overwrites the head's queries."""
        total = rows.complete_sums(softmax.running_sum)
        out, factor = softmax.out, reciprocal_or_zero(total)
        if self.format.has_hadamard_values:
            out, scale = _normalize_rows(out, q_smem.dtype)
            out, factor = self.hadamard(out, self.format.value_dim, q_smem), factor * scale
        self.scatter(results.out, head, scale_rows(out, factor).astype(results.out.dtype), q_smem)
        mosaic.store(results.lse.at[self.block, head, self.own], softmax.running_max + jnp.log2(total))

    def scores(
        self, step: jax.Array, head: jax.Array, dots: jax.Array, dot_scale: jax.Array, has_pages: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Masked scores, and the positive factor for each row that turns them into base-2 logits.

        The factor is left to the softmax, where it joins the subtraction of the maximum in one fused multiply-add.
        """
        gmem, tiles, count = self.gmem, self.tiles, self.step_tiles
        nths = [step * count + i for i in range(count)]
        slots = [tiles.first_slot(nth, self.plan) for nth in nths]

        def positions() -> tuple[jax.Array, jax.Array]:
            iota = _iota_within(step, self.rows)
            keys = [tiles.positions_at(tiles.look_up(Cursor(self.block, nth), self.plan), iota, 1) for nth in nths]
            return self.per_query(gmem.positions.at[self.block]), jnp.concatenate(keys, axis=1)

        if self.has_score_modifier:
            dot_offset = None if gmem.dot_offset is None else self.per_query(gmem.dot_offset.at[self.block, head])
            slope = None if gmem.slopes is None else gmem.slopes[head]
            bias = None if gmem.bias is None else jnp.concatenate([self.bias(head, slot) for slot in slots], axis=1)
            logits = self.scoring.logits(scale_rows(dots, dot_scale), *positions(), dot_offset, slope, bias)
            return logits, mosaic.full((self.rows,), LOG2_E, PER_ROW)

        def mask_each() -> jax.Array:
            return jnp.where(self.scoring.visible(*positions()), dots, -jnp.inf)

        def mask() -> jax.Array:
            if self.scoring.sliding_window is not None:
                return mask_each()
            return lax.cond(has_pages > 0, lambda: self.mask_tails(dots, slots[0]), mask_each)

        # Nearly every step of a long prompt needs no mask.
        is_unmasked = (self.unmasked_start <= slots[0]) & (slots[-1] + TILE <= self.unmasked_end) & (has_pages > 0)
        scores = lax.cond(is_unmasked, lambda: dots, mask)
        return scores, jnp.maximum(dot_scale * (abs(float(self.scoring.scale)) * LOG2_E), MIN_SCALE)

    def mask_tails(self, dots: jax.Array, first_slot: jax.Array) -> jax.Array:
        """Without a window or a missing page, a query sees all keys up to some slot, so one comparison masks a dot."""
        query, shape = load(self.gmem.positions.at[self.block, self.own], PER_ROW), (self.rows, 8)
        _, seen = self.scoring.keys_seen(query, self.plan.end)
        end = jnp.minimum(seen.end, mosaic.signed(jnp.where(query != NOWHERE, self.plan.end, 0)))
        room = spread(end - first_slot, shape, 0) - mosaic.iota(shape, 1)
        pieces = mosaic.split(dots, dots.shape[1] // 8, axis=1)
        return jnp.concatenate([jnp.where(room > 8 * i, x, -jnp.inf) for i, x in enumerate(pieces)], axis=1)

    def update_softmax(
        self, scores: jax.Array, factor: jax.Array, v_scale: jax.Array, softmax: Softmax
    ) -> tuple[jax.Array, Softmax]:
        """A step's weights, which are probabilities times the values' common scale, and the state rescaled to them."""
        log_v_scale = jnp.log2(v_scale)
        new_max = jnp.maximum(softmax.running_max, scores.max(axis=1) * factor + (log_v_scale - LOG2_MAX_WEIGHT))
        exponents = scale_rows(scores, factor) + spread(log_v_scale - new_max, scores.shape, 0)
        if self.has_score_modifier:  # Under a bias such as -1e9, the rounding of the maximum could overflow float16.
            exponents = jnp.minimum(exponents, 15.0)
        weights, rescale = jnp.exp2(exponents), jnp.exp2(softmax.running_max - new_max)
        out, step_sum = scale_rows(softmax.out, rescale), rows.partial_sums(weights) * jnp.exp2(-log_v_scale)
        return weights, Softmax(out, new_max, softmax.running_sum * rescale + step_sum)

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
