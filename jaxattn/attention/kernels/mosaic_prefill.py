"""The long rows of "mosaic_prefill": lays their query blocks out for the prefill kernel, and its results back."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxattn.attention.blocks import QueryBlocks
from jaxattn.attention.kernels.mosaic import pad_to
from jaxattn.attention.kernels.prefill import Operands, attend_blocks, wide_dtype
from jaxattn.attention.kernels.schedule import BlockPlan, count_tiles, round_up
from jaxattn.attention.scoring import Scoring
from jaxattn.cache.conditioning import piece_signs
from jaxattn.cache.kv_cache import TILE, KVCache


def width(head_dim: int) -> int:
    """Query tokens of a block. Their outputs take half of a worker's registers."""
    return 128 if head_dim <= 128 else 64


def attend(
    q: jax.Array, blocks: QueryBlocks, cache: KVCache, slopes: jax.Array | None, scoring: Scoring, dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """The output and log-sum-exp of each block in use.

    The kernel reads `q` where it lies, since a copy into blocks would be sized for the most ragged batch possible.
    """
    q = q.reshape(-1, *q.shape[-2:])
    if blocks.is_used is not None:  # then a block may reach past the last token
        q = pad_to(q, 0, len(q) + blocks.positions.shape[1])
    bias = None
    if blocks.bias is not None:
        keys = blocks.page_table.shape[1] * cache.page_size
        bias = pad_to(jnp.broadcast_to(blocks.bias, (*blocks.bias.shape[:3], keys)), 3, round_up(keys, TILE))
    operands = Operands(
        q=pad_to(q, 2, round_up(cache.head_dim, 64)),
        first_token=blocks.first_token,
        page_table=blocks.page_table,
        block_plan=_plan(blocks, scoring),
        clear_slots=_clear_slots(blocks, scoring, cache.page_size),
        signs=cache._conditioning and piece_signs(cache.head_dim).astype(wide_dtype(cache)),
        positions=blocks.positions,
        slopes=slopes,
        dot_offset=None if blocks.dot_offset is None else blocks.dot_offset.mT,
        bias=None if bias is None else bias.swapaxes(1, 2),
    )
    out, lse = attend_blocks(operands, cache, scoring, dtype)
    return out[..., : cache.head_dim], lse.mT * math.log(2)


def _plan(blocks: QueryBlocks, scoring: Scoring) -> jax.Array:
    """No block is cut into parts, and none has a tree."""
    tiles, skipped = count_tiles(blocks, scoring)
    zeros = jnp.zeros_like(tiles)
    return jnp.stack(BlockPlan(zeros, zeros, tiles, skipped, *blocks.span, zeros), axis=1)


def _clear_slots(blocks: QueryBlocks, scoring: Scoring, page_size: int) -> jax.Array:
    """The start and end of a stretch of slots that all of a block's queries see."""
    start, end, dropped = blocks.span
    first, last = blocks.positions[:, 0], blocks.positions.max(axis=1)
    if scoring.is_causal:
        end = jnp.minimum(end, jnp.maximum(first + 1, dropped) - dropped)
    if scoring.sliding_window is not None:
        start = jnp.maximum(scoring.window_start(last), dropped) - dropped
        start = jnp.maximum(start, scoring.sink_chunks(page_size) * page_size)
    return jnp.stack([start, end], axis=1)
