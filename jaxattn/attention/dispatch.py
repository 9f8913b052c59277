"""The steps that all implementations share, from checked arguments to the caller's result."""

import functools
import math
from types import ModuleType

import jax
import jax.numpy as jnp

from jaxattn import gpu, hopper
from jaxattn.attention import kernels, xla
from jaxattn.attention.blocks import into_blocks
from jaxattn.attention.implementations import Implementation
from jaxattn.attention.kernels import mosaic_mma
from jaxattn.attention.merge import add_sinks
from jaxattn.attention.scoring import NOWHERE, Scoring
from jaxattn.batch import Batch
from jaxattn.cache.kv_cache import KVCache

INVARIANT_WIDTH = 8  # query tokens of a block under batch_invariant


@functools.partial(jax.jit, static_argnames=("scoring", "batch_invariant", "implementation"))
@jax.enable_x64(False)  # the kernels count in int32
def attend(
    q: jax.Array,
    cache: KVCache,
    batch: Batch,
    sink_logits: jax.Array | None,
    slopes: jax.Array | None,
    bias: jax.Array | None,
    *,
    scoring: Scoring,
    batch_invariant: bool,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    dtype = q.dtype
    if q.size == 0:
        return q, jnp.zeros(q.shape[:-1], jnp.float32)

    dot_offset = None
    if cache._conditioning is not None:
        q = q.astype(jnp.float32)
        q, dot_offset = cache._conditioning.query(q), cache._conditioning.dot_offset(q)
    # An offset common to all keys only moves the log-sum-exp, unless a cap bends the logits.
    inner_offset, outer_offset = (None, dot_offset) if scoring.logits_soft_cap is None else (dot_offset, None)

    def attend_with(backend: ModuleType) -> tuple[jax.Array, jax.Array]:
        most = backend.max_width(q.shape[-2] // cache.kv_heads, cache.head_dim)
        width = _block_width(q.shape[:-2], len(batch.lengths), most, batch_invariant, backend is xla)
        blocks, unblock = into_blocks(q, inner_offset, bias, batch, scoring, cache.page_size, width)
        out_dtype = dtype if sink_logits is None else jnp.float32  # so that it is rounded once
        out, lse = backend.attend(blocks, cache, slopes, scoring, batch_invariant, out_dtype)
        out, lse = unblock(out, 0), unblock(lse, -math.inf)
        is_real = unblock(blocks.positions != NOWHERE, False)[..., None]
        if outer_offset is not None:
            lse += jnp.where(is_real, outer_offset * scoring.scale, 0)
        if sink_logits is not None:
            out, lse = add_sinks(out, lse, jnp.where(is_real, sink_logits, -jnp.inf))
        return out.astype(dtype), lse

    backend = {"xla": xla, "mosaic": kernels, "mosaic_mma": mosaic_mma}[implementation]
    if backend is not xla and (hopper.is_present() or gpu.capability()):
        return gpu.on_gpu_else(lambda: attend_with(backend), lambda: attend_with(xla))
    return attend_with(backend)


def _block_width(shape: tuple[int, ...], rows: int, most: int, batch_invariant: bool, is_xla: bool) -> int:
    if not batch_invariant:
        # Packed blocks are as wide as the mean row, so that padding at most doubles the work.
        return min(shape[1] if len(shape) == 2 else max(1, shape[0] // rows), most)
    # A row must be cut alike in every batch. XLA's sums also depend on a block's spare width; the kernel's do not.
    return min(INVARIANT_WIDTH, most) if is_xla else min(INVARIANT_WIDTH, most, shape[-1])
