"""Finds a query block's *tiles* in the paged cache. A tile is the 64 keys that one tensor-core product takes.

The cache stores tokens in contiguous strips (cache/format.py). With pages of 16 or 32, a tile is several strips.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxattn.attention.blocks import Chunks, QueryBlocks, Span
from jaxattn.attention.scoring import Scoring
from jaxattn.cache.format import TILE
from jaxattn.cache.kv_cache import KVCache
from jaxattn.device import mosaic
from jaxattn.device.mosaic import PER_ROW, WGMMA, Ref

COUNT_BITS = 7  # The low bits of a tile's mask count its keys. The others say which rows of a bundle see them.


class BlockPlan(NamedTuple):
    """What a kernel is told about each query block. Only decode splits a block's keys, and only it takes a tree."""

    splits: jax.Array
    following: jax.Array  # the next block that has tiles
    tiles: jax.Array
    skipped: jax.Array  # tiles between the sink tokens and the window
    start: jax.Array  # these three are the block's `Span`
    end: jax.Array
    dropped: jax.Array
    tree_start: jax.Array


def count_tiles(blocks: QueryBlocks, scoring: Scoring) -> tuple[jax.Array, jax.Array]:
    """`BlockPlan.tiles` and `BlockPlan.skipped`."""
    chunks = blocks.span.chunks(TILE, scoring)
    # A block without keys gets one fully masked tile, so that the kernels need no special case for it.
    tiles = jnp.maximum(chunks.total, 1)
    return tiles if blocks.is_used is None else jnp.where(blocks.is_used, tiles, 0), chunks.skipped


class Cursor(NamedTuple):
    """The `nth` tile that a query block reads."""

    block: jax.Array
    nth: jax.Array


class Tile(NamedTuple):
    plan: BlockPlan
    first_slot: jax.Array
    pages: list[jax.Array]  # the page table's entry for each strip, which may be invalid
    readers: jax.Array | None = None  # in a bundle, a bit for each row that sees it


@dataclasses.dataclass(frozen=True)
class TileMap:
    """The tiles of one KV head, inside a kernel. Only the shapes of `cache` are used; its data is in `kv_gmem`.

    Prefetching runs past the last block and past the end of the table, so every look-up is clamped.
    """

    cache: KVCache
    scoring: Scoring
    kv_head: jax.Array
    kv_gmem: list[Ref]  # `cache.strips()`
    table_gmem: Ref
    plan_gmem: Ref
    masks_gmem: Ref | None = None

    def read_plan(self, block: jax.Array) -> BlockPlan:
        return mosaic.load_record(BlockPlan, self.plan_gmem, self._clamp(block))

    def look_up(self, cursor: Cursor, plan: BlockPlan | None = None) -> Tile:
        """Pass the block's `plan` if it has been read already."""
        block, plan = self._clamp(cursor.block), plan or self.read_plan(cursor.block)
        first_slot, last_entry = self.first_slot(cursor.nth, plan), self.table_gmem.shape[1] - 1
        entries = (lax.div(first_slot + x, self.cache.page_size) for x in range(0, TILE, self.cache.format.strip))
        pages = [self.table_gmem[block, jnp.minimum(x, last_entry)] for x in entries]
        if self.masks_gmem is None:
            return Tile(plan, first_slot, pages)
        mask = self.masks_gmem[block, jnp.minimum(cursor.nth, self.masks_gmem.shape[1] - 1)]
        return Tile(plan._replace(end=first_slot + (mask & 2**COUNT_BITS - 1)), first_slot, pages, mask >> COUNT_BITS)

    def first_slot(self, nth: jax.Array, plan: BlockPlan) -> jax.Array:
        if self.scoring.sliding_window:
            nth = Chunks(plan.tiles, plan.skipped, self.scoring.sink_chunks(TILE)).nth(nth)
        return nth * TILE

    def advance(self, cursor: Cursor, plan: BlockPlan | None = None) -> Cursor:
        """The block's next tile, or else the next block's first."""
        plan = plan or self.read_plan(cursor.block)
        is_last = cursor.nth + 1 == plan.tiles
        return Cursor(jnp.where(is_last, plan.following, cursor.block), jnp.where(is_last, 0, cursor.nth + 1))

    def strips(self, tile: Tile) -> Iterator[jax.Array]:
        """The index in `kv_gmem` of each of the tile's strips."""
        cache, strip = self.cache, self.cache.format.strip
        per_page = cache.page_size // strip
        for page in tile.pages:
            # In place of an invalid page we read a valid one, whose keys `positions` then masks.
            first = (jnp.clip(page, 0, cache.pages - 1) * cache.kv_heads + self.kv_head) * per_page
            yield first + lax.rem(lax.div(tile.first_slot, strip), per_page)

    def positions(self, tile: Tile, shape: tuple[int, ...], axis: int, layout: Any = WGMMA) -> jax.Array:
        """The positions of the tile's keys, along `axis`. An absent key is at NOWHERE."""
        return self.positions_at(tile, mosaic.iota(shape, axis, layout), axis, layout)

    def positions_at(self, tile: Tile, iota: jax.Array, axis: int, layout: Any = WGMMA) -> jax.Array:
        """The same, given an array that counts from 0 to TILE along `axis`."""
        span = Span(tile.plan.start, tile.plan.end, tile.plan.dropped)
        # The slots of an invalid page count as past the end.
        starts = [jnp.where(self.cache.has_page(page), tile.first_slot, span.end) for page in tile.pages]
        slot = _by_strip(starts, iota.shape, axis, layout) + iota
        return mosaic.signed(span.positions(slot, self.scoring, self.cache.page_size))

    def is_whole(self, tile: Tile) -> jax.Array:
        """Whether none of the tile's keys is absent."""
        is_in_span = (tile.plan.start <= tile.first_slot) & (tile.first_slot + TILE <= tile.plan.end)
        return functools.reduce(jnp.logical_and, map(self.cache.has_page, tile.pages), is_in_span)

    def load_scales(self, scales_smem: Ref, layout: Any = PER_ROW) -> tuple[jax.Array, jax.Array]:
        """The key scale and value scale of each of the tile's tokens."""
        # `scales_smem` holds strip 0's key scales, its value scales, strip 1's key scales, and so on. Loaded from
        # `i * strip` on, strip i's key scales land on its tokens, and so do the value scales of strip i - 1.
        shifted = (scales_smem.at[pl.ds(start, TILE)] for start in range(0, TILE + 1, self.cache.format.strip))
        loaded = [mosaic.load(ref, layout) for ref in shifted]
        return _by_strip(loaded[:-1], (TILE,), 0, layout), _by_strip(loaded[1:], (TILE,), 0, layout)

    def _clamp(self, block: jax.Array) -> jax.Array:
        return jnp.minimum(block, self.table_gmem.shape[0] - 1)


def _by_strip(choices: list[jax.Array], shape: tuple[int, ...], axis: int, layout: Any) -> jax.Array:
    """Takes strip i of a tile from `choices[i]`. The tile's keys lie along `axis`."""
    chosen = choices[0]
    for i, choice in enumerate(choices[1:], 1):
        chosen = jnp.where(mosaic.iota(shape, axis, layout) >= i * TILE // len(choices), choice, chosen)
    return chosen
