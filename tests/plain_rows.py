"""What stands in for device/rows.py and kernels/transpose.py in the interpreter, which cannot run inline code."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxattn.device.rows import COLUMNS


def gather(gmem, index, layout):
    return gmem[...].at[tuple(index[:-1])].get(mode="fill", wrap_negative_indices=False)  # NaN out of bounds


def scatter(gmem, index, x, layout):
    def store(i, _):
        at = tuple(slice(None) if entry is COLUMNS else jnp.broadcast_to(entry, len(x))[i] for entry in index)

        @pl.when(at[0] >= 0)
        def store():
            gmem[at] = x[i]

    jax.lax.fori_loop(0, len(x), store, None)


def swap_columns(x, distance, layout):
    return x[:, jnp.arange(x.shape[1]) ^ distance]


def transpose_load(smem, layout):
    x = jnp.concatenate([smem[...].T] * 4)[: pl.align_to(smem.shape[1], 64)]
    return x.reshape(-1, 8, 2, 64).swapaxes(1, 2).reshape(x.shape) if x.dtype.itemsize == 1 else x


def transpose_deinterleave(x):
    return x.reshape(-1, 2, 8, x.shape[1]).swapaxes(1, 2).reshape(x.shape)


def partial_sums(x):
    return x.sum(axis=1) / 4  # one thread's share, so that a sum that is never completed is wrong here too


def complete_sums(partial):
    return partial * 4


def partial_maxima(x):
    return x.max(axis=1)


def complete_maxima(partial):
    return partial


def any_in_warp(by_row):
    return by_row.any()
