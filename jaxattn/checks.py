"""Checks of arguments, made before anything runs. Each error names the argument and the way out."""

import math
import numbers
import reprlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

FLOAT_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)


def check_bool(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name}={value!r} must be True or False")


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name}={value!r} must be a Python integer of at least {minimum}")


def check_counts(minimum: int, /, **values: object) -> None:
    """`check_count` of each keyword."""
    for name, value in values.items():
        check_count(name, value, minimum)


def is_number(value: object) -> bool:
    """Whether `value` is a finite real number on the host. A bool is not."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and -math.inf < value < math.inf  # type: ignore[operator]


def check_above(bound: float, /, **values: Any) -> None:
    """Each keyword must be a finite number greater than `bound`."""
    for name, value in values.items():
        if not is_number(value) or value <= bound:
            raise ValueError(f"{name}={value!r} must be a finite number greater than {bound}")


def check_number(name: str, value: Any, low: float, high: float, *, whole: bool = False) -> None:
    """Refuse a value that is not a number from `low` to `high`."""
    if (type(value) is int or (type(value) is float and not whole)) and low <= value <= high:
        return  # Each request has a dozen numbers, and the tests below are slow.
    number = value.item() if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0 else value
    kind, words = (numbers.Integral, "a whole number") if whole else (numbers.Real, "a number")
    if not isinstance(number, kind) or isinstance(number, bool) or not low <= number <= high:  # type: ignore[operator]
        raise ValueError(f"{name}={value!r} must be {words} from {low} to {high}")


def check_dtype(name: str, dtype: DTypeLike, allowed: Iterable[DTypeLike]) -> None:
    names = [jnp.dtype(x).name for x in allowed]
    try:
        found = jnp.dtype(dtype).name
    except TypeError:
        found = repr(dtype)
    if found not in names:
        raise ValueError(f"{name} has dtype {found}; use one of {', '.join(names)}")


def check_shape(name: str, x: jax.Array, **axes: int | None) -> None:
    """`x` must have these axes, in order. None stands for any size but 0."""
    sizes = list(axes.values())
    if x.ndim != len(axes) or any(
        n == 0 if size is None else n != size for n, size in zip(x.shape, sizes, strict=True)
    ):
        wanted = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{name} has shape {x.shape}; it must be [{wanted}]" + ", and not empty" * (x.size == 0))


def check_positive(name: str, x: ArrayLike | None) -> None:
    """For values on the host. Reading a JAX array's would wait for the device, or fail under `jit`."""
    if x is not None and not any(isinstance(y, jax.Array) for y in jax.tree.leaves(x)) and not np.min(x) > 0:
        raise ValueError(f"{name} holds {np.min(x)}; every scale must be positive")


def as_floats(name: str, values: object) -> tuple[float, ...]:
    """A list or array of finite numbers as a tuple, which is hashable."""
    array = np.asarray(values)
    if array.ndim != 1 or array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        raise ValueError(f"{name}={reprlib.repr(values)} must be a flat list of finite numbers")
    return tuple(array.astype(float).tolist())


def as_indices(name: str, x: ArrayLike, **axes: int | None) -> jax.Array:
    """`x` as int32, checked to hold integers and to have these axes."""
    if x is None:
        raise ValueError(f"{name} is None; it must be an int32 array [{', '.join(axes)}]")
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise ValueError(f"{name} has dtype {x.dtype}; use int32")
    check_shape(name, x, **axes)
    return x.astype(jnp.int32)


def as_float_array(name: str, x: ArrayLike) -> jax.Array:
    """`x`, checked to hold floats. Attention works in float32 at most, so float64 is rounded to that."""
    x = jnp.asarray(x)
    check_dtype(name, x.dtype, (*FLOAT_DTYPES, jnp.float64))
    return x.astype(jnp.float32) if x.dtype == jnp.float64 else x


def as_segment_ids(segment_ids: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """`segment_ids` as int32, checked against tokens of shape `(batch, q_len)` or `(tokens,)`."""
    axes = ("batch", "q_len") if len(shape) == 2 else ("tokens",)
    return as_indices("segment_ids", segment_ids, **dict(zip(axes, shape, strict=False)))


def as_broadcastable(name: str, x: ArrayLike, **axes: int) -> jax.Array:
    """`x` as float32 with as many axes as given, each of that size or of size 1."""
    x = jnp.asarray(x)
    if x.dtype == jnp.bool_:
        raise ValueError(f"{name} has dtype bool; use floats, such as jnp.where(mask, 0.0, -jnp.inf) for a mask")
    shape = (1,) * (len(axes) - x.ndim) + x.shape
    if x.ndim > len(axes) or not np.all([n in (1, size) for n, size in zip(shape, axes.values(), strict=True)]):
        wanted = ", ".join(f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{name} has shape {x.shape}; it must broadcast to [{wanted}]")
    return x.astype(jnp.float32).reshape(shape)
