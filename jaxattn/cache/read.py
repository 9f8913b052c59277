"""Reading whole pages back as float32."""

import jax
import jax.numpy as jnp
from jax import P
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxattn.cache.encoding import decode, transform_keys, transform_values
from jaxattn.cache.kv_cache import KVCache, check_cache
from jaxattn.checks import as_indices
from jaxattn.device import mesh


def read_kv(
    cache: KVCache, page_table: Int[ArrayLike, "batch max_pages"]
) -> tuple[Float[Array, "batch keys kv_heads head_dim"], Float[Array, "batch keys kv_heads value_dim"]]:
    """Each row's keys and values in float32, `max_pages * page_size` of them, with zeros where it has no page.

    A head of a token whose key or value was not finite has NaN for both.
    """
    check_cache(cache)
    page_table = as_indices("page_table", page_table, batch=None, max_pages=None)
    cache.split.check_table(page_table)
    return _read(cache, page_table)


@jax.jit
def _read(cache: KVCache, page_table: jax.Array) -> tuple[jax.Array, jax.Array]:
    split = cache.split
    (k, v), _ = cache.map_shards(
        lambda shard, table: (_read_shard(shard, table), shard),
        (page_table, split.table_spec),
        out_specs=P(*split.table_spec, split.head_axis),
    )
    if split.repeats > 1:
        k, v = (mesh.place_last(x, None, None)[:, :, :: split.repeats] for x in (k, v))
    return k, v


def _read_shard(cache: KVCache, page_table: jax.Array) -> tuple[jax.Array, jax.Array]:
    page_table = cache.split.own_pages(page_table, cache.pages)
    k, v = jax.vmap(gather_pages, (None, 0))(cache, page_table)
    k = transform_keys(cache.format, k)
    if cache.format.is_conditioned:
        has_page = jnp.repeat(cache.has_page(page_table), cache.page_size, axis=1)
        k = jnp.where(has_page[..., None, None], cache.conditioning.restore(k), 0)
    v = k[..., : cache.value_dim] if cache.format.is_latent else transform_values(cache.format, v)
    is_nan = jnp.isnan(k).any(axis=-1, keepdims=True)
    return jnp.where(is_nan, jnp.nan, k), jnp.where(is_nan, jnp.nan, v)


def gather_pages(cache: KVCache, pages: Int[Array, " n"]) -> tuple[jax.Array, jax.Array]:
    """Whole keys and values in their stored bases, float32 `[n * page_size, kv_heads, ...]`. A missing page is 0."""
    format = cache.format

    def by_token(x: jax.Array) -> jax.Array:
        x = jnp.where(cache.has_page(pages)[:, None, None, None, None], x, 0)
        return jnp.moveaxis(x, 1, 3).reshape(-1, cache.kv_heads, x.shape[-1])

    k, v, scales = jax.tree.map(lambda x: x.at[pages].get(mode="clip", wrap_negative_indices=False), cache._storage)
    k, v = decode(k, format.key_dtype, format.key_dim), decode(v, format.value_dtype, format.value_dim)
    if format.is_quantized:
        k_scale, v_scale = jnp.split(scales, 2, axis=-1)
        k, v = k * k_scale[..., None], v * v_scale[..., None]
    return by_token(jnp.concatenate([v, k], axis=-1) if format.is_latent else k), by_token(v)
