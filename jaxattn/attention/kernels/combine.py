"""The kernel that merges each segment's partial results by their log-sum-exps.

It is all latency, so a block makes its loads at once: for several queries when segments are many and have few parts, and
for many parts of one query when they are few.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxattn import hopper
from jaxattn.attention.kernels.decode import LOWEST
from jaxattn.attention.kernels.schedule import OVERRIDES, BlockPlan, Schedule, read_plan
from jaxattn.hopper import Ref

type State = tuple[jax.Array, jax.Array, jax.Array]  # weighted sum, peak, total

LOADS_AT_ONCE = 32


def combine(
    outs: jax.Array, lses: jax.Array, block_plan: jax.Array, schedule: Schedule, dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """The output `[segments, queries, channels]` and natural log-sum-exp `[segments, queries]`."""
    _, queries, channels = outs.shape
    # The grouping of parts shows in the last bits, so under batch_invariant it is fixed.
    loads = OVERRIDES.get("loads", LOADS_AT_ONCE)
    unroll = 8 if schedule.run_tiles else min(math.ceil(schedule.workers / schedule.segments) + 1, loads)
    together = max(n for n in range(1, 9) if queries % n == 0 and (n == 1 or n * unroll <= loads))
    layout = hopper.vector_layout(channels)

    def combine_parts(outs_gmem: Ref, lses_gmem: Ref, plan_gmem: Ref, out_gmem: Ref, lse_gmem: Ref) -> None:
        first_row = lax.axis_index("block") * together
        segment, first_query = lax.div(first_row, queries), lax.rem(first_row, queries)
        # The plan is ready before the wait: the decode kernel awaited it before it let this one start.
        plan = read_plan(BlockPlan, plan_gmem, lax.div(segment, schedule.heads))
        place = plan.place + lax.rem(segment, schedule.heads) * plan.tiles
        first, last = (schedule.part(segment, x, plan.share) for x in (place, place + plan.tiles - 1))
        hopper.await_inputs()

        def add_parts(query: jax.Array, start: jax.Array, state: State) -> State:
            out, peak, total = state
            parts = [jnp.minimum(start + i, last) for i in range(unroll)]
            logs = [jnp.where(start + i <= last, lses_gmem[part, query], -jnp.inf) for i, part in enumerate(parts)]
            values = [hopper.load(outs_gmem.at[part, query], layout) for part in parts]
            new_peak = functools.reduce(jnp.maximum, logs, peak)
            decay, weights = jnp.exp2(peak - new_peak), [jnp.exp2(x - new_peak) for x in logs]
            mixed = sum((x * weight for x, weight in zip(values, weights, strict=True)), out * decay)
            return mixed, new_peak, sum(weights, total * decay)

        def add_for_all(n: jax.Array, states: list[State]) -> list[State]:
            return [add_parts(first_query + i, first + n * unroll, state) for i, state in enumerate(states)]

        empty = hopper.full((channels,), 0, layout), jnp.float32(LOWEST), jnp.float32(0)
        states = lax.fori_loop(0, lax.div(last - first, unroll) + 1, add_for_all, [empty] * together)
        for i, (out, peak, total) in enumerate(states):
            hopper.store(out_gmem.at[first_row + i], (out * jnp.where(total == 0, 0.0, 1 / total)).astype(dtype))
            lse_gmem[first_row + i] = (peak + jnp.log2(total)) * math.log(2)

    rows = schedule.segments * queries
    out_type = jax.ShapeDtypeStruct((rows, channels), dtype), jax.ShapeDtypeStruct((rows,), jnp.float32)
    out, lse = hopper.launch(combine_parts, blocks=rows // together, out_type=out_type)(outs, lses, block_plan)
    return out.reshape(-1, queries, channels), lse.reshape(-1, queries)
