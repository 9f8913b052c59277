"""The inline code that the interpreter cannot run. A GPU checks all of it, through the kernels' tests."""

import math

import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.attention.kernels import inline, transpose
from jaxattn.attention.kernels.prefill import consumer
from jaxattn.cache import append_rows
from jaxattn.device import rows
from tests import plain_rows


def registers(x, layout, warp, lane):
    """The vectors of `x` that a thread holds, in the order of its registers, by Mosaic's definition of a layout."""
    layout = layout.to_mgpu()
    tiled = np.empty(layout.tiling.tile_shape(x.shape), x.dtype)
    tiled[layout.tiling.tile_indices(tuple(np.indices(x.shape)))] = x
    own = [slice(None)] * tiled.ndim
    for dims, number in ((layout.warp_dims, warp), (layout.lane_dims, lane)):
        sizes = [tiled.shape[dim] if isinstance(dim, int) else dim.times for dim in dims]
        for dim, index in zip(dims, np.unravel_index(number, sizes), strict=True):
            if isinstance(dim, int):
                own[dim] = index
    return tiled[tuple(own)].reshape(-1, layout.vector_length)


def swizzled(x, swizzle):
    """The bytes of `x` in shared memory, by the PTX manual: bits 7 to 9 of an address flip its bits 4 to 6."""
    plain = x.view(np.uint8).reshape(len(x) // 8, 8, -1, swizzle).swapaxes(1, 2).ravel()
    address = np.arange(len(plain))
    return plain[address ^ ((address >> 3) & (swizzle - 1) & 0x70)]


@pytest.mark.parametrize("width", [16, 32, 64, 80, 96, 128, 192, 256])
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(np.uint8, inline.BYTE_OPERAND), (np.uint16, plgpu.Layout.WGMMA)]
    + [(x, plgpu.Layout.MMA_LHS(np.dtype(x))) for x in (np.uint8, np.uint16)],
)
def test_a_warp_loads_its_part_of_the_transposed_values_with_few_bank_conflicts(width, dtype, layout):
    x = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(64, width), dtype=dtype)
    row_bytes, want = x[0].nbytes, np.asarray(plain_rows.transpose_load(x, layout))
    swizzle = math.gcd(row_bytes, 128) if transpose.declare(x.shape, dtype).transforms else None
    buffer, lanes = transpose.Buffer(x.itemsize, row_bytes, swizzle, 8 * row_bytes), np.arange(32)
    smem = swizzled(x, swizzle) if swizzle else x.view(np.uint8).ravel()

    def ldmatrix(address, beyond):
        assert all(len(set(matrix % 128)) >= (8 if swizzle else 4) for matrix in address.reshape(4, 8))
        matrices = smem[address[:, None] + beyond + np.arange(16)].reshape(4, 8, 8, 2)
        return list(matrices.swapaxes(1, 2).reshape(4, 32, 4))

    def prmt(a, b, picks):
        return np.take_along_axis(np.hstack([a, b]), picks[:, None] >> (4 * np.arange(4)) & 7, axis=1)

    for warp in range(4):
        own = transpose.own_registers(buffer, 128 + 32 * warp + lanes, ldmatrix, prmt)
        got = np.stack([own[place] for place in rows.register_offsets(layout.to_mgpu(), want.shape).values()], axis=1)
        np.testing.assert_array_equal(got.view(dtype), [registers(want, layout, warp, lane) for lane in lanes])


def test_each_thread_finds_its_rows_of_an_interleaved_product():
    x = np.arange(64 * 8).reshape(64, 8)
    for warp, lane, half in np.ndindex(4, 32, 2):
        other, nth = transpose.source(32 * warp + lane, 8 * half)
        want = registers(plain_rows.transpose_deinterleave(x), plgpu.Layout.WGMMA, warp, lane)[half]
        np.testing.assert_array_equal(registers(x, plgpu.Layout.WGMMA, warp, other)[nth], want)


def test_a_products_result_is_in_the_registers_of_a_left_operand():
    x = np.arange(128 * 64).reshape(128, 64)
    for warp, lane in np.ndindex(4, 32):
        result, operand = (registers(x, y, warp, lane) for y in (plgpu.Layout.WGMMA, plgpu.Layout.MMA_LHS(np.float16)))
        np.testing.assert_array_equal(result, operand)


@pytest.mark.parametrize("layout", [plgpu.Layout.WGMMA, consumer.COALESCED, append_rows.BY_CHANNEL])
def test_a_threads_registers_lie_at_fixed_offsets_and_have_the_rows_of_its_vectors(layout):
    shape = 128, 128
    offsets = np.array(list(rows.register_offsets(layout.to_mgpu(), shape).values()))
    for warp, lane in np.ndindex(4, 32):
        own = np.stack([registers(x, layout, warp, lane)[:, 0] for x in np.indices(shape)], axis=1)
        np.testing.assert_array_equal(own, own[:1] + offsets)
        own_rows = registers(np.arange(shape[0]), layout.reduce(1), warp, lane)
        np.testing.assert_array_equal(own_rows[:, 0], np.unique(own[:, 0]))
