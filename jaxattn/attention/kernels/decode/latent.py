"""The Hopper decode kernel for many queries over a latent cache.

A CTA's 64 queries lie on the tensor cores' rows, and the products are 16-bit:

    dots = Q_latent · latentᵀ + Q_rotary · rotaryᵀ   [queries, keys]       out += weights · latent   [queries, channels]

`out` takes half of a multiprocessor's registers, so two warpgroups hold half of its channels each. The first also
scores each tile, and leaves the weights in shared memory for both. The second fetches the tiles.

A conditioned cache stores the latent channels after a Hadamard transform. `widen` undoes the one step of it that mixes
the two halves, so each warpgroup can transform its own half of the queries and of the output.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxattn.attention.kernels import inline
from jaxattn.attention.kernels.decode.partition import Operands, PartitionCTA, Progress, Results, Split, Write
from jaxattn.attention.kernels.decode.stream_k import Footprint, Schedule
from jaxattn.attention.kernels.softmax import LOG2_E, LOWEST, reciprocal_or_zero
from jaxattn.attention.kernels.tiles import Cursor, Tile
from jaxattn.attention.kernels.tma import TilePipeline
from jaxattn.attention.scoring import NOWHERE
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.cache.hadamard import PIECE, hadamard_across, piece_signs
from jaxattn.cache.quantize import MIN_SCALE
from jaxattn.device import mosaic, rows
from jaxattn.device.mosaic import PER_COLUMN, PER_ROW, WGMMA, Ref, load, scale_rows, spread

ROWS, STAGES = 64, 2
# Of a KV head. Up to 32 leave half of the rows idle, and beat `wide.py` only if their tiles need no converting.
MIN_QUERIES, MIN_QUANTIZED_QUERIES = 17, 33
LOG2_MAX_WEIGHT = 7  # Weights go up to 128 rather than 1, so that float16 keeps more of the small ones.
BUTTERFLY_SCALE = 0.5**0.5  # of the step that `widen` undoes; without it, sums of int8 are exact in float16
# Eight neighbouring lanes have eight tokens, so that neither a load of bytes nor a store of float16 has bank conflicts.
BY_TOKEN = mosaic.warp_layout((32, 32), (8, 32), 8, lane_dims=(-2, -3))


class Parts(NamedTuple):
    """Of 64 queries or keys, in shared memory."""

    rotary: Ref
    latent: Ref


class Scratch(NamedTuple):
    pipeline: TilePipeline
    q: Parts
    widened: Parts | None  # a quantised tile, in float16
    weights: Ref  # [ROWS, TILE]; between splits, the signs of the Hadamard transform
    vectors: Ref  # [3, ROWS]: each warpgroup's scales of the queries, then `factors`; apart, they would not fit
    meeting: Ref  # a barrier on which both warpgroups arrive

    @property
    def factors(self) -> Ref:
        """What both warpgroups must next multiply their outputs by."""
        return self.vectors.at[2]


class Sums(NamedTuple):
    """The online softmax, in base 2. Only the first warpgroup keeps it."""

    running_max: jax.Array
    running_sum: jax.Array  # in `rows.partial_sums`


type State = tuple[jax.Array, Sums, Cursor]  # with the warpgroup's half of the output, and the next tile to fetch


class LatentCTA(PartitionCTA):
    warpgroups, key_axis, column_multiple, moves_whole_columns = 2, 1, ROWS, True
    smem: Scratch

    @staticmethod
    def suits(format: CacheFormat, queries: int, q_dtype: DTypeLike) -> bool:
        """Whether it should take so many queries of each KV head. It never rounds them to bfloat16."""
        fits = format.is_latent and format.key_dim == PIECE and format.value_dim in (128, 256, 512)
        is_precise = format.is_quantized or (format.dtype == q_dtype and not format.is_conditioned)
        return fits and is_precise and queries >= (MIN_QUANTIZED_QUERIES if format.is_quantized else MIN_QUERIES)

    @staticmethod
    def max_queries(head_dim: int) -> int:
        return ROWS

    @staticmethod
    def ctas_per_multiprocessor(footprint: Footprint) -> int:
        return 1

    @staticmethod
    def scratch(operands: Operands, format: CacheFormat, schedule: Schedule, out_dtype: DTypeLike) -> Scratch:
        dtype = jnp.float16 if format.is_quantized else format.dtype
        parts = Parts(*(mosaic.swizzled_smem((ROWS, size), dtype) for size in (format.key_dim, format.value_dim)))
        return Scratch(
            pipeline=TilePipeline.declare(format, STAGES),
            q=parts,
            widened=parts if format.is_quantized else None,
            weights=mosaic.swizzled_smem((ROWS, TILE), dtype),
            vectors=plgpu.SMEM((3, ROWS), jnp.float32),
            meeting=plgpu.Barrier(num_arrivals=2),
        )

    @property
    def warpgroup(self) -> jax.Array:
        return lax.axis_index("warpgroup")

    def own_half(self, size: int) -> pl.Slice:
        return pl.ds(pl.multiple_of(self.warpgroup * (size // 2), size // 2), size // 2)

    def meet(self) -> None:
        """Waits for the other warpgroup. What either did to shared memory comes before what either does next."""
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.smem.meeting)
        plgpu.barrier_wait(self.smem.meeting)

    def start_prefetch(self, first: Cursor) -> Cursor:
        cursor = first
        for index in range(STAGES):
            self.fetch(self.tiles.look_up(cursor), index)
            cursor = self.tiles.advance(cursor)
        self.store_signs()
        return cursor

    def fetch(self, tile: Tile, index: jax.Array | int) -> None:
        """Starts to copy the partition's tile `index`, if it has so many."""
        is_due = (self.warpgroup == 1) & (index < self.partition.tiles)
        pl.when(is_due)(lambda: self.smem.pipeline.fetch(self.tiles, tile, index % STAGES))

    def attend(self, progress: Progress, write: Write) -> Progress:
        block, done = progress.cursor.block, progress.tiles_done
        count, _, after = self.measure_split(progress)
        positions, *modifiers = (
            self.by_query(x, block) for x in (self.gmem.positions, self.gmem.dot_offset, self.gmem.slopes)
        )
        # Without a modifier, one factor takes a product all the way to a base-2 logit.
        q_scale = self.store_q(block) * (1.0 if self.has_score_modifier else float(self.scoring.scale) * LOG2_E)
        by_query = jax.tree.map(lambda x: spread(x, self.scores_shape, 0), (positions, *modifiers, q_scale))
        split = Split(progress.cursor, done, *by_query)
        # The sums start at 0, or at NaN for a real query of NaN, so that it gives NaN even if it sees no key.
        sums = Sums(mosaic.full((ROWS,), LOWEST, PER_ROW), jnp.where(positions == NOWHERE, 0.0, q_scale * 0))
        start = mosaic.full((ROWS, self.format.value_dim // 2), 0), sums, progress.prefetch
        out, sums, prefetch = lax.fori_loop(0, count, functools.partial(self.process_tile, split), start)
        write(*self.normalize(out, sums))
        return Progress(done + count, progress.split + 1, after, prefetch)

    def store_q(self, block: jax.Array) -> jax.Array:
        """Leaves the queries in shared memory, in the basis of the tiles, and returns each one's scale."""
        format, smem, own = self.format, self.smem, self.own_half(self.format.value_dim)

        def load_part(channels: pl.Slice) -> jax.Array:
            q = load(self.gmem.q.at[block, 0, self.head, :, channels], WGMMA).astype(jnp.float32)
            if self.gmem.key_scale is None:
                return q
            return q * spread(load(self.gmem.key_scale.at[self.tiles.kv_head, channels], PER_COLUMN), q.shape, 1)

        rotary, latent = load_part(pl.ds(format.value_dim, format.key_dim)), load_part(own)
        mosaic.store(smem.vectors.at[self.warpgroup], jnp.maximum(_row_scales(rotary), _row_scales(latent)))
        self.meet()
        scale = jnp.maximum(*(load(smem.vectors.at[i], PER_ROW) for i in range(2)))
        rotary, latent = (scale_rows(x, 1 / scale) for x in (rotary, latent))
        if format.is_conditioned:
            rotary, latent = self.hadamard(rotary), self.hadamard(latent) * BUTTERFLY_SCALE
        pl.when(self.warpgroup == 0)(lambda: mosaic.store(smem.q.rotary, rotary.astype(smem.q.rotary.dtype)))
        smem.q.latent[:, own] = latent.astype(smem.q.latent.dtype)
        self.meet()
        return scale

    def process_tile(self, split: Split, i: jax.Array, state: State) -> State:
        (out, sums, prefetch), smem, index = state, self.smem, split.tiles_before + i
        # These look-ups load from global memory, so they come before the wait and overlap it.
        tile, stage = self.tiles.look_up(Cursor(split.first.block, split.first.nth + i)), index % STAGES
        upcoming, prefetch = self.tiles.look_up(prefetch), self.tiles.advance(prefetch)
        plgpu.barrier_wait(smem.pipeline.loaded.at[stage])
        keys = Parts(smem.pipeline.k_smem.at[stage], smem.pipeline.v_smem.at[stage])
        if smem.widened:
            self.widen(keys, smem.widened)
            keys = smem.widened
        sums = lax.cond(self.warpgroup == 0, lambda: self.weigh(split, tile, stage, keys, sums), lambda: sums)
        self.meet()
        values = keys.latent.at[:, self.own_half(self.format.value_dim)]
        if not self.format.is_quantized:
            self.zero_unused_slots(tile, [values.at[:, pl.ds(x, PIECE)] for x in range(0, values.shape[1], PIECE)])
        out = scale_rows(out, load(smem.factors, PER_ROW))
        out = pl.run_state(lambda out: plgpu.wgmma(out, smem.weights, values))(plgpu.ACC.init(out))
        self.meet()
        self.fetch(upcoming, index + STAGES)
        return out, sums, prefetch

    def widen(self, stored: Parts, widened: Parts) -> None:
        """Converts a tile to float16, without its scales. Each warpgroup takes half of the tokens."""
        tokens = self.own_half(TILE)

        def read(ref: Ref) -> jax.Array:
            return inline.to_float16(load(ref.at[tokens], BY_TOKEN), BY_TOKEN)

        mosaic.store(widened.rotary.at[tokens], read(stored.rotary))
        low, high = mosaic.split(read(stored.latent), 2, axis=1)
        if self.format.is_conditioned:
            low, high = low + high, low - high
        mosaic.store(widened.latent.at[tokens], jnp.concatenate([low, high], axis=1))
        self.meet()

    def weigh(self, split: Split, tile: Tile, stage: jax.Array, keys: Parts, sums: Sums) -> Sums:
        """Leaves the tile's weights in shared memory, with the factors that rescale the output to match them."""
        smem, shape = self.smem, self.scores_shape
        pairs = [(q, k.transpose((1, 0))) for q, k in zip(smem.q, keys, strict=True)]
        is_unmasked = self.is_unmasked(split.first.block, tile)
        if self.format.is_quantized:
            rotary, latent = (_products(pair) for pair in pairs)
            scales = self.tiles.load_scales(smem.pipeline.scales_smem.at[stage], PER_COLUMN)
            k_scale, v_scale = (spread(x, shape, 1) for x in scales)
            dots = (rotary * k_scale + latent * v_scale) * split.q_scale
        else:
            dots = _products(*pairs) * split.q_scale
        log_weights = logits = lax.cond(is_unmasked, lambda: dots, lambda: self.score(split, tile, dots))
        if self.format.is_quantized:
            # A key's weight is its probability times its value's scale. An unused slot's scale may be NaN.
            log_weights += jnp.log2(jnp.where(v_scale < jnp.inf, jnp.maximum(v_scale, MIN_SCALE), 1.0))
        new_max = jnp.maximum(sums.running_max, log_weights.max(axis=1) - LOG2_MAX_WEIGHT)
        weights, probabilities = (jnp.exp2(x - spread(new_max, shape, 0)) for x in (log_weights, logits))
        rescale = jnp.exp2(sums.running_max - new_max)
        smem.weights[...] = weights.astype(smem.weights.dtype)
        mosaic.store(smem.factors, rescale)
        return Sums(new_max, sums.running_sum * rescale + rows.partial_sums(probabilities))

    def is_unmasked(self, block: jax.Array, tile: Tile) -> jax.Array | bool:
        """Whether the tile's scaled dots are its logits, as in nearly every tile of a long row."""
        if self.has_score_modifier or self.scoring.sliding_window or self.gmem.tree_positions is not None:
            return False
        positions = self.own_slice(self.gmem.positions, block)
        earliest = jnp.minimum(positions[0, 0], positions[0, self.schedule.queries - 1])  # NOWHERE, if any is padding
        return self.tiles.is_whole(tile) & (tile.first_slot + TILE <= earliest)

    def score(self, split: Split, tile: Tile, dots: jax.Array) -> jax.Array:
        keys = self.describe_keys(split, tile)
        return self.with_positions(functools.partial(self.logits, dots, split, keys.bias), split, keys)

    def normalize(self, out: jax.Array, sums: Sums) -> tuple[jax.Array, jax.Array]:
        """The warpgroup's half of the result, and the log-sum-exp, which only the first has."""
        total = rows.complete_sums(sums.running_sum)
        pl.when(self.warpgroup == 0)(lambda: mosaic.store(self.smem.factors, reciprocal_or_zero(total)))
        self.store_signs()
        self.meet()
        factors = load(self.smem.factors, PER_ROW)
        if self.format.is_conditioned:
            scale = _row_scales(out)
            out, factors = self.hadamard(scale_rows(out, 1 / scale)), factors * scale * BUTTERFLY_SCALE
        return scale_rows(out, factors), sums.running_max + jnp.log2(total)

    def store_signs(self) -> None:
        """For `hadamard`, after the next `meet`. They stay until the next tile's weights replace them."""
        weights = self.smem.weights
        if self.format.is_conditioned:
            pl.when(self.warpgroup == 0)(lambda: mosaic.store(weights, piece_signs(PIECE).astype(weights.dtype)))

    def hadamard(self, x: jax.Array) -> jax.Array:
        """The transform of each row, which must fit float16's range."""
        pieces = hadamard_across(mosaic.split(x, x.shape[1] // PIECE, axis=1), x.shape[1])
        return jnp.concatenate([_products((x.astype(jnp.float16), self.smem.weights)) for x in pieces], axis=1)

    def write(self, results: Results, index: jax.Array, out: jax.Array, lse: jax.Array, is_partial: bool) -> None:
        own = self.own_half(self.format.value_dim)
        mosaic.store(results.out.at[index, 0, self.head, :, own], out.astype(results.out.dtype))
        pl.when(self.warpgroup == 0)(lambda: mosaic.store(results.lse.at[index, self.head], lse))


def _products(*pairs: tuple[Ref | jax.Array, Ref]) -> jax.Array:
    """The sum of `a @ b` over the pairs, each of which gives `[ROWS, 64]`."""

    def on_tensor_cores(acc: Ref) -> jax.Array:
        for a, b in pairs:
            plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(on_tensor_cores, plgpu.ACC((ROWS, 64), jnp.float32))


def _row_scales(x: jax.Array) -> jax.Array:
    """Each row's largest magnitude, rounded down to a power of two so that dividing by it is exact. NaN gives inf."""
    largest = jnp.maximum(jnp.abs(x).max(axis=1), MIN_SCALE)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(largest, jnp.int32) & 0x7F800000, jnp.float32)
