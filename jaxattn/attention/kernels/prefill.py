"""The Hopper prefill kernel. Each worker, a block of one warpgroup, takes one query head of one query block.

Queries are many here, so they lie on the tensor cores' rows, and a tile takes two 16-bit products:

    dots = Q · Kᵀ   [width, keys]          out += weights · V   [width, channels]

Tiles run ahead into the ring (tiles.py). An 8-bit tile is exact in bfloat16, so it is widened as it is, and its scales
go on the dots and the weights. Each half is widened while the tensor cores work on the other. Two workers share a
multiprocessor, so that one's softmax overlaps the other's products.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxattn import gpu, hopper
from jaxattn.attention.kernels.schedule import STAGES
from jaxattn.attention.kernels.softmax import LOWEST, reciprocal_or_zero
from jaxattn.attention.kernels.tiles import Cursor, Ring, Tile, Tiles, strip_pools
from jaxattn.attention.scoring import NOWHERE, Scoring
from jaxattn.cache.conditioning import PIECE, mix_pieces
from jaxattn.cache.kv_cache import TILE, KVCache
from jaxattn.gpu import PER_COLUMN, PER_ROW, WGMMA, Ref, load, spread

LOG2_E = math.log2(math.e)


class Operands(NamedTuple):
    """The kernel's inputs. Any axis of `bias` but the last may have size 1."""

    q: Ref  # [tokens, q_heads, channels]
    first_token: Ref  # [blocks]
    page_table: Ref  # [blocks, max_pages]
    block_plan: Ref
    clear_slots: Ref  # [blocks, 2]: the start and end of the slots that all of a block's queries see
    signs: Ref | None  # [PIECE, PIECE]: the Hadamard matrix of a conditioned cache
    positions: Ref  # [blocks, width]
    slopes: Ref | None  # [q_heads]
    dot_offset: Ref | None  # [blocks, q_heads, width]
    bias: Ref | None  # [blocks, q_heads, width, keys]


class Scratch(NamedTuple):
    """What the tensor cores can read in the ring gets no second buffer, or two workers would not fit."""

    ring: Ring
    q_smem: Ref
    k_smem: Ref | None  # widened keys
    v_smem: Ref | None  # [channels, TILE]: values that are widened, or joined from several strips
    signs_smem: Ref | None


class Sums(NamedTuple):
    """Each query's online softmax, in base 2."""

    peak: jax.Array
    total: jax.Array


def wide_dtype(cache: KVCache) -> DTypeLike:
    return jnp.bfloat16 if cache.dtype.itemsize == 1 else cache.dtype


def attend_blocks(
    operands: Operands, cache: KVCache, scoring: Scoring, out_dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """Outputs `[blocks, width, q_heads, channels]`, and base-2 log-sum-exps `[blocks, q_heads, width]`."""
    (blocks, width), (_, q_heads, channels) = operands.positions.shape, operands.q.shape
    dtype, key_width = wide_dtype(cache), cache._keys.shape[-1]
    scratch = Scratch(
        ring=Ring.declare(cache, channels),
        q_smem=hopper.operand((width, key_width), dtype),
        k_smem=None if dtype == cache.dtype else hopper.operand((TILE, key_width), dtype),
        v_smem=None if dtype == cache.dtype and cache._strip == TILE else hopper.operand((channels, TILE), dtype),
        signs_smem=None if operands.signs is None else hopper.operand((PIECE, PIECE), dtype),
    )
    out_type = (
        jax.ShapeDtypeStruct((blocks, width, q_heads, channels), out_dtype),
        jax.ShapeDtypeStruct((blocks, q_heads, width), jnp.float32),
    )

    def prefill(gmem: Operands, pools_gmem: list[Ref], out_gmem: Ref, lse_gmem: Ref, smem: Scratch) -> None:
        worker = _Worker(cache, scoring, gmem, pools_gmem, smem)
        pl.when(worker.steps > 0)(lambda: worker.work(out_gmem, lse_gmem))

    kernel = gpu.launch(prefill, blocks=blocks * q_heads, out_type=out_type, scratch_types=[scratch])
    return kernel(operands, strip_pools(cache))


class _Worker:
    def __init__(self, cache: KVCache, scoring: Scoring, gmem: Operands, pools_gmem: list[Ref], smem: Scratch) -> None:
        self.cache, self.scoring, self.gmem, self.smem = cache, scoring, gmem, smem
        (blocks, self.width), (_, q_heads, self.channels) = gmem.positions.shape, gmem.q.shape
        self.shape = (self.width, TILE)
        nth, self.head = gpu.block_indices(q_heads)
        self.block = blocks - 1 - nth  # a prompt's last blocks see the most keys, so they start first
        kv_head = lax.div(self.head, q_heads // cache.kv_heads)
        self.tiles = Tiles(cache, scoring, kv_head, pools_gmem, gmem.page_table, gmem.block_plan, smem.ring)
        self.steps = self.tile(jnp.int32(0)).plan.tiles

    def tile(self, step: jax.Array) -> Tile:
        return self.tiles.look_up(Cursor(self.block, step))

    def work(self, out_gmem: Ref, lse_gmem: Ref) -> None:
        for stage in range(STAGES):
            pl.when(stage < self.steps)(functools.partial(self.tiles.fetch, self.tile(jnp.int32(stage)), stage))
        self.stage_q()
        self.stage_k(0)
        empty = Sums(*(gpu.full((self.width,), x, PER_ROW) for x in (LOWEST, 0)))
        out, (peak, total) = lax.fori_loop(0, self.steps, self.visit, (gpu.full((self.width, self.channels), 0), empty))
        out *= spread(reciprocal_or_zero(total), out.shape, 0)
        gpu.store(out_gmem.at[self.block, :, self.head], out.astype(out_gmem.dtype))
        gpu.store(lse_gmem.at[self.block, self.head], peak + jnp.log2(total))

    def visit(self, step: jax.Array, carry: tuple[jax.Array, Sums]) -> tuple[jax.Array, Sums]:
        (out, sums), smem, stage = carry, self.smem, lax.rem(step, STAGES)
        tile = self.tile(step)
        is_clear = self.is_clear(tile)
        k = smem.ring.k_smem.at[stage] if smem.k_smem is None else smem.k_smem
        v = smem.ring.v_smem.at[stage, 0] if smem.v_smem is None else smem.v_smem

        def score(dots: Ref) -> jax.Array:
            plgpu.wgmma(dots, smem.q_smem, k.transpose((1, 0)))
            # Values in the ring are rewritten only where they may have unused slots to clear.
            pl.when(smem.v_smem is not None or ~is_clear)(lambda: self.stage_v(tile, stage, v))
            return dots[...]

        dots = pl.run_scoped(score, plgpu.ACC(self.shape, jnp.float32))
        plain, general = (functools.partial(self.weigh, dots, sums, tile, stage, is_plain=x) for x in (True, False))
        # Nearly every tile of a long prompt needs no mask, which would double the softmax's instructions.
        is_bent = any(x is not None for x in (self.scoring.logits_soft_cap, self.gmem.slopes, self.gmem.bias))
        weights, decay, sums = general() if is_bent else lax.cond(is_clear, plain, general)

        def accumulate(out: Ref) -> None:
            plgpu.wgmma(out, weights, v.transpose((1, 0)))
            pl.when(step + 1 < self.steps)(lambda: self.stage_k(lax.rem(step + 1, STAGES)))
            # The fence in `stage_k` also orders the reads of this stage before its next copy.
            pl.when(step + STAGES < self.steps)(lambda: self.tiles.fetch(self.tile(step + STAGES), stage))

        return pl.run_state(accumulate)(plgpu.ACC.init(out * spread(decay, out.shape, 0))), sums

    def is_clear(self, tile: Tile) -> jax.Array:
        """Whether every query sees the whole tile."""
        start, end = (self.gmem.clear_slots[self.block, i] for i in range(2))
        conditions = start <= tile.first_slot, tile.first_slot + TILE <= end, *map(self.cache._has_page, tile.pages)
        return functools.reduce(jnp.logical_and, conditions)

    def weigh(
        self, dots: jax.Array, sums: Sums, tile: Tile, stage: jax.Array, *, is_plain: bool
    ) -> tuple[jax.Array, jax.Array, Sums]:
        """The tile's weights, the factor by which earlier ones shrink, and the new sums."""
        gmem, is_scaled = self.gmem, self.cache._scales is not None
        k_scale = self.tiles.scales(stage, self.shape, 1)[0] if is_scaled else 1.0
        key = self.tiles.positions(tile, self.shape, 1)
        if is_plain:
            logits = dots * (k_scale * (float(self.scoring.scale) * LOG2_E))
        else:
            query = self.per_query(gmem.positions.at[self.block])
            dot_offset = None if gmem.dot_offset is None else self.per_query(gmem.dot_offset.at[self.block, self.head])
            slope = None if gmem.slopes is None else gmem.slopes[self.head]
            logits = self.scoring.logits(dots * k_scale, query, key, dot_offset, slope, self.bias(tile)) * LOG2_E
        peak = jnp.maximum(sums.peak, logits.max(axis=1))
        decay, weights = jnp.exp2(sums.peak - peak), jnp.exp2(logits - spread(peak, self.shape, 0))
        sums = Sums(peak, sums.total * decay + weights.sum(axis=1))
        if is_scaled:  # loaded only now, as registers are short
            v_scale = self.tiles.scales(stage, self.shape, 1)[1]
            weights *= v_scale if is_plain else jnp.where(key == NOWHERE, 0.0, v_scale)
        return weights.astype(self.smem.q_smem.dtype), decay, sums

    def stage_q(self) -> None:
        """Leaves the queries in `q_smem`, in the basis of the stored keys."""
        gmem, smem, dtype = self.gmem, self.smem, self.smem.q_smem.dtype
        q = load(gmem.q.at[pl.ds(gmem.first_token[self.block], self.width), self.head], WGMMA).astype(jnp.float32)
        if (signs_smem := smem.signs_smem) is not None:
            signs_smem[...] = load(gmem.signs, WGMMA)
            plgpu.commit_smem()

            def mix(piece: jax.Array, mixed: Ref) -> jax.Array:
                high = piece.astype(dtype)
                for term in (high, (piece - high.astype(jnp.float32)).astype(dtype)):  # so that q is rounded once
                    plgpu.wgmma(mixed, term, signs_smem)
                return mixed[...]

            pieces = mix_pieces(gpu.split(q, self.channels // PIECE, axis=1), self.cache.head_dim)
            mixed = [
                pl.run_scoped(functools.partial(mix, x), plgpu.ACC((self.width, PIECE), jnp.float32)) for x in pieces
            ]
            q = jnp.concatenate(mixed, axis=1)
        smem.q_smem[...] = q[:, : smem.q_smem.shape[1]].astype(dtype)

    def stage_k(self, stage: jax.Array | int) -> None:
        smem = self.smem
        plgpu.barrier_wait(smem.ring.loaded.at[stage])
        if smem.k_smem is not None:
            k = plgpu.load(smem.ring.k_smem.at[stage], layout=_byte_layout(smem.k_smem.shape[1]))
            smem.k_smem[...] = _widened(k)
        plgpu.commit_smem()

    def stage_v(self, tile: Tile, stage: jax.Array, v_smem: Ref) -> None:
        v = self.tiles.load_values(tile, stage, _byte_layout(self.smem.ring.v_smem.shape[-1]))
        v_smem[...] = _widened(jnp.concatenate(gpu.split(v, self.cache._fold, axis=1)))
        plgpu.commit_smem()

    def per_query(self, ref: Ref) -> jax.Array:
        return spread(load(ref, PER_ROW), self.shape, 0)

    def bias(self, tile: Tile) -> jax.Array | None:
        if (ref := self.gmem.bias) is None:
            return None
        blocks, heads, width, keys = ref.shape
        slots = pl.ds(pl.multiple_of(jnp.minimum(tile.first_slot, keys - TILE), TILE), TILE)
        ref = ref.at[self.block if blocks > 1 else 0, self.head if heads > 1 else 0, :, slots]
        return load(ref, WGMMA) if width > 1 else spread(load(ref.at[0], PER_COLUMN), self.shape, 1)


def _byte_layout(columns: int) -> Any:
    """Eight neighbours to a thread, in an order of rows that spares both the load and the store bank conflicts."""
    if columns % 64:
        return plgpu.Layout.WGMMA_8BIT
    tiling = plgpu.Tiling(((32, 64), (8, 64), (4, 64), (2, 64), (8,)))
    rows = (-5, -3) if columns % 128 else (-3, -7)  # half a warp takes rows 0 and 1, or 0 and 4
    return plgpu.Layout.TILED(tiling, warp_dims=(-9,), lane_dims=(*rows, -2), vector_dim=-1)


def _widened(x: jax.Array) -> jax.Array:
    if x.dtype == jnp.float8_e4m3fn:  # it has no cast to bfloat16
        x = x.astype(jnp.float32)
    return x if x.dtype.itemsize == 2 else x.astype(jnp.bfloat16)
