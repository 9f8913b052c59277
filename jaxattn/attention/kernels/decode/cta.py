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

from jaxattn.attention.kernels import transpose
from jaxattn.attention.kernels.decode import hadamard, terms
from jaxattn.attention.kernels.decode.new_token import NewToken
from jaxattn.attention.kernels.decode.softmax import Softmax, WeightedValues
from jaxattn.attention.kernels.decode.stream_k import Occupancy, Partition, Schedule
from jaxattn.attention.kernels.softmax import LOG2_E
from jaxattn.attention.kernels.tiles import Cursor, Tile, TileMap
from jaxattn.attention.scoring import NOWHERE, Scoring
from jaxattn.cache.append_kernel import Place, Token, Writer
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.cache.kv_cache import KVCache
from jaxattn.cache.quantize import MIN_SCALE
from jaxattn.device import mosaic
from jaxattn.device.mosaic import PER_ROW, WGMMA, Ref, load, spread


class Operands(NamedTuple):
    """The kernel's inputs. Among the last five, a `blocks` or `heads` axis may have size 1."""

    q: Ref  # [blocks, heads, queries, channels]; in a kernel that appends, the new key and value follow the queries
    key_scale: Ref | None  # [kv_heads, channels], of a conditioned cache
    page_table: Ref  # [blocks, max_pages]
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

    out: Ref  # [blocks or splits, heads, queries, channels]
    lse: Ref  # [blocks or splits, heads, columns]

    @classmethod
    def declare(cls, count: int, schedule: Schedule, dtype: DTypeLike) -> "Results":
        return cls(
            jax.ShapeDtypeStruct((count, schedule.heads, schedule.stored_queries, schedule.channels), dtype),
            jax.ShapeDtypeStruct((count, schedule.heads, schedule.columns), jnp.float32),
        )


class Progress(NamedTuple):
    """A CTA's state between splits."""

    tiles_done: jax.Array
    split: jax.Array
    cursor: Cursor
    prefetch: Any  # the subclass's record of the tiles that it has asked for


class QueryPart(NamedTuple):
    """Channels that have a basis and a scale of their own. Over a latent cache a query has two parts."""

    channels: pl.Slice
    size: int  # without their padding
    terms_smem: Ref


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
        self.tiles = TileMap(cache, scoring, kv_head, kv_gmem, gmem.page_table, gmem.block_plan)

    @staticmethod
    @abc.abstractmethod
    def scratch(operands: Operands, format: CacheFormat, schedule: Schedule, out_dtype: DTypeLike) -> Any:
        """Declares the shared memory."""

    @abc.abstractmethod
    def start_prefetch(self, first: Cursor) -> Any:
        """Starts loading the partition's first tiles, and returns the first `Progress.prefetch`."""

    @abc.abstractmethod
    def attend(self, progress: Progress) -> tuple[jax.Array, jax.Array, Progress]:
        """The next split's normalised output and log-sum-exp, and the state after it."""

    @abc.abstractmethod
    def write(self, results: Results, index: jax.Array, out: jax.Array, lse: jax.Array, is_partial: bool) -> None:
        """Stores what `attend` gave."""

    def run(self, final: Results, partials: Results) -> None:
        partition = self.partition
        first = Cursor(partition.block, partition.nth)
        prefetch = self.start_prefetch(first)

        def process_and_write(progress: Progress) -> Progress:
            out, lse, after = self.attend(progress)
            plan = self.tiles.read_plan(progress.cursor.block)
            lax.cond(
                plan.splits == 1,
                lambda: self.write(final, progress.cursor.block, out, lse, is_partial=False),
                lambda: self.write(partials, progress.split, out, lse, is_partial=True),
            )
            return after

        start = Progress(jnp.int32(0), partition.split, first, prefetch)
        lax.while_loop(lambda progress: progress.tiles_done < partition.tiles, process_and_write, start)
        if self.writer:
            self.writer.report(mosaic.load_record(Place, self.gmem.places, jnp.int32(0)), lax.axis_index("block") == 0)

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

    def with_positions(self, function: Callable[[jax.Array], jax.Array], block: jax.Array, keys: Keys) -> jax.Array:
        """Of the keys' positions. A tree puts a new token at its depth, or at NOWHERE for queries it is hidden from."""
        if self.gmem.tree_positions is None:
            return function(keys.positions)
        ref = self.own_slice(self.gmem.tree_positions, block)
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


class DecodeCTA(PartitionCTA):
    """One warpgroup, with keys on the tensor cores' 64 rows and its few queries on their columns:

        dots = K · Qᵀ   [keys, columns]          out += Vᵀ · weights   [channels, columns]

    Queries and weights pass through shared memory as terms (terms.py), and `out` stays in registers for a whole split.
    A subclass says how tiles reach shared memory, and which tensor-core instruction multiplies them. Its `scratch` has
    `q_terms`, `piece_terms` and any `latent_terms`.
    """

    cores: ClassVar[terms.TensorCores]

    @staticmethod
    def unsupported(format: CacheFormat) -> str | None:
        """What in the heads' sizes keeps it from reading such a cache, if anything."""
        sizes = f"head_dim={format.head_dim}"
        if format.value_dim != format.head_dim:
            sizes += f" with value_dim={format.value_dim}"
        if format.head_dim % 8 or format.value_dim % 8:
            return f"{sizes} (it takes multiples of 8)"
        if format.value_packing > 1 and (format.head_dim % 64 or format.value_dim not in (64, 128, 256)):
            return f"{sizes} in 4 bits (it takes 64, 128 and 256)"
        return None

    def prefetch_q(self, block: jax.Array) -> None:
        """Starts loading the next split's queries, on a card that can."""

    @abc.abstractmethod
    def load_q(self, block: jax.Array) -> Ref:
        """The block's slice of `Operands.q`, in a buffer of at least `columns` rows."""

    @abc.abstractmethod
    def hadamard_matrix(self) -> Ref | jax.Array:
        """What `hadamard.store_signs` stored, as an operand of the tensor cores."""

    @abc.abstractmethod
    def process_tile(self, split: Split, i: jax.Array, softmax: Softmax, prefetch: Any) -> tuple[Softmax, Any]:
        """Calls `add_tile` on the split's tile `i`, and starts loading a later tile."""

    def attend(self, progress: Progress) -> tuple[jax.Array, jax.Array, Progress]:
        softmax, after = self.process_split(progress)
        out, lse = softmax.result()
        if self.format.has_hadamard_values:
            matrix, piece_terms = self.hadamard_matrix(), self.smem.piece_terms
            out = hadamard.transform(out, self.format.value_dim, matrix, piece_terms, self.cores)
        return out, lse, after

    def process_split(self, progress: Progress) -> tuple[Softmax, Progress]:
        block, done, total = progress.cursor.block, progress.tiles_done, self.partition.tiles
        count, left_in_block, after = self.measure_split(progress)
        by_query = [self.by_query(x, block) for x in (self.gmem.positions, self.gmem.dot_offset, self.gmem.slopes)]
        positions, dot_offset, slope = jax.tree.map(lambda x: spread(x, self.scores_shape, 1), by_query)
        key_scales = [self.load_key_scale(part) for part in self.query_parts()]  # while the queries are on their way
        q_ref = self.load_q(block)
        new = self.load_new_token(q_ref, block, is_own=count == left_in_block)
        write_terms = functools.partial(self.write_q_terms, q_ref.at[: self.schedule.columns])
        qs, q_scales = zip(*map(write_terms, self.query_parts(), key_scales), strict=True)
        pl.when(done + count < total)(lambda: self.prefetch_q(after.block))
        split = Split(progress.cursor, done, positions, dot_offset, slope, *q_scales)
        # The sums start at 0, or at NaN for a real query of NaN, so that it gives NaN even if it sees no key.
        sums = jnp.where(positions == NOWHERE, 0.0, functools.reduce(jnp.add, q_scales) * 0)
        start = Softmax.start(self.schedule.channels, sums), progress.prefetch
        new_key = new.score(self.scoring, qs[0], *by_query) if new else None
        softmax, prefetch = lax.fori_loop(0, count, lambda i, carry: self.process_tile(split, i, *carry), start)
        if self.format.is_quantized:
            softmax = softmax._replace(out=transpose.deinterleave(softmax.out))
        if new and new_key:
            softmax = softmax.add_key(new_key)
            new.store(self.head)
        return softmax, Progress(done + count, progress.split + 1, after, prefetch)

    def load_new_token(self, q_ref: Ref, block: jax.Array, is_own: jax.Array) -> NewToken | None:
        if self.writer is None:
            return None
        token = Token.encode(self.format, *(q_ref.at[self.schedule.queries + i] for i in range(2)))
        return NewToken(token, mosaic.load_record(Place, self.gmem.places, block), is_own, self.writer)

    def query_parts(self) -> list[QueryPart]:
        format, every = self.format, pl.ds(0, self.gmem.q.shape[-1])
        if not format.is_latent:
            return [QueryPart(every, format.head_dim, self.smem.q_terms)]
        return [
            QueryPart(pl.ds(format.value_dim, every.size - format.value_dim), format.key_dim, self.smem.q_terms),
            QueryPart(pl.ds(0, format.value_dim), format.value_dim, self.smem.latent_terms),
        ]

    def load_key_scale(self, part: QueryPart) -> jax.Array | None:
        ref = self.gmem.key_scale
        return None if ref is None else load(ref.at[self.tiles.kv_head, part.channels], PER_ROW)

    def write_q_terms(self, q_ref: Ref, part: QueryPart, key_scale: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """Leaves the part's terms in the stored keys' basis. Returns the part in that basis, and its `Split` scale."""
        # The padding columns may hold anything, since no product or sum mixes columns.
        q = mosaic.load_transposed(q_ref.at[:, part.channels]).astype(jnp.float32)
        if key_scale is not None:
            q *= spread(key_scale, q.shape, 0)
            q = hadamard.transform(q, part.size, self.hadamard_matrix(), self.smem.piece_terms, self.cores)
        # Without a modifier, one factor takes a product all the way to a base-2 logit.
        factor = 1.0 if self.has_score_modifier else float(self.scoring.scale) * LOG2_E
        return q, spread(terms.write_scaled(part.terms_smem, q, self.cores) * factor, self.scores_shape, 1)

    def add_tile(
        self,
        softmax: Softmax,
        split: Split,
        keys: Keys,
        k: Ref | jax.Array,
        scales_smem: Ref,
        weighted_values: WeightedValues,
        latent_smem: Ref | None = None,
    ) -> Softmax:
        dots = terms.multiply(k, self.smem.q_terms.at[:, pl.ds(0, self.format.key_width)], self.cores) * split.q_scale
        v_scale: jax.Array | float = 1.0
        log_v_scale: jax.Array | float = 0.0
        if self.format.is_quantized:
            k_scale, v_scale = (spread(x, self.scores_shape, 0) for x in self.tiles.load_scales(scales_smem))
            dots *= k_scale
            log_v_scale = jnp.where(keys.positions == NOWHERE, 0.0, jnp.log2(jnp.maximum(v_scale, MIN_SCALE)))
        if latent_smem is not None and split.latent_scale is not None:
            dots += terms.multiply(latent_smem, self.smem.latent_terms, self.cores) * split.latent_scale * v_scale
        logits = self.with_positions(functools.partial(self.logits, dots, split, keys.bias), split.first.block, keys)
        return softmax.add(logits, log_v_scale, weighted_values, terms.unit(self.format.dtype))
