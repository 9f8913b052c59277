"""A decoder of the Llama family: pre-norm blocks of attention and a gated SiLU network."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxattn.batch import Batch
from jaxattn.cache import KVCache
from jaxattn.models.config import Config
from jaxattn.nn import AttentionOptions, DecoderAttention, _kernel_init


class Norm(nnx.RMSNorm):
    """An RMS norm that works in float32 and rounds once, to its input's type."""

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs):
        super().__init__(config.features, epsilon=config.norm_epsilon, dtype=jnp.float32, param_dtype=dtype, rngs=rngs)

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        return super().__call__(x, mask).astype(x.dtype)


class Block(nnx.Module):
    """One layer. `gate_up` holds the gate's columns and then the up projection's, so that one product gives both."""

    def __init__(self, config: Config, window: int | None, *, dtype: DTypeLike, rngs: nnx.Rngs):
        linear = functools.partial(
            nnx.Linear, use_bias=config.use_mlp_bias, param_dtype=dtype, kernel_init=_kernel_init, rngs=rngs
        )
        self.attention_norm = Norm(config, dtype=dtype, rngs=rngs)
        self.attention = DecoderAttention(
            config.features,
            config.q_heads,
            config.kv_heads,
            config.head_dim,
            rotary=config.rotary,
            options=AttentionOptions(sliding_window=window),
            use_qkv_bias=config.use_qkv_bias,
            use_out_bias=config.use_out_bias,
            use_qk_norm=config.use_qk_norm,
            norm_epsilon=config.norm_epsilon,
            param_dtype=dtype,
            rngs=rngs,
        )
        self.mlp_norm = Norm(config, dtype=dtype, rngs=rngs)
        self.gate_up = linear(config.features, 2 * config.mlp_features)
        self.down = linear(config.mlp_features, config.features)

    # Under `jit`, a model's blocks are traced and lowered once between them instead of once each.
    @jax.jit
    def __call__(self, x: Array) -> Array:
        return self._add_mlp(x + self.attention(self.attention_norm(x)))

    @jax.jit(static_argnames=("batch_invariant", "implementation"))
    def extend(self, x: Array, cache: KVCache, batch: Batch, **keywords: Any) -> tuple[Array, KVCache]:
        attended, cache = self.attention.extend(self.attention_norm(x), cache, batch, **keywords)
        return self._add_mlp(x + attended), cache

    @jax.named_scope("mlp")
    def _add_mlp(self, x: Array) -> Array:
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x)), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up)


class Decoder(nnx.Module):
    """A language model with random weights, stored and computed in `dtype`. `load` gives one with trained weights."""

    def __init__(self, config: Config, *, dtype: DTypeLike = jnp.bfloat16, rngs: nnx.Rngs):
        dtype = weight_dtype(dtype)
        self.config = config
        self.embed = _random_embed(config, dtype, rngs.params())
        self.blocks = nnx.List([_random_block(config, window, dtype, rngs.params()) for window in self.windows])
        self.norm = Norm(config, dtype=dtype, rngs=rngs)
        self.unembed = nnx.data(None if config.tie_embeddings else _random_embed(config, dtype, rngs.params()))

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's sliding window."""
        return self.config.windows or (None,) * self.config.layers

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return self.config.end_tokens

    def __call__(self, tokens: Int[Array, "*tokens"]) -> Float[Array, "*tokens vocab"]:
        """Logits for whole sequences, `[batch, q_len]` or one of `[tokens]`. Differentiable, with no cache."""
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.logits(self.norm(x))

    def init_caches(self, *, pages: int, page_size: int = 64, dtype: DTypeLike = jnp.int8) -> list[KVCache]:
        """An empty cache for each layer."""
        return [
            block.attention.init_cache(
                pages=pages, page_size=page_size, dtype=dtype, input_gain=block.attention_norm.scale[...]
            )
            for block in self.blocks
        ]

    def extend(
        self, tokens: Int[Array, "*tokens"], caches: Sequence[KVCache], batches: Sequence[Batch], **keywords: Any
    ) -> tuple[Float[Array, "*tokens features"], list[KVCache]]:
        """Appends packed or padded tokens, and returns their hidden states, after the last norm, with the new caches.

        `caches` and `batches` have one entry per layer. `keywords` go to every layer's `DecoderAttention.extend`.
        """
        for name, entries in (("caches", caches), ("batches", batches)):
            if not isinstance(entries, Sequence) or len(entries) != len(self.blocks):
                found = len(entries) if isinstance(entries, Sequence) else f"a {type(entries).__name__}"
                raise ValueError(
                    f"{name} must be a list with one entry for each of {len(self.blocks)} layers: got {found}"
                )
        x, extended = self.embed(tokens), []
        for block, cache, batch in zip(self.blocks, caches, batches, strict=True):
            x, cache = block.extend(x, cache, batch, **keywords)
            extended.append(cache)
        return self.norm(x), extended

    @jax.named_scope("logits")
    def logits(self, hidden: Float[Array, "*tokens features"]) -> Float[Array, "*tokens vocab"]:
        """Float32 logits of the token that follows each hidden state."""
        table = (self.embed if self.unembed is None else self.unembed).embedding[...]
        return jnp.einsum("...f,vf->...v", hidden, table, preferred_element_type=jnp.float32)


def weight_dtype(dtype: DTypeLike) -> jnp.dtype:
    """`dtype`, if a model can be kept in it."""
    dtype = jnp.dtype(dtype)
    if dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise ValueError(f"dtype={dtype} cannot hold a model's weights; use bfloat16, float16 or float32")
    return dtype


# Jitted, the initialisers compile once for all layers and write each weight straight into its final type.
@jax.jit(static_argnames=("config", "window", "dtype"))
def _random_block(config: Config, window: int | None, dtype: DTypeLike, key: Array) -> Block:
    return Block(config, window, dtype=dtype, rngs=nnx.Rngs(key))


@jax.jit(static_argnames=("config", "dtype"))
def _random_embed(config: Config, dtype: DTypeLike, key: Array) -> nnx.Embed:
    return nnx.Embed(config.vocab_size, config.features, param_dtype=dtype, rngs=nnx.Rngs(key))
