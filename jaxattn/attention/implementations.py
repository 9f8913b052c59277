"""Which implementation a call gets."""

from typing import Literal

import jax

from jaxattn.cache.kv_cache import KVCache

type Implementation = Literal["xla", "mosaic"]


def choose_implementation(q: jax.Array | jax.ShapeDtypeStruct, cache: KVCache) -> Implementation:
    """What `paged_attention` picks for `implementation=None`."""
    return "xla"


def checked_implementation(name: str | None, q: jax.Array, cache: KVCache) -> Implementation:
    if name not in (None, "xla"):
        raise ValueError(f'implementation={name!r} must be None or "xla"')
    return "xla"
