"""Bundles: neighbouring rows of one token each, which a CTA takes as one query block.

A row has too few queries to fill the tensor cores' columns, so those of its neighbours cost no more. A bundle's
table lists its rows' tiles one after another, and a mask says which rows see each. That has two gains:

- A CTA starts and finishes one split for the bundle, in place of one for each row.
- A prefix that a row shares with the row before it, as the samples of one prompt do, is listed and read once.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxattn.attention.blocks import QueryBlocks, Span
from jaxattn.attention.kernels.tiles import COUNT_BITS
from jaxattn.attention.scoring import NOWHERE
from jaxattn.cache.format import TILE
from jaxattn.packing import token_layout

MIN_ROWS = 128  # With fewer, a CTA has few splits anyway, and it saves more by appending the new tokens itself.
QUERIES = 8  # of a bundle, for each KV head: the fewest columns that the tensor cores take


def bundle(blocks: QueryBlocks, size: int, page_size: int) -> QueryBlocks:
    """Joins each `size` blocks of one token. A query's position becomes its row's bit in the masks."""

    def by_bundle(x: jax.Array) -> jax.Array:
        return x.reshape(-1, size, *x.shape[1:])

    strips = TILE // page_size
    table = jnp.pad(blocks.page_table, ((0, 0), (0, -blocks.page_table.shape[1] % strips)))
    pages = by_bundle(table.reshape(len(table), -1, strips))
    is_real, end = by_bundle(blocks.positions[:, 0] != NOWHERE), by_bundle(blocks.span.end)
    counts = jnp.clip(end[..., None] - TILE * jnp.arange(pages.shape[2])[None, None], 0, TILE)

    shared = _shared_tiles(pages, counts == TILE)
    masks = _readers(shared, pages.shape[2]) << COUNT_BITS | counts
    own = (end + (TILE - 1)) // TILE - shared
    row, nth, _ = jax.vmap(lambda own: token_layout(own, (size * pages.shape[2],)))(own)
    index = jnp.arange(len(own))[:, None]
    listed = index, row, shared[index, row] + nth

    zeros = jnp.zeros(len(own), jnp.int32)
    q, dot_offset = jax.tree.map(lambda x: by_bundle(x[:, 0]), (blocks.q, blocks.dot_offset))
    return dataclasses.replace(
        blocks,
        q=q,
        first_token=blocks.first_token[::size],
        size=zeros + size,
        positions=jnp.where(is_real, 1 << jnp.arange(size)[None], NOWHERE),
        page_table=pages.at[listed].get(mode="clip").reshape(len(own), -1),
        span=Span(zeros, TILE * own.sum(axis=1), zeros),
        dot_offset=dot_offset,
        tile_masks=masks.at[listed].get(mode="clip"),
    )


def _shared_tiles(
    pages: Int[Array, "bundles size tiles strips"], is_whole: Bool[Array, "bundles size tiles"]
) -> Int[Array, "bundles size"]:
    """How many whole tiles each row begins with that the row before it does too."""
    is_same = (pages[:, 1:] == pages[:, :-1]).all(axis=3) & is_whole[:, 1:] & is_whole[:, :-1]
    tiles = pages.shape[2]
    return jnp.pad(jnp.where(is_same, tiles, jnp.arange(tiles)[None, None]).min(axis=2), ((0, 0), (1, 0)))


def _readers(shared: Int[Array, "bundles size"], tiles: int) -> Int[Array, "bundles size tiles"]:
    """For each row's tiles, the bits of that row and of the next ones, as long as each shares the tile."""
    row = jnp.arange(shared.shape[1])[None, :, None]
    breaks = jnp.where(jnp.arange(tiles)[None, None] < shared[..., None], 0, 1 << row).sum(axis=1, keepdims=True)
    later = (breaks | 1 << shared.shape[1]) & -(2 << row)
    return (later & -later) - (1 << row)  # all bits from the row's own up to the first later break
