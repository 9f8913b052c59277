"""Lays query blocks out for either prefill kernel, launches it, and lays its results back."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxattn.attention.blocks import QueryBlocks
from jaxattn.attention.kernels.padding import pad_to, padded_bias, padded_key_scale, query_channels, value_channels
from jaxattn.attention.kernels.prefill.queries import WIDTH, Operands, QueryPlan, Results
from jaxattn.attention.kernels.tiles import BlockPlan, count_tiles
from jaxattn.attention.options import Options
from jaxattn.attention.scoring import Scoring
from jaxattn.cache.format import CacheFormat
from jaxattn.cache.kv_cache import KVCache


@dataclasses.dataclass(frozen=True)
class PrefillKernel:
    """A prefill kernel, as the table of backends takes it."""

    launch: Callable[[Operands, KVCache, Scoring, Results], None]
    reads: Callable[[CacheFormat], bool]  # of the formats that the decode kernel takes, which gets the others' prompts
    width: int = WIDTH

    def attend(
        self, q: jax.Array, blocks: QueryBlocks, cache: KVCache, options: Options, out: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """`out`, which is by token as `q` is, with the blocks' tokens filled in; and each block's log-sum-exp.

        The kernel reads the caller's `q` in place. `blocks.q` would be a copy, sized for the most ragged batch
        possible, and so would an output by block.
        """
        scoring, format, channels = options.scoring, cache.format, query_channels(cache.format)
        q = q.reshape(-1, *q.shape[-2:])
        blocks, unsort = _shortest_first(blocks, scoring)
        bias = padded_bias(blocks, cache.page_size)
        plans = *_block_plan(blocks, scoring), *_query_plan(blocks, scoring, cache.page_size)
        operands = Operands(
            q=pad_to(q, 2, channels),
            key_scale=padded_key_scale(cache),
            blocks=jnp.column_stack([*plans, blocks.page_table]),
            slopes=options.alibi_slopes,
            dot_offset=None if blocks.dot_offset is None else blocks.dot_offset.mT,
            bias=None if bias is None else bias.swapaxes(1, 2),
        )
        results = Results(
            jax.new_ref(pad_to(out.reshape(*q.shape[:2], -1), 2, value_channels(format))),
            jax.new_ref(jax.lax.empty((len(blocks.positions), q.shape[1], WIDTH), jnp.float32)),
        )
        self.launch(operands, cache, scoring, results)
        filled, lse = map(jax.freeze, results)
        return filled[..., : format.value_dim].reshape(out.shape), unsort(lse).mT * math.log(2)


def _shortest_first(blocks: QueryBlocks, scoring: Scoring) -> tuple[QueryBlocks, Callable[[jax.Array], jax.Array]]:
    """Ragged blocks in order, and the way back. Kernels start from the last, so no long one is left to run alone."""
    if blocks.is_used is None:
        return blocks, lambda x: x
    order = jnp.argsort(count_tiles(blocks, scoring)[0])
    return jax.tree.map(lambda x: x[order] if len(x) > 1 else x, blocks), lambda x: x[jnp.argsort(order)]


def _block_plan(blocks: QueryBlocks, scoring: Scoring) -> BlockPlan:
    tiles, skipped = count_tiles(blocks, scoring)
    unused = jnp.zeros_like(tiles)
    return BlockPlan(unused, unused, tiles, skipped, *blocks.span, unused)


def _query_plan(blocks: QueryBlocks, scoring: Scoring, page_size: int) -> QueryPlan:
    start, end, dropped = blocks.span
    first, last = blocks.positions[:, 0], blocks.positions.max(axis=1)
    if scoring.is_causal:
        end = jnp.minimum(end, jnp.maximum(first + 1, dropped) - dropped)
    if scoring.sliding_window is not None:
        start = jnp.maximum(scoring.window_start(last), dropped) - dropped
        start = jnp.maximum(start, scoring.sink_chunks(page_size) * page_size)
    return QueryPlan(blocks.first_token, blocks.size, first, start, end)
