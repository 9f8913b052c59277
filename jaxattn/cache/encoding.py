"""What is stored for a token. The XLA path and the append kernel share this.

**Stored values and their scales are always finite.** Attention gives a hidden key a weight of 0, and 0 × NaN is NaN,
so a NaN value would reach queries that cannot see it. Such a value is stored as 0, and its key as NaN instead. Masks
replace the logits of hidden keys, so exactly the queries that see the token get NaN.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxattn.cache import nibbles
from jaxattn.cache.format import CacheFormat
from jaxattn.cache.hadamard import hadamard
from jaxattn.cache.kv_cache import Storage
from jaxattn.cache.quantize import MIN_SCALE, Spread, absmax_scale, largest, largest_magnitude, saturate


def move_nan_to_keys(format: CacheFormat, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Float32 keys and values, with a NaN key and a zero value in each channel where either cannot be stored finite.

    One such channel makes a dot product or a key scale NaN. So with keys and values of one size this needs no
    reduction, and fuses with its neighbours.
    """
    limit = largest(jnp.float32 if format.is_quantized else format.dtype)
    v_fits = jnp.abs(v) <= (limit / v.shape[-1] if format.has_hadamard_values else limit)  # the transform sums them
    key_has_value = v_fits if v.shape == k.shape else v_fits.all(axis=-1, keepdims=True)
    return jnp.where(key_has_value & (jnp.abs(k) <= limit), k, jnp.nan), jnp.where(v_fits, v, 0)


def transform_keys(format: CacheFormat, x: jax.Array) -> jax.Array:
    """Takes whole keys or queries into the basis that keys are stored in, or back."""
    latent, rest = jnp.split(x, [format.head_dim - format.key_dim], axis=-1)
    rest = hadamard(rest) if format.is_conditioned else rest
    return jnp.concatenate([transform_values(format, latent), rest], axis=-1) if format.is_latent else rest


def transform_values(format: CacheFormat, x: jax.Array) -> jax.Array:
    """Takes values or outputs into the basis that values are stored in, or back."""
    return hadamard(x) if format.has_hadamard_values else x


def encode_tokens(
    format: CacheFormat, k: jax.Array, v: jax.Array, k_scale: jax.Array | None, v_scale: jax.Array | None
) -> Storage:
    """With XLA, what is stored for the results of `move_nan_to_keys`. Scales that are not given are each head's own."""
    k = hadamard(k) if format.is_conditioned else k
    stored_k, k_scale = _encode_heads(format, k, format.key_dtype, k_scale)
    stored_v, v_scale = _encode_heads(format, transform_values(format, v), format.value_dtype, v_scale)
    stored_k, stored_v = (
        jnp.pad(x, ((0, 0), (0, 0), (0, width - x.shape[-1])))
        for x, (_, width) in ((stored_k, format.key_shape), (stored_v, format.value_shape))
    )
    if k_scale is None or v_scale is None:
        return Storage(stored_k, stored_v, None)
    k_scale = jnp.where(jnp.isnan(k).any(axis=-1, keepdims=True), jnp.nan, k_scale)
    return Storage(stored_k, stored_v, jnp.concatenate([k_scale, v_scale], axis=-1))


def _encode_heads(
    format: CacheFormat, x: jax.Array, dtype: DTypeLike, scale: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    if dtype == jnp.int4:
        halves, scale = nibbles.quantize(jnp.split(x, 2, axis=-1), lambda unit: unit[..., None])
        return nibbles.pack(*halves), scale[..., None]
    if scale is not None:
        scale = jnp.maximum(scale, MIN_SCALE)
    elif format.is_quantized:
        scale = absmax_scale(jnp.abs(x).max(axis=-1, keepdims=True), dtype)
    return encode(format, x, scale), scale


def encode_pieces(
    format: CacheFormat, dtype: DTypeLike, pieces: list[jax.Array], spread: Spread = lambda scale: scale
) -> tuple[list[jax.Array], jax.Array | None]:
    """In a kernel, the rounded pieces of a head or of several, and any scales. 4-bit channels are an int32 each."""
    if dtype == jnp.int4:
        return nibbles.quantize(pieces, spread)
    if not format.is_quantized:
        return [encode(format, piece, None) for piece in pieces], None
    scale = absmax_scale(largest_magnitude(pieces), dtype)
    return [encode(format, piece, spread(scale)) for piece in pieces], scale


def encode(format: CacheFormat, x: jax.Array, scale: jax.Array | None) -> jax.Array:
    """Float32 channels as they are stored in 8 bits or more. With a `scale`, NaN is kept in that alone."""
    return x.astype(format.dtype) if scale is None else saturate(x / scale, format.dtype, format.rounding)


def decode(stored: jax.Array, dtype: DTypeLike, channels: int) -> jax.Array:
    """The float32 channels, before their scale, of heads that lie along the last axis and may be padded."""
    if dtype == jnp.int4:
        stored = jnp.concatenate(nibbles.unpack(stored[..., : channels // 2]), axis=-1)
    return stored[..., :channels].astype(jnp.float32)
