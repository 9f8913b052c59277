"""Finding tokens in a cache's storage, and reading and writing them there with XLA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxattn.batch import Batch, dropped_tokens
from jaxattn.cache.kv_cache import KVCache, Storage


class Writes(NamedTuple):
    """One device's new tokens, conditioned but for the Hadamard transform, and where they go."""

    k: Float[Array, "tokens kv_heads key_dim"]
    v: Float[Array, "tokens kv_heads value_dim"]
    page: Int[Array, " tokens"]  # or -1 for nowhere
    offset: Int[Array, " tokens"]
    overflows: Bool[Array, ""]
    k_scale: Float[Array, "tokens kv_heads 1"] | None = None
    v_scale: Float[Array, "tokens kv_heads 1"] | None = None

    @property
    def suit_kernels(self) -> bool:
        """Kernels choose the scales themselves."""
        return self.k_scale is None and self.v_scale is None and len(self.k) > 0


def locate(cache: KVCache, batch: Batch, row: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The page that holds token `index` of `row`, or -1, and the token's offset in it."""
    dropped = dropped_tokens(batch, cache.page_size)[row]
    entry, offset = jnp.divmod(index - dropped, cache.page_size)
    # Pages are dropped after the sink pages, so a token that would land on those has lost its own.
    first_entry = jnp.where(dropped > 0, cache.format.sink_pages, 0) if cache.format.sink_pages else 0
    is_in_table = (entry >= first_entry) & (entry < batch.page_table.shape[1])
    page = batch.page_table.at[row, entry].get(mode="clip")
    return jnp.where(is_in_table & cache.has_page(page), page, -1), offset


def gather_tokens(cache: KVCache, page: jax.Array, offset: jax.Array) -> Storage:
    """Tokens as they are stored, each `[tokens, kv_heads, ...]`."""
    return jax.tree.map(lambda x, index: x.at[index].get(mode="clip"), cache._storage, _indices(cache, page, offset))


def scatter_tokens(cache: KVCache, page: jax.Array, offset: jax.Array, tokens: Storage) -> KVCache:
    """The inverse of `gather_tokens`. It skips the tokens whose page is -1."""

    def scatter(x: jax.Array, index: tuple, new: jax.Array) -> jax.Array:
        return x.at[index].set(new, mode="drop", wrap_negative_indices=False)

    return cache._with_storage(jax.tree.map(scatter, cache._storage, _indices(cache, page, offset), tokens))


def _indices(cache: KVCache, page: jax.Array, offset: jax.Array) -> Storage:
    """Every axis but a last one gets an index: to scatter along a middle axis, XLA would transpose the whole array."""
    format = cache.format
    strip, slot = jnp.divmod(offset[:, None, None], format.strip)
    head = page[:, None, None], jnp.arange(cache.kv_heads, dtype=jnp.int32)[None, :, None], strip
    by_token = tuple(x[..., 0] for x in (*head, slot))
    key_or_value = jnp.arange(2, dtype=jnp.int32)[None, None]
    return Storage(
        keys=by_token,
        values=by_token,
        scales=(*head, key_or_value * format.strip + slot) if format.is_quantized else None,
    )
