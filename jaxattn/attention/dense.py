"""Attention over whole sequences, with no cache. It is differentiable, for training."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxattn.attention.merge import add_sinks
from jaxattn.attention.scoring import Scoring
from jaxattn.checks import as_broadcastable

QUERIES_PER_STEP = 512  # with recomputation in the backward pass, this keeps memory linear in the tokens


def dense_attention(
    q: Float[Array, "batch tokens q_heads head_dim"],
    k: Float[Array, "batch tokens kv_heads head_dim"],
    v: Float[Array, "batch tokens kv_heads head_dim"],
    *,
    scale: float | None = None,
    is_causal: bool = True,
    sliding_window: int | None = None,
    num_sink_tokens: int = 0,
    sink_logits: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    bias: ArrayLike | None = None,
) -> Float[Array, "batch tokens q_heads head_dim"]:
    """What `paged_attention` gives for the same options once `k` and `v` are appended to empty rows."""
    batch, tokens, q_heads, head_dim = q.shape
    scoring = Scoring.for_heads(
        head_dim,
        scale,
        is_causal=is_causal,
        sliding_window=sliding_window,
        num_sink_tokens=num_sink_tokens,
        logits_soft_cap=logits_soft_cap,
    )
    slopes = None if alibi_slopes is None else as_broadcastable("alibi_slopes", alibi_slopes, q_heads=q_heads)[:, None]
    sinks = None if sink_logits is None else as_broadcastable("sink_logits", sink_logits, q_heads=q_heads)
    biases = (
        None
        if bias is None
        else as_broadcastable("bias", bias, batch=batch, q_heads=q_heads, q_len=tokens, keys=tokens)
    )
    k, v, positions = k.astype(q.dtype), v.astype(q.dtype), jnp.arange(tokens)

    def one_token(token: tuple[jax.Array, jax.Array]) -> jax.Array:
        query, position = token
        grouped = query.reshape(batch, k.shape[2], -1, head_dim)
        dots = jnp.einsum("bhgd,bkhd->bhgk", grouped, k, preferred_element_type=jnp.float32)
        row_bias = None if biases is None else biases.at[:, :, position].get(mode="clip")
        logits = scoring.logits(dots.reshape(batch, q_heads, tokens), position, positions, None, slopes, row_bias)
        peak = lax.stop_gradient(jnp.maximum(logits.max(axis=-1), jnp.finfo(jnp.float32).min))
        p = jnp.exp(logits - peak[..., None])
        total = jnp.maximum(p.sum(axis=-1), 1e-9)  # it is 0 for a query that sees nothing, and otherwise at least 1
        weights = (p / total[..., None]).astype(v.dtype).reshape(dots.shape)
        out = jnp.einsum("bhgk,bkhd->bhgd", weights, v, preferred_element_type=jnp.float32).reshape(query.shape)
        return out if sinks is None else add_sinks(out, peak + jnp.log(total), sinks)[0]

    out = lax.map(jax.checkpoint(one_token), (q.swapaxes(0, 1), positions), batch_size=QUERIES_PER_STEP)
    return out.swapaxes(0, 1).astype(q.dtype)
