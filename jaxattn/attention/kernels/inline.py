"""What Pallas cannot express, or would do one byte at a time, as inline Mosaic code.

The interpreter cannot run these, so the tests put plain `jnp` code in their place.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector

from jaxattn.device.mosaic import Ref
from jaxattn.device.rows import READ_ONLY, map_registers

type Number = Any  # an integer that differs between threads: in inline code, a scalar `FragmentedArray`

BYTE_OPERAND = plgpu.Layout.WGMMA_8BIT
WARPGROUP = 128
PREFETCH_BYTES = 32  # a sector, which is what L2 fetches at once


def to_float16(x: jax.Array, layout: Any) -> jax.Array:
    """Exactly `x.astype(float16)`. For int8 it takes a third of the instructions that Pallas's own cast would."""
    if x.dtype != jnp.int8:
        return x.astype(jnp.float16)

    @plgpu.inline_mgpu(arg_types=[layout], return_type=plgpu.ShapeDtypeStruct(x.shape, jnp.dtype(jnp.float16), layout))
    def plus_1152(context: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        result = mgpu.FragmentedArray.splat(mgpu.c(0, ir.F16Type.get()), x.shape, x.layout)
        result.registers[...] = np.frompyfunc(_plus_1152, 1, 1)(x.registers)
        return result

    return plus_1152(x) - 1152


def as_mma_lhs(x: jax.Array) -> jax.Array:
    """A 16-bit `x`, from the layout of a product's result to that of its left operand. No register has to move."""
    layout = plgpu.Layout.MMA_LHS(x.dtype)

    @plgpu.inline_mgpu(arg_types=[plgpu.Layout.WGMMA], return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout))
    def relabel(context: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        result = mgpu.FragmentedArray.splat(mgpu.c(0, x.mlir_dtype), x.shape, layout.to_mgpu())
        result.registers.flat = list(x.registers.flat)
        return result

    return relabel(x)


def barrier() -> None:
    """Waits for the whole warpgroup. The compiler moves no load or store across it."""
    plgpu.inline_mgpu()(lambda context: mgpu.warpgroup_barrier())()


def prefetch(gmem: Ref) -> None:
    """Asks for a contiguous array to be brought into L2. `plgpu.async_prefetch` needs Hopper."""
    nbytes = math.prod(gmem.shape) * gmem.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=[READ_ONLY])
    def prefetch(context: Any, ref: ir.Value) -> None:
        for start in range(0, nbytes, WARPGROUP * PREFETCH_BYTES):
            offset = (thread() % WARPGROUP * PREFETCH_BYTES + start).min(nbytes - 1)
            mgpu.utils.inline_ptx("prefetch.L2 [$0];", pointer(ref, offset))

    prefetch(gmem)


def thread() -> Number:
    """Its index in the thread block."""
    return mgpu.FragmentedArray.splat(mgpu.utils.thread_idx(), (), is_signed=False)


def value(number: Number) -> ir.Value:
    return number.registers.item()


def pointer(ref: ir.Value, offset: Number) -> ir.Value:
    """So many bytes after the reference's start."""
    start, byte = mgpu.utils.memref_ptr(ref), ir.IntegerType.get_signless(8)
    return mgpu.utils.getelementptr(start, [value(offset)], byte)


def unpack_nibbles(packed: jax.Array, layout: Any) -> tuple[jax.Array, jax.Array]:
    """`nibbles.unpack(packed)`, in three instructions for eight channels."""

    def level(shift: int, register: ir.Value) -> ir.Value:
        words = ir.VectorType.get((ir.VectorType(register.type).shape[0] // 4,), int32())
        shifted = arith.shli(vector.bitcast(words, register), mgpu.c(shift, words))
        nibbles = arith.andi(shifted, mgpu.c(0xF0F0F0F0 - 2**32, words))
        return vector.bitcast(register.type, arith.xori(nibbles, mgpu.c(0x08080808, words)))

    low, high = (map_registers(functools.partial(level, shift), packed, layout) for shift in (4, 0))
    return low, high


def _plus_1152(register: ir.Value) -> ir.Value:
    """Adds 128 to each byte, four at once, and makes it the low byte of the float16 1024, which is 0x6400."""
    (size,) = ir.VectorType(register.type).shape
    signs = mgpu.c(0x80808080 - 2**32, ir.VectorType.get((size // 4,), int32()))
    unsigned = vector.bitcast(register.type, arith.xori(vector.bitcast(signs.type, register), signs))
    pairs = vector.interleave(unsigned, mgpu.c(0x64, register.type))
    return vector.bitcast(ir.VectorType.get((size,), ir.F16Type.get()), pairs)


def int32() -> ir.Type:
    return ir.IntegerType.get_signless(32)
