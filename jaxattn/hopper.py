"""What the Mosaic GPU kernels share: the card, their launch, and exact products on the tensor cores."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

type Ref = Any

WGMMA = plgpu.Layout.WGMMA  # [rows, columns] as the tensor cores hold it, in tiles of 64 × 8
PER_ROW, PER_COLUMN = WGMMA.reduce(1), WGMMA.reduce(0)
FIXED_POINT = 127 * 256  # 1.0, as a high and a low int8 term


def is_present() -> bool:
    return getattr(jax.local_devices()[0], "compute_capability", None) == "9.0"


def multiprocessors() -> int:
    """Those of an H100 when lowering without a GPU."""
    return getattr(jax.local_devices()[0], "core_count", 132)


def launch(body: Callable[..., None], *, blocks: int, **declarations: Any) -> Callable[..., Any]:
    """A kernel of one warpgroup per block. Its layouts are all explicit, which compiles faster than inferring them."""
    params = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)
    return plgpu.kernel(body, grid=(blocks,), grid_names=("block",), compiler_params=params, **declarations)


def on_gpu_else[T](on_gpu: Callable[[], T], elsewhere: Callable[[], T]) -> T:
    """A process with a GPU can still place a program on its CPU, which is only known when the program is lowered."""
    return lax.platform_dependent(cuda=on_gpu, default=elsewhere)


def await_inputs() -> None:
    """Waits for the previous kernel, whose end this one's start overlaps, and lets the next one start likewise."""
    if is_present():  # the interpreter has no dependent launch
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()


def operand(shape: tuple[int, ...], dtype: DTypeLike, contracted: int | None = None) -> Any:
    """Shared memory that tensor cores can read. They contract its last axis, or that many elements of it."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle((contracted or shape[-1]) * itemsize * 8)
    transforms = plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def vector_layout(size: int) -> Any:
    """For a vector of a multiple of 64 elements. If they are too few for four warps, two repeat the others."""
    if size % 128 == 0:
        return plgpu.Layout.WG_STRIDED((size,), vec_size=1)
    tiling = plgpu.Tiling(((64,), (32,), (1,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(plgpu.Replicated(2), -3), lane_dims=(-2,), vector_dim=-1)


def load(ref: Ref, layout: Any) -> jax.Array:
    """For small arrays, where bank conflicts do not matter."""
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, x: jax.Array) -> None:
    """For small arrays, where bank conflicts do not matter."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, x, optimized=False)
    else:  # JAX 0.11 lacks it, and does not refuse such stores
        ref[...] = x


def load_transposed(ref: Ref) -> jax.Array:
    return plgpu.layout_cast(load(ref.transpose((1, 0)), plgpu.Layout.WGMMA_TRANSPOSED), WGMMA)


def full(shape: tuple[int, ...], value: float, layout: Any = WGMMA) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def spread(x: jax.Array, shape: tuple[int, ...], axis: int, layout: Any = WGMMA) -> jax.Array:
    """Broadcasts the vector `x`, which lies along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [axis]), layout)


def write_terms(terms_smem: Ref, x: jax.Array) -> None:
    """Writes `x`, float32 `[k, columns]` within ±1, as a high and a low term: `[2 * columns, k]` of a narrow type.

    Together they hold 16 bits or more. So the large operand goes to the tensor cores as it is stored, never widened.
    """
    columns, dtype = x.shape[1], terms_smem.dtype
    x = plgpu.layout_cast(x, plgpu.Layout.WGMMA_TRANSPOSED)
    if dtype == jnp.int8:
        fixed = jnp.round(x * FIXED_POINT).astype(jnp.int32)
        terms = (fixed + 128) >> 8, fixed  # the cast keeps the low byte, whose sign the 128 makes up for
    else:
        terms = x, x - x.astype(dtype).astype(jnp.float32)
    for i, term in enumerate(terms):
        store(terms_smem.at[pl.ds(i * columns, columns)].transpose((1, 0)), term.astype(dtype))
    plgpu.commit_smem()


def times_terms(a: Ref | jax.Array, terms_smem: Ref) -> jax.Array:
    """`a @ x` in float32, for the `x` of `write_terms`."""
    columns, is_int8 = terms_smem.shape[0] // 2, terms_smem.dtype == jnp.int8

    def multiply(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, a, terms_smem.transpose((1, 0)))
        return acc[...]

    both = pl.run_scoped(multiply, plgpu.ACC((a.shape[0], 2 * columns), jnp.int32 if is_int8 else jnp.float32))
    high, low = both[:, :columns], both[:, columns:]
    return (high * 256 + low).astype(jnp.float32) * (1 / FIXED_POINT) if is_int8 else high + low
