"""Keeping XLA from fusing a product with what follows it.

XLA hands `x + a @ b` to cuBLAS whole, and may give the result the memory of `x`, depending on the rest of the program.
cuBLAS appears to round differently in place, so the same function can give other bits in another batch.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core

_PRODUCTS = "dot_general", "ragged_dot_general", "conv_general_dilated"
_KERNELS = "pallas_call", "mpmd_map"  # whose products XLA does not see


def with_products_fenced[T](function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, with a barrier after each product, except in custom rules for derivatives."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = core.jaxpr_as_fun(_fenced(jaxpr))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _fenced(x: Any) -> Any:
    """Of a jaxpr, or of any other parameter of an equation."""
    if isinstance(x, core.Jaxpr):
        return x.replace(eqns=[new for old in x.eqns for new in _fenced_equation(old)])
    return tuple(map(_fenced, x)) if type(x) is tuple else x


def _fenced_equation(equation: core.JaxprEqn) -> list[core.JaxprEqn]:
    if equation.primitive.name in _KERNELS:
        return [equation]
    if equation.primitive.name not in _PRODUCTS:
        return [equation.replace(params={name: _fenced(x) for name, x in equation.params.items()})]
    product: list[Any] = [core.Var(equation.outvars[0].aval)]
    barrier = equation.replace(primitive=lax.optimization_barrier_p, invars=product, params={})
    return [equation.replace(outvars=product), barrier]
