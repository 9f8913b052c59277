"""The Hopper prefill kernel, which is warp-specialised.

A CTA (thread block) takes one query block for one or two query heads, and reads its keys in *steps* of one or two
tiles. It has three warpgroups: a producer that loads and dequantises (producer.py), and two consumers (consumer.py).
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.attention.kernels.prefill.consumer import CONSUMERS, ROWS, Consumer, Scratch
from jaxattn.attention.kernels.prefill.dequantize import operand_dtype
from jaxattn.attention.kernels.prefill.producer import Pipelines, Producer
from jaxattn.attention.kernels.prefill.queries import WIDTH, Operands, Results
from jaxattn.attention.kernels.tiles import TileMap
from jaxattn.attention.scoring import Scoring
from jaxattn.cache.format import TILE, CacheFormat
from jaxattn.cache.kv_cache import KVCache
from jaxattn.device import card, mosaic
from jaxattn.device.mosaic import Ref


def reads(format: CacheFormat) -> bool:
    return not format.is_wide


def launch(operands: Operands, cache: KVCache, scoring: Scoring, results: Results) -> None:
    blocks, (tokens, q_heads, channels), format = len(operands.positions), operands.q.shape, cache.format
    cta_heads = 2 if _pairs_heads(operands, cache, scoring) else 1
    ctas_per_block = q_heads // cta_heads
    ctas, wave = blocks * ctas_per_block, card.multiprocessors()
    consumer_registers, producer_registers = _registers(format, cta_heads)
    scratch = Scratch(
        Pipelines.declare(format, CONSUMERS),
        mosaic.swizzled_smem((CONSUMERS, cta_heads, ROWS, channels), operand_dtype(format), format.key_width),
        plgpu.Barrier(num_arrivals=CONSUMERS),
    )

    def share_of(cta: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A CTA's block and first head. The last blocks see the most keys, so they start first."""
        return blocks - 1 - lax.div(cta, ctas_per_block), lax.rem(cta, ctas_per_block) * cta_heads

    def prefetch_queries(gmem: Operands, cta: jax.Array) -> None:
        """Brings a CTA's queries into L2. Nothing else runs on its multiprocessor while it waits for them."""
        block, first_head = share_of(cta)
        width = min(WIDTH, tokens)
        first_token = jnp.clip(gmem.tokens[block, 0], 0, tokens - width)
        plgpu.async_prefetch(gmem.q.at[pl.ds(first_token, width), pl.ds(first_head, cta_heads)])

    def prefill(gmem: Operands, kv_gmem: list[Ref], smem: Scratch) -> None:
        (cta,), warpgroup = mosaic.block_indices(), lax.axis_index("warpgroup")
        block, first_head = share_of(cta)
        kv_head = lax.div(first_head, q_heads // cache.kv_heads)
        tiles = TileMap(cache, scoring, kv_head, kv_gmem, gmem.page_table, gmem.block_plan)
        plan = tiles.read_plan(block)
        steps = pl.cdiv(plan.tiles, smem.pipelines.step_tiles)

        @pl.when((steps > 0) & (warpgroup == CONSUMERS))
        def produce() -> None:
            plgpu.set_max_registers(producer_registers, action="decrease")
            Producer(tiles, smem.pipelines).run(block, plan, steps)
            if ctas > wave:  # The CTA a wave later starts at about the time that this one ends.
                pl.when(cta + wave < ctas)(lambda: prefetch_queries(gmem, cta + wave))

        @pl.when((steps > 0) & (warpgroup < CONSUMERS))
        def consume() -> None:
            plgpu.set_max_registers(consumer_registers, action="increase")
            Consumer(gmem, tiles, smem, warpgroup, block, plan, steps).run(first_head, results)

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
