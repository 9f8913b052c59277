"""The Hopper decode kernel: an online softmax over a worker's stretch of tiles (see schedule.py).

Keys lie on the tensor cores' 64 rows and a segment's few queries on their columns, so a tile takes two products:

    dots = K · Qᵀ   [keys, columns]          out += Vᵀ · weights   [channels, columns]

Tiles come from global memory by TMA into a ring of shared-memory stages, running ahead across segments; each copy
signals its stage's `tile_loaded`. The queries and the weights pass through shared memory as two narrow terms, so an int8
tile is multiplied where it lands. The softmax state stays in registers. A run ends by writing its normalised output and
its base-2 log-sum-exp, for combine.py.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn import hopper
from jaxattn.attention.blocks import Chunks, Span
from jaxattn.attention.kernels.schedule import BlockPlan, Schedule, WorkerPlan, read_plan
from jaxattn.attention.scoring import NOWHERE, Scoring
from jaxattn.cache.kv_cache import TILE, KVCache
from jaxattn.cache.quantize import MIN_SCALE
from jaxattn.hopper import PER_COLUMN, PER_ROW, WGMMA, Ref, load, spread

LOWEST = float(jnp.finfo(jnp.float32).min)  # a finite peak keeps -inf minus -inf out of the sums
LOG2_E = math.log2(math.e)


class Operands(NamedTuple):
    """The kernel's inputs. In `bias`, the first two axes may have size 1."""

    q: Ref  # [segments, queries, channels]
    page_table: Ref  # [blocks, max_pages]
    block_plan: Ref
    worker_plan: Ref
    positions: Ref  # [blocks, columns]
    slopes: Ref | None  # [heads, columns]
    dot_offset: Ref | None  # [segments, columns]
    bias: Ref | None  # [blocks, heads, keys, columns]
    tree_positions: Ref | None  # [blocks, TILE + q_len + TILE, columns]


class Cursor(NamedTuple):
    """A tile of the line."""

    segment: jax.Array
    nth: jax.Array


class Softmax(NamedTuple):
    """A run's state. `total` is summed over the keys only at the end, since that sum crosses warps."""

    out: jax.Array  # [channels, columns]
    peak: jax.Array  # [columns]
    total: jax.Array  # [TILE, columns]


def attend_runs(operands: Operands, cache: KVCache, scoring: Scoring, schedule: Schedule) -> tuple[jax.Array, jax.Array]:
    """The output `[parts, queries, channels]` and log-sum-exp `[parts, columns]` of every run."""
    heads, queries, columns, stages = schedule.heads, schedule.queries, schedule.columns, schedule.stages
    channels, key_width = operands.q.shape[-1], cache._keys.shape[-1]
    strip, strips = cache._strip, TILE // cache._strip
    is_int8, has_scales = cache.dtype == jnp.int8, cache._scales is not None
    term_dtype = jnp.float16 if cache.dtype == jnp.float8_e4m3fn else cache.dtype
    scores_shape, out_shape = (TILE, columns), (channels, columns)
    sink_tiles = scoring.sink_chunks(TILE)

    v_shape = (stages, strips, channels, strip)
    scratch = {
        "k_smem": hopper.operand((stages, TILE, key_width), cache.dtype),
        "v_smem": hopper.operand(v_shape, cache.dtype) if strips == 1 else plgpu.SMEM(v_shape, cache.dtype),
        "scales_smem": plgpu.SMEM((stages, 2 * TILE), jnp.float32),
        "q_smem": plgpu.SMEM((columns, channels), operands.q.dtype),
        "q_terms": hopper.operand((2 * columns, channels), term_dtype, contracted=key_width),
        "weight_terms": hopper.operand((2 * columns, TILE), term_dtype),
        "out_smem": plgpu.SMEM((columns, channels), jnp.float32),
        "q_loaded": plgpu.Barrier(),
        "tile_loaded": plgpu.Barrier(num_arrivals=strips * (2 + has_scales), num_barriers=stages),
    }

    def decode(
        gmem: Operands, pools: tuple[Ref, ...], out_gmem: Ref, lse_gmem: Ref, *,
        k_smem: Ref, v_smem: Ref, scales_smem: Ref, q_smem: Ref, q_terms: Ref, weight_terms: Ref, out_smem: Ref,
        q_loaded: Ref, tile_loaded: Ref,
    ) -> None:  # fmt: skip
        def block_of(segment: jax.Array) -> tuple[jax.Array, BlockPlan]:
            block = lax.div(jnp.minimum(segment, schedule.segments - 1), heads)
            return block, read_plan(BlockPlan, gmem.block_plan, block)

        def look_up(cursor: Cursor) -> tuple[jax.Array, list[jax.Array]]:
            """A tile's first slot, and the page of each of its strips."""
            block, plan = block_of(cursor.segment)
            tile = Chunks(plan.tiles, plan.skipped, sink_tiles).nth(cursor.nth) if scoring.sliding_window else cursor.nth
            entries = (lax.div(tile * strips + i, cache.page_size // strip) for i in range(strips))
            return tile * TILE, [gmem.page_table[block, jnp.minimum(x, gmem.page_table.shape[1] - 1)] for x in entries]

        def advance(cursor: Cursor) -> Cursor:
            is_last = cursor.nth + 1 == block_of(cursor.segment)[1].tiles
            return Cursor(cursor.segment + is_last.astype(jnp.int32), jnp.where(is_last, 0, cursor.nth + 1))

        def fetch_tile(segment: jax.Array, slot: jax.Array, pages: list[jax.Array], stage: jax.Array | int) -> None:
            kv_head = lax.div(lax.rem(segment, heads), heads // cache.kv_heads)
            per_page = cache.page_size // strip
            for i, page in enumerate(pages):
                # A page that does not exist is masked later; until then, any other will do.
                source = (jnp.clip(page, 0, cache.pages - 1) * cache.kv_heads + kv_head) * per_page
                source += lax.rem(lax.div(slot, strip), per_page)
                targets = (
                    k_smem.at[stage, pl.ds(i * strip, strip)],
                    v_smem.at[stage, i, pl.ds(0, cache.head_dim)],
                    scales_smem.at[stage, pl.ds(i * 2 * strip, 2 * strip)],
                )
                for pool, target in zip(pools, targets, strict=False):
                    copy_in(pool.at[source], target, tile_loaded.at[stage])

        def fetch_q(segment: jax.Array) -> None:
            # The spare columns hold anything: no product or sum mixes columns.
            copy_in(gmem.q.at[segment], q_smem.at[pl.ds(0, queries)], q_loaded)

        def stage_q() -> jax.Array:
            """Leaves the queries in `q_terms`, each divided by its largest channel, which is returned."""
            plgpu.barrier_wait(q_loaded)
            q = hopper.load_transposed(q_smem).astype(jnp.float32)
            largest = jnp.maximum(jnp.abs(q).max(axis=0), MIN_SCALE)
            hopper.write_terms(q_terms, q * spread(1 / largest, q.shape, 1))
            return largest

        def key_positions(cursor: Cursor, shape: tuple[int, int], axis: int) -> jax.Array:
            (first_slot, pages), (_, plan) = look_up(cursor), block_of(cursor.segment)
            # The slots of a missing page count as past the end.
            starts = [jnp.where(cache._has_page(page), first_slot, plan.end) for page in pages]
            slot = by_strip(starts, shape, axis) + plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA)
            return Span(plan.start, plan.end, plan.dropped).positions(slot, scoring, cache.page_size)

        def token_scales(stage: jax.Array, which: int) -> jax.Array:
            # Key and value scales alternate by strip, so each strip's line up with its rows in a window of its own.
            windows = (scales_smem.at[stage, pl.ds((i + which) * strip, TILE)] for i in range(strips))
            return by_strip([spread(load(x, PER_ROW), scores_shape, 0) for x in windows], scores_shape, 0)

        def keys(stage: jax.Array) -> Ref | jax.Array:
            if cache.dtype == term_dtype:
                return k_smem.at[stage]
            return plgpu.load(k_smem.at[stage], layout=WGMMA).astype(term_dtype)

        def values(stage: jax.Array, cursor: Cursor) -> Ref | jax.Array:
            if is_int8 and strips == 1:
                return v_smem.at[stage, 0]
            layout = plgpu.Layout.WGMMA_8BIT if is_int8 else WGMMA
            pieces = [plgpu.load(v_smem.at[stage, i], layout=layout, optimized=strips == 1) for i in range(strips)]
            v = jnp.concatenate(pieces, axis=1).astype(term_dtype)
            # An unused slot may hold NaN, which a weight of 0 would not remove.
            return v if is_int8 else jnp.where(key_positions(cursor, v.shape, 1) != NOWHERE, v, 0)

        def per_query(ref: Ref | None, row: jax.Array) -> jax.Array | None:
            return None if ref is None else spread(load(ref.at[row], PER_COLUMN), scores_shape, 1)

        def in_tree(cursor: Cursor, key: jax.Array) -> jax.Array:
            if gmem.tree_positions is None:
                return key
            (first_slot, _), (block, plan) = look_up(cursor), block_of(cursor.segment)
            first = jnp.clip(first_slot - plan.tree_start, -TILE, gmem.tree_positions.shape[1] - 2 * TILE)
            is_new = plgpu.broadcasted_iota(jnp.int32, scores_shape, 0, layout=WGMMA) + first >= 0
            moved = load(gmem.tree_positions.at[block, pl.ds(first + TILE, TILE)], WGMMA)
            return jnp.where(is_new & (key != NOWHERE), moved, key)

        def tile_bias(cursor: Cursor) -> jax.Array | None:
            if gmem.bias is None:
                return None
            indices = block_of(cursor.segment)[0], lax.rem(cursor.segment, heads)
            block, head = (x if size > 1 else 0 for x, size in zip(indices, gmem.bias.shape, strict=False))
            first_slot = jnp.minimum(look_up(cursor)[0], gmem.bias.shape[2] - TILE)
            return load(gmem.bias.at[block, head, pl.ds(first_slot, TILE)], WGMMA)

        def accumulate(state: Softmax, logits: jax.Array, log_v_scale: jax.Array | float, v: Ref) -> Softmax:
            """Weights are probabilities times value scales. Each tile's largest is 1, so that 16 bits suffice."""
            log_weights = logits + log_v_scale
            tile_peak = jnp.maximum(log_weights.max(axis=0), LOWEST)
            hopper.write_terms(weight_terms, jnp.exp2(log_weights - spread(tile_peak, scores_shape, 1)))
            peak = jnp.maximum(state.peak, tile_peak)
            decay, gain = jnp.exp2(state.peak - peak), jnp.exp2(tile_peak - peak)
            total = state.total * spread(decay, scores_shape, 1) + jnp.exp2(logits - spread(peak, scores_shape, 1))
            mixed = hopper.times_terms(v, weight_terms)
            return Softmax(state.out * spread(decay, out_shape, 1) + mixed * spread(gain, out_shape, 1), peak, total)

        def write_part(state: Softmax, part: jax.Array) -> None:
            total = state.total.sum(axis=0)
            out = state.out * spread(jnp.where(total == 0, 0.0, 1 / total), out_shape, 1)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            hopper.store(out_smem.transpose((1, 0)), plgpu.layout_cast(out, plgpu.Layout.WGMMA_TRANSPOSED))
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(out_smem.at[pl.ds(0, queries)], out_gmem.at[part])
            hopper.store(lse_gmem.at[part], state.peak + jnp.log2(total))

        def run(carry: tuple[jax.Array, Cursor, Cursor]) -> tuple[jax.Array, Cursor, Cursor]:
            first_step, (segment, first_nth), ahead = carry
            block, plan = block_of(segment)
            count = schedule.run_tiles or jnp.minimum(plan.tiles - first_nth, work.steps - first_step)
            after = advance(Cursor(segment, first_nth + count - 1))
            query = per_query(gmem.positions, block)
            dot_offset, slope = per_query(gmem.dot_offset, segment), per_query(gmem.slopes, lax.rem(segment, heads))
            q_scale = spread(stage_q(), scores_shape, 1)
            pl.when(first_step + count < work.steps)(lambda: fetch_q(after.segment))

            def visit_tile(i: jax.Array, carry: tuple[Softmax, Cursor]) -> tuple[Softmax, Cursor]:
                state, ahead = carry
                step, cursor = first_step + i, Cursor(segment, first_nth + i)
                stage = lax.rem(step, stages)
                # These loads from global memory overlap the wait.
                upcoming, further = look_up(ahead), advance(ahead)
                key, bias = key_positions(cursor, scores_shape, 0), tile_bias(cursor)
                key_in_tree = in_tree(cursor, key)
                plgpu.barrier_wait(tile_loaded.at[stage])

                dots = hopper.times_terms(keys(stage), q_terms.at[:, pl.ds(0, key_width)]) * q_scale
                log_v_scale: jax.Array | float = 0.0
                if has_scales:
                    dots *= token_scales(stage, 0)
                    log_v_scale = jnp.where(key == NOWHERE, 0.0, jnp.log2(jnp.maximum(token_scales(stage, 1), MIN_SCALE)))
                logits = scoring.logits(dots, query, key_in_tree, dot_offset, slope, bias) * LOG2_E
                state = accumulate(state, logits, log_v_scale, values(stage, cursor))
                pl.when(step + stages < work.steps)(lambda: fetch_tile(ahead.segment, *upcoming, stage))
                return state, further

            empty = Softmax(hopper.full(out_shape, 0), hopper.full((columns,), LOWEST, PER_COLUMN), hopper.full(scores_shape, 0))
            state, ahead = lax.fori_loop(0, count, visit_tile, (empty, ahead))
            write_part(state, schedule.part(segment, worker * work.share + first_step, work.share))
            return first_step + count, after, ahead

        hopper.await_inputs()
        worker = lax.axis_index("block")
        work = read_plan(WorkerPlan, gmem.worker_plan, worker)
        first = ahead = Cursor(work.segment, work.nth)
        pl.when(work.steps > 0)(lambda: fetch_q(first.segment))
        for stage in range(stages):
            pl.when(stage < work.steps)(functools.partial(fetch_tile, ahead.segment, *look_up(ahead), stage))
            ahead = advance(ahead)
        lax.while_loop(lambda carry: carry[0] < work.steps, run, (jnp.int32(0), first, ahead))
        plgpu.wait_smem_to_gmem(0)

    out_type = (
        jax.ShapeDtypeStruct((schedule.parts, queries, channels), jnp.float32),
        jax.ShapeDtypeStruct((schedule.parts, columns), jnp.float32),
    )
    pools = [x.reshape(-1, *x.shape[3:]) for x in (cache._keys, cache._values, cache._scales) if x is not None]
    return hopper.launch(decode, blocks=schedule.workers, out_type=out_type, scratch_types=scratch)(operands, pools)


def by_strip(choices: list[jax.Array], shape: tuple[int, int], axis: int) -> jax.Array:
    """Takes each strip of a tile from its own choice. The tile's keys lie along `axis`."""
    index, chosen = plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA), choices[0]
    for i, choice in enumerate(choices[1:], 1):
        chosen = jnp.where(index >= i * TILE // len(choices), choice, chosen)
    return chosen


def copy_in(source_gmem: Ref, target_smem: Ref, loaded: Ref) -> None:
    plgpu.copy_gmem_to_smem(source_gmem, target_smem, loaded, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
