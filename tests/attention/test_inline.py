"""The inline code that the interpreter cannot run. A GPU checks all of it, through the kernels' tests."""

import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.attention.kernels import inline
from jaxattn.attention.kernels.prefill import consumer
from jaxattn.cache import append_rows
from jaxattn.device import rows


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


def test_a_thread_transposes_its_bytes_into_its_part_of_the_operand():
    x = np.arange(64 * inline.BLOCK).reshape(64, inline.BLOCK)
    want = x.T[inline.restore_order(np.arange(inline.BLOCK)).argsort()]
    for warp, lane in np.ndindex(4, 32):
        own = list(registers(x, inline.BYTE_SQUARES, warp, lane))
        got = inline.transpose_squares(own, lambda a, b, picks: np.concatenate([a, b])[list(picks)])
        np.testing.assert_array_equal(got, registers(want, inline.BYTE_OPERAND, warp, lane))


def test_a_products_result_is_in_the_registers_of_a_left_operand():
    x = np.arange(128 * 64).reshape(128, 64)
    for warp, lane in np.ndindex(4, 32):
        result, operand = (registers(x, y, warp, lane) for y in (plgpu.Layout.WGMMA, plgpu.Layout.MMA_LHS(np.float16)))
        np.testing.assert_array_equal(result, operand)


@pytest.mark.parametrize(
    "layout", [plgpu.Layout.WGMMA, consumer.COALESCED, append_rows.BY_CHANNEL, *map(append_rows._by_token, (16, 32))]
)
def test_a_threads_registers_lie_at_fixed_offsets_and_have_the_rows_of_its_vectors(layout):
    shape = 128, 128
    offsets = np.array(list(rows.register_offsets(layout.to_mgpu(), shape).values()))
    for warp, lane in np.ndindex(4, 32):
        own = np.stack([registers(x, layout, warp, lane)[:, 0] for x in np.indices(shape)], axis=1)
        np.testing.assert_array_equal(own, own[:1] + offsets)
        own_rows = registers(np.arange(shape[0]), layout.reduce(1), warp, lane)
        np.testing.assert_array_equal(own_rows[:, 0], np.unique(own[:, 0]))
