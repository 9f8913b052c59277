"""The Hopper prefill kernel's consumers: two warpgroups that each attend for 64 of a query block's tokens.

While one's products run, the other computes its softmax. They fall into that rhythm with no barrier between them.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas.mosaic_gpu import RefUnion
from jax.typing import DTypeLike

from jaxattn.attention.kernels import inline
from jaxattn.attention.kernels.padding import query_channels
from jaxattn.attention.kernels.prefill.dequantize import StepInfo, operand_dtype
from jaxattn.attention.kernels.prefill.producer import Pipelines, Steps
from jaxattn.attention.kernels.prefill.queries import WIDTH, Operands, Queries, Results, Softmax, in_two_terms
from jaxattn.attention.kernels.tiles import BlockPlan, TileMap
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.cache.hadamard import PIECE, piece_signs, signs_across
from jaxattn.device import mosaic, rows
from jaxattn.device.mosaic import WGMMA, Ref
from jaxattn.device.rows import COLUMNS

ROWS = 64
CONSUMERS = WIDTH // ROWS
# In a product's layout a thread has only four neighbouring bytes of a 16-bit row. In this one it has 16.
COALESCED = mosaic.coalesced_layout((ROWS, PIECE), bits=16)


class Scratch(NamedTuple):
    """Each consumer's queries have two views of the same memory.

    The tensor cores read the first, `[heads, ROWS, channels]`. TMA could fill its tiles only from every eighth token
    on, so 16-bit queries arrive, and their outputs leave, in the second: `[heads, pieces, ROWS, PIECE]`. The views
    have one size and start together, so each consumer has the same half in both.
    """

    pipelines: Pipelines
    q_views: Ref
    q_loaded: Ref

    @classmethod
    def declare(cls, format: CacheFormat, heads: int, q_dtype: DTypeLike) -> Self:
        channels, dtype = query_channels(format), operand_dtype(format)
        operands = mosaic.swizzled_smem((CONSUMERS, heads, ROWS, channels), dtype, format.key_width)
        transit = plgpu.SMEM(
            (CONSUMERS, heads, channels // PIECE, ROWS, PIECE),
            q_dtype if jnp.dtype(q_dtype).itemsize == 2 else dtype,
            transforms=(plgpu.SwizzleTransform(2 * PIECE),),  # type: ignore[abstract]
        )
        loaded = plgpu.Barrier(num_arrivals=heads * channels // PIECE, num_barriers=CONSUMERS)
        return cls(Pipelines.declare(format, CONSUMERS), RefUnion(operands, transit), loaded)


class Consumer(Queries):
    def __init__(
        self,
        gmem: Operands,
        tiles: TileMap,
        smem: Scratch,
        index: jax.Array,
        block: jax.Array,
        plan: BlockPlan,
        steps: Steps,
    ) -> None:
        super().__init__(gmem, tiles, block, plan, index * ROWS, ROWS, smem.pipelines.step_tiles)
        self.steps, self.pipelines, self.q_loaded = steps, smem.pipelines, smem.q_loaded.at[index]
        self.q_smem, self.transit_smem = (view.at[index] for view in smem.q_views)
        self.heads = self.q_smem.shape[0]

    def run(self, first_head: jax.Array, results: Results) -> None:
        # Queries stay in shared memory: ptxas has been seen to overwrite a loop-invariant operand in registers.
        q_smems = [self.q_smem.at[i] for i in range(self.heads)]
        q_scales, empty = self.start(first_head, q_smems)
        plgpu.commit_smem()

        def consume(step: jax.Array, softmaxes: list[Softmax]) -> list[Softmax]:
            return [self.add_step(step, i, first_head + i, q_scales[i], softmaxes[i]) for i in range(self.heads)]

        self.pipelines.keys.wait(self.steps.before)
        softmaxes = lax.fori_loop(0, self.steps.own, consume, empty)

        # Without a branch here, the transform of 4-bit values makes ptxas serialise every `wgmma`.
        @pl.when(self.first_row < self.queries.size)
        def write() -> None:
            for i, softmax in enumerate(softmaxes):
                self.write(results, first_head, i, softmax, q_smems[i])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def add_step(self, step: jax.Array, i: int, head: jax.Array, q_scale: jax.Array, softmax: Softmax) -> Softmax:
        """For the CTA's head `i`. The first head waits for operands while its products run, and the last frees them."""
        keys, values, is_first, is_last = self.pipelines.keys, self.pipelines.values, i == 0, i == self.heads - 1
        # Without these barriers the compiler hoists every operand's address out of the loop, and runs out of registers.
        step, opaque_i = lax.optimization_barrier((step, step * 0 + i))
        nth = self.steps.before + step

        def multiply_keys(dots: Ref) -> tuple[jax.Array, StepInfo]:
            k_smem = keys.at(nth)
            plgpu.wgmma(dots, self.q_smem.at[opaque_i, :, pl.ds(0, k_smem.shape[1])], k_smem.transpose((1, 0)))
            info = self.pipelines.info(nth)
            if is_first:
                values.wait(nth)
            return dots[...], info

        dots, info = pl.run_scoped(multiply_keys, plgpu.ACC(self.scores_shape, jnp.float32))
        if is_last:
            keys.release(nth)
        scores, factor = self.scores(step, head, dots, q_scale * info.k_scale, info.missing)
        weights, softmax = self.update_softmax(scores, factor, info.v_scale, softmax)
        # This keeps the sum near the exponentials, so that the float32 weights need not outlive them.
        weights, softmax = lax.optimization_barrier((weights.astype(self.q_smem.dtype), softmax))

        def multiply_values(out: Ref) -> None:
            # One tile's product runs while the next tile's weights are exponentiated.
            v_smem = values.at(lax.optimization_barrier(nth))
            for j, part in enumerate(mosaic.split(weights, self.step_tiles, axis=1)):
                plgpu.wgmma(out, part, v_smem.at[pl.ds(j * TILE, TILE)])
            # This wait's branch must lie between two heads. In straight code ptxas zeroes the second head's dots while
            # the first head's weights are live, runs out of registers, and serialises every `wgmma`.
            if is_first:
                pl.when(step + 1 < self.steps.own)(lambda: keys.wait(nth + 1))

        out = pl.run_state(multiply_values)(plgpu.ACC.init(softmax.out))
        if is_last:
            values.release(nth)
        return softmax._replace(out=out)

    def in_transit(self, gmem: Ref, first_head: jax.Array, i: int) -> list[tuple[Ref, Ref]]:
        """The pieces of our rows of head `i` in `gmem`, each with its place in shared memory."""
        tokens, pieces = pl.ds(self.queries.first_token + self.first_row, ROWS), range(gmem.shape[2] // PIECE)
        return [(gmem.at[tokens, first_head + i, pl.ds(j * PIECE, PIECE)], self.transit_smem.at[i, j]) for j in pieces]

    def gather(self, first_head: jax.Array, heads: int) -> list[jax.Array]:
        if self.gmem.q.dtype != self.transit_smem.dtype:
            return super().gather(first_head, heads)
        by_head = [self.in_transit(self.gmem.q, first_head, i) for i in range(heads)]
        for gmem, smem in itertools.chain(*by_head):  # Rows past the block's end get later tokens, or zeros.
            plgpu.copy_gmem_to_smem(gmem, smem, self.q_loaded)
        plgpu.barrier_wait(self.q_loaded)
        qs = [jnp.concatenate([mosaic.load(smem, WGMMA) for _, smem in pieces], axis=1) for pieces in by_head]
        inline.barrier()  # A warp's rows in one view are other warps' in the other.
        return qs

    def scatter(self, out_gmem: Ref, first_head: jax.Array, i: int, out: jax.Array) -> None:
        if out.dtype != self.transit_smem.dtype:
            return super().scatter(out_gmem, first_head, i, out)
        pieces = self.in_transit(out_gmem, first_head, i)
        inline.barrier()
        for x, (_, smem) in zip(mosaic.split(out, len(pieces), axis=1), pieces, strict=True):
            mosaic.store(smem, x)
        plgpu.commit_smem()

        def all_rows() -> None:
            for gmem, smem in pieces:
                plgpu.copy_smem_to_gmem(smem, gmem)

        def own_rows() -> None:
            out = jnp.concatenate([mosaic.load(smem, COALESCED) for _, smem in pieces], axis=1)
            rows.scatter(out_gmem, (self.tokens(COALESCED), first_head + i, COLUMNS), out, COALESCED)

        lax.cond(self.first_row + ROWS <= self.queries.size, all_rows, own_rows)

    def hadamard(self, xs: Sequence[jax.Array], size: int, q_smem: Ref) -> list[jax.Array]:
        dtype, signs_smem = q_smem.dtype, q_smem.at[:, pl.ds(0, PIECE)]

        def in_terms(piece: jax.Array) -> Sequence[jax.Array]:
            # Beside the error of a quantised cache, one more rounding to float16 is nothing.
            return [piece.astype(dtype)] if self.format.is_quantized else in_two_terms(piece, dtype)

        def multiply(terms: Sequence[jax.Array], acc: Ref) -> jax.Array:
            for term in terms:
                plgpu.wgmma(acc, term, signs_smem)
            return acc[...]

        def transform(terms: Sequence[jax.Array]) -> jax.Array:
            return pl.run_scoped(functools.partial(multiply, terms), plgpu.ACC((ROWS, PIECE), jnp.float32))

        pieces = [list(map(in_terms, signs_across(mosaic.split(x, x.shape[1] // PIECE, axis=1), size))) for x in xs]
        signs_smem[...] = piece_signs(size).astype(dtype)
        plgpu.commit_smem()
        results = [jnp.concatenate(list(map(transform, x)), axis=1) for x in pieces]
        plgpu.commit_smem()  # No warp may overwrite the matrix before all have read it.
        return results
