"""What the Mosaic GPU kernels share: their launch, register layouts and memory accesses."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxattn.device import card

type Ref = Any

WGMMA = plgpu.Layout.WGMMA  # [rows, columns] as the tensor cores hold it, in tiles of 64 × 8
PER_ROW, PER_COLUMN = WGMMA.reduce(1), WGMMA.reduce(0)
REDUCTION_BYTES = 2048  # of shared memory, in which 16 columns at a time are reduced across warps


def launch(
    body: Callable[..., None], *, blocks: int, warpgroups: int = 1, barriers: bool = True, **declarations: Any
) -> Callable[..., Any]:
    """A kernel of `blocks` thread blocks, with explicit register layouts.

    Without `barriers`, Mosaic adds none, and the kernel must order its own reads and writes of shared memory.
    """
    params = plgpu.CompilerParams(
        approx_math=True,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        unsafe_no_auto_barriers=not barriers,
        reduction_scratch_bytes=REDUCTION_BYTES if warpgroups == 1 else 0,
    )
    if warpgroups > 1:  # Such a kernel must reduce only within warps, and gets the scratch for itself.
        declarations |= {"num_threads": warpgroups, "thread_name": "warpgroup"}
    return plgpu.kernel(body, grid=(blocks,), grid_names=("block",), compiler_params=params, **declarations)


def launch_early(*, release_next: bool = False) -> None:
    """At the top of a kernel, lets Hopper launch it before the last one has ended (programmatic dependent launch).

    With `release_next`, the next kernel may be launched as soon as this one has started. No kernel of XLA's may then
    read what this one writes, since ptxas is free to move their read-only loads ahead of their wait.
    """
    if card.is_hopper():
        plgpu.griddepcontrol_wait()
        if release_next:
            plgpu.griddepcontrol_launch_dependents()


def block_indices(*minor_sizes: int) -> list[jax.Array]:
    """This thread block's indices in a grid whose last axes have these sizes."""
    indices = [lax.axis_index("block")]
    for size in reversed(minor_sizes):
        indices[:1] = lax.div(indices[0], size), lax.rem(indices[0], size)
    return indices


def vector_layout(size: int) -> Any:
    """For rows of a multiple of 32 elements. Neighbouring threads take neighbouring elements."""
    return warp_layout((math.gcd(size, 128),), (32,), 1, lane_dims=(-2,))


def coalesced_layout(shape: tuple[int, ...], bits: int, most_bytes: int = 16) -> Any:
    """For loading a matrix: neighbouring threads take neighbouring bytes, `most_bytes` each if there are enough."""
    rows = math.gcd(shape[0], 128)
    row_bytes = math.gcd(shape[1] * bits // 8, 128)  # the span of a swizzle
    thread_bytes = max(4, min(most_bytes, row_bytes // 2, rows * row_bytes // 128))
    warp_rows = 32 * thread_bytes // row_bytes
    warps, width, vector = min(4, rows // warp_rows), row_bytes * 8 // bits, thread_bytes * 8 // bits
    return warp_layout((warps * warp_rows, width), (warp_rows, width), vector, lane_dims=(-3, -2))


def warp_layout(block: tuple[int, ...], warp: tuple[int, ...], vector: int, lane_dims: tuple[int, ...]) -> Any:
    """A layout in tiles of shape `block`, each divided along its first axis into one piece of shape `warp` per warp.

    With fewer than four pieces, the remaining warps hold copies.
    """
    warps = block[0] // warp[0]
    tiles = (block, warp, (vector,)) if warps > 1 else (warp, (vector,))
    copies = (plgpu.Replicated(4 // warps),) if warps < 4 else ()
    divided = (-2 * len(block) - 1,) if warps > 1 else ()
    return plgpu.Layout.TILED(plgpu.Tiling(tiles), warp_dims=copies + divided, lane_dims=lane_dims, vector_dim=-1)


def load(ref: Ref, layout: Any) -> jax.Array:
    """In any layout, even if Mosaic cannot rule out bank conflicts."""
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, x: jax.Array) -> None:
    """In any layout, even if Mosaic cannot rule out bank conflicts."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, x, optimized=False)
    else:  # JAX 0.11 lacks it, and does not refuse such stores
        ref[...] = x


def load_record[T: NamedTuple](kind: type[T], table: Ref, row: jax.Array) -> T:
    """A row of scalars, with one column for each field of `kind`."""
    return kind._make(table[row, i] for i in range(len(kind._fields)))


def load_transposed(ref: Ref) -> jax.Array:
    return plgpu.layout_cast(load(ref.transpose((1, 0)), plgpu.Layout.WGMMA_TRANSPOSED), WGMMA)


def full(shape: tuple[int, ...], value: float, layout: Any = WGMMA) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def spread(x: jax.Array, shape: tuple[int, ...], axis: int, layout: Any = WGMMA) -> jax.Array:
    """Broadcasts the vector `x`, which lies along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [axis]), layout)


def scale_rows(x: jax.Array, factors: jax.Array) -> jax.Array:
    return x * spread(factors, x.shape, 0)


def iota(shape: tuple[int, ...], axis: int, layout: Any = WGMMA) -> jax.Array:
    """Mosaic (JAX 0.12.1) takes a register's elements to lie along the last axis, which in `MMA_RHS` they do not."""
    assert layout.to_mgpu().vector_dim == -1
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def signed(x: jax.Array) -> jax.Array:
    """An int32 `x` that compares as one. Mosaic (JAX 0.11.2 to 0.12.1) makes `where(vector, scalar, y)` unsigned."""
    return x.astype(jnp.uint32).astype(jnp.int32)


def split(x: jax.Array, pieces: int, axis: int) -> list[jax.Array]:
    """`jnp.split`, which kernels lack."""
    size = x.shape[axis] // pieces
    return [x[(slice(None),) * axis + (slice(i * size, (i + 1) * size),)] for i in range(pieces)]


def tma_load(source_gmem: Ref, target_smem: Ref, loaded: Ref) -> None:
    """An asynchronous copy, which needs Hopper or later. It arrives on the barrier `loaded`."""
    plgpu.copy_gmem_to_smem(source_gmem, target_smem, loaded, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def swizzled_smem(shape: tuple[int, ...], dtype: DTypeLike, contracted: int | None = None) -> Any:
    """Shared memory that tensor cores can read. They contract its last axis, or that many elements of it."""
    return plgpu.SMEM(shape, dtype, transforms=swizzle_transforms(contracted or shape[-1], dtype))


def swizzle_transforms(columns: int, dtype: DTypeLike) -> tuple[Any, Any]:
    bits = jax.dtypes.itemsize_bits(dtype)
    swizzle = plgpu.find_swizzle(columns * bits)
    return plgpu.TilingTransform((8, swizzle * 8 // bits)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
