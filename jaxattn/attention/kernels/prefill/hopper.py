"""The Hopper prefill kernel, which is warp-specialised.

A CTA (thread block) takes one query block at a time, for one or two query heads, and reads its keys in *steps* of one
or two tiles. It has three warpgroups: a producer that loads and dequantises (producer.py), and two consumers
(consumer.py).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.attention.kernels.prefill.consumer import CONSUMERS, Consumer, Scratch
from jaxattn.attention.kernels.prefill.producer import Producer, Steps
from jaxattn.attention.kernels.prefill.queries import WIDTH, Operands, Results
from jaxattn.attention.kernels.tiles import BlockPlan, TileMap
from jaxattn.attention.scoring import Scoring
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.cache.kv_cache import KVCache
from jaxattn.device import card, mosaic
from jaxattn.device.mosaic import Ref

SHORT_ROW = 512  # keys, up to which a share's start and end take about as long as its steps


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
    blocks, q_heads = len(operands.blocks), operands.q.shape[1]
    cta_heads = 2 if _pairs_heads(operands, cache, scoring) else 1
    ctas_per_block = q_heads // cta_heads
    shares, ctas = blocks * ctas_per_block, _count_ctas(operands, cache, ctas_per_block)
    consumer_registers, producer_registers = _registers(cache.format, cta_heads)
    scratch = Scratch.declare(cache.format, cta_heads, operands.q.dtype)

    def prefill(gmem: Operands, kv_gmem: list[Ref], smem: Scratch) -> None:
        (cta,), warpgroup = mosaic.block_indices(), lax.axis_index("warpgroup")

        def look_up(share: jax.Array) -> Share:
            block = blocks - 1 - lax.div(share, ctas_per_block)  # The last see the most keys, so they start first.
            first_head = lax.rem(share, ctas_per_block) * cta_heads
            tiles = gmem.tile_map(cache, scoring, kv_gmem, first_head)
            plan = tiles.read_plan(block)
            return Share(tiles, block, first_head, plan, pl.cdiv(plan.tiles, smem.pipelines.step_tiles))

        def for_own_shares(work: Callable[[Share, Steps], None]) -> jax.Array:
            """Returns their steps in all."""

            def take(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                share, steps_before = state
                own = look_up(share)
                work(own, Steps(steps_before, own.steps))
                return share + ctas, steps_before + own.steps

            def is_used(state: tuple[jax.Array, jax.Array]) -> jax.Array:
                share, _ = state
                return (share < shares) & (look_up(jnp.minimum(share, shares - 1)).steps > 0)

            start = cta, jnp.int32(0)
            return (lax.while_loop(is_used, take, start) if shares > ctas else take(start))[1]

        def produce(own: Share, steps: Steps) -> None:
            Producer(own.tiles, smem.pipelines).run(own.block, own.plan, steps)

        def consume(own: Share, steps: Steps) -> None:
            Consumer(gmem, own.tiles, smem, warpgroup, own.block, own.plan, steps).run(own.first_head, results)
            if shares > ctas:
                plgpu.commit_smem()  # The next queries are copied over the output.

        has_work = look_up(cta).steps > 0

        @pl.when(has_work & (warpgroup == CONSUMERS))
        def producer() -> None:
            plgpu.set_max_registers(producer_registers, action="decrease")
            steps = for_own_shares(produce)
            smem.pipelines.keys.drain(steps)
            smem.pipelines.values.drain(steps)

        @pl.when(has_work & (warpgroup < CONSUMERS))
        def consumer() -> None:
            plgpu.set_max_registers(consumer_registers, action="increase")
            for_own_shares(consume)

    sizes = {"blocks": ctas, "warpgroups": CONSUMERS + 1}
    mosaic.launch(prefill, **sizes, barriers=False, scratch_types=[scratch])(operands, cache.strips())


def _count_ctas(operands: Operands, cache: KVCache, ctas_per_block: int) -> int:
    """Any further shares go to these in turn.

    Ragged rows have many spare blocks, and even an idle CTA holds a multiprocessor for a while. So there are only as
    many as full blocks would need. The card evens out long shares best, by starting a CTA wherever one ends. Short
    ones gain more if a CTA stays, since its producer then runs ahead into the next share.
    """
    ctas = min(len(operands.blocks), pl.cdiv(len(operands.q), WIDTH)) * ctas_per_block
    return min(ctas, card.multiprocessors()) if operands.max_pages * cache.page_size <= SHORT_ROW else ctas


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
