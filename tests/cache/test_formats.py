"""Caches in 4 bits, with narrow values, and with latent keys: what they store, and how much room they take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import KVCache, append_kv, read_kv
from jaxattn.cache import append, append_rows, compact_kv, copy_pages, nibbles
from jaxattn.cache.dtypes import CACHE_DTYPES, checked_dtype, is_quantized
from jaxattn.cache.read import gather_pages
from jaxattn.cache.slots import Writes
from tests.reference import relative_error

MIXED = (jnp.int8, jnp.int4)
LATENT = {"head_dim": 96, "value_dim": 64, "latent": True}
TABLE = np.array([[2, 0]], np.int32)
# A little over the rounding error of each type on normal values. The best 16 even steps leave 0.107 of those.
INT8, INT4, BF16 = 8e-3, 0.105, 2e-3
FORMATS = {
    "int4": ({"head_dim": 64, "dtype": jnp.int4}, True, INT4, INT4),
    "int4, padded keys": ({"head_dim": 40, "dtype": jnp.int4}, False, INT4, INT4),
    "int8 and int4": ({"head_dim": 64, "dtype": MIXED}, False, INT8, INT4),
    "narrow values": ({"head_dim": 192, "value_dim": 128, "page_size": 64}, True, INT8, INT8),
    "latent": (LATENT, True, INT8, INT8),
    "latent, bfloat16": (LATENT | {"dtype": jnp.bfloat16}, False, BF16, BF16),
    "latent, int4": (LATENT | {"dtype": jnp.int4}, False, INT4, INT4),
}


def filled(k, v, is_conditioned=False, **sizes):
    """A cache that holds one row of 20 tokens."""
    if is_conditioned:
        mean, scale = np.random.default_rng(1).uniform(0.9, 1.1, (2, *k.shape[-2:])).astype(np.float32)
        sizes |= {"key_mean": mean - 1, "key_scale": scale}
    cache = KVCache.create(**{"pages": 4, "page_size": 16, "kv_heads": 2} | sizes)
    return append_kv(cache, k, None if sizes.get("latent") else v, TABLE, [20])


def tokens(head_dim, value_dim=None, latent=False, **_):
    k, v = np.random.default_rng(0).normal(size=(2, 1, 20, 2, head_dim)).astype(np.float32)
    return k, (k if latent else v)[..., :value_dim]


@pytest.mark.parametrize("name", FORMATS)
def test_read_returns_what_was_appended(name):
    sizes, is_conditioned, *bounds = FORMATS[name]
    k, v = tokens(**sizes)
    for got, want, bound in zip(read_kv(filled(k, v, is_conditioned, **sizes), TABLE), (k, v), bounds, strict=True):
        assert relative_error(np.asarray(got)[:, :20], want) <= bound
        assert not np.asarray(got)[:, 20:].any() or is_conditioned


@pytest.mark.parametrize("name", FORMATS)
def test_a_value_that_is_not_finite_is_stored_as_a_nan_key(name):
    sizes, is_conditioned, *_ = FORMATS[name]
    k, v = tokens(**sizes)
    v[0, 3, 0, -1], v[0, 4, 1, 0], k[0, 5, 0, -1] = np.nan, np.inf, np.nan
    keys, values = jax.jit(gather_pages)(filled(k, v, is_conditioned, **sizes), TABLE[0])
    assert np.argwhere(np.isnan(keys).any(axis=-1)).tolist() == [[3, 0], [4, 1], [5, 0]]
    assert np.isfinite(values).all()


@pytest.mark.parametrize("name", ["int4", "latent"])
def test_pages_and_tokens_move_bit_for_bit(name):
    sizes, is_conditioned, *_ = FORMATS[name]
    cache = filled(*tokens(**sizes), is_conditioned, **sizes)
    moved = compact_kv(copy_pages(cache, [2, 0], [1, 3]), [[1, 3]], [14], [[0, 2, 5]])
    for before, after in zip(read_kv(cache, TABLE), read_kv(moved, [[1, 3]]), strict=True):
        np.testing.assert_array_equal(np.asarray(after)[0, :17], np.asarray(before)[0, [*range(15), 16, 19]])


@pytest.mark.parametrize("ratio", [1e-3, 1e3])
def test_the_latent_and_rotary_channels_keep_their_precision_beside_each_other(ratio):
    k, _ = tokens(**LATENT)
    k[..., 64:] *= ratio
    got = np.asarray(read_kv(filled(k, None, **LATENT), TABLE)[0])[:, :20]
    assert max(relative_error(got[..., part], k[..., part]) for part in (slice(64), slice(64, None))) <= INT8


def test_one_large_channel_does_not_cost_4_bit_values_the_others():
    sizes = FORMATS["int8 and int4"][0]
    k, v = tokens(**sizes)
    v[..., 7] = 10  # Without the Hadamard transform, the steps would be larger than most values.
    assert relative_error(np.asarray(read_kv(filled(k, v, **sizes), TABLE)[1])[:, :20], v) <= INT4


@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e30])
def test_4_bits_take_heads_of_any_size(size):
    sizes = FORMATS["int4, padded keys"][0]
    k, v = (x * np.float32(size) for x in tokens(**sizes))
    for got, want in zip(read_kv(filled(k, v, **sizes), TABLE), (k, v), strict=True):
        assert relative_error(np.asarray(got)[:, :20], want.astype(float)) <= INT4


def test_every_pair_of_levels_survives_packing():
    low, high = jnp.meshgrid(*[jnp.arange(-120, 121, 16)] * 2)
    np.testing.assert_array_equal(nibbles.unpack(nibbles.pack(low, high)), (low, high))


@pytest.mark.parametrize(
    ("sizes", "token_bytes"),
    [
        ({"head_dim": 128}, 256 + 8),
        ({"head_dim": 128, "dtype": MIXED}, 192 + 8),
        ({"head_dim": 128, "dtype": jnp.int4}, 128 + 8),
        ({"head_dim": 192, "value_dim": 128}, 320 + 8),
        ({"head_dim": 576, "value_dim": 512, "latent": True}, 576 + 8),
        ({"head_dim": 288, "value_dim": 256, "latent": True, "dtype": jnp.bfloat16}, 576),
    ],
)
def test_a_token_takes_only_the_bytes_of_its_channels_and_scales(sizes, token_bytes):
    cache = jax.eval_shape(lambda: KVCache.create(pages=3, kv_heads=2, **sizes))
    assert cache.bytes_per_device == 3 * 64 * 2 * token_bytes


@pytest.mark.parametrize("name", CACHE_DTYPES)
def test_a_cache_has_the_type_that_it_was_given(name):
    cache = jax.eval_shape(lambda: KVCache.create(pages=1, kv_heads=1, head_dim=32, dtype=name))
    assert cache.dtype == checked_dtype(cache.dtype) == CACHE_DTYPES[name]
    assert is_quantized(name) == cache.format.is_quantized
    assert f"dtype={name})" in repr(cache)


@pytest.mark.parametrize(
    ("sizes", "is_conditioned"),
    [
        ({"head_dim": 128, "dtype": jnp.int4}, True),
        ({"head_dim": 192, "value_dim": 128, "dtype": MIXED}, False),
        ({"head_dim": 192, "value_dim": 128, "latent": True}, True),
        ({"head_dim": 192, "value_dim": 128, "page_size": 64}, False),
    ],
)
def test_the_kernel_stores_what_xla_does(mosaic, sizes, is_conditioned):
    cache = filled(*tokens(**sizes), is_conditioned, **sizes)
    k, v = (x[0, 5:8, :, :size] for x, size in zip(tokens(192), (cache.format.key_dim, cache.value_dim), strict=True))
    k[2, 0, 9] = np.nan
    writes = cache, Writes(k, v, np.int32([1, -1, 3]), np.int32([5, 0, 15]), np.False_)
    by_kernel, by_xla = (jax.jit(append_rows.write_tokens)(*writes), jax.jit(append.write_with_xla)(*writes))
    for got, want in zip(*(read_kv(x, [[0, 1, 2, 3]]) for x in (by_kernel, by_xla)), strict=True):
        assert np.isnan(want).any()
        np.testing.assert_allclose(got, want, atol=1e-5)  # sums in another order, and the same levels
