"""What the decode kernels share. A CTA (thread block) reads one partition's tiles (stream_k.py)."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxattn.attention.kernels.decode.stream_k import Occupancy, Partition, Schedule
from jaxattn.attention.kernels.softmax import LOG2_E
from jaxattn.attention.kernels.tiles import Cursor, Tile, TileMap
from jaxattn.attention.scoring import NOWHERE, Scoring
from jaxattn.cache.append_kernel import Writer
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.cache.kv_cache import KVCache
from jaxattn.device import mosaic
from jaxattn.device.mosaic import PER_ROW, WGMMA, Ref, load, spread

type Write = Callable[[jax.Array, jax.Array], None]
"""Takes a split's normalised output and its log-sum-exp."""


class Operands(NamedTuple):
    """The kernel's inputs. Among the last five, a `blocks` or `heads` axis may have size 1."""

    q: Ref  # as `Results.out`; in a kernel that appends, the new key and value follow the queries
    key_scale: Ref | None  # [kv_heads, channels], of a conditioned cache
    page_table: Ref  # [blocks, max_pages]
    tile_masks: Ref | None  # [blocks, tiles], of bundles
    block_plan: Ref
    partitions: Ref
    split_tiles: Ref | None
    places: Ref | None  # of each block's new token, in a kernel that appends
    positions: Ref  # [blocks, heads, 1, columns]
    slopes: Ref | None  # [blocks, heads, 1, columns]
    dot_offset: Ref | None  # [blocks, heads, 1, columns]
    bias: Ref | None  # [blocks, heads, keys, columns]
    tree_positions: Ref | None  # [blocks, heads, TILE + q_len + TILE, columns]


class Results(NamedTuple):
    """Normalised outputs and their base-2 log-sum-exps: final ones by query block, or partial ones by split."""

    out: Ref  # [blocks or splits, tokens, heads, queries of a token, channels]
    lse: Ref  # [blocks or splits, heads, columns]

    @classmethod
    def declare(cls, count: int, schedule: Schedule, dtype: DTypeLike) -> "Results":
        tokens, queries = schedule.stored_tokens, schedule.stored_queries // schedule.stored_tokens
        return cls(
            jax.ShapeDtypeStruct((count, tokens, schedule.heads, queries, schedule.channels), dtype),
            jax.ShapeDtypeStruct((count, schedule.heads, schedule.columns), jnp.float32),
        )


def by_token(smem: Ref, gmem: Ref, index: jax.Array, head: jax.Array) -> list[tuple[Ref, Ref]]:
    """Each token's rows of a CTA's queries or outputs, in shared memory and in global memory."""
    _, tokens, _, queries, _ = gmem.shape
    return [(smem.at[pl.ds(i * queries, queries)], gmem.at[index, i, head]) for i in range(tokens)]


class Progress(NamedTuple):
    """A CTA's state between splits."""

    tiles_done: jax.Array
    split: jax.Array
    cursor: Cursor
    prefetch: Any  # the subclass's record of the tiles that it has asked for


class Split(NamedTuple):
    """What all tiles of a split share. All but the first two describe its queries, and have the scores' shape."""

    first: Cursor
    tiles_before: jax.Array  # in the partition
    positions: jax.Array
    dot_offset: jax.Array | None
    slope: jax.Array | None
    q_scale: jax.Array
    latent_scale: jax.Array | None = None  # of a query's channels that meet a latent cache's value


class Keys(NamedTuple):
    """What scoring needs to know of a tile's keys. The arrays have the scores' shape."""

    tile: Tile
    positions: jax.Array
    bias: jax.Array | None


class PartitionCTA(Occupancy):
    """Walks through a partition's splits, and scores their keys."""

    warpgroups: ClassVar[int] = 1
    key_axis: ClassVar[int] = 0  # of a tile's scores

    @classmethod
    def launch(
        cls,
        operands: Operands,
        cache: KVCache,
        scoring: Scoring,
        schedule: Schedule,
        out_dtype: DTypeLike,
        writer: Writer | None,
    ) -> tuple[Results, Results]:
        """The final results of the query blocks that have one split, and the partial results of the others."""
        out_type = (
            Results.declare(schedule.blocks, schedule, out_dtype),
            Results.declare(schedule.splits, schedule, jnp.float32),
        )

        def decode(gmem: Operands, kv_gmem: list[Ref], final: Results, partials: Results, smem: Any) -> None:
            # Only the combine kernel reads the results, but any of XLA's might read a cache that is written.
            mosaic.launch_early(release_next=writer is None)
            cls(cache, scoring, schedule, gmem, writer.strips if writer else kv_gmem, smem, writer).run(final, partials)

        ctas, scratch = schedule.partitions * schedule.heads, cls.scratch(operands, cache.format, schedule, out_dtype)
        kernel = mosaic.launch(
            decode, blocks=ctas, warpgroups=cls.warpgroups, out_type=out_type, scratch_types=[scratch]
        )
        return kernel(operands, [] if writer else cache.strips())

    def __init__(
        self,
        cache: KVCache,
        scoring: Scoring,
        schedule: Schedule,
        gmem: Operands,
        kv_gmem: list[Ref],
        smem: Any,
        writer: Writer | None,
    ) -> None:
        self.format, self.scoring, self.schedule, self.gmem, self.smem = cache.format, scoring, schedule, gmem, smem
        self.writer, self.scores_shape = writer, (TILE, schedule.columns)
        self.has_score_modifier = scoring.has_score_modifier(gmem.slopes, gmem.bias)
        index, self.head = mosaic.block_indices(schedule.heads)
        self.partition = mosaic.load_record(Partition, gmem.partitions, index)
        kv_head = lax.div(self.head, schedule.heads // cache.kv_heads)
        self.tiles = TileMap(cache, scoring, kv_head, kv_gmem, gmem.page_table, gmem.block_plan, gmem.tile_masks)

    @staticmethod
    @abc.abstractmethod
    def scratch(operands: Operands, format: CacheFormat, schedule: Schedule, out_dtype: DTypeLike) -> Any:
        """Declares the shared memory."""

    @abc.abstractmethod
    def start_prefetch(self, first: Cursor) -> Any:
        """Starts loading the partition's first tiles, and returns the first `Progress.prefetch`."""

    @abc.abstractmethod
    def attend(self, progress: Progress, write: Write) -> Progress:
        """Gives the next split's result to `write`, and returns the state after it."""

    @abc.abstractmethod
    def write(self, results: Results, index: jax.Array, out: jax.Array, lse: jax.Array, is_partial: bool) -> None:
        """Stores a split's result."""

    def run(self, final: Results, partials: Results) -> None:
        partition = self.partition
        first = Cursor(partition.block, partition.nth)
        prefetch = self.start_prefetch(first)

        def write(progress: Progress, out: jax.Array, lse: jax.Array) -> None:
            lax.cond(
                self.tiles.read_plan(progress.cursor.block).splits == 1,
                lambda: self.write(final, progress.cursor.block, out, lse, is_partial=False),
                lambda: self.write(partials, progress.split, out, lse, is_partial=True),
            )

        if self.writer:  # while the first tiles are on their way
            self.writer.report(self.gmem.places, lax.axis_index("block") == 0)
        lax.while_loop(
            lambda progress: progress.tiles_done < partition.tiles,
            lambda progress: self.attend(progress, functools.partial(write, progress)),
            Progress(jnp.int32(0), partition.split, first, prefetch),
        )

    def measure_split(self, progress: Progress) -> tuple[jax.Array, jax.Array, Cursor]:
        """How many tiles the next split has, how many its block has left, and the tile after the split."""
        (block, first), done, total = progress.cursor, progress.tiles_done, self.partition.tiles
        left_in_block = self.tiles.read_plan(block).tiles - first
        fixed = self.gmem.split_tiles
        count = jnp.minimum(left_in_block, total - done) if fixed is None else fixed[progress.split]
        return count, left_in_block, self.tiles.advance(Cursor(block, first + count - 1))

    def logits(self, dots: jax.Array, split: Split, bias: jax.Array | None, key_positions: jax.Array) -> jax.Array:
        """In base 2."""
        if not self.has_score_modifier:
            return jnp.where(self.scoring.visible(split.positions, key_positions), dots, -jnp.inf)
        return self.scoring.logits(dots, split.positions, key_positions, split.dot_offset, split.slope, bias) * LOG2_E

    def describe_keys(self, split: Split, tile: Tile) -> Keys:
        positions = self.tiles.positions(tile, self.scores_shape, self.key_axis)
        return Keys(tile, positions, self.bias(split.first.block, tile))

    def with_positions(self, function: Callable[[jax.Array], jax.Array], split: Split, keys: Keys) -> jax.Array:
        """Logits from the keys' positions. A bundle or a tree hides keys from some queries, and a tree moves them."""
        if keys.tile.readers is not None:
            return jnp.where((split.positions & keys.tile.readers) == 0, -jnp.inf, function(keys.positions))
        if self.gmem.tree_positions is None:
            return function(keys.positions)
        ref = self.own_slice(self.gmem.tree_positions, split.first.block)
        first = jnp.minimum(keys.tile.first_slot - keys.tile.plan.tree_start, ref.shape[0] - 2 * TILE)

        def in_tree() -> jax.Array:
            is_new = (mosaic.iota(self.scores_shape, self.key_axis) + first >= 0) & (keys.positions != NOWHERE)
            positions = jnp.where(is_new, self.by_key(ref, first + TILE), keys.positions)
            return lax.optimization_barrier(function(positions))  # or the compiler merges the branches' masks

        return lax.cond(first > -TILE, in_tree, lambda: function(keys.positions))

    def bias(self, block: jax.Array, tile: Tile) -> jax.Array | None:
        if self.gmem.bias is None:
            return None
        ref = self.own_slice(self.gmem.bias, block)
        return self.by_key(ref, jnp.minimum(tile.first_slot, ref.shape[0] - TILE))

    def zero_unused_slots(self, tile: Tile, values_smem: list[Ref]) -> None:
        """Such a slot of a 16-bit cache may hold NaN, which a weight of 0 would not remove. Few tiles have one."""

        @pl.when(~self.tiles.is_whole(tile))
        def zero() -> None:
            is_used = spread(self.tiles.positions(tile, (TILE,), 0, PER_ROW), values_smem[0].shape, 0) != NOWHERE
            for ref in values_smem:
                ref[...] = jnp.where(is_used, plgpu.load(ref, layout=WGMMA), 0)
            plgpu.commit_smem()

    def by_key(self, ref: Ref, first: jax.Array) -> jax.Array:
        """A tile of a `[keys, columns]` operand, laid out as the scores are."""
        ref = ref.at[pl.ds(first, TILE)]
        return mosaic.load_transposed(ref) if self.key_axis else load(ref, WGMMA)

    def by_query(self, ref: Ref | None, block: jax.Array) -> Ref:
        return None if ref is None else load(self.own_slice(ref, block).at[0], WGMMA.reduce(self.key_axis))

    def own_slice(self, ref: Ref, block: jax.Array) -> Ref:
        """This CTA's slice of an operand that may broadcast over blocks and heads."""
        return ref.at[block if ref.shape[0] > 1 else 0, self.head if ref.shape[1] > 1 else 0]
