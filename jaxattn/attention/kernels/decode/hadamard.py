"""The decode kernels' Hadamard transform, of queries and of outputs, as products of terms (cache/hadamard.py)."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxattn.attention.kernels.decode import terms
from jaxattn.attention.kernels.padding import key_channels, value_channels
from jaxattn.cache.format import CacheFormat
from jaxattn.cache.hadamard import PIECE, hadamard_across, piece_signs
from jaxattn.device import mosaic
from jaxattn.device.mosaic import Ref

MAX_COLUMNS = 64  # of one product, which takes several pieces side by side


def transform(
    x: jax.Array, size: int, matrix: Ref | jax.Array, piece_terms: Ref, cores: terms.TensorCores
) -> jax.Array:
    """Of each column of `x`, which is a head of `size` channels and its padding. `matrix` holds the signs."""
    pieces, results = hadamard_across(mosaic.split(x, len(x) // PIECE, axis=0), size), []
    for some in itertools.batched(pieces, _pieces_at_once(piece_terms.dtype, x.shape[1])):
        operand = jnp.concatenate(some, axis=1)
        terms_smem = piece_terms.at[pl.ds(0, terms.count(piece_terms.dtype) * operand.shape[1])]
        scale = mosaic.spread(terms.write_scaled(terms_smem, operand, cores), operand.shape, 1)
        results += mosaic.split(terms.multiply(matrix, terms_smem, cores) * scale, len(some), axis=1)
    return jnp.concatenate(results)


def store_signs(format: CacheFormat, matrix_smem: Ref | None) -> None:
    """The matrix of a piece. The sizes that the kernels take let keys and values share it."""
    if matrix_smem is not None:  # The fence after the first terms covers this store too.
        signs = piece_signs(format.value_dim if format.has_hadamard_values else format.head_dim)
        mosaic.store(matrix_smem, signs.astype(format.dtype))


def matrix_buffer(format: CacheFormat) -> Any:
    return mosaic.swizzled_smem((PIECE, PIECE), format.dtype) if format.has_hadamard else None


def terms_buffer(format: CacheFormat, columns: int) -> Any:
    """Declares `piece_terms`."""
    pieces = min(max(key_channels(format), value_channels(format)) // PIECE, _pieces_at_once(format.dtype, columns))
    return terms.buffer(PIECE, pieces * columns, format.dtype) if format.has_hadamard else None


def smem_bytes(format: CacheFormat) -> int:
    """The most that those two buffers take."""
    return format.has_hadamard * PIECE * (PIECE + terms.count(format.dtype) * MAX_COLUMNS) * format.bits // 8


def _pieces_at_once(dtype: DTypeLike, columns: int) -> int:
    """Fewer in 16 bits, whose tiles leave little of an L4's shared memory."""
    return max(1, (MAX_COLUMNS if jnp.dtype(dtype).itemsize == 1 else MAX_COLUMNS // 4) // columns)
