"""A CTA of one warpgroup, with keys on the tensor cores' 64 rows and its few queries on their columns:

    dots = K · Qᵀ   [keys, columns]          out += Vᵀ · weights   [channels, columns]

Queries and weights pass through shared memory as terms (terms.py), and `out` stays in registers for a whole split.
"""

import abc
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxattn.attention.kernels import transpose
from jaxattn.attention.kernels.decode import hadamard, terms
from jaxattn.attention.kernels.decode.new_token import NewToken
from jaxattn.attention.kernels.decode.partition import Keys, PartitionCTA, Progress, Split, Write
from jaxattn.attention.kernels.decode.softmax import Key, Softmax, WeightedValues
from jaxattn.attention.kernels.softmax import LOG2_E
from jaxattn.attention.scoring import NOWHERE
from jaxattn.cache.append_kernel import Place, Token
from jaxattn.cache.format import CacheFormat
from jaxattn.cache.quantize import MIN_SCALE
from jaxattn.device import mosaic
from jaxattn.device.mosaic import PER_ROW, Ref, load, spread


class QueryPart(NamedTuple):
    """Channels that have a basis and a scale of their own. Over a latent cache a query has two parts."""

    channels: pl.Slice
    size: int  # without their padding
    terms_smem: Ref


class DecodeCTA(PartitionCTA):
    """A subclass says how tiles reach shared memory, and which tensor-core instruction multiplies them.

    Its `scratch` has `q_terms`, `piece_terms` and any `latent_terms`.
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

    def attend(self, progress: Progress, write: Write) -> Progress:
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
        write(*self.result(softmax, new_key))
        if new:  # Only now, or the fence in `write` would wait for these stores.
            new.store(self.head)
        return Progress(done + count, progress.split + 1, after, prefetch)

    def result(self, softmax: Softmax, new_key: Key | None) -> tuple[jax.Array, jax.Array]:
        if self.format.is_quantized:
            softmax = softmax._replace(out=transpose.deinterleave(softmax.out))
        out, lse = (softmax.add_key(new_key) if new_key else softmax).result()
        if self.format.has_hadamard_values:
            matrix, piece_terms = self.hadamard_matrix(), self.smem.piece_terms
            out = hadamard.transform(out, self.format.value_dim, matrix, piece_terms, self.cores)
        return out, lse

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
        logits = self.with_positions(functools.partial(self.logits, dots, split, keys.bias), split, keys)
        return softmax.add(logits, log_v_scale, weighted_values, terms.unit(self.format.dtype))
