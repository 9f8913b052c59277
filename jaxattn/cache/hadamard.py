"""The orthonormal Hadamard transform of a head's channels, for XLA and for kernels.

Where `head_dim` is not a power of two, the matrix is block-diagonal. Kernels cut a head into *pieces* of 64 channels
and apply the matrix as a Kronecker product: `hadamard_across` between the pieces, and `piece_signs` within each.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # type: ignore[import-untyped]

from jaxattn.device import mosaic

PIECE = 64


def hadamard(x: jax.Array) -> jax.Array:
    """The transform of the last axis. It is its own inverse."""
    size = x.shape[-1]
    return jnp.matmul(x, _signs(size, _block(size)), precision="highest") * norm(size)


def norm(head_dim: int) -> float:
    """What makes the matrix of signs orthonormal."""
    return _block(head_dim) ** -0.5


def signs_across(pieces: list[jax.Array], head_dim: int) -> list[jax.Array]:
    """The factor that adds and subtracts whole pieces."""
    return [
        functools.reduce(jnp.add, (x if sign > 0 else -x for x, sign in zip(pieces, row, strict=True) if sign))
        for row in _signs(len(pieces), max(1, _block(head_dim) // PIECE))
    ]


def hadamard_across(pieces: list[jax.Array], head_dim: int) -> list[jax.Array]:
    """The same, with the `norm`."""
    return [x * norm(head_dim) for x in signs_across(pieces, head_dim)]


def piece_signs(head_dim: int) -> jax.Array:
    """The factor that acts within a piece. Inside a kernel, computing it is quicker than loading it."""
    block = min(_block(head_dim), PIECE)
    row, column = (mosaic.iota((PIECE, PIECE), axis) for axis in range(2))
    # The sign is the parity of the six bits that row and column share. 0x96 is a table of the parity of three bits.
    # Many of a thread's elements agree in their low or their high three, so the compiler shares those look-ups.
    low, high = (1 - 2 * ((0x96 >> ((row >> i) & (column >> i) & ((block - 1) >> i) & 7)) & 1) for i in (0, 3))
    signs = low * high
    return (signs if block == PIECE else jnp.where((row ^ column) < block, signs, 0)).astype(jnp.float32)


def _signs(size: int, block: int) -> np.ndarray:
    """Sylvester's matrix of `block` rows, repeated along the diagonal. It is SciPy's, since JAX's would be traced."""
    return np.kron(np.eye(size // block), scipy.linalg.hadamard(block)).astype(np.float32)


def _block(head_dim: int) -> int:
    """The largest power of two that divides `head_dim`."""
    return head_dim & -head_dim
