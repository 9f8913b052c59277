"""The Hopper prefill kernel's consumers: two warpgroups that each attend for 64 of a query block's tokens.

The two run in ping-pong, as in FlashAttention-3: while one's products run, the other computes its softmax.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.attention.kernels import inline
from jaxattn.attention.kernels.prefill.producer import Pipelines
from jaxattn.attention.kernels.prefill.queries import WIDTH, Operands, Queries, Results, Softmax, in_two_terms
from jaxattn.attention.kernels.tiles import BlockPlan, TileMap
from jaxattn.cache.hadamard import PIECE, hadamard_across, piece_signs
from jaxattn.device import mosaic, rows
from jaxattn.device.mosaic import WGMMA, Ref
from jaxattn.device.rows import COLUMNS

ROWS = 64
CONSUMERS = WIDTH // ROWS
# In a product's layout a thread has only four neighbouring bytes of a 16-bit row. In this one it has 16, and a warp has
# whole cache lines. So 16-bit queries and outputs change layout in shared memory.
COALESCED = mosaic.coalesced_layout((ROWS, PIECE), bits=16)


class Scratch(NamedTuple):
    pipelines: Pipelines
    q_smem: Ref  # [CONSUMERS, heads, ROWS, channels]
    ping_pong: Ref  # a barrier on which both consumers arrive
    finished: Ref  # another, on which they arrive when the producer may start on a further block


class Consumer(Queries):
    def __init__(
        self,
        gmem: Operands,
        tiles: TileMap,
        smem: Scratch,
        index: jax.Array,
        block: jax.Array,
        plan: BlockPlan,
        steps: jax.Array,
    ) -> None:
        super().__init__(gmem, tiles, block, plan, index * ROWS, ROWS, smem.pipelines.step_tiles)
        self.index, self.steps = index, steps
        self.pipelines, self.q_smem, self.ping_pong = smem.pipelines, smem.q_smem.at[index], smem.ping_pong

    def run(self, first_head: jax.Array, results: Results) -> None:
        heads = self.q_smem.shape[0]
        # Queries stay in shared memory: ptxas has been seen to overwrite a loop-invariant operand in registers.
        q_scales = [self.store_q(q, self.q_smem.at[i]) for i, q in enumerate(self.load_q(first_head, heads))]
        plgpu.commit_smem()
        q_scales, empty = self.start(q_scales)

        def consume(step: jax.Array, softmaxes: list[Softmax]) -> list[Softmax]:
            return [self.add_step(step, i, first_head + i, q_scales[i], softmaxes[i]) for i in range(heads)]

        pl.when(self.index == 1)(self.swap_phase)  # The second consumer runs one phase behind.
        softmaxes = lax.fori_loop(0, self.steps, consume, empty)
        pl.when(self.index == 0)(self.swap_phase)
        for i, softmax in enumerate(softmaxes):
            self.write(results, first_head + i, softmax, self.q_smem.at[i])

    def swap_phase(self) -> None:
        """One consumer goes from its products to its softmax, and the other from its softmax to its products."""
        plgpu.barrier_arrive(self.ping_pong)
        plgpu.barrier_wait(self.ping_pong)

    def add_step(self, step: jax.Array, i: int, head: jax.Array, q_scale: jax.Array, softmax: Softmax) -> Softmax:
        """For the CTA's head `i`. The last head releases the step's operands."""
        keys, values, is_last = self.pipelines.keys, self.pipelines.values, i == self.q_smem.shape[0] - 1
        self.wait_for_keys(step, i)
        # Without these barriers the compiler hoists every operand's address out of the loop, and runs out of registers.
        opaque_step, opaque_i = lax.optimization_barrier((step, step * 0 + i))

        def multiply_keys(dots: Ref) -> jax.Array:
            k_smem = keys.at(opaque_step)
            plgpu.wgmma(dots, self.q_smem.at[opaque_i, :, pl.ds(0, k_smem.shape[1])], k_smem.transpose((1, 0)))
            self.swap_phase()
            return dots[...]

        dots = pl.run_scoped(multiply_keys, plgpu.ACC(self.scores_shape, jnp.float32))
        info = self.pipelines.info(opaque_step)
        if is_last:
            keys.release(step, self.steps)
        scores, factor = self.scores(opaque_step, head, dots, q_scale * info.k_scale, info.has_pages)
        weights, softmax = self.update_softmax(scores, factor, info.v_scale, softmax)
        weights, softmax = lax.optimization_barrier((weights.astype(self.q_smem.dtype), softmax))  # within this phase
        self.swap_phase()
        if i == 0:
            values.wait(step)
        v_smem = values.at(lax.optimization_barrier(step))
        out = pl.run_state(lambda out: plgpu.wgmma(out, weights, v_smem))(plgpu.ACC.init(softmax.out))
        if is_last:
            values.release(step, self.steps)
        return softmax._replace(out=out)

    def wait_for_keys(self, step: jax.Array, i: int) -> None:
        """Each step's keys are waited for once, before head `i` multiplies.

        With two heads, the wait for the next step's keys comes between them, for the sake of its branch. In straight
        code ptxas zeroes the second head's dots while the first head's weights are live, runs out of registers, and
        (with the PTX of JAX 0.12.1) serialises every `wgmma`. That doubles the kernel's time.
        """
        keys = self.pipelines.keys
        if self.q_smem.shape[0] == 1:
            keys.wait(step)
        elif i == 0:
            pl.when(step == 0)(lambda: keys.wait(step))
        else:
            pl.when(step + 1 < self.steps)(lambda: keys.wait(step + 1))

    def gather(self, first_head: jax.Array, heads: int) -> list[jax.Array]:
        dtype = self.gmem.q.dtype
        if dtype.itemsize > 2:
            return super().gather(first_head, heads)
        for i, q in enumerate(self.gather_in(COALESCED, first_head, heads)):
            mosaic.store(self.q_smem.at[i], lax.bitcast_convert_type(q, self.q_smem.dtype))
        inline.barrier()
        return [lax.bitcast_convert_type(plgpu.load(self.q_smem.at[i], layout=WGMMA), dtype) for i in range(heads)]

    def scatter(self, out_gmem: Ref, head: jax.Array, out: jax.Array, q_smem: Ref) -> None:
        if out.dtype.itemsize > 2 or out.shape[1] > q_smem.shape[1]:
            return super().scatter(out_gmem, head, out, q_smem)
        tokens, out_smem = self.tokens(COALESCED), q_smem.at[:, pl.ds(0, out.shape[1])]
        out_smem[...] = lax.bitcast_convert_type(out, q_smem.dtype)
        inline.barrier()
        out = lax.bitcast_convert_type(mosaic.load(out_smem, COALESCED), out.dtype)
        rows.scatter(out_gmem, (tokens, head, COLUMNS), out, COALESCED)

    def hadamard(self, x: jax.Array, size: int, q_smem: Ref) -> jax.Array:
        dtype, scratch_smem = q_smem.dtype, q_smem.at[:, pl.ds(0, PIECE)]
        scratch_smem[...] = piece_signs(size).astype(dtype)
        plgpu.commit_smem()

        def transform(piece: jax.Array, acc: Ref) -> jax.Array:
            # Beside the error of a quantised cache, one more rounding to float16 is nothing.
            for term in [piece.astype(dtype)] if self.format.is_quantized else in_two_terms(piece, dtype):
                plgpu.wgmma(acc, term, scratch_smem)
            return acc[...]

        pieces = hadamard_across(mosaic.split(x, x.shape[1] // PIECE, axis=1), size)
        pieces = [pl.run_scoped(functools.partial(transform, x), plgpu.ACC((ROWS, PIECE), jnp.float32)) for x in pieces]
        plgpu.commit_smem()  # No warp may overwrite the matrix before all have read it.
        return jnp.concatenate(pieces, axis=1)
