"""Stream-K scheduling of the decode kernels (Osama et al., 2023, arXiv:2301.03598).

The tiles of all query blocks form one list, which is cut into equal *partitions*, however ragged the rows are. Each
partition gets one CTA (thread block) per KV head, so a page's heads, which are neighbours in memory, are read together.
The tiles of one query block within one partition are a *split*, as in split-K. A block with several splits leaves a
partial result for each, and combine.py merges those. A block of padding has no tiles, and combine.py gives it zeros.

Under `batch_invariant` the splits come first, at fixed places in each sequence, and partitions take whole splits.
"""

import abc
import bisect
import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxattn.attention.blocks import QueryBlocks
from jaxattn.attention.kernels.padding import key_channels, query_channels, value_channels
from jaxattn.attention.kernels.tiles import BlockPlan, count_tiles
from jaxattn.attention.options import Options
from jaxattn.attention.scoring import NOWHERE, Scoring
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.cache.kv_cache import KVCache
from jaxattn.device import card
from jaxattn.packing import row_starts, token_layout

# Under batch_invariant, splits end before these tiles of a sequence: 8, 16, 24, 32, 48, 64, 96 and so on. They grow, so
# that a block has few partial results however wide the page table is.
INVARIANT_ENDS = (8, *(factor << shift for shift in range(3, 24) for factor in (2, 3)))
SPLIT_TILES = 3  # that a CTA could read in the time that it takes to start and finish a split


class Footprint(NamedTuple):
    """The sizes that decide how many registers and how much shared memory a CTA needs."""

    format: CacheFormat
    columns: int
    score_options: int  # how many of a window, a score modifier, ALiBi, a bias, a tree and bundles are on
    appends: bool = False  # which takes about 20 more
    tokens: int = 1  # of the call

    @property
    def accumulators(self) -> int:
        """Of the queries, which have at least as many channels as the output."""
        return self.columns * query_channels(self.format)

    @property
    def tile_bytes(self) -> int:
        """Of its keys and values."""
        format = self.format
        elements = key_channels(format) // format.key_packing + value_channels(format) // format.value_packing
        return TILE * elements * format.bits // 8


class Occupancy(abc.ABC):
    """What the schedule must know of a kernel."""

    moves_whole_columns: ClassVar[bool] = False  # whether its queries and outputs in global memory need the padding too
    column_multiple: ClassVar[int] = 8  # of the queries that the tensor cores take

    @staticmethod
    @abc.abstractmethod
    def max_queries(head_dim: int) -> int:
        """The most queries that fit in one CTA's registers and shared memory."""

    @staticmethod
    @abc.abstractmethod
    def ctas_per_multiprocessor(footprint: Footprint) -> int:
        """How many to launch. All must fit at once, since one that waits for another doubles the kernel's time.

        Mosaic cannot cap a kernel's registers. Two CTAs fit whatever ptxas takes, three if it takes at most 168, and
        four at most 128. tests/attention/test_machine_code.py checks each answer against ptxas.
        """


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """The static sizes of a launch, which the shapes and the card decide."""

    blocks: int
    partitions: int
    heads: int  # CTAs of a partition: one for each KV head, or several if a head's group is too large for one
    queries: int  # of a CTA
    columns: int  # its queries, padded for the tensor cores
    stored_queries: int  # one of those two
    stored_tokens: int  # that its queries and outputs are stored apart by, so that neither needs transposing
    channels: int  # of an output
    fixed_splits: int | None  # under batch_invariant, the most that a block can have
    splits: int  # the most that there can be

    @classmethod
    def choose(
        cls, blocks: QueryBlocks, cache: KVCache, options: Options, kernel: type[Occupancy], appends: bool
    ) -> Self:
        count, width, q_heads, head_dim = blocks.q.shape
        group = q_heads // cache.kv_heads
        ctas_per_head = pl.cdiv(group, kernel.max_queries(head_dim) // width)
        heads, queries = cache.kv_heads * ctas_per_head, width * pl.cdiv(group, ctas_per_head)
        columns = pl.align_to(queries, kernel.column_multiple)
        arrays = (options.alibi_slopes, blocks.bias, blocks.tree_positions, blocks.tile_masks)
        score_options = options.scoring.has_modifier + sum(x is not None for x in (options.scoring.window, *arrays))
        footprint = Footprint(cache.format, columns, score_options, appends, count * width)
        ctas = kernel.ctas_per_multiprocessor(footprint) * card.multiprocessors()
        max_tiles = pl.cdiv(blocks.page_table.shape[1] * cache.page_size, TILE)
        partitions = min(_aligned(max(1, ctas // heads), count), count * max_tiles)
        fixed_splits = _most_fixed_splits(max_tiles, options.scoring) if options.batch_invariant else None
        return cls(
            blocks=count,
            partitions=partitions,
            heads=heads,
            queries=queries,
            columns=columns,
            stored_queries=columns if kernel.moves_whole_columns else queries,
            stored_tokens=1 if kernel.moves_whole_columns else width,
            channels=value_channels(cache.format),
            fixed_splits=fixed_splits,
            splits=count * fixed_splits if fixed_splits else partitions + count,
        )


def _aligned(partitions: int, blocks: int) -> int:
    """A few partitions fewer, if they then end where blocks of one length do. The others use the bandwidth left."""
    nearby = range(partitions, partitions - partitions // 32 - 1, -1)
    return next((n for n in nearby if n % blocks == 0 or blocks % n == 0), partitions)


class Partition(NamedTuple):
    """Where a partition starts, and its length. Its splits are numbered on from `split`."""

    block: jax.Array
    nth: jax.Array
    split: jax.Array
    tiles: jax.Array


class Merge(NamedTuple):
    """A query block that has no split or several. An entry with one split is spare."""

    block: jax.Array
    first_split: jax.Array
    splits: jax.Array


class Plan(NamedTuple):
    """Tables for the kernels. They depend only on the lengths, so XLA shares them between layers."""

    blocks: jax.Array  # of `BlockPlan`s
    partitions: jax.Array  # of `Partition`s
    split_tiles: jax.Array | None  # the length of each split, if they are fixed
    merges: jax.Array  # of `Merge`s


class _Cuts(NamedTuple):
    """Where the list of tiles is cut."""

    first_tile: jax.Array  # of each partition
    split: jax.Array  # the first of each partition
    first_split: jax.Array  # of each block
    splits: jax.Array  # of each block
    split_tiles: jax.Array | None = None


def plan(blocks: QueryBlocks, scoring: Scoring, schedule: Schedule) -> Plan:
    tiles, skipped = count_tiles(blocks, scoring)
    if blocks.is_used is None:
        tiles = jnp.where((blocks.positions == NOWHERE).all(axis=1), 0, tiles)
    if schedule.fixed_splits:
        cuts = _cut_between_splits(tiles, skipped + blocks.span.dropped // TILE, scoring, schedule)
    else:
        cuts = _cut_evenly(tiles, schedule)

    starts = row_starts(tiles)
    block = _containing(starts, cuts.first_tile)
    lengths = jnp.diff(cuts.first_tile, append=tiles.sum())
    partitions = Partition(block, cuts.first_tile - starts[block], cuts.split, lengths)
    tree_start = jnp.zeros_like(tiles) if blocks.tree_start is None else blocks.tree_start
    block_plan = BlockPlan(cuts.splits, _containing(starts, starts + tiles), tiles, skipped, *blocks.span, tree_start)

    merges = Merge(jnp.arange(schedule.blocks), cuts.first_split, cuts.splits)
    if blocks.is_used is not None:  # Spare blocks need no result, and may be most of them.
        most = schedule.blocks if schedule.fixed_splits else min(schedule.blocks, schedule.partitions)
        block, _, is_real = token_layout(jnp.where(cuts.splits > 1, 1, 0), (most,))
        merges = Merge(block, cuts.first_split[block], jnp.where(is_real, cuts.splits[block], 1))
    return Plan(_table(block_plan), _table(partitions), cuts.split_tiles, _table(merges))


def _cut_evenly(tiles: jax.Array, schedule: Schedule) -> _Cuts:
    """Into partitions of equal time. A new split begins with each partition and with each block."""
    # With few blocks, each partition has about as many splits as any other, and an equal cut is the best.
    between = SPLIT_TILES if schedule.blocks > schedule.partitions else 0
    is_read = (tiles > 0).astype(jnp.int32)
    earlier = row_starts(is_read)
    costs = tiles + between * is_read
    starts, share = row_starts(costs), jnp.maximum(pl.cdiv(costs.sum() - between, schedule.partitions), 1)
    first, last = starts // share, (starts + tiles - 1) // share  # each block's partitions

    partition = jnp.arange(schedule.partitions)
    block = _containing(starts, partition * share)
    nth = jnp.minimum(partition * share - starts[block], tiles[block])
    split = partition + earlier[block] + (nth == tiles[block]).astype(jnp.int32)
    return _Cuts(row_starts(tiles)[block] + nth, split, first + earlier, (last - first + 1) * is_read)


def _cut_between_splits(tiles: jax.Array, gap: jax.Array, scoring: Scoring, schedule: Schedule) -> _Cuts:
    """At the fixed splits that are nearest before an equal cut."""
    split_tiles, splits = _fixed_splits(tiles, gap, scoring, schedule.splits)
    starts, total = row_starts(split_tiles), tiles.sum()
    split = _containing(
        starts, jnp.minimum(jnp.arange(schedule.partitions) * pl.cdiv(total, schedule.partitions), total)
    )
    return _Cuts(starts[split], split, row_starts(splits), splits, split_tiles)


def _table(columns: tuple[jax.Array, ...]) -> jax.Array:
    return jnp.stack(columns, axis=1)


def _containing(starts: jax.Array, index: jax.Array) -> jax.Array:
    """`searchsorted`, less 1. XLA gives that two launches, and at some sizes gives this only one."""
    return (starts[None] <= index[:, None]).sum(axis=1, dtype=jnp.int32) - 1


def _fixed_splits(tiles: jax.Array, gap: jax.Array, scoring: Scoring, size: int) -> tuple[jax.Array, jax.Array]:
    """The lengths of all splits in order, and each block's number of them. It skips `gap` tiles after its sinks."""
    ends, sinks = jnp.array(INVARIANT_ENDS)[None], scoring.sink_chunks(TILE)
    ends = jnp.minimum(jnp.minimum(ends, sinks) + jnp.maximum(ends - sinks - gap[:, None], 0), tiles[:, None])
    lengths = jnp.diff(ends, axis=1, prepend=0, append=tiles[:, None])
    (used,) = jnp.nonzero(lengths.ravel(), size=size, fill_value=lengths.size)
    return lengths.ravel().at[used].get(mode="fill", fill_value=0), (lengths > 0).sum(axis=1, dtype=jnp.int32)


def _most_fixed_splits(max_tiles: int, scoring: Scoring) -> int:
    def from_start(tiles: int) -> int:
        return bisect.bisect_left(INVARIANT_ENDS, tiles) + 1

    # A window may begin anywhere in a split, but later splits are no shorter than earlier ones.
    return from_start(max_tiles) + (1 + from_start(scoring.sink_chunks(TILE)) if scoring.sliding_window else 0)
