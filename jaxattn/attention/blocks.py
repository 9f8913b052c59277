"""Query blocks: the one form in which every backend gets its work, whether the tokens came padded or packed.

A key has a slot, its place among the pages of its row's table, and a position. They differ once pages are dropped, and
among the tokens of a tree.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxattn.attention.options import Options
from jaxattn.attention.scoring import NOWHERE, Scoring
from jaxattn.batch import NewTokens, dropped_tokens
from jaxattn.packing import row_starts, token_layout

ANY_SIZE = range(1, 2**31)


class Span(NamedTuple):
    """The slots that some query of a block may see: those of the sink tokens, then `start` up to `end`."""

    start: Int[Array, "*blocks"]
    end: Int[Array, "*blocks"]
    dropped: Int[Array, "*blocks"]  # tokens cut out after the sink pages

    def positions(self, slot: jax.Array, scoring: Scoring, page_size: int) -> jax.Array:
        """The positions of the keys in these slots; NOWHERE for those to keep out of the sums, as they may be NaN."""
        is_read = slot < self.end
        if scoring.sliding_window is None:
            return jnp.where(is_read, slot, NOWHERE)
        is_read &= (slot >= self.start) | (slot < scoring.num_sink_tokens)
        sink_slots = scoring.sink_chunks(page_size) * page_size
        return jnp.where(is_read, jnp.where(slot < sink_slots, slot, slot + self.dropped), NOWHERE)

    def chunks(self, size: int, scoring: Scoring) -> "Chunks":
        """The chunks of `size` slots that overlap the span."""
        sinks = scoring.sink_chunks(size)
        skipped = jnp.maximum(self.start // size - sinks, 0)
        return Chunks((self.end + (size - 1)) // size - skipped, skipped, sinks)


class Chunks(NamedTuple):
    """`total` chunks of a row: the first `sinks`, then the rest after a gap of `skipped`."""

    total: Int[Array, "*blocks"]
    skipped: Int[Array, "*blocks"]
    sinks: int

    def nth(self, n: jax.Array) -> jax.Array:
        return jnp.where(n < self.sinks, n, n + self.skipped) if self.sinks else n + self.skipped


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QueryBlocks:
    """Blocks of up to `width` consecutive new tokens of one row; or one such block, with no `blocks` axis."""

    q: Float[Array, "*blocks width q_heads head_dim"]
    first_token: Int[Array, "*blocks"]  # its index in the caller's tokens, flattened
    size: Int[Array, "*blocks"]  # how many of the caller's tokens it holds
    is_used: Bool[Array, "*blocks"] | None  # spare blocks need no result; None if there are none
    positions: Int[Array, "*blocks width"]
    page_table: Int[Array, "*blocks max_pages"]
    span: Span
    dot_offset: Float[Array, "*blocks width q_heads"] | None
    bias: Float[Array, "... _width _q_heads _keys"] | None  # as `q`, but with keys, and any axis may have size 1
    # Under a tree: the slot of the row's first new token, and where each query finds each new token.
    tree_start: Int[Array, "*blocks"] | None
    tree_positions: Int[Array, "*blocks width q_len"] | None
    tile_masks: Int[Array, "*blocks tiles"] | None = None  # if a decode kernel has joined several rows in each block


type Unblock = Callable[[jax.Array, float], jax.Array]
"""Takes `[blocks, width, ...]` back to the caller's token axes, with the given value for padding."""


def into_blocks(
    q: jax.Array,
    dot_offset: jax.Array | None,
    new: NewTokens,
    options: Options,
    page_size: int,
    width: int,
    sizes: range = ANY_SIZE,
) -> tuple[QueryBlocks, Unblock]:
    """Cuts the rows whose count of new tokens is in `sizes`. The tokens of other rows count as padding."""
    batch, shape, counts, scoring, bias = new.batch, new.shape, new.counts, options.scoring, options.bias
    # Padded rows can be cut by a reshape, which is free. A gather is better if it would skip blocks of padding.
    is_regular = len(shape) == 2 and shape[1] % width == 0 and shape[1] in sizes
    is_regular &= batch.q_lengths is None or (shape[-1] == width and 1 in sizes)
    row, column, first_token, is_used, block, unblock = (
        _reshape(shape, width) if is_regular else _gather(counts, shape, width, sizes)
    )
    is_real = (column < counts[row, None]) & (batch.lengths[row, None] > 0)
    past = jnp.minimum(new.past, -NOWHERE - counts)[row]
    dropped = dropped_tokens(batch, page_size)[row]

    q, depth, tree_positions, seen = block(q), column, None, counts[row]
    if new.tree_mask is not None and new.depths is not None:
        if len(shape) == 1:  # Jitted code cannot raise, so NaN marks a packed row that outgrows the mask.
            q = jnp.where((seen > new.tree_mask.shape[-1])[:, None, None, None], jnp.nan, q)
        depth = new.depths.at[row[:, None], column].get(mode="clip")
        sees = new.tree_mask.at[row[:, None], column].get(mode="clip")
        tree_positions = jnp.where(sees, (past[:, None] + new.depths[row])[:, None], NOWHERE)
    elif scoring.is_causal:
        seen = jnp.minimum(seen, column[:, -1] + 1)
    positions = jnp.where(is_real, past[:, None] + depth, NOWHERE)

    capacity = batch.page_table.shape[1] * page_size
    end = jnp.where(is_real[:, 0], jnp.clip(past + seen - dropped, 0, capacity), 0)
    start = jnp.zeros_like(end)
    if scoring.sliding_window is not None:
        first = jnp.where(is_real, positions, -NOWHERE).min(axis=1)
        start = jnp.clip(jnp.maximum(scoring.window_start(first), dropped) - dropped, 0, end)

    if bias is not None:
        # NaN marks the packed tokens that the bias has no row for.
        bias = bias.swapaxes(1, 2)
        rows = row[:, None] if bias.shape[0] > 1 else jnp.zeros((1, 1), jnp.int32)
        bias = bias.at[rows, column if bias.shape[1] > 1 else 0].get(mode="fill", fill_value=jnp.nan)
    blocks = QueryBlocks(
        q=q,
        first_token=first_token,
        size=jnp.minimum(jnp.clip(counts[row] - column[:, 0], 0, width), math.prod(shape) - first_token),
        is_used=is_used,
        positions=positions,
        page_table=batch.page_table if is_regular and shape == column.shape else batch.page_table[row],
        span=Span(start, end, dropped),
        dot_offset=None if dot_offset is None else block(dot_offset),
        bias=bias,
        tree_start=None if tree_positions is None else past - dropped,
        tree_positions=tree_positions,
    )
    return blocks, unblock


class _Cut(NamedTuple):
    """Which tokens each block holds, with the functions that take arrays into blocks and back."""

    row: Int[Array, " blocks"]
    column: Int[Array, "blocks width"]  # of each token in its row
    first_token: Int[Array, " blocks"]
    is_used: Bool[Array, " blocks"] | None
    block: Callable[[jax.Array], jax.Array]
    unblock: Unblock


def _reshape(shape: tuple[int, ...], width: int) -> _Cut:
    row, column = (x.reshape(-1, width) for x in jnp.indices(shape, jnp.int32))
    return _Cut(
        row[:, 0],
        column,
        jnp.arange(len(row)) * width,
        None,
        lambda x: x.reshape(*row.shape, *x.shape[2:]),
        lambda x, fill: x.reshape(*shape, *x.shape[2:]),
    )


def _gather(counts: jax.Array, shape: tuple[int, ...], width: int, sizes: range) -> _Cut:
    is_padded, tokens = len(shape) == 2, math.prod(shape)
    rows = min(len(counts), tokens // sizes[0])
    blocks = min(rows * math.ceil(min(shape[-1], sizes[-1]) / width), (tokens + rows * (width - 1)) // width)
    per_row = jnp.where((counts >= sizes[0]) & (counts <= sizes[-1]), (counts + (width - 1)) // width, 0)
    row, nth, is_used = token_layout(per_row, (blocks,))
    column = jnp.where(is_used, nth * width, -NOWHERE)[:, None] + jnp.arange(width)[None]
    first_token = jnp.minimum((row * shape[1] if is_padded else row_starts(counts)[row]) + nth * width, tokens)

    def block(x: jax.Array) -> jax.Array:
        return lax.collapse(x, 0, len(shape)).at[first_token[:, None] + jnp.arange(width)[None]].get(mode="clip")

    def unblock(x: jax.Array, fill: float) -> jax.Array:
        token = token_layout(counts, shape)
        is_cut = token.is_real & (per_row[token.row] > 0)
        index = jnp.where(is_cut, row_starts(per_row)[token.row] * width + token.column, -1)
        return lax.collapse(x, 0, 2).at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False)

    return _Cut(row, column, first_token, is_used, block, unblock)
