"""The kernels lower for CUDA without a GPU. That finds what the interpreter cannot: layouts and shared memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn import Batch, KVCache, append_kv, paged_attention
from jaxattn.device import card
from jaxattn.nn import AttentionOptions, DecoderAttention

EVERY_OPTION = {
    "sliding_window": 100,
    "num_sink_tokens": 3,
    "dropped_pages": np.zeros(4, np.int32),
    "logits_soft_cap": 30.0,
    "sink_logits": np.zeros(32, np.float32),
    "alibi_slopes": np.zeros(32, np.float32),
    "bias": np.zeros(4096, np.float32),
    "tree_mask": np.ones((4, 8, 8), bool),
    "batch_invariant": True,
}


def lowered_layers(layers=1, dtype=jnp.int8, head_dim=128, page_size=64, heads=(32, 8), q_len=1, **options):
    sizes = {"kv_heads": heads[1], "head_dim": head_dim, "page_size": page_size, "dtype": dtype}
    sizes |= {name: options.pop(name) for name in ("value_dim", "latent") if name in options}
    ones = np.ones((heads[1], head_dim), np.float32)
    cache = jax.eval_shape(lambda: KVCache.create(pages=256, key_mean=ones, key_scale=ones, **sizes))

    def model(q, caches, table, lengths):
        for cache in caches:
            k = q[:, :, : heads[1]]
            cache = append_kv(cache, k, None if cache.format.is_latent else k[..., : cache.value_dim], table, lengths)
            q = paged_attention(q, cache, table, lengths, **options)
        return q

    q = jax.ShapeDtypeStruct((4, q_len, heads[0], head_dim), jnp.bfloat16)
    traced = jax.jit(model).trace(q, [cache] * layers, np.zeros((4, 4096 // page_size), np.int32), np.ones(4, np.int32))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture(autouse=True)
def as_if_on_hopper(monkeypatch):
    if card.is_hopper():
        yield
        return
    monkeypatch.setattr(card, "capability", lambda: (9, 0))
    yield
    jax.clear_caches()


@pytest.mark.parametrize(
    "case",
    [
        {"dtype": jnp.bfloat16},
        {"dtype": jnp.float16, "head_dim": 64, "page_size": 32},
        {"dtype": jnp.float8_e4m3fn, "page_size": 16},
        {"head_dim": 64, "page_size": 128, "heads": (71, 1)},
        {"head_dim": 256, "q_len": 8, "dtype": jnp.bfloat16},
        {"head_dim": 256, "q_len": 8, "dtype": jnp.float8_e4m3fn},
        {"q_len": 8, **EVERY_OPTION},
        {"dtype": (jnp.int8, jnp.int4), "head_dim": 192, "value_dim": 128, "page_size": 16},
        {"head_dim": 320, "value_dim": 256, "latent": True, "heads": (32, 1), "q_len": 8, **EVERY_OPTION},
    ],
)
def test_append_decode_and_combine_lower(case):
    assert lowered_layers(**case).count("@mosaic_gpu_v2") == 3


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn])
def test_many_queries_over_a_latent_cache_lower(dtype):
    sizes = {"head_dim": 576, "value_dim": 512, "latent": True, "heads": (32, 1), "page_size": 16, "q_len": 8}
    options = EVERY_OPTION | {"batch_invariant": False}
    assert lowered_layers(dtype=dtype, **sizes, **options).count("@mosaic_gpu_v2") == 3


@pytest.mark.parametrize("head_dim", [80, 96])
def test_odd_head_sizes_append_with_xla_and_attend_on_the_kernel(head_dim):
    assert lowered_layers(head_dim=head_dim).count("@mosaic_gpu_v2") == 2


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"dtype": jnp.bfloat16, "head_dim": 256},
        {"dtype": jnp.float8_e4m3fn, "head_dim": 64, "page_size": 16},
        {"dtype": (jnp.int8, jnp.int4), "head_dim": 192, "value_dim": 128},
        {**EVERY_OPTION, "tree_mask": None, "batch_invariant": False},
    ],
)
def test_append_and_prefill_lower(case):
    assert lowered_layers(q_len=200, **case).count("@mosaic_gpu_v2") == 2


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16, jnp.int4])
def test_a_layer_appends_one_token_in_the_decode_kernel(dtype):
    options = AttentionOptions(sliding_window=100, logits_soft_cap=30.0, alibi_slopes=(0.5,) * 8)
    layer = nnx.eval_shape(lambda: DecoderAttention(16, 8, 2, 128, options=options, rngs=nnx.Rngs(0)))
    cache = jax.eval_shape(lambda layer: layer.init_cache(pages=8, dtype=dtype), layer)
    batch = Batch(np.zeros((4, 2), np.int32), np.ones(4, np.int32))
    traced = jax.jit(DecoderAttention.extend).trace(layer, np.zeros((4, 1, 16), np.float32), cache, batch)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu_v2") == 2


def test_kernels_lower_in_64_bit_mode():
    with jax.enable_x64(True):
        assert lowered_layers().count("@mosaic_gpu_v2") == 3


def test_thirty_two_layers_share_their_kernels():
    assert lowered_layers(layers=32).count("@mosaic_gpu_v2") == 3
