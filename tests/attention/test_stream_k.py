"""The decode kernels' plan, followed here as a CTA would follow it."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxattn.attention.blocks import QueryBlocks, Span
from jaxattn.attention.kernels.decode import stream_k
from jaxattn.attention.kernels.tiles import BlockPlan
from jaxattn.attention.scoring import NOWHERE, ScoringOptions
from jaxattn.cache.format import TILE

BLOCKS = 12


@jax.jit(static_argnames=("partitions", "fixed_splits", "is_gathered"))
def plan(tiles, partitions, fixed_splits=None, is_gathered=False):
    zeros, q = jnp.zeros_like(tiles), jnp.zeros((len(tiles), 1, 1, 64))
    positions, span = jnp.where(tiles > 0, 0, NOWHERE)[:, None], Span(zeros, tiles * TILE, zeros)
    is_used = tiles > 0 if is_gathered else None
    blocks = QueryBlocks(q, zeros, zeros + 1, is_used, positions, zeros[:, None], span, *[None] * 4)
    splits = len(tiles) * fixed_splits if fixed_splits else partitions + len(tiles)
    sizes = dict.fromkeys(["heads", "queries", "columns", "stored_queries", "stored_tokens", "channels"], 1)
    schedule = stream_k.Schedule(
        blocks=len(tiles), partitions=partitions, fixed_splits=fixed_splits, splits=splits, **sizes
    )
    return stream_k.plan(blocks, ScoringOptions().for_heads(64), schedule)


def follow(plan):
    """For each partition, its splits: their number, their block and their tiles."""
    blocks, partitions = [BlockPlan(*x) for x in plan.blocks.tolist()], []
    for block, nth, split, left in plan.partitions.tolist():
        partitions.append([])
        while left:
            count = min(left, blocks[block].tiles - nth) if plan.split_tiles is None else int(plan.split_tiles[split])
            assert count > 0
            partitions[-1].append((split, block, range(nth, nth + count)))
            left, split, nth = left - count, split + 1, nth + count
            if nth == blocks[block].tiles:
                block, nth = blocks[block].following, 0
    return partitions


@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.parametrize(("partitions", "fixed_splits"), [(5, None), (11, None), (33, None), (5, 5)])
@settings(max_examples=100)
@given(st.lists(st.sampled_from([0, 0, 1, 1, 2, 3, 9, 40]), min_size=BLOCKS, max_size=BLOCKS))
def test_each_tile_is_read_once_and_each_block_gets_a_result(partitions, fixed_splits, is_gathered, tiles):
    made = jax.device_get(plan(np.int32(tiles), partitions, fixed_splits, is_gathered))
    read, splits = collections.defaultdict(list), collections.defaultdict(list)
    for split, block, nths in (x for partition in follow(made) for x in partition):
        read[block] += nths
        splits[block].append(split)
    assert [read[block] for block in range(BLOCKS)] == [list(range(n)) for n in tiles]
    numbers = [split for block in range(BLOCKS) for split in splits[block]]
    assert len(set(numbers)) == len(numbers)
    assert all(0 <= split < (BLOCKS * fixed_splits if fixed_splits else partitions + BLOCKS) for split in numbers)
    assert list(BlockPlan(*made.blocks.T).splits) == [len(splits[block]) for block in range(BLOCKS)]
    merged = {block: list(range(first, first + n)) for block, first, n in made.merges.tolist() if n != 1}
    assert merged == {block: x for block, x in splits.items() if len(x) > 1 or not (x or is_gathered)}


def test_a_partition_of_short_rows_gets_fewer_tiles_than_one_of_long_rows():
    tiles = np.int32([1] * 200 + [0] * 100 + [100] * 8)
    costs = [sum(len(nths) + stream_k.SPLIT_TILES for *_, nths in x) for x in follow(jax.device_get(plan(tiles, 8)))]
    assert max(costs) <= np.mean(costs) + 2 * stream_k.SPLIT_TILES
