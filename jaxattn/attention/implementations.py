"""Which implementation a call gets."""

import functools
import warnings
from typing import Literal

import jax

from jaxattn import hopper
from jaxattn.attention import kernels
from jaxattn.cache.kv_cache import KVCache

type Implementation = Literal["xla", "mosaic"]


def choose_implementation(q: jax.Array | jax.ShapeDtypeStruct, cache: KVCache) -> Implementation:
    """What `paged_attention` picks for `implementation=None` on the default device."""
    return "mosaic" if hopper.is_present() and not kernels.obstacle(cache) else "xla"


def checked_implementation(name: str | None, q: jax.Array, cache: KVCache) -> Implementation:
    """A named implementation runs or raises. Without a GPU, "mosaic" can still be lowered and interpreted."""
    if name == "xla":
        return "xla"
    on_gpu, obstacle = jax.default_backend() == "gpu", kernels.obstacle(cache)
    if on_gpu and not hopper.is_present():
        obstacle = f"the {jax.local_devices()[0].device_kind} (it needs a Hopper GPU)"
    if name is None:
        if on_gpu and obstacle:
            _warn_once(f"The Mosaic kernel does not support {obstacle}, so attention takes the much slower XLA path.")
        return choose_implementation(q, cache)
    if name == "mosaic":
        if obstacle:
            raise NotImplementedError(f'implementation="mosaic" does not support {obstacle}; use "xla"')
        return "mosaic"
    if name == "mosaic_mma":
        raise NotImplementedError('implementation="mosaic_mma" is not built yet; use "xla" on cards other than Hopper')
    raise ValueError(f'implementation={name!r} must be None, "xla" or "mosaic"')


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=4)
