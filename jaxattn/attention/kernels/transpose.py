"""Inline Mosaic code that loads a tile's values as Vᵀ, the left operand of a decode kernel's second product.

`ldmatrix` transposes matrices of 8 × 8 elements as it loads them, but only of 16 bits. So it moves bytes in pairs of
channels, and a thread ends up with channels 2i and 2i + 1 of each 16 where the tensor cores expect i and i + 8. Rather
than move them to other threads for every tile, a kernel leaves its output *interleaved* in that way until the end.

The interpreter cannot run this, so the tests put plain code in its place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import DTypeLike

from jaxattn.attention.kernels import inline
from jaxattn.attention.kernels.inline import Number, int32, value
from jaxattn.cache.format import TILE
from jaxattn.device import mosaic
from jaxattn.device.mosaic import WGMMA, Ref
from jaxattn.device.rows import register_offsets

ROWS = 64  # of the smallest array in the tensor cores' layouts
CHUNK = 16  # bytes in a row of one of `ldmatrix`'s matrices
_COLLECTIVE: dict[str, Any] = {"has_side_effects": True, "convergent": True}  # for PTX that a warp runs as one


class Buffer(NamedTuple):
    """A tile in shared memory, in squares of 8 tokens by `swizzle` bytes; or row by row, if that is None."""

    itemsize: int
    row_bytes: int
    swizzle: int | None
    stride: int  # bytes from one token to the eighth after it

    def address(self, token: Number, chunk: Number) -> Number:
        chunk = chunk % (self.row_bytes // CHUNK)
        if self.swizzle is None:
            return token * self.row_bytes + chunk * CHUNK
        per_square = self.swizzle // CHUNK
        within = (token & 7) * self.swizzle + chunk % per_square * CHUNK
        plain = (token >> 3) * self.stride + chunk // per_square * (8 * self.swizzle) + within
        return plain ^ ((plain >> 7) & (per_square - 1)) * CHUNK


def declare(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory that `load` can read."""
    return plgpu.SMEM(shape, dtype, transforms=_transforms(shape[-1], dtype))


def _transforms(columns: int, dtype: DTypeLike) -> tuple[Any, ...]:
    """TMA copies a swizzled row in spans of the swizzle. Narrow ones cost more than bank conflicts do."""
    row_bytes = columns * jnp.dtype(dtype).itemsize
    return mosaic.swizzle_transforms(columns, dtype) if row_bytes % 64 == 0 or row_bytes == 32 else ()


def load(smem: Ref, layout: Any) -> jax.Array:
    """`smem[...].T` for a whole tile, with rows repeated up to a multiple of 64. Those of bytes are interleaved."""
    transforms, shape = _transforms(smem.shape[1], smem.dtype), (pl.align_to(smem.shape[1], ROWS), TILE)
    itemsize, swizzle = smem.dtype.itemsize, transforms[1].swizzle if transforms else None

    @plgpu.inline_mgpu(
        arg_types=[plgpu.RefType(transforms)], return_type=plgpu.ShapeDtypeStruct(shape, smem.dtype, layout)
    )
    def load(context: Any, ref: ir.Value) -> mgpu.FragmentedArray:
        kind, is_signed = ir.MemRefType(ref.type), True if smem.dtype == jnp.int8 else None
        stride = kind.get_strides_and_offset()[0][0] * itemsize * (1 if transforms else 8)
        buffer = Buffer(itemsize, smem.shape[1] * itemsize, swizzle, stride)

        def ldmatrix(address: Number, beyond: int) -> tuple[ir.Value, ...]:
            ptx = f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{$0, $1, $2, $3}}, [$4 + {beyond}];"
            return mgpu.utils.inline_ptx(ptx, inline.pointer(ref, address), result_types=[int32()] * 4, **_COLLECTIVE)

        own = own_registers(buffer, inline.thread(), ldmatrix, lambda a, b, picks: mgpu.utils.prmt(a, b, value(picks)))
        result = mgpu.FragmentedArray.splat(mgpu.c(0, kind.element_type), shape, layout.to_mgpu(), is_signed=is_signed)
        for register, place in register_offsets(result.layout, shape).items():
            result.registers[register] = mgpu.utils.bitcast(own[place], result.registers[register].type)
        return result

    return load(smem)


def own_registers(
    buffer: Buffer, thread: Number, ldmatrix: Callable[[Number, int], Any], permute: Callable[[Any, Any, Number], Any]
) -> dict[tuple[int, ...], Any]:
    """One thread's part of `load`, by each register's row and column less those of the first.

    `ldmatrix` takes from each thread the address of one row of one of four matrices, in two terms. `permute` is `prmt`.
    """
    warp, matrix, row = (thread >> 5) & 3, (thread >> 3) & 3, thread & 7
    own: dict[tuple[int, ...], Any] = {}
    for first_row in range(0, buffer.row_bytes // buffer.itemsize, ROWS):
        if buffer.itemsize == 2:
            address = buffer.address((matrix >> 1) * 8 + row, warp * 2 + (matrix & 1) + first_row // 8)
            for token in range(0, TILE, 16):
                for i, register in enumerate(ldmatrix(address, token // 8 * buffer.stride)):
                    own[first_row + i % 2 * 8, token + i // 2 * 8] = register
            continue
        # A thread needs four neighbouring tokens, and gets two from each of two matrices. From the ninth token on they
        # come in the other order, so that the rows of a matrix are in different banks.
        tokens = (matrix >> 1) * 16 + (row >> 1) * 4 + ((matrix ^ (row >> 2)) & 1) * 2 + (row & 1)
        address, even_bytes = buffer.address(tokens, warp + first_row // 16), ((thread >> 1) & 1) * 0x4444 ^ 0x6420
        for token in range(0, TILE, 32):
            a, b, c, d = ldmatrix(address, token // 8 * buffer.stride)
            for odd, picks in enumerate((even_bytes, even_bytes | 0x1111)):
                own[first_row + odd * 8, token] = permute(a, b, picks)
                own[first_row + odd * 8, token + 16] = permute(c, d, picks)
    return own


def deinterleave(x: jax.Array) -> jax.Array:
    """Puts in order the rows of a float32 product whose left operand was interleaved."""

    def from_lane(register: ir.Value, lane: Number) -> ir.Value:
        ptx, options = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", {"result_types": ir.F32Type.get(), **_COLLECTIVE}
        numbers = (vector.extract(register, [], [i]) for i in range(2))
        moved = [mgpu.utils.inline_ptx(ptx, number, value(lane), **options) for number in numbers]
        return vector.from_elements(register.type, moved)

    @plgpu.inline_mgpu(arg_types=[WGMMA], return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, WGMMA))
    def deinterleave(context: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        result, places = x.copy(), register_offsets(x.layout, x.shape)
        own = {place: x.registers[register] for register, place in places.items()}
        for register, (row, column) in places.items():
            lane, is_odd = source(inline.thread(), row)
            even, odd = (from_lane(own[row // 16 * 16 + half, column], lane) for half in (0, 8))
            result.registers[register] = arith.select(value(is_odd == 1), odd, even)
        return result

    return deinterleave(plgpu.layout_cast(x, WGMMA))


def source(thread: Number, row: int) -> tuple[Number, Number]:
    """For `deinterleave`, the lane that has a register of this thread, and 1 if that is in the lane's second row."""
    channel = ((thread >> 2) & 7) + row % 16
    return (channel >> 1) * 4 + (thread & 3), channel & 1
