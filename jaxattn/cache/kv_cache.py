"""The paged cache. Its storage is private to `jaxattn.cache`, and `CacheFormat` describes it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import P
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, Real

from jaxattn.batch import Batch
from jaxattn.cache.conditioning import KeyConditioning
from jaxattn.cache.dtypes import CacheDType, CacheDTypeLike, checked_dtype, dtype_name
from jaxattn.cache.format import CacheFormat, Window
from jaxattn.cache.quantize import Rounding, check_rounding
from jaxattn.cache.split import Split
from jaxattn.checks import check_bool, check_counts
from jaxattn.device import mesh

MAX_INDEX = 2**31 - 1


class Storage(NamedTuple):
    """A cache's three paged arrays, or anything that goes with each, such as some of its tokens or their indices."""

    keys: Any
    values: Any
    scales: Any  # None unless the format is quantised


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class KVCache:
    """One layer's pages of keys and values. It is a pytree: pass it in, donate it, and take the new one back.

    Its fields are not public. Under a mesh, each device holds a *shard*, which is a cache of its own pages and heads.
    """

    _keys: Real[Array, "*layers pages kv_heads strips strip key_columns"]
    _values: Real[Array, "*layers pages kv_heads strips strip value_columns"]
    _scales: Float[Array, "*layers pages kv_heads strips 2*strip"] | None  # a strip's key scales, then its value scales
    _overflowed: Int[Array, "*layers page_shards"]  # not bool, which kernels cannot write
    _conditioning: KeyConditioning | None
    format: CacheFormat = dataclasses.field(metadata={"static": True})
    split: Split = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls,
        *,
        pages: int,
        page_size: int = 64,
        kv_heads: int,
        head_dim: int,
        value_dim: int | None = None,
        latent: bool = False,
        dtype: CacheDTypeLike = jnp.int8,
        head_axis: str | None = None,
        row_axis: str | None = None,
        sequence_axis: str | None = None,
        key_mean: ArrayLike | None = None,
        key_scale: ArrayLike | None = None,
        rounding: Rounding = "even",
        sliding_window: int | None = None,
        num_sink_tokens: int = 0,
    ) -> Self:
        """An empty cache.

        Args:
            pages: Pages, shared by all rows.
            page_size: Tokens in a page. The kernels take 16, 32 and multiples of 64.
            kv_heads: Key and value heads.
            head_dim: Channels of a key, and of a query.
            value_dim: Channels of a value, and of attention's output. The default is `head_dim`.
            latent: Whether a value is its key's first `value_dim` channels, as in DeepSeek's latent attention. They
                are then stored once, and `append_kv` takes `v=None`.
            dtype: int8, int4, `(int8, int4)` for keys and values, or float8_e4m3fn, all with scales per token and
                head; or bfloat16, float16 or float32.
            head_axis: The axis, of the mesh that `jax.set_mesh` has set, that splits the heads. With fewer heads than
                devices, each head is repeated.
            row_axis: The mesh axis that splits the batch. Device i of n serves the i-th n-th of the page table's rows,
                which must name pages from the i-th n-th of the cache.
            sequence_axis: The same for the page table's columns, so that a row can outgrow one device.
            key_mean: With `key_scale`, turns key conditioning on. Both are `[kv_heads, head_dim]`, and
                `DecoderAttention.init_cache` derives them from the weights.
            key_scale: See `key_mean`. It must be positive.
            rounding: Where int8 sends a tie: to the "even" integer, or "away" from zero.
            sliding_window: The most tokens of a sequence that the cache must keep, counting the newest and the sink
                tokens. The step frees the pages of the others, so attending further back is an error. None keeps all.
            num_sink_tokens: Leading tokens that never leave the window.
        """
        value_dim = head_dim if value_dim is None else value_dim
        check_counts(1, pages=pages, page_size=page_size, kv_heads=kv_heads, head_dim=head_dim, value_dim=value_dim)
        check_rounding(rounding)
        check_bool("latent", latent)
        if pages * page_size * kv_heads > MAX_INDEX:
            raise ValueError(f"{pages=} × {page_size=} × {kv_heads=} is more than {MAX_INDEX}; use fewer pages")
        split = Split.create(kv_heads, pages, head_axis, row_axis, sequence_axis)
        conditioning = KeyConditioning.create(key_mean, key_scale, kv_heads, head_dim)
        dtypes = checked_dtype(dtype)
        key_dtype, value_dtype = dtypes if isinstance(dtypes, tuple) else (dtypes, dtypes)
        format = CacheFormat(
            key_dtype=key_dtype,
            value_dtype=value_dtype,
            page_size=int(page_size),
            head_dim=int(head_dim),
            value_dim=int(value_dim),
            is_latent=bool(latent),
            is_conditioned=conditioning is not None,
            rounding=rounding,
            window=Window.of(sliding_window, num_sink_tokens),
        )
        strips = (pages, kv_heads * split.repeats, page_size // format.strip)
        return cls(
            _zeros((*strips, *format.key_shape), format.dtype, split.storage_spec),
            _zeros((*strips, *format.value_shape), format.dtype, split.storage_spec),
            _zeros((*strips, 2 * format.strip), jnp.float32, split.storage_spec) if format.is_quantized else None,
            _zeros((split.page_shards,), jnp.int32, P(split.page_axes)),
            jax.tree.map(lambda x: _per_stored_head(x, split), conditioning),
            format,
            split,
        )

    @property
    def pages(self) -> int:
        return self._keys.shape[-5]

    @property
    def page_size(self) -> int:
        return self.format.page_size

    @property
    def kv_heads(self) -> int:
        return self._keys.shape[-4] // self.split.repeats

    @property
    def head_dim(self) -> int:
        return self.format.head_dim

    @property
    def value_dim(self) -> int:
        return self.format.value_dim

    @property
    def dtype(self) -> CacheDType:
        """A pair, if keys and values have different types."""
        return checked_dtype((self.format.key_dtype, self.format.value_dtype))

    @property
    def overflowed(self) -> Bool[Array, ""]:
        """Whether a token has ever had no page to go to, and so was not written."""
        return self._overflowed.any(axis=-1)

    @property
    def bytes_per_device(self) -> int:
        return sum(mesh.part_bytes(x, self.split.storage_spec) for x in jax.tree.leaves(self._storage))

    @property
    def conditioning(self) -> KeyConditioning:
        """What turns queries and keys into the stored basis, if `format.is_conditioned`."""
        assert self._conditioning is not None
        return self._conditioning

    def map_shards(
        self, function: Callable[..., tuple[Any, "KVCache"]], *arguments: tuple[Any, Any], out_specs: Any
    ) -> tuple[Any, "KVCache"]:
        """Runs `result, shard = function(shard, ...)` on each device, in one `shard_map`, and joins both.

        Each argument is a pytree paired with its `PartitionSpec`s. In a shard, a repeated head is a head of its own.
        """
        split = self.split
        stored = dataclasses.replace(self, split=dataclasses.replace(split, repeats=1))
        fields: dict[str, Any] = dict.fromkeys(("_keys", "_values", "_scales"), split.storage_spec)
        fields |= {"_overflowed": P(split.page_axes), "_conditioning": P(split.head_axis)}
        own_specs = dataclasses.replace(stored, **fields)
        values, specs = zip(*arguments, strict=True)
        result, cache = mesh.per_device(function, (own_specs, *specs), (out_specs, own_specs))(stored, *values)
        return result, dataclasses.replace(cache, split=split)

    def update_shards(self, function: Callable[..., "KVCache"], *arguments: tuple[Any, Any]) -> "KVCache":
        """`map_shards` for a function that returns only the shard."""
        return self.map_shards(lambda *parts: ((), function(*parts)), *arguments, out_specs=())[1]

    def own_batch(self, batch: Batch) -> Batch:
        """Inside `map_shards`, the device's part of a batch with its pages and tokens numbered as in this shard."""
        return self.split.own_batch(batch, self.pages, self.page_size)

    def has_page(self, page: jax.Array) -> jax.Array:
        """Whether an entry of a page table names one of this cache's pages."""
        return (page >= 0) & (page < self.pages)

    def strips(self) -> list[jax.Array]:
        """For kernels: the keys, values and any scales, each with one leading axis that counts strips."""
        return [x.reshape(-1, *x.shape[3:]) for x in jax.tree.leaves(self._storage)]

    @property
    def _storage(self) -> Storage:
        return Storage(self._keys, self._values, self._scales)

    def _with_storage(self, storage: Storage) -> Self:
        return dataclasses.replace(self, _keys=storage.keys, _values=storage.values, _scales=storage.scales)

    def __repr__(self) -> str:
        if not hasattr(self._keys, "shape"):  # tree.map can put anything in the leaves
            return f"KVCache({self._keys!r}, ...)"
        sizes = ["pages", "page_size", "kv_heads", "head_dim"] + ["value_dim"] * (self.value_dim != self.head_dim)
        parts = [*(f"{name}={getattr(self, name)}" for name in sizes), "latent=True" * self.format.is_latent]
        parts += [f"dtype={dtype_name(self.dtype)}", str(self.format.window or ""), str(self.split)]
        return f"KVCache({', '.join(filter(None, parts))})"


@jax.jit(static_argnames=("shape", "dtype", "spec"))
def _zeros(shape: tuple[int, ...], dtype: DTypeLike, spec: P) -> jax.Array:
    """Under `jit`, each device makes only its own part."""
    return mesh.place(jnp.zeros(shape, dtype), spec)


@jax.jit(static_argnames="split")
def _per_stored_head(x: jax.Array, split: Split) -> jax.Array:
    return mesh.place(split.repeat(x, -2), P(split.head_axis))


def check_cache(cache: object) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache is a {type(cache).__name__}; make one with KVCache.create or a layer's init_cache")
    cache.split.check_mesh()
