"""Which of a backend's kernels takes each row, and how wide its query blocks are."""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxattn.attention.backends import Backend
from jaxattn.attention.blocks import ANY_SIZE, QueryBlocks, Unblock, into_blocks
from jaxattn.attention.kernels.prefill.launch import PrefillKernel
from jaxattn.attention.options import Options
from jaxattn.attention.scoring import NOWHERE
from jaxattn.batch import NewTokens
from jaxattn.cache.append_kernel import Writer
from jaxattn.cache.kv_cache import KVCache
from jaxattn.cache.slots import Writes
from jaxattn.device import card

INVARIANT_WIDTH = 8  # query tokens of a block under batch_invariant, for a backend whose sums vary with that
ONE, SEVERAL = range(1, 2), range(2, 2**31)  # new tokens of the rows for narrow blocks and for wide ones, in that mode
SHORT = 32  # new tokens of a row, up to which it takes the decode kernel and not the prefill kernel
BULK_TOKENS = 4096  # of a packed call; with fewer, copies cost little, and rows of drafts must stay short rows
DRAFT_TOKENS = 8  # of a row that is one block over a latent cache, whose one head has more queries than fit a CTA
MIXED_QUERIES = 8  # of a decode CTA beside the prefill kernel; up to here, a row of one token loses no speed


def can_append(
    backend: Backend, cache: KVCache, q: jax.Array, writes: Writes, new: NewTokens, options: Options
) -> bool:
    """Whether a decode kernel can append the new tokens as it attends. That takes a plain step of one for each row."""
    extras = options.bias, new.tree_mask, cache.split.sequence_axis
    is_plain = all(x is None for x in extras) and not (options.batch_invariant or new.batch.share_prefix)
    kernel, group = backend.fused_decode, q.shape[-2] // cache.kv_heads
    if kernel is None or not kernel.can_append(cache.format, group):
        return False
    is_bundled = kernel.bundle_size(len(q), group, cache.format, options) > 1
    return is_plain and not is_bundled and new.shape[1:] == (1,) and writes.suit_kernels


def longest_short_row(shape: tuple[int, ...], rows: int) -> int:
    """Short rows are copied into blocks. Among many prompt tokens, those should hold a quarter at most."""
    is_bulk = len(shape) == 1 and shape[0] >= max(BULK_TOKENS, 16 * rows)
    return min(shape[0] // rows // 4, SHORT) if is_bulk else SHORT


class Attended(NamedTuple):
    """Results by token, packed or padded as the queries are."""

    out: jax.Array
    lse: jax.Array
    is_real: jax.Array  # it broadcasts to `lse`

    @classmethod
    def of(cls, blocks: QueryBlocks, unblock: Unblock, out: jax.Array, lse: jax.Array) -> Self:
        return cls(unblock(out, 0), unblock(lse, -math.inf), _is_real(blocks, unblock))

    def or_else(self, other: "Attended") -> "Attended":
        """These results, and `other`'s for the remaining tokens."""
        out, lse = jnp.where(self.is_real[..., None], self.out, other.out), jnp.where(self.is_real, self.lse, other.lse)
        return Attended(out, lse, self.is_real | other.is_real)


def _is_real(blocks: QueryBlocks, unblock: Unblock) -> jax.Array:
    return unblock(blocks.positions != NOWHERE, False)[..., None]


@dataclasses.dataclass(frozen=True)
class Pass:
    """One pass of queries over their rows' pages. Sink logits are not part of it."""

    backend: Backend
    cache: KVCache
    q: jax.Array  # as the caller gave them
    dot_offset: jax.Array | None  # added to each q·k
    new: NewTokens
    options: Options
    dtype: DTypeLike  # of the output
    writer: Writer | None = None  # of the new tokens, if the cache lacks them; see `can_append`

    def run(self) -> Attended:
        if self.writer and (kernel := self.backend.fused_decode):
            blocks, unblock = self._blocks(1, ANY_SIZE)
            return Attended.of(
                blocks, unblock, *kernel.attend(blocks, self.cache, self.options, self.dtype, self.writer)
            )
        prefill, is_ragged = self.backend.prefill, self.new.batch.q_lengths is not None
        if self.options.batch_invariant:  # A token must meet the same kernel, whatever is fed with it.
            is_mixed = is_ragged and self.new.shape[-1] > SHORT and not self.backend.sums_vary_with_width
            return self._decode(SEVERAL).or_else(self._decode(ONE)) if is_mixed else self._decode(ANY_SIZE)
        if prefill is None or not self._suits(prefill):
            return self._decode(ANY_SIZE)
        if not is_ragged:
            return self._prefill(prefill, jax.lax.empty((*self.q.shape[:-1], self.cache.value_dim), self.dtype), SHORT)
        most, group = longest_short_row(self.new.shape, len(self.new.counts)), self.q.shape[-2] // self.cache.kv_heads
        short = self._decode(range(1, most + 1), width=max(1, MIXED_QUERIES // group))
        long = self._prefill(prefill, short.out, most)
        return long.or_else(short)._replace(out=long.out)

    def _prefill(self, kernel: PrefillKernel, out: jax.Array, longest_short: int) -> Attended:
        """Writes the long rows' outputs into `out`."""
        blocks, unblock = self._blocks(kernel.width, range(longest_short + 1, ANY_SIZE.stop))
        out, lse = kernel.attend(self.q, blocks, self.cache, self.options, out)
        return Attended(out, unblock(lse, -math.inf), _is_real(blocks, unblock))

    def _suits(self, prefill: PrefillKernel) -> bool:
        *shape, q_heads, _ = self.q.shape
        ctas = math.prod(shape[:-1]) * math.ceil(shape[-1] / prefill.width) * q_heads
        # The prefill kernel cannot split a row's keys, so a few CTAs would leave the card idle.
        fills_card = ctas > card.multiprocessors() // 4
        return prefill.reads(self.cache.format) and shape[-1] > SHORT and self.new.tree_mask is None and fills_card

    def _decode(self, sizes: range, width: int | None = None) -> Attended:
        blocks, unblock = self._blocks(width or self._decode_width(sizes), sizes)
        return Attended.of(blocks, unblock, *self.backend.decode.attend(blocks, self.cache, self.options, self.dtype))

    def _decode_width(self, sizes: range) -> int:
        *shape, q_heads, _ = self.q.shape
        group = q_heads // self.cache.kv_heads
        most = self.backend.decode.max_width(group, self.cache.format)
        if self.options.batch_invariant and self.backend.sums_vary_with_width:
            return INVARIANT_WIDTH
        if sizes in (ONE, SEVERAL):
            return 1 if sizes == ONE else most
        if self.cache.format.is_latent and len(shape) == 2 and shape[1] <= DRAFT_TOKENS:
            return shape[1]  # The kernel then gives each CTA fewer heads, and they read a tile from memory only once.
        # Packed blocks are as wide as the mean row, so that padding at most doubles the work.
        return min(shape[1] if len(shape) == 2 else max(1, shape[0] // len(self.new.counts)), most)

    def _blocks(self, width: int, sizes: range) -> tuple[QueryBlocks, Unblock]:
        return into_blocks(self.q, self.dot_offset, self.new, self.options, self.cache.page_size, width, sizes)
