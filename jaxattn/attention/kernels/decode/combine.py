"""The split-K reduction: a kernel that merges each query's partial results by their log-sum-exps.

Its time is memory latency, so a CTA issues all its loads at once: for several queries when each has few splits, and for
many splits of one query otherwise.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxattn.attention.kernels.decode.partition import Results
from jaxattn.attention.kernels.decode.stream_k import Merge, Schedule
from jaxattn.attention.kernels.softmax import LOWEST, reciprocal_or_zero
from jaxattn.device import mosaic
from jaxattn.device.mosaic import Ref

MAX_LOADS = 33  # partial results in flight; one long row with 8 KV heads has that many splits on an H100
MAX_TURNS = 8  # entries of the plan that one CTA looks after

type State = tuple[jax.Array, jax.Array, jax.Array]  # the weighted sum, the running maximum and the running sum


def merge_splits(final: Results, partials: Results, merges: jax.Array, schedule: Schedule) -> Results:
    """Fills in `final`, in place, for the query blocks that have several splits, or none."""
    heads, queries, channels = schedule.heads, schedule.stored_queries, schedule.channels
    out_gmem, lse_gmem = map(jax.new_ref, final)
    cta_queries, unroll = _loads(schedule, has_spare_blocks=len(merges) < schedule.blocks)
    layout = mosaic.vector_layout(channels)

    def merge(partials_gmem: Results, plan: Merge, head: jax.Array, nth: jax.Array) -> None:
        block, last_split = plan.block, plan.first_split + plan.splits - 1
        own_queries = [nth * cta_queries + i for i in range(cta_queries)]

        def place(query: jax.Array) -> tuple[jax.Array, ...]:
            return lax.div(query, final.out.shape[3]), head, lax.rem(query, final.out.shape[3])

        def add_splits(start: jax.Array, query: jax.Array, state: State) -> State:
            out, running_max, running_sum = state
            splits = [jnp.minimum(start + i, last_split) for i in range(unroll)]
            lses = [
                jnp.where(split == start + i, partials_gmem.lse[split, head, query], -jnp.inf)
                for i, split in enumerate(splits)
            ]
            outs = [mosaic.load(partials_gmem.out.at[split, *place(query)], layout) for split in splits]
            new_max = functools.reduce(jnp.maximum, lses, running_max)
            rescale, weights = jnp.exp2(running_max - new_max), [jnp.exp2(lse - new_max) for lse in lses]
            out = sum((x * weight for x, weight in zip(outs, weights, strict=True)), out * rescale)
            return out, new_max, sum(weights, running_sum * rescale)

        def add_round(n: jax.Array, states: list[State]) -> list[State]:
            return list(map(functools.partial(add_splits, plan.first_split + n * unroll), own_queries, states))

        empty = mosaic.full((channels,), 0, layout), jnp.float32(LOWEST), jnp.float32(0)
        rounds = lax.div(plan.splits + (unroll - 1), unroll)
        states = lax.fori_loop(0, rounds, add_round, [empty] * cta_queries)
        for query, (out, running_max, total) in zip(own_queries, states, strict=True):
            mosaic.store(out_gmem.at[block, *place(query)], (out * reciprocal_or_zero(total)).astype(out_gmem.dtype))
            lse_gmem[block, head, query] = running_max + jnp.log2(total)

    # A partition ends within one block at most, so most entries have nothing to merge, and a CTA takes several.
    turns = 1 if schedule.fixed_splits else min(MAX_TURNS, pl.cdiv(len(merges), schedule.partitions))
    stride = pl.cdiv(len(merges), turns)

    def combine(partials_gmem: Results, merges_gmem: Ref) -> None:
        mosaic.launch_early()
        first, head, nth = mosaic.block_indices(heads, queries // cta_queries)

        def read(turn: jax.Array | int) -> Merge:
            index = first + turn * stride
            plan = mosaic.load_record(Merge, merges_gmem, jnp.minimum(index, len(merges) - 1))
            return plan._replace(splits=jnp.where(index < len(merges), plan.splits, 1))

        def take(turn: jax.Array, _: None) -> None:
            plan = read(turn)
            pl.when(plan.splits != 1)(lambda: merge(partials_gmem, plan, head, nth))

        has_work = functools.reduce(jnp.logical_or, (read(turn).splits != 1 for turn in range(turns)))
        pl.when(has_work)(lambda: lax.fori_loop(0, turns, take, None))

    ctas = stride * heads * queries // cta_queries
    mosaic.launch(combine, blocks=ctas, barriers=False)(partials, merges)
    return Results(jax.freeze(out_gmem), jax.freeze(lse_gmem))


def _loads(schedule: Schedule, *, has_spare_blocks: bool) -> tuple[int, int]:
    """The queries of a CTA, and how many splits of each it loads in a round."""

    def queries_beside(splits: int) -> int:
        return max(n for n in range(1, 9) if schedule.stored_queries % n == 0 and n * splits <= max(MAX_LOADS, splits))

    if schedule.fixed_splits:  # How they are grouped shows in the last bits, so they all go in one round.
        return queries_beside(schedule.fixed_splits), schedule.fixed_splits
    usual = pl.cdiv(schedule.partitions, schedule.blocks) + 1
    splits = min(max(usual, schedule.partitions // 4) if has_spare_blocks else usual, MAX_LOADS)
    queries = queries_beside(splits)
    if schedule.blocks < schedule.partitions:  # One long row may have all the splits.
        splits = max(splits, min(MAX_LOADS // queries, schedule.partitions))
    return queries, splits
