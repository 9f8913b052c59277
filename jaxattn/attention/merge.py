"""Joining attention over separate sets of keys."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxattn.checks import FLOAT_DTYPES, check_dtype


def merge_attention(
    out_a: Float[Array, "*heads head_dim"],
    lse_a: Float[Array, "*heads"],
    out_b: Float[Array, "*heads head_dim"],
    lse_b: Float[Array, "*heads"],
) -> tuple[Float[Array, "*heads head_dim"], Float[Array, "*heads"]]:
    """The output and log-sum-exp over the keys of both `a` and `b`. An empty side, with `lse` -inf, changes nothing."""
    out_a, lse_a, out_b, lse_b = map(jnp.asarray, (out_a, lse_a, out_b, lse_b))
    for name, x, shape in (
        ("out_b", out_b, out_a.shape),
        ("lse_a", lse_a, out_a.shape[:-1]),
        ("lse_b", lse_b, out_a.shape[:-1]),
    ):
        if x.shape != shape:
            raise ValueError(f"{name} has shape {x.shape}; beside an out_a of {out_a.shape} it must be {shape}")
    check_dtype("out_a", out_a.dtype, FLOAT_DTYPES)
    check_dtype("out_b", out_b.dtype, FLOAT_DTYPES)
    lse_a, lse_b = lse_a.astype(jnp.float32), lse_b.astype(jnp.float32)
    lse = jnp.logaddexp(lse_a, lse_b)
    return (_share(out_a, lse_a, lse) + _share(out_b, lse_b, lse)).astype(out_a.dtype), lse


def merge_across(out: jax.Array, lse: jax.Array, axis: str) -> tuple[jax.Array, jax.Array]:
    """Inside `shard_map`, the float32 output and log-sum-exp over the keys of all the devices along `axis`."""
    total = jax.nn.logsumexp(lax.all_gather(lse, axis), axis=0)
    return lax.psum(_share(out, lse, total), axis), total


def add_sinks(out: jax.Array, lse: jax.Array, sink_logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A sink is one more key, with a value of zero. It joins after every split is merged, so that it counts once."""
    total = jnp.logaddexp(lse, sink_logits)
    return _share(out, lse, total), total


def _share(out: jax.Array, lse: jax.Array, total: jax.Array) -> jax.Array:
    is_empty = lse == -jnp.inf
    weight = jnp.exp(jnp.where(is_empty, 0, lse) - jnp.where(is_empty, 0, total))
    return jnp.where(is_empty[..., None], 0, out.astype(jnp.float32) * weight[..., None])
