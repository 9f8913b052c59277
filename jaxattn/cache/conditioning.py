"""Key conditioning: a change of basis that leaves q·k alone and makes keys easy to quantise.

    stored key = H · (k − mean) / scale        query used = H · (q · scale)

H is an orthonormal Hadamard matrix, which spreads a large channel over all the others.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


@functools.cache
def hadamard_signs(size: int) -> np.ndarray:
    """Sylvester's matrix of ±1; a block-diagonal of them when `size` is no power of two."""
    block: np.ndarray = np.ones((1, 1))
    while size % (2 * len(block)) == 0:
        block = np.kron([[1, 1], [1, -1]], block)
    return np.kron(np.eye(size // len(block)), block).astype(np.float32)


def hadamard_norm(size: int) -> float:
    """The factor that makes `hadamard_signs` orthonormal."""
    return (size & -size) ** -0.5


def _mix(x: jax.Array) -> jax.Array:
    """H · x, which is its own inverse."""
    size = x.shape[-1]
    # On a GPU, HIGH is tf32: an error of 3e-4, beside int8's 7e-3.
    return jnp.matmul(x, hadamard_signs(size), precision="high") * hadamard_norm(size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyConditioning:
    """The mean and scale of one layer's keys. Methods take and give float32 `[..., heads, head_dim]`."""

    mean: Float[Array, "kv_heads head_dim"]
    scale: Float[Array, "kv_heads head_dim"]

    def to_stored(self, k: jax.Array) -> jax.Array:
        return _mix((k - self.mean) / self.scale)

    def from_stored(self, k: jax.Array) -> jax.Array:
        return _mix(k) * self.scale + self.mean

    def query(self, q: jax.Array) -> jax.Array:
        return _mix(q * _per_query_head(self.scale, q))

    def dot_offset(self, q: jax.Array) -> Float[Array, "... q_heads"]:
        """What q·k exceeds the product of the conditioned pair by. It is the same for every key."""
        return (q * _per_query_head(self.mean, q)).sum(axis=-1)


def _per_query_head(x: jax.Array, q: jax.Array) -> jax.Array:
    return jnp.repeat(x, q.shape[-2] // len(x), axis=0)
