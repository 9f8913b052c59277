"""The Hopper decode kernel. Each worker, a block of one warpgroup, walks its team's stretch of tiles (schedule.py).

Keys lie on the tensor cores' 64 rows and a worker's few queries on their columns, so a tile takes two products:

    dots = K · Qᵀ   [keys, columns]          out += Vᵀ · weights   [channels, columns]

Tiles run ahead into shared memory, across runs (tiles.py), and so do the next run's queries, which signal `q_loaded`.
Queries and weights pass through shared memory as terms (terms.py). A run that covers its whole block writes the
result; any other writes a part, for combine.py.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxattn import gpu, hopper
from jaxattn.attention.kernels import terms
from jaxattn.attention.kernels.schedule import STAGES, Schedule, TeamPlan, read_plan
from jaxattn.attention.kernels.softmax import Softmax
from jaxattn.attention.kernels.tiles import Cursor, Ring, Tile, Tiles, strip_pools
from jaxattn.attention.scoring import NOWHERE, Scoring
from jaxattn.cache.conditioning import PIECE, mix_pieces
from jaxattn.cache.kv_cache import TILE, KVCache
from jaxattn.cache.quantize import MIN_SCALE
from jaxattn.gpu import PER_COLUMN, WGMMA, Ref, load, spread


class Operands(NamedTuple):
    """The kernel's inputs. Among the last five, a `blocks` or `heads` axis may have size 1."""

    q: Ref  # [blocks, heads, queries, channels]
    page_table: Ref  # [blocks, max_pages]
    block_plan: Ref
    team_plan: Ref
    signs: Ref | None  # [PIECE, PIECE]: the Hadamard matrix of a conditioned cache
    positions: Ref  # [blocks, heads, 1, columns]
    slopes: Ref | None  # [blocks, heads, 1, columns]
    dot_offset: Ref | None  # [blocks, heads, 1, columns]
    bias: Ref | None  # [blocks, heads, keys, columns]
    tree_positions: Ref | None  # [blocks, heads, TILE + q_len + TILE, columns]


class Results(NamedTuple):
    """Normalised outputs and their base-2 log-sum-exps."""

    out: Ref  # [blocks or parts, heads, queries, channels]
    lse: Ref  # [blocks or parts, heads, columns]

    @classmethod
    def declare(cls, count: int, schedule: Schedule, dtype: DTypeLike) -> "Results":
        return cls(
            jax.ShapeDtypeStruct((count, schedule.heads, schedule.queries, schedule.channels), dtype),
            jax.ShapeDtypeStruct((count, schedule.heads, schedule.columns), jnp.float32),
        )


class Scratch(NamedTuple):
    ring: Ring
    q_smem: Ref
    q_loaded: Ref
    q_terms: Ref
    weight_terms: Ref
    whole_smem: Ref
    part_smem: Ref
    signs_smem: Ref | None
    signs_loaded: Ref | None
    piece_terms: Ref | None


class Progress(NamedTuple):
    step: jax.Array
    part: jax.Array
    cursor: Cursor
    ahead: Cursor  # the next tile to fetch


def attend_runs(
    operands: Operands, cache: KVCache, scoring: Scoring, schedule: Schedule, out_dtype: DTypeLike
) -> tuple[Results, Results]:
    """The results of the blocks that took one run, and the parts of the others."""
    columns, channels, dtype = schedule.columns, schedule.channels, cache.dtype
    is_conditioned = operands.signs is not None
    scratch = Scratch(
        ring=Ring.declare(cache, schedule),
        q_smem=plgpu.SMEM((columns, channels), operands.q.dtype),
        q_loaded=plgpu.Barrier(),
        q_terms=terms.buffer(channels, columns, dtype, contracted=cache._keys.shape[-1]),
        weight_terms=terms.buffer(cache._fold * TILE, cache._fold * columns, dtype),
        whole_smem=plgpu.SMEM((columns, channels), out_dtype),
        part_smem=plgpu.SMEM((columns, channels), jnp.float32),
        signs_smem=hopper.operand((PIECE, PIECE), dtype) if is_conditioned else None,
        signs_loaded=plgpu.Barrier() if is_conditioned else None,
        piece_terms=terms.buffer(PIECE, channels // PIECE * columns, dtype) if is_conditioned else None,
    )
    out_type = (
        Results.declare(schedule.blocks, schedule, out_dtype),
        Results.declare(schedule.parts, schedule, jnp.float32),
    )

    def decode(gmem: Operands, pools_gmem: list[Ref], whole: Results, parts: Results, smem: Scratch) -> None:
        _Worker(cache, scoring, schedule, gmem, pools_gmem, smem).work(whole, parts)

    kernel = gpu.launch(decode, blocks=schedule.teams * schedule.heads, out_type=out_type, scratch_types=[scratch])
    return kernel(operands, strip_pools(cache))


class _Worker:
    def __init__(
        self, cache: KVCache, scoring: Scoring, schedule: Schedule, gmem: Operands, pools_gmem: list[Ref], smem: Scratch
    ) -> None:
        self.cache, self.scoring, self.schedule, self.gmem, self.smem = cache, scoring, schedule, gmem, smem
        self.scores_shape = (TILE, schedule.columns)
        team, self.head = gpu.block_indices(schedule.heads)
        self.plan = read_plan(TeamPlan, gmem.team_plan, team)
        kv_head = lax.div(self.head, schedule.heads // cache.kv_heads)
        self.tiles = Tiles(cache, scoring, kv_head, pools_gmem, gmem.page_table, gmem.block_plan, smem.ring)

    def work(self, whole: Results, parts: Results) -> None:
        plan, tiles = self.plan, self.tiles
        first = ahead = Cursor(plan.block, plan.nth)
        # The small copies go first, or they would queue behind every worker's tiles.
        if self.gmem.signs is not None:
            hopper.copy_in(self.gmem.signs, self.smem.signs_smem, self.smem.signs_loaded)
        pl.when(plan.steps > 0)(lambda: self.fetch_q(first.block))
        for stage in range(STAGES):
            pl.when(stage < plan.steps)(functools.partial(tiles.fetch, tiles.look_up(ahead), stage))
            ahead = tiles.advance(ahead)
        if self.smem.signs_loaded is not None:
            plgpu.barrier_wait(self.smem.signs_loaded)

        def run_and_write(progress: Progress) -> Progress:
            softmax, after = self.run(progress)
            out, lse = softmax.result()
            block_plan = tiles.look_up(progress.cursor).plan
            lax.cond(
                block_plan.first_part == block_plan.last_part,
                lambda: self.write(whole, progress.cursor.block, self.smem.whole_smem, out, lse),
                lambda: self.write(parts, progress.part, self.smem.part_smem, out, lse),
            )
            return after

        lax.while_loop(lambda x: x.step < plan.steps, run_and_write, Progress(jnp.int32(0), plan.part, first, ahead))
        plgpu.wait_smem_to_gmem(0)

    def run(self, progress: Progress) -> tuple[Softmax, Progress]:
        tiles, ring, steps = self.tiles, self.smem.ring, self.plan.steps
        block, first = progress.cursor
        left = tiles.look_up(progress.cursor).plan.tiles - first
        count = self.schedule.run_tiles or jnp.minimum(left, steps - progress.step)
        after = tiles.advance(Cursor(block, first + count - 1))
        query, dot_offset, slope = (
            self.per_query(x, block) for x in (self.gmem.positions, self.gmem.dot_offset, self.gmem.slopes)
        )
        q_scale = spread(self.stage_q(), self.scores_shape, 1)
        pl.when(progress.step + count < steps)(lambda: self.fetch_q(after.block))

        def visit(i: jax.Array, carry: tuple[Softmax, Cursor]) -> tuple[Softmax, Cursor]:
            softmax, ahead = carry
            step = progress.step + i
            stage = lax.rem(step, STAGES)
            # These loads from global memory overlap the wait.
            tile, upcoming, further = (
                tiles.look_up(Cursor(block, first + i)),
                tiles.look_up(ahead),
                tiles.advance(ahead),
            )
            key = tiles.positions(tile, self.scores_shape, 0)
            key_in_tree, bias = self.in_tree(block, tile, key), self.bias(block, tile)
            plgpu.barrier_wait(ring.loaded.at[stage])

            k = ring.k_smem.at[stage]
            dots = terms.multiply(k, self.smem.q_terms.at[:, pl.ds(0, k.shape[1])]) * q_scale
            log_v_scale: jax.Array | float = 0.0
            if self.cache._scales is not None:
                k_scale, v_scale = tiles.scales(stage, self.scores_shape)
                dots *= k_scale
                log_v_scale = jnp.where(key == NOWHERE, 0.0, jnp.log2(jnp.maximum(v_scale, MIN_SCALE)))
            logits = self.scoring.logits(dots, query, key_in_tree, dot_offset, slope, bias) * math.log2(math.e)
            softmax = softmax.add(
                logits, log_v_scale, lambda x: tiles.weighted_values(tile, stage, x, self.smem.weight_terms)
            )
            pl.when(step + STAGES < steps)(lambda: tiles.fetch(upcoming, stage))
            return softmax, further

        empty = Softmax.empty(self.schedule.channels, self.schedule.columns)
        softmax, ahead = lax.fori_loop(0, count, visit, (empty, progress.ahead))
        return softmax, Progress(progress.step + count, progress.part + 1, after, ahead)

    def fetch_q(self, block: jax.Array) -> None:
        # The spare columns hold anything: no product or sum mixes columns.
        target = self.smem.q_smem.at[pl.ds(0, self.schedule.queries)]
        hopper.copy_in(self.gmem.q.at[block, self.head], target, self.smem.q_loaded)

    def stage_q(self) -> jax.Array:
        """Leaves the queries in `q_terms`, in the basis of the stored keys, and returns each one's scale."""
        smem = self.smem
        plgpu.barrier_wait(smem.q_loaded)
        q = gpu.load_transposed(smem.q_smem).astype(jnp.float32)
        if smem.signs_smem is not None:
            count = len(q) // PIECE
            # Side by side, all pieces go through one product.
            pieces = jnp.concatenate(mix_pieces(gpu.split(q, count, axis=0), self.cache.head_dim), axis=1)
            scale = spread(terms.write_scaled(smem.piece_terms, pieces), pieces.shape, 1)
            q = jnp.concatenate(gpu.split(terms.multiply(smem.signs_smem, smem.piece_terms) * scale, count, axis=1))
        return terms.write_scaled(smem.q_terms, q)

    def write(self, results: Results, index: jax.Array, out_smem: Ref, out: jax.Array, lse: jax.Array) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        out = plgpu.layout_cast(out, plgpu.Layout.WGMMA_TRANSPOSED).astype(out_smem.dtype)
        gpu.store(out_smem.transpose((1, 0)), out)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem.at[pl.ds(0, self.schedule.queries)], results.out.at[index, self.head])
        gpu.store(results.lse.at[index, self.head], lse)

    def own(self, ref: Ref, block: jax.Array) -> Ref:
        """This worker's slice of an operand that may broadcast over blocks and heads."""
        return ref.at[block if ref.shape[0] > 1 else 0, self.head if ref.shape[1] > 1 else 0]

    def per_query(self, ref: Ref | None, block: jax.Array) -> Ref:
        return None if ref is None else spread(load(self.own(ref, block).at[0], PER_COLUMN), self.scores_shape, 1)

    def bias(self, block: jax.Array, tile: Tile) -> jax.Array | None:
        if self.gmem.bias is None:
            return None
        ref = self.own(self.gmem.bias, block)
        return load(ref.at[pl.ds(jnp.minimum(tile.first_slot, ref.shape[0] - TILE), TILE)], WGMMA)

    def in_tree(self, block: jax.Array, tile: Tile, key: jax.Array) -> jax.Array:
        """The keys' positions as each query finds them."""
        if self.gmem.tree_positions is None:
            return key
        ref = self.own(self.gmem.tree_positions, block)
        first = jnp.clip(tile.first_slot - tile.plan.tree_start, -TILE, ref.shape[0] - 2 * TILE)
        is_new = (gpu.iota(key.shape, 0) + first >= 0) & (key != NOWHERE)
        return jnp.where(is_new, load(ref.at[pl.ds(first + TILE, TILE)], WGMMA), key)
