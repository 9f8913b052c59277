"""How the decode kernel's work is shaped, and dealt to the card.

A *segment* is one query block with one key head, and a *tile* is 64 of its keys. All tiles of all segments stand in
one line, and each worker takes an equal stretch of it, so that every worker reads as much however ragged the rows are.
The part of a segment that falls to one worker is a *run*, and each run leaves one partial result.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn import hopper
from jaxattn.attention.blocks import QueryBlocks
from jaxattn.attention.scoring import Scoring
from jaxattn.cache.kv_cache import TILE, KVCache

MAX_COLUMNS = 32  # queries of a segment; more would not fit in registers
SMEM_BYTES = 224 * 1024  # of a multiprocessor
INVARIANT_RUN = 8  # tiles of every run under batch_invariant
OVERRIDES: dict = {}


def round_up[T: (int, jax.Array)](x: T, multiple: int) -> T:
    return (x + (multiple - 1)) // multiple * multiple


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """What shapes and the card decide."""

    heads: int  # segments of a block: a key head has several if its group is too large for one
    queries: int  # of a segment
    segments: int
    workers: int
    stages: int  # tiles that a worker has in flight
    run_tiles: int | None  # if set, runs are cut from each segment's start, wherever it stands in the line
    parts: int  # room for partial results

    @property
    def columns(self) -> int:
        return round_up(self.queries, 8)

    @classmethod
    def choose(cls, blocks: QueryBlocks, cache: KVCache, batch_invariant: bool) -> "Schedule":
        count, width, q_heads, head_dim = blocks.q.shape
        group = q_heads // cache.kv_heads
        splits = math.ceil(group / MAX_COLUMNS)
        heads, queries = cache.kv_heads * splits, width * math.ceil(group / splits)
        columns, channels = round_up(queries, 8), round_up(head_dim, 64)

        # Four workers hide each other's waits, if their registers and at least two stages each fit.
        stage_bytes = TILE * (2 * channels * cache.dtype.itemsize + 8)
        other_bytes = 4096 + columns * channels * 12
        most = 4 if columns * channels <= 1024 else 2
        resident = max(1, min(most, SMEM_BYTES // (2 * stage_bytes + other_bytes)))
        stages = min(4, (SMEM_BYTES // resident - other_bytes) // stage_bytes)
        resident, stages = OVERRIDES.get("resident", resident), OVERRIDES.get("stages", stages)

        segments, most_tiles = count * heads, math.ceil(blocks.page_table.shape[1] * cache.page_size / TILE)
        workers = min(resident * hopper.multiprocessors(), segments * most_tiles)
        return cls(
            heads=heads,
            queries=queries,
            segments=segments,
            workers=workers,
            stages=stages,
            run_tiles=INVARIANT_RUN if batch_invariant else None,
            parts=segments * math.ceil(most_tiles / INVARIANT_RUN) if batch_invariant else workers + segments,
        )

    def part(self, segment: jax.Array, place: jax.Array, share: jax.Array) -> jax.Array:
        """Which partial result holds the tile at `place` in the line. A segment's are consecutive."""
        return lax.div(place, self.run_tiles) if self.run_tiles else lax.div(place, share) + segment


class BlockPlan(NamedTuple):
    """A query block's row of the plan."""

    place: jax.Array  # of its first tile in the line
    tiles: jax.Array  # of each of its segments
    share: jax.Array  # tiles of a worker
    skipped: jax.Array  # tiles between the sink tokens and the window
    start: jax.Array
    end: jax.Array
    dropped: jax.Array
    tree_start: jax.Array


class WorkerPlan(NamedTuple):
    """A worker's row of the plan."""

    segment: jax.Array  # where it starts
    nth: jax.Array  # its first tile in that segment
    steps: jax.Array
    share: jax.Array


def read_plan[T: (BlockPlan, WorkerPlan)](kind: type[T], plan_gmem: hopper.Ref, row: jax.Array) -> T:
    return kind(*(plan_gmem[row, i] for i in range(len(kind._fields))))


def plan(blocks: QueryBlocks, scoring: Scoring, schedule: Schedule) -> tuple[jax.Array, jax.Array]:
    """The rows of each block and each worker. They depend on the lengths alone, so XLA shares them between layers."""
    chunks = blocks.span.chunks(TILE, scoring)
    # An empty block visits one tile too, and sees nothing in it. Then no segment needs a case of its own.
    tiles = round_up(jnp.maximum(chunks.total, 1), schedule.run_tiles or 1)
    work = tiles * schedule.heads
    ends = jnp.cumsum(work)
    share = round_up((ends[-1] + (schedule.workers - 1)) // schedule.workers, schedule.run_tiles or 1)

    place = jnp.arange(schedule.workers) * share
    block = jnp.minimum(jnp.searchsorted(ends, place, side="right", method="compare_all"), len(work) - 1)
    head, nth = jnp.divmod(place - (ends - work)[block], tiles[block])
    segment = jnp.minimum(block * schedule.heads + head, schedule.segments - 1)

    tree_start = jnp.zeros_like(tiles) if blocks.tree_start is None else blocks.tree_start
    by_block = BlockPlan(ends - work, tiles, share, chunks.skipped, *blocks.span, tree_start)
    by_worker = WorkerPlan(segment, nth, jnp.clip(ends[-1] - place, 0, share), share)
    return jnp.stack(jnp.broadcast_arrays(*by_block), axis=1), jnp.stack(jnp.broadcast_arrays(*by_worker), axis=1)
