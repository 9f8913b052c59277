"""Checks of the numbers that rotary settings are made of."""

import math
import reprlib
from numbers import Real

import numpy as np

from jaxattn.checks import check_count


def check_above(bound: float, /, **values: object) -> None:
    """Raises unless every value is a finite number greater than `bound`."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not bound < float(value) < math.inf:
            raise ValueError(f"{name}={value!r} must be a finite number greater than {bound}")


def check_counts(least: int, /, **values: object) -> None:
    """Raises unless every value is an integer of at least `least`."""
    for name, value in values.items():
        check_count(name, value, least)


def as_floats(name: str, values: object) -> tuple[float, ...]:
    """A list or array of finite numbers as a tuple, which is hashable."""
    array = np.asarray(values)
    if array.ndim != 1 or array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        raise ValueError(f"{name}={reprlib.repr(values)} must be a list of finite numbers, one per pair")
    return tuple(array.astype(float).tolist())
