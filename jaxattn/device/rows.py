"""Inline Mosaic code for a matrix in registers whose rows each have an address of their own, such as tokens.

An *index* has an entry for each axis of a reference: a vector with a number for each row, a scalar that all rows share,
or, last, `COLUMNS` for the axis along which a row lies. The interpreter cannot run this, so the tests put plain code
in its place.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector

from jaxattn.device.mosaic import PER_ROW, WGMMA, Ref

type Index = Sequence[jax.Array | None]
type Join = Callable[[ir.Value, ir.Value], ir.Value]

COLUMNS = None
SCALAR = plgpu.Layout.WG_SPLAT(())
MAX_ACCESS_BYTES = 16
# JAX 0.11 takes every reference to be written, which can make XLA copy an array that another kernel reads.
READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def gather(gmem: Ref, index: Index, layout: Any) -> jax.Array:
    """The rows at `index`, which must be in bounds."""
    vectors = _vectors(index, layout.reduce(1))
    result_type = plgpu.ShapeDtypeStruct((len(vectors[0]), gmem.shape[-1]), gmem.dtype, layout)

    @plgpu.inline_mgpu(arg_types=[READ_ONLY, *[layout.reduce(1)] * len(vectors)], return_type=result_type)
    def gather(context: Any, ref: ir.Value, *vectors: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        zero = mgpu.c(0, ir.MemRefType(ref.type).element_type)
        x = mgpu.FragmentedArray.splat(zero, result_type.shape, layout.to_mgpu())
        for row in _own_rows(x, vectors):
            for register, column in row.registers:
                like = x.registers[register]
                x.registers[register] = vector.load(like.type, ref, [*row.address, column], alignment=_alignment(like))
        return x

    return gather(gmem, *vectors)


def scatter(gmem: Ref, index: Index, x: jax.Array, layout: Any) -> None:
    """Stores the rows of `x` at `index`, but for those whose first index is negative. A vector `x` has no `COLUMNS`."""
    per_row = layout.reduce(1) if x.ndim == 2 else layout
    vectors, has_columns = _vectors(index, per_row), x.ndim == 2

    def store(ref: ir.Value, register: ir.Value, row: list[ir.Value], column: ir.Value) -> None:
        if has_columns:
            vector.store(register, ref, [*row, column], alignment=_alignment(register))
        else:
            memref.store(vector.extract(register, [], [0]), ref, row)

    @plgpu.inline_mgpu(arg_types=[plgpu.RefType(), layout, *[per_row] * len(vectors)])
    def scatter(context: Any, ref: ir.Value, x: mgpu.FragmentedArray, *vectors: mgpu.FragmentedArray) -> None:
        for row in _own_rows(x, vectors):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, row.address[0], mgpu.c(0, ir.IndexType.get()))):
                for register, column in row.registers:
                    store(ref, x.registers[register], row.address, column)

    scatter(gmem, x, *vectors)


def swap_columns(x: jax.Array, distance: int, layout: Any) -> jax.Array:
    """`x[:, column ^ distance]`, for a power of two. Neighbouring lanes must hold a row's neighbouring vectors."""
    size = layout.to_mgpu().vector_length

    def swap(register: ir.Value) -> ir.Value:
        if distance < size:
            return vector.shuffle(register, register, [i ^ distance for i in range(size)])
        return mgpu.utils.shfl_bfly(register, distance // size)

    return map_registers(swap, x, layout)


def partial_sums(x: jax.Array) -> jax.Array:
    """`x.sum(axis=1)` without its shuffles: each of a row's four threads gets the sum of only its own columns.

    The results can be scaled and added like any others, until `complete_sums` joins them.
    """
    return _reduce_own(arith.addf, x)


def complete_sums(partial: jax.Array) -> jax.Array:
    return _reduce_lanes(arith.addf, partial)


def partial_maxima(x: jax.Array) -> jax.Array:
    """As `partial_sums`, for `x.max(axis=1)`."""
    return _reduce_own(arith.maximumf, x)


def complete_maxima(partial: jax.Array) -> jax.Array:
    return _reduce_lanes(arith.maximumf, partial)


def any_in_warp(by_row: jax.Array) -> jax.Array:
    """Whether it is true in any thread of this warp. Warps may differ in that, so it must not guard a barrier."""

    @plgpu.inline_mgpu(arg_types=[PER_ROW], return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), SCALAR))
    def vote(context: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = functools.reduce(arith.ori, (vector.extract(register, [], [0]) for register in x.registers.flat))
        ptx = "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p; }"
        result = mgpu.utils.inline_ptx(ptx, own, result_types=own.type, convergent=True)
        return mgpu.FragmentedArray.splat(result, (), is_signed=True)

    return vote(by_row.astype(jnp.int32)) != 0


def map_registers(function: Callable[[ir.Value], ir.Value], x: jax.Array, layout: Any) -> jax.Array:
    """Replaces each vector that a thread holds with another of its type."""

    @plgpu.inline_mgpu(arg_types=[layout], return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout))
    def apply(context: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        result = x.copy()
        result.registers[...] = np.frompyfunc(function, 1, 1)(x.registers)
        return result

    return apply(x)


def register_offsets(layout: Any, shape: tuple[int, ...]) -> dict[tuple[int, ...], tuple[int, ...]]:
    """For each of a thread's registers, how far its first element is from that of the first register, by axis."""
    return {i: layout.tiling.untile_indices(i) for i in np.ndindex(layout.registers_shape(shape))}


def _reduce_own(join: Join, x: jax.Array) -> jax.Array:
    @plgpu.inline_mgpu(arg_types=[WGMMA], return_type=plgpu.ShapeDtypeStruct(x.shape[:1], x.dtype, PER_ROW))
    def reduce(context: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        result = mgpu.FragmentedArray.splat(mgpu.c(0, x.mlir_dtype), x.shape[:1], PER_ROW.to_mgpu())
        offsets = register_offsets(x.layout, x.shape)
        for register, (row,) in register_offsets(result.layout, result.shape).items():
            pair = functools.reduce(join, (x.registers[i] for i in offsets if offsets[i][0] == row))
            total = join(*(vector.extract(pair, [], [i]) for i in range(2)))
            result.registers[register] = vector.broadcast(result.registers[register].type, total)
        return result

    return reduce(x)


def _reduce_lanes(join: Join, partial: jax.Array) -> jax.Array:
    def reduce(register: ir.Value) -> ir.Value:
        for distance in (1, 2):
            register = join(register, mgpu.utils.shfl_bfly(register, distance))
        return register

    return map_registers(reduce, partial, PER_ROW)


class _Row(NamedTuple):
    """One thread's part of a row."""

    address: list[ir.Value]  # its index, without `COLUMNS`
    registers: list[tuple[tuple[int, ...], ir.Value]]  # each with its first column


def _own_rows(x: mgpu.FragmentedArray, vectors: Sequence[mgpu.FragmentedArray]) -> Iterator[_Row]:
    """The layout's vectors must lie along the rows."""
    first_column, by_row = next(iter(x.layout.thread_idxs(x.shape)))[-1], collections.defaultdict(list)
    for register, offsets in register_offsets(x.layout, x.shape).items():
        by_row[offsets[0]].append((register, _plus(first_column, offsets[-1])))
    for register, (row,) in register_offsets(vectors[0].layout, vectors[0].shape).items():
        numbers = (vector.extract(each.registers[register], [], [0]) for each in vectors)
        yield _Row([arith.index_cast(ir.IndexType.get(), number) for number in numbers], by_row[row])


def _vectors(index: Index, layout: Any) -> list[jax.Array]:
    entries = [entry for entry in index if entry is not COLUMNS]
    return [plgpu.layout_cast(jnp.broadcast_to(entry, entries[0].shape), layout) for entry in entries]


def _plus(index: ir.Value, offset: int) -> ir.Value:
    return arith.addi(index, mgpu.c(offset, ir.IndexType.get()))


def _alignment(register: ir.Value) -> int:
    return min(mgpu.bytewidth(register.type), MAX_ACCESS_BYTES)
