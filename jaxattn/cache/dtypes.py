"""The types that a cache can have. Whatever takes one asks `checked_dtype`, and reads it in no other way."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxattn.checks import FLOAT_DTYPES

type CacheDTypeLike = DTypeLike | tuple[DTypeLike, DTypeLike]
"""One type for keys and values, a pair with one for each, or a name from `CACHE_DTYPES`."""
type CacheDType = jnp.dtype | tuple[jnp.dtype, jnp.dtype]

CACHE_DTYPES: dict[str, CacheDType] = {
    "int8": jnp.dtype(jnp.int8),
    "int8,int4": (jnp.dtype(jnp.int8), jnp.dtype(jnp.int4)),
    **{jnp.dtype(x).name: jnp.dtype(x) for x in (jnp.int4, jnp.float8_e4m3fn, *FLOAT_DTYPES)},
}


def checked_dtype(dtype: CacheDTypeLike) -> CacheDType:
    """`dtype` in its one hashable form, if a cache can be stored in it."""
    name = dtype_name(dtype)
    if name not in CACHE_DTYPES:
        singles = ", ".join(name for name in CACHE_DTYPES if "," not in name)
        raise ValueError(f"the cache has dtype {name}; use one of {singles}, or (int8, int4) for keys and values")
    return CACHE_DTYPES[name]


def dtype_name(dtype: CacheDTypeLike) -> str:
    """Such as "int8", or "int8,int4" for a pair of different types."""
    if isinstance(dtype, tuple | list) and len(dtype) == 2:
        return ",".join(dict.fromkeys(map(dtype_name, dtype)))
    if isinstance(dtype, str) and "," in dtype:
        return dtype.strip("()").replace(" ", "")
    try:
        return "None" if dtype is None else jnp.dtype(dtype).name  # NumPy takes None for float64
    except TypeError:
        return repr(dtype)


def is_quantized(dtype: CacheDTypeLike) -> bool:
    """Whether such a cache has scales, and so gains from key conditioning."""
    return dtype_name(checked_dtype(dtype)) not in map(dtype_name, FLOAT_DTYPES)
