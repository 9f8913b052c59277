"""The Hopper prefill kernel, which is warp-specialised.

A CTA (thread block) takes one query block for one or two query heads, and reads its keys in *steps* of one or two
tiles. It has three warpgroups: a producer that loads and dequantises (producer.py), and two consumers (consumer.py).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.attention.kernels.prefill.consumer import CONSUMERS, ROWS, Consumer, Scratch
from jaxattn.attention.kernels.prefill.dequantize import operand_dtype
from jaxattn.attention.kernels.prefill.producer import Pipelines, Producer
from jaxattn.attention.kernels.prefill.queries import WIDTH, Operands, Results
from jaxattn.attention.kernels.tiles import BlockPlan, TileMap
from jaxattn.attention.scoring import Scoring
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.cache.kv_cache import KVCache
from jaxattn.device import card, mosaic
from jaxattn.device.mosaic import Ref


class Share(NamedTuple):
    """What a CTA does at a time: one query block, for one or two heads."""

    tiles: TileMap
    block: jax.Array
    first_head: jax.Array
    plan: BlockPlan
    steps: jax.Array


def reads(format: CacheFormat) -> bool:
    return not format.is_wide


def launch(operands: Operands, cache: KVCache, scoring: Scoring, results: Results) -> None:
    blocks, (tokens, q_heads, channels), format = len(operands.positions), operands.q.shape, cache.format
    cta_heads = 2 if _pairs_heads(operands, cache, scoring) else 1
    ctas_per_block = q_heads // cta_heads
    # Ragged rows have many spare blocks, and even an idle CTA holds a multiprocessor for a while. So there are
    # only as many CTAs as full blocks would need, and any further shares go to those in turn.
    shares, wave = blocks * ctas_per_block, card.multiprocessors()
    ctas = min(shares, pl.cdiv(tokens, WIDTH) * ctas_per_block)
    consumer_registers, producer_registers = _registers(format, cta_heads)
    scratch = Scratch(
        Pipelines.declare(format, CONSUMERS),
        mosaic.swizzled_smem((CONSUMERS, cta_heads, ROWS, channels), operand_dtype(format), format.key_width),
        ping_pong=plgpu.Barrier(num_arrivals=CONSUMERS),
        finished=plgpu.Barrier(num_arrivals=CONSUMERS),
    )

    def place(share: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A share's block and first head. The last blocks see the most keys, so they start first."""
        return blocks - 1 - lax.div(share, ctas_per_block), lax.rem(share, ctas_per_block) * cta_heads

    def prefetch_queries(gmem: Operands, share: jax.Array) -> None:
        """Brings a share's queries into L2. Nothing else runs on its multiprocessor while it waits for them."""
        block, first_head = place(share)
        width = min(WIDTH, tokens)
        first_token = jnp.clip(gmem.tokens[block, 0], 0, tokens - width)
        plgpu.async_prefetch(gmem.q.at[pl.ds(first_token, width), pl.ds(first_head, cta_heads)])

    def prefill(gmem: Operands, kv_gmem: list[Ref], smem: Scratch) -> None:
        (cta,), warpgroup = mosaic.block_indices(), lax.axis_index("warpgroup")

        def look_up(share: jax.Array) -> Share:
            block, first_head = place(share)
            kv_head = lax.div(first_head, q_heads // cache.kv_heads)
            tiles = TileMap(cache, scoring, kv_head, kv_gmem, gmem.page_table, gmem.block_plan)
            plan = tiles.read_plan(block)
            return Share(tiles, block, first_head, plan, pl.cdiv(plan.tiles, smem.pipelines.step_tiles))

        def for_own_shares(work: Callable[[jax.Array, Share], None], between: Callable[[], None]) -> None:
            def take(share: jax.Array) -> jax.Array:
                pl.when(share >= ctas)(between)
                work(share, look_up(share))
                return share + ctas

            def is_used(share: jax.Array) -> jax.Array:
                return (share < shares) & (look_up(jnp.minimum(share, shares - 1)).steps > 0)

            if shares > ctas:
                lax.while_loop(is_used, take, cta)
            else:
                work(cta, first)

        def produce(share: jax.Array, own: Share) -> None:
            Producer(own.tiles, smem.pipelines).run(own.block, own.plan, own.steps)
            if ctas > wave:  # The CTA a wave later starts at about the time that this one ends.
                pl.when(share + wave < ctas)(lambda: prefetch_queries(gmem, share + wave))

        def consume(_: jax.Array, own: Share) -> None:
            Consumer(gmem, own.tiles, smem, warpgroup, own.block, own.plan, own.steps).run(own.first_head, results)

        def release_memory() -> None:
            plgpu.commit_smem()
            plgpu.barrier_arrive(smem.finished)

        first = look_up(cta)

        @pl.when((first.steps > 0) & (warpgroup == CONSUMERS))
        def producer() -> None:
            plgpu.set_max_registers(producer_registers, action="decrease")
            for_own_shares(produce, between=lambda: plgpu.barrier_wait(smem.finished))

        @pl.when((first.steps > 0) & (warpgroup < CONSUMERS))
        def consumer() -> None:
            plgpu.set_max_registers(consumer_registers, action="increase")
            for_own_shares(consume, between=release_memory)

    sizes = {"blocks": ctas, "warpgroups": CONSUMERS + 1}
    mosaic.launch(prefill, **sizes, barriers=False, scratch_types=[scratch])(operands, cache.strips())


def _pairs_heads(operands: Operands, cache: KVCache, scoring: Scoring) -> bool:
    """Two query heads of one group share the cost of dequantising, if the registers allow and the card still fills."""
    tokens, q_heads, _ = operands.q.shape
    can_pair = cache.format.is_quantized and q_heads // cache.kv_heads % 2 == 0
    pair_fits = cache.head_dim <= 128 and not scoring.has_score_modifier(operands.slopes, operands.bias)
    return can_pair and pair_fits and tokens // WIDTH * q_heads > card.multiprocessors()


def _registers(format: CacheFormat, cta_heads: int) -> tuple[int, int]:
    """Of a consumer's thread, and of the producer's. The three warpgroups share 504.

    Two heads' accumulators alone take 192, and a consumer's spills cost more than the producer's. With small pages the
    producer has more to look up, and is the bottleneck. On the H100 the wrong choice costs about 10% either way.
    """
    return (232, 40) if cta_heads == 2 and format.strip == TILE else (224, 56)
