"""`DecoderAttention`: multi-head attention, whose query heads may share keys and values in groups."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import P, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from jaxattn.cache.key_statistics import Moments, after_rms_norm, key_mean_and_scale, projection_moments
from jaxattn.cache.split import check_query_heads
from jaxattn.checks import check_counts
from jaxattn.device import mesh
from jaxattn.nn.base import Attention, init_kernel, project_wide
from jaxattn.nn.options import AttentionOptions
from jaxattn.rotary import Rotary, apply_rotary, scale_queries


class DecoderAttention(Attention):
    """Self-attention for a decoder: projections, optional query and key norms, rotary embedding and attention.

    `layer(x)` is the differentiable pass over whole sequences, and `layer.extend` prefills and decodes with a paged
    cache, from tokens that are padded, `[batch, q_len]`, or packed, `[tokens]`.

    The parameters, where `group = q_heads // kv_heads`:

        qkv.kernel                  [features, kv_heads, group + 2, head_dim]: a KV head's queries, key and value
        qkv.bias                    [kv_heads, group + 2, head_dim], with `use_qkv_bias`
        q_norm.scale, k_norm.scale  [head_dim], with `use_qk_norm`
        sink_logits                 [q_heads], with `use_sink_logits`
        out.kernel                  [q_heads, head_dim, features]
        out.bias                    [features], with `use_out_bias`

    Args:
        rotary: The rotary embedding, or None for none.
        options: The window, scale and the like. The default is plain causal attention.
        use_qk_norm: Whether each head's query and key go through an RMS norm, with `norm_epsilon`, before rotation.
        use_sink_logits: Whether each query head learns a logit that takes a share of the softmax, starting from 0.
        dtype: The type of the computation. By default it is promoted from `x` and the parameters.
        param_dtype: The type of the parameters. If it is not `dtype`, every call converts them.
        head_axis: The axis, of the mesh that `jax.set_mesh` has set, that splits the heads of the parameters and of
            the caches. The parameters' shapes do not depend on it.
    """

    def __init__(
        self,
        features: int,
        q_heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        rotary: Rotary | None = None,
        options: AttentionOptions | None = None,
        use_qkv_bias: bool = False,
        use_out_bias: bool = False,
        use_qk_norm: bool = False,
        use_sink_logits: bool = False,
        norm_epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        head_axis: str | None = None,
        rngs: nnx.Rngs,
    ):
        check_counts(1, features=features, q_heads=q_heads, kv_heads=kv_heads, head_dim=head_dim)
        if q_heads % kv_heads:
            raise ValueError(f"q_heads={q_heads} is not a multiple of kv_heads={kv_heads}")
        if rotary is not None and rotary.head_dim != head_dim:
            raise ValueError(f"rotary.head_dim={rotary.head_dim} must be the layer's head_dim={head_dim}")
        check_query_heads(head_axis, q_heads, kv_heads)
        self.features, self.q_heads, self.kv_heads, self.head_dim = features, q_heads, kv_heads, head_dim
        self.rotary, self.head_axis = rotary, head_axis
        self.options = options or AttentionOptions()

        shared: dict[str, Any] = {"param_dtype": param_dtype, "rngs": rngs}
        norm = functools.partial(nnx.RMSNorm, head_dim, epsilon=norm_epsilon, dtype=jnp.float32, **shared)
        # Grouped by KV head, the fused kernel splits along one axis. With too few KV heads, the channels are split.
        fused = (kv_heads, q_heads // kv_heads + 2, head_dim)
        kv_axis = mesh.dividing(head_axis, kv_heads)
        fused_spec = kv_axis, None, None if kv_axis else mesh.dividing(head_axis, head_dim)
        linear: dict[str, Any] = {"dtype": dtype, "kernel_init": init_kernel, **shared}
        self.qkv = nnx.LinearGeneral(
            features,
            fused,
            use_bias=use_qkv_bias,
            kernel_metadata=mesh.weight_metadata(None, *fused_spec),
            bias_metadata=mesh.weight_metadata(*fused_spec),
            **linear,
        )
        self.q_norm = nnx.data(norm() if use_qk_norm else None)
        self.k_norm = nnx.data(norm() if use_qk_norm else None)
        self.sink_logits = nnx.data(nnx.Param(jnp.zeros(q_heads, param_dtype)) if use_sink_logits else None)
        self.out = nnx.LinearGeneral(
            (q_heads, head_dim),
            features,
            axis=(-2, -1),
            use_bias=use_out_bias,
            kernel_metadata=mesh.weight_metadata(head_axis, None, None),
            **linear,
        )

    @jax.jit
    def project(
        self,
        x: Float[ArrayLike, "*tokens features"],
        positions: Int[ArrayLike, "..."],
        seq_len: Int[ArrayLike, "..."] | None = None,
    ) -> tuple[
        Float[Array, "*tokens q_heads head_dim"],
        Float[Array, "*tokens kv_heads head_dim"],
        Float[Array, "*tokens kv_heads head_dim"],
    ]:
        """The queries, keys and values of `x`, ready for `append_kv` and `paged_attention`, whose result `out` takes.

        `positions` and `seq_len` are those of `apply_rotary`. Keys stay in float32 until a cache stores them: next to
        a bias of several hundred, as in Qwen2, bfloat16 would lose what tells one key from another.
        """
        x = self._checked_tokens(x)
        fused, dtype = project_wide(self.qkv, x)
        q, k, v = _unfuse(fused := self._by_head(fused, -3))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = _normed(fused, self.q_norm, self.k_norm)
        q = self._by_head(self._by_head(q, -3).reshape(*x.shape[:-1], self.q_heads, self.head_dim))
        if self.rotary is not None:
            q, k = (apply_rotary(heads, positions, self.rotary, seq_len) for heads in (q, k))
            q = scale_queries(q, positions, self.rotary)
        return q.astype(dtype), k, v.astype(dtype)

    def _cache_shape(self) -> dict[str, Any]:
        return {"kv_heads": self.kv_heads, "head_dim": self.head_dim}

    @jax.jit
    def _key_conditioning(self, input_gain: Array | None, input_bias: Array | None) -> tuple[Array, Array]:
        bias = None if self.qkv.bias is None else self.qkv.bias[...]
        moments = projection_moments(self.qkv.kernel[...], bias, input_gain, input_bias)
        mean, variance = (mesh.place(x, P()) for x in moments)
        queries, keys, _ = map(Moments, _unfuse(mean), _unfuse(variance))
        if self.q_norm is not None and self.k_norm is not None:
            q_gain, k_gain = jax.tree.leaves([self.q_norm, self.k_norm])
            queries, keys = after_rms_norm(queries, q_gain), after_rms_norm(keys, k_gain)
        return key_mean_and_scale(queries, keys, self.rotary)


def _unfuse(fused: Float[Array, "... kv_heads slots head_dim"]) -> tuple[Array, Array, Array]:
    """The queries, with their group axis, the keys and the values."""
    return fused[..., :-2, :], fused[..., -2, :], fused[..., -1, :]


def _normed(fused: Float[Array, "... kv_heads slots head_dim"], q_norm: Any, k_norm: Any) -> tuple[Array, Array]:
    """The queries and keys after their norms, which share their launches unless the user has put in another kind."""
    q, k, _ = _unfuse(fused)
    if any(type(norm) is not nnx.RMSNorm or norm.scale is None for norm in (q_norm, k_norm)):
        return q_norm(q), k_norm(k)
    heads, epsilons = fused[..., :-1, :], np.float32([q_norm.epsilon] * q.shape[-2] + [k_norm.epsilon])
    heads *= lax.rsqrt(_mean_square(heads) + lax.broadcast_to_rank(epsilons, heads.ndim - 1))[..., None]

    def with_gain(x: Array, norm: Any) -> Array:
        return x * lax.broadcast_to_rank(norm.scale[...].astype(x.dtype), x.ndim)

    return with_gain(heads[..., :-1, :], q_norm), with_gain(heads[..., -1, :], k_norm)


def _mean_square(x: Array) -> Array:
    """Of the last axis. Adding its quarters first gives each of XLA's threads four loads in flight rather than one."""
    quarters = jnp.split(x, math.gcd(x.shape[-1], 4), axis=-1)
    return functools.reduce(jnp.add, map(jnp.square, quarters)).sum(axis=-1) / x.shape[-1]
