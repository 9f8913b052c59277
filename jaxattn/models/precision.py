"""A copy of a model for decoding, whose weights are stored in the types that it computes in."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var

from jaxattn.batch import Batch

# Primitives that only move or pick elements, so that a conversion after them could as well come before.
_MOVES = {"gather", "reshape", "transpose", "slice", "squeeze", "broadcast_in_dim", "reshard", "sharding_constraint"}
_CALLS = {"jit", "remat2"}


def decoding_copy[M](model: M, *, page_size: int, cache_dtype: Any) -> M:
    """`model` with the conversions of its weights made now, and not in every step.

    It gives the same results, except where XLA would have skipped such a rounding, as it may on a GPU.

    A weight is converted if all that `extend` and `logits` do with it is convert it to one narrower type, as any Flax
    layer does whose `dtype` is narrower than its `param_dtype`. The other weights are shared with `model`.
    """
    weights, structure = jax.tree.flatten(model)
    if not any(jnp.ndim(x) > 1 and x.dtype.itemsize > 2 for x in weights):
        return model  # No matrix could be narrower.
    uses = collections.defaultdict[int | None, set[Any]](set)
    # Making the caches is no such use: their key conditioning is an estimate, which the narrower weights serve too.
    caches = _init_caches.eval_shape(model, page_size=page_size, dtype=cache_dtype)
    jaxpr = _decode_a_token.trace(model, caches).jaxpr.jaxpr
    for returned in _follow(jaxpr, range(len(jaxpr.invars)), uses):
        uses[returned].add(None)
    return jax.tree.unflatten(structure, [_narrowed(x, uses[index]) for index, x in enumerate(weights)])


# Under `jit`, these are traced once for all the weights that a training loop brings.
@jax.jit(static_argnames=("page_size", "dtype"))
def _init_caches(model: Any, *, page_size: int, dtype: Any) -> Any:
    return model.init_caches(pages=1, page_size=page_size, dtype=dtype)


@jax.jit
def _decode_a_token(model: Any, caches: Any) -> Any:
    token, length = jnp.zeros((1, 1), jnp.int32), jnp.ones(1, jnp.int32)
    hidden, _ = model.extend(token, caches, [Batch(token, length, length, prompt_lengths=length)] * len(caches))
    return model.logits(hidden)


def _follow(jaxpr: Jaxpr, inputs: Sequence[int | None], uses: dict[int | None, set[Any]]) -> list[int | None]:
    """Adds to `uses` the type that each weight is converted to, or None for any other use.

    `inputs` and the result give the index of the weight that each input and output of `jaxpr` holds, if any.
    """
    holds: dict[Var, int | None] = dict(zip(jaxpr.invars, inputs, strict=True))

    def held(variables: Sequence[Any]) -> list[int | None]:
        return [holds.get(x) if isinstance(x, Var) else None for x in variables]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, held(equation.invars)
        if name in _MOVES:
            holds[equation.outvars[0]] = operands[0]
        elif name in _CALLS:
            body = equation.params["jaxpr"]
            holds.update(zip(equation.outvars, _follow(getattr(body, "jaxpr", body), operands, uses), strict=True))
        else:
            for weight in operands:
                uses[weight].add(equation.params["new_dtype"] if name == "convert_element_type" else None)
    return held(jaxpr.outvars)


def _narrowed(weight: Any, uses: set[Any]) -> Any:
    if len(uses) != 1 or None in uses or not jnp.ndim(weight):
        return weight
    (dtype,) = uses
    return weight.astype(dtype) if dtype.itemsize < weight.dtype.itemsize else weight
