"""Lays query blocks out for a decode kernel, launches it, and lays its results back."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxattn.attention.blocks import QueryBlocks
from jaxattn.attention.kernels.decode import bundles
from jaxattn.attention.kernels.decode.combine import merge_splits
from jaxattn.attention.kernels.decode.cta import DecodeCTA
from jaxattn.attention.kernels.decode.latent import LatentCTA
from jaxattn.attention.kernels.decode.partition import Operands, PartitionCTA
from jaxattn.attention.kernels.decode.stream_k import Schedule, plan
from jaxattn.attention.kernels.padding import pad_to, padded_bias, padded_key_scale, query_channels
from jaxattn.attention.options import Options
from jaxattn.cache import append_kernel
from jaxattn.cache.append_kernel import Writer
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.cache.kv_cache import KVCache
from jaxattn.device import card

LATENT_WIDTH = 8  # tokens of a block; `wide_cta` may have to take it, and has room for 16 queries


@dataclasses.dataclass(frozen=True)
class DecodeKernel:
    """A decode kernel, as the table of backends takes it."""

    cta: type[DecodeCTA]
    wide_cta: type[DecodeCTA] | None = None  # for latent caches, and heads over 256 channels
    latent_cta: type[LatentCTA] | None = None  # for many queries over a latent cache

    def unsupported(self, format: CacheFormat) -> str | None:
        """Why the kernel cannot read such a cache, if it cannot."""
        if format.dtype == jnp.float32:
            return "a float32 cache (it reads 4-, 8- and 16-bit ones)"
        if format.dtype == jnp.float8_e4m3fn and card.lacks_fp8():
            return "an fp8 cache on an Ampere GPU (its tensor cores take int8 and 16-bit ones)"
        if format.strip not in (16, 32, TILE):
            return f"page_size={format.page_size} (it takes 16, 32 and multiples of 64)"
        if format.value_dim > format.head_dim:
            return f"value_dim={format.value_dim} (it takes up to head_dim={format.head_dim})"
        if not format.is_wide:
            return self.cta.unsupported(format)
        if self.wide_cta is None:
            what = "a latent cache" if format.is_latent else f"head_dim={format.head_dim}"
            return f"{what} (only Hopper's kernel takes latent caches and heads over 256, and only some sizes)"
        return self.wide_cta.unsupported(format)

    def max_width(self, group: int, format: CacheFormat) -> int:
        """The most query tokens that a block may have."""
        if format.is_latent and self.latent_cta:
            return max(1, min(self.latent_cta.max_queries(format.head_dim) // group, LATENT_WIDTH))
        return max(1, self.cta.max_queries(format.head_dim) // group)

    def can_append(self, format: CacheFormat, group: int) -> bool:
        """Whether `attend` takes a `writer`. One CTA must have all the queries of a KV head."""
        return append_kernel.fits(format) and not format.is_wide and group <= self.cta.max_queries(format.head_dim)

    def bundle_size(self, rows: int, group: int, format: CacheFormat, options: Options) -> int:
        """How many of these rows, of one token each, it takes as one block (bundles.py)."""
        needs_positions = any(x is not None for x in (options.scoring.window, options.alibi_slopes, options.bias))
        if rows < bundles.MIN_ROWS or needs_positions or options.batch_invariant:
            return 1
        if format.is_wide or format.page_size > TILE:
            return 1
        most = bundles.QUERIES // group
        return max((size for size in range(1, most + 1) if rows % size == 0), default=1)

    def _choose_cta(self, q: jax.Array, cache: KVCache, options: Options) -> type[PartitionCTA]:
        _, width, q_heads, _ = q.shape
        # Under batch_invariant a token must meet the same kernel in a block of any width.
        queries = q_heads // cache.kv_heads * (1 if options.batch_invariant else width)
        if self.latent_cta and self.latent_cta.suits(cache.format, queries, q.dtype):
            return self.latent_cta
        return self.wide_cta if self.wide_cta and cache.format.is_wide else self.cta

    def attend(
        self, blocks: QueryBlocks, cache: KVCache, options: Options, dtype: DTypeLike, writer: Writer | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The output and log-sum-exp of each block. A `writer` has the new token of each, which the cache lacks."""
        count, width, q_heads, _ = blocks.q.shape
        is_regular = width == 1 and blocks.is_used is None and blocks.tree_positions is None
        size = self.bundle_size(count, q_heads // cache.kv_heads, cache.format, options) if is_regular else 1
        if size == 1:
            return self._attend(blocks, cache, options, dtype, writer)
        assert writer is None, "`can_append` leaves bundles to the append kernel"
        # A row's one token sees all of the row, so the masks say everything.
        options = dataclasses.replace(options, scoring=dataclasses.replace(options.scoring, is_causal=False))
        results = self._attend(bundles.bundle(blocks, size, cache.page_size), cache, options, dtype, None)
        return jax.tree.map(lambda x: x.reshape(count, 1, *x.shape[2:]), results)

    def _attend(
        self, blocks: QueryBlocks, cache: KVCache, options: Options, dtype: DTypeLike, writer: Writer | None
    ) -> tuple[jax.Array, jax.Array]:
        (count, width, q_heads, _), format = blocks.q.shape, cache.format
        cta = self._choose_cta(blocks.q, cache, options)
        scoring, slopes = options.scoring, options.alibi_slopes
        schedule = Schedule.choose(blocks, cache, options, cta, appends=writer is not None)
        group, padded_group = q_heads // cache.kv_heads, schedule.heads // cache.kv_heads * schedule.queries // width

        def by_cta(x: jax.Array) -> jax.Array:
            """`[blocks, width, q_heads, n]` as `[blocks, heads, queries, n]`. For one token, it is a view."""
            if x.shape[2] == 1:
                x = jnp.broadcast_to(x, (len(x), width, schedule.queries // width, x.shape[3]))
                return x.reshape(len(x), 1, schedule.queries, -1)
            x = jnp.broadcast_to(x, (len(x), width, *x.shape[2:])).reshape(len(x), width, cache.kv_heads, group, -1)
            x = pad_to(x, 3, padded_group).reshape(len(x), width, schedule.heads, -1, x.shape[-1])
            return x.swapaxes(1, 2).reshape(len(x), schedule.heads, schedule.queries, -1)

        def by_head(x: jax.Array) -> jax.Array:
            """The inverse of `by_cta`."""
            x = x.reshape(count, schedule.heads, width, -1, x.shape[-1]).swapaxes(1, 2)
            x = x.reshape(count, width, cache.kv_heads, padded_group, -1)[:, :, :, :group]
            return x.reshape(count, width, q_heads, -1)

        def in_columns(x: jax.Array) -> jax.Array:
            """`[blocks, width, q_heads, n]` as `[blocks, heads, n, columns]`."""
            return pad_to(by_cta(x).mT, 3, schedule.columns)

        def per_query(x: jax.Array | None) -> jax.Array | None:
            return None if x is None else in_columns(x[..., None])

        bias, tree = padded_bias(blocks, cache.page_size), None
        if blocks.tree_positions is not None:
            tree = jnp.pad(in_columns(blocks.tree_positions[:, :, None]), ((0, 0), (0, 0), (TILE, TILE), (0, 0)))
        q = pad_to(by_cta(pad_to(blocks.q, 3, query_channels(format))), 2, schedule.stored_queries)
        q = q.reshape(count, schedule.heads, schedule.stored_tokens, -1, q.shape[3]).swapaxes(1, 2)
        if writer:  # As one array, the queries, keys and values come from one fusion.
            kv = [pad_to(x, 2, q.shape[4])[:, None, :, None] for x in writer.kv]
            q = jnp.concatenate([q, *kv], axis=3, dtype=jnp.float32)
            blocks = dataclasses.replace(blocks, span=blocks.span._replace(end=jnp.maximum(blocks.span.end - 1, 0)))
        block_plan, partitions, split_tiles, merges = plan(blocks, scoring, schedule)
        operands = Operands(
            q=q,
            key_scale=padded_key_scale(cache),
            page_table=blocks.page_table,
            tile_masks=blocks.tile_masks,
            block_plan=block_plan,
            partitions=partitions,
            split_tiles=split_tiles,
            places=writer.places if writer else None,
            positions=per_query(blocks.positions[..., None]),
            slopes=per_query(None if slopes is None else slopes[None, None]),
            dot_offset=per_query(blocks.dot_offset),
            bias=None if bias is None else in_columns(bias),
            tree_positions=tree,
        )
        final, partials = cta.launch(operands, cache, scoring, schedule, dtype, writer)
        out, lse = merge_splits(final, partials, merges, schedule)
        out = out.swapaxes(1, 2).reshape(count, schedule.heads, -1, schedule.channels)
        out = out[:, :, : schedule.queries, : format.value_dim]  # `by_head` swaps back, and XLA drops both swaps.
        return by_head(out), by_head(lse[:, :, : schedule.queries, None])[..., 0] * math.log(2)
