"""The kernel that merges each query's parts by their log-sum-exps.

It is all latency, so a block makes its loads at once: for several queries when each has few parts, and for many parts of
one query otherwise.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import cdiv
from jax.typing import DTypeLike

from jaxattn import hopper
from jaxattn.attention.kernels.schedule import MAX_PARTS, OVERRIDES, BlockPlan, Schedule, read_plan
from jaxattn.attention.kernels.softmax import LOWEST, reciprocal_or_zero
from jaxattn.hopper import Ref

type State = tuple[jax.Array, jax.Array, jax.Array]  # weighted sum, peak, total


def combine(
    outs: jax.Array, lses: jax.Array, block_plan: jax.Array, schedule: Schedule, dtype: DTypeLike
) -> list[jax.Array]:
    """The output `[blocks, heads, queries, channels]` and natural log-sum-exp `[blocks, heads, queries]`."""
    heads, queries, channels = outs.shape[1:]
    # The grouping of parts shows in the last bits, so under batch_invariant it is fixed.
    unroll = 8 if schedule.run_tiles else min(cdiv(schedule.teams, schedule.blocks) + 1, MAX_PARTS)
    together = max(n for n in range(1, OVERRIDES.get("together", 8) + 1) if queries % n == 0 and n * unroll <= MAX_PARTS)
    layout = hopper.vector_layout(channels)

    def combine_parts(outs_gmem: Ref, lses_gmem: Ref, plan_gmem: Ref, out_gmem: Ref, lse_gmem: Ref) -> None:
        block, head, nth = hopper.block_indices(heads, queries // together)
        plan = read_plan(BlockPlan, plan_gmem, block)
        own_queries = [nth * together + i for i in range(together)]

        def add_parts(start: jax.Array, query: jax.Array, state: State) -> State:
            out, peak, total = state
            parts = [jnp.minimum(start + i, plan.last_part) for i in range(unroll)]
            logs = [jnp.where(x == start + i, lses_gmem[x, head, query], -jnp.inf) for i, x in enumerate(parts)]
            values = [hopper.load(outs_gmem.at[part, head, query], layout) for part in parts]
            new_peak = functools.reduce(jnp.maximum, logs, peak)
            decay, weights = jnp.exp2(peak - new_peak), [jnp.exp2(x - new_peak) for x in logs]
            mixed = sum((x * weight for x, weight in zip(values, weights, strict=True)), out * decay)
            return mixed, new_peak, sum(weights, total * decay)

        def add_for_all(n: jax.Array, states: list[State]) -> list[State]:
            return list(map(functools.partial(add_parts, plan.first_part + n * unroll), own_queries, states))

        empty = hopper.full((channels,), 0, layout), jnp.float32(LOWEST), jnp.float32(0)
        rounds = lax.div(plan.last_part - plan.first_part, unroll) + 1
        states = lax.fori_loop(0, rounds, add_for_all, [empty] * together)
        for query, (out, peak, total) in zip(own_queries, states, strict=True):
            hopper.store(out_gmem.at[block, head, query], (out * reciprocal_or_zero(total)).astype(dtype))
            lse_gmem[block, head, query] = (peak + jnp.log2(total)) * math.log(2)

    shape = (schedule.blocks, heads, queries)
    out_type = [jax.ShapeDtypeStruct((*shape, channels), dtype), jax.ShapeDtypeStruct(shape, jnp.float32)]
    kernel = hopper.launch(combine_parts, blocks=math.prod(shape) // together, barriers=False, out_type=out_type)
    return kernel(outs, lses, block_plan)
