"""`dense_attention`: attention over whole sequences, with no cache. It is differentiable, for training."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, ScalarLike

from jaxattn.attention.backends import Choice, DenseBackend, DenseImplementation, choose_dense
from jaxattn.attention.options import LogitSizes, Options
from jaxattn.attention.scoring import ScoringOptions
from jaxattn.attention.training.nonfinite import contained
from jaxattn.attention.training.segments import Segments
from jaxattn.attention.training.sharding import Division, left_to_compiler, obstacle_to_division, vary_alike
from jaxattn.checks import as_float_array, as_segment_ids, check_shape
from jaxattn.device import mesh


def dense_attention(
    q: Float[ArrayLike, "batch q_len q_heads head_dim"],
    k: Float[ArrayLike, "batch q_len kv_heads head_dim"],
    v: Float[ArrayLike, "batch q_len kv_heads value_dim"],
    *,
    segment_ids: Int[ArrayLike, "batch q_len"] | None = None,
    scale: float | None = None,
    is_causal: bool = True,
    sliding_window: int | None = None,
    num_sink_tokens: int = 0,
    sink_logits: Float[ArrayLike, "#q_heads"] | ScalarLike | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: Float[ArrayLike, "#q_heads"] | ScalarLike | None = None,
    bias: ArrayLike | None = None,
    implementation: DenseImplementation | None = None,
) -> Float[Array, "batch q_len q_heads value_dim"]:
    """Self-attention over whole sequences. Each segment gets what `paged_attention` gives it in a row of its own.

    It is differentiable in every array of floats, and its memory is linear in the tokens.

    Args:
        q, k, v: Rotated queries and keys, and values. Keys and values are rounded to the type of `q`.
        segment_ids: The tokens of a row that have one id form a sequence, with positions from 0. By default the whole
            row does. A negative id marks padding, which may hold anything, gives zeros and gets no gradient.
        scale, is_causal, sliding_window, num_sink_tokens, sink_logits, logits_soft_cap, alibi_slopes: As for
            `paged_attention`.
        bias: Added to the logits. It broadcasts to `[batch, q_heads, q_len, q_len]`, counted along the whole row.
        implementation: "cudnn", "mosaic" for Hopper's kernels, or "xla". None picks the first that applies; on
            several devices the first two take a mesh. Only "xla" has forward-mode and higher derivatives.
    """
    q, k, v = map(jnp.asarray, (q, k, v))
    check_shape("q", q, batch=None, q_len=None, q_heads=None, head_dim=None)
    batch, q_len, q_heads, head_dim = q.shape
    check_shape("k", k, batch=batch, q_len=q_len, kv_heads=None, head_dim=head_dim)
    kv_heads = k.shape[2]
    check_shape("v", v, batch=batch, q_len=q_len, kv_heads=kv_heads, value_dim=None)
    if q_heads % kv_heads:
        raise ValueError(
            f"{q_heads=} is not a multiple of {kv_heads=}; check that q is [batch, q_len, q_heads, head_dim]"
        )
    scoring = ScoringOptions(
        scale=scale,
        is_causal=is_causal,
        sliding_window=sliding_window,
        num_sink_tokens=num_sink_tokens,
        logits_soft_cap=logits_soft_cap,
    )
    sizes = LogitSizes(batch, q_heads, q_len, q_len)
    options = Options.checked(
        scoring.for_heads(head_dim), sizes, sink_logits=sink_logits, alibi_slopes=alibi_slopes, bias=bias
    )
    ids = None if segment_ids is None else as_segment_ids(segment_ids, (batch, q_len))
    return attend(q, k, v, options, segment_ids=ids, implementation=implementation)


def attend(
    q: Float[Array, "batch q_len q_heads head_dim"],
    k: Float[Array, "batch q_len kv_heads head_dim"],
    v: Float[Array, "batch q_len kv_heads value_dim"],
    options: Options,
    *,
    segment_ids: Int[Array, "batch q_len"] | None = None,
    head_axis: mesh.Axis = None,
    implementation: DenseImplementation | None = None,
) -> Float[Array, "batch q_len q_heads value_dim"]:
    """`dense_attention` of checked arguments, for layers. `head_axis` splits the heads."""
    dtype, q = q.dtype, as_float_array("q", q)
    k, v = as_float_array("k", k).astype(q.dtype), as_float_array("v", v).astype(q.dtype)
    backends = choose_dense(implementation, q, v, options, has_segments=segment_ids is not None)
    if q.size == 0:
        return jnp.zeros((*q.shape[:-1], v.shape[-1]), dtype)
    return _attend(q, k, v, options, segment_ids, head_axis=head_axis, backends=backends).astype(dtype)


@jax.jit(static_argnames=("head_axis", "backends"))
@jax.named_scope("dense_attention")
def _attend(
    q: Array,
    k: Array,
    v: Array,
    options: Options,
    segment_ids: Array | None,
    *,
    head_axis: mesh.Axis,
    backends: Choice[DenseBackend],
) -> Array:
    q, k, v, options, segment_ids = vary_alike((q, k, v, options, segment_ids))

    def run(backend: DenseBackend) -> Array:
        def on_device(q: Array, k: Array, v: Array, options: Options, segment_ids: Array | None) -> Array:
            return contained(backend.attend, q, k, v, options, Segments.of(segment_ids, q.shape[:2]))

        if obstacle_to_division(q):  # Then only plain JAX was chosen.
            return left_to_compiler(on_device, q, k, v, options, segment_ids)
        division = Division.of(q, head_axis, maps_auto_axes=not backend.is_plain_jax)
        return division.run(on_device, q, k, v, options, segment_ids)

    return backends.run(run)
