"""Times what rotary, key conditioning, quantisation and append add to a layer's attention, at 64 × 4k.

It is a chain of layers that do all of that, less a chain of attention alone.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from bench.attention_jobs import CALLS, random_cache
from bench.shapes import MAIN, Shape
from bench.timing import threaded, time_us, write_results


def rest_of_layer(shape: Shape) -> Callable[[], dict]:
    table, lengths = shape.page_table(), np.array(shape.lengths, np.int32)
    rotary, ones = jaxattn.Rotary(head_dim=shape.head_dim), np.ones((shape.kv_heads, shape.head_dim), np.float32)
    q = np.random.default_rng(0).normal(size=(len(lengths), 1, shape.q_heads, shape.head_dim)).astype(jnp.bfloat16)

    def whole(q: jax.Array, cache: jaxattn.KVCache, table: jax.Array, lengths: jax.Array) -> tuple:
        k, v = q[:, :, : shape.kv_heads], q[:, :, -shape.kv_heads :]  # slices, as of a fused projection
        q, k = (jaxattn.apply_rotary(x, lengths[:, None] - 1, rotary) for x in (q, k))
        cache = jaxattn.append_kv(cache, k, v, table, lengths)
        return jaxattn.paged_attention(q, cache, table, lengths), cache

    def bare(q: jax.Array, cache: jaxattn.KVCache, table: jax.Array, lengths: jax.Array) -> tuple:
        return jaxattn.paged_attention(q, cache, table, lengths), cache

    def prepare(layer: Callable, **conditioning: np.ndarray) -> Callable[[], float]:
        def chain(state: tuple[jax.Array, list], *rows: jax.Array) -> tuple:
            q, caches = state
            for i in range(CALLS):
                q, caches[i % 2] = layer(q, caches[i % 2], *rows)
            return q, caches

        make = jax.jit(lambda: random_cache(shape, jnp.int8, int(table.max()) + 1, **conditioning)).lower().compile()
        chain = jax.jit(chain, donate_argnums=0).lower((q, [make.out_info] * 2), table, lengths).compile()

        def measure() -> float:
            rows = jax.device_put((table, lengths))
            return time_us(threaded(lambda state: chain(state, *rows), (jnp.asarray(q), [make(), make()]))) / CALLS

        return measure

    whole_us, bare_us = prepare(whole, key_mean=ones / 10, key_scale=ones * 1.1), prepare(bare)
    return lambda: {"with_us": (a := whole_us()), "without_us": (b := bare_us()), "us": a - b}


if __name__ == "__main__":
    results = rest_of_layer(MAIN["64 × 4k"])()
    print(results, write_results("layer", results))
