import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import KVCache, append_kv, read_kv
from jaxattn.attention import sequence_scales
from jaxattn.cache import append, append_rows, compact_kv, copy_pages
from jaxattn.cache.encoding import move_nan_to_keys
from jaxattn.cache.read import gather_pages
from jaxattn.cache.slots import Writes
from tests.reference import relative_error
from tests.slow import slow


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def small(dtype=jnp.int8, **options):
    return KVCache.create(**{"pages": 4, "page_size": 16, "kv_heads": 1, "head_dim": 64, "dtype": dtype} | options)


def constant(value, *tokens):
    return np.full((*tokens, 1, 64), value, np.float32)


def full_of_ones():
    return append_kv(small(), constant(1, 1, 64), constant(1, 1, 64), [[0, 1, 2, 3]], [64])


def conditioning(kv_heads, head_dim):
    mean, log_scale = normal(2, kv_heads, head_dim)
    return {"key_mean": mean, "key_scale": np.exp(log_scale)}


def keys_for(k, key_mean=0, key_scale=1):
    """Keys that have the given statistics."""
    return (k * key_scale + key_mean).astype(k.dtype)


def assert_same_pages(a, b, pages=(0, 1, 2, 3)):
    np.testing.assert_array_equal(read_kv(a, [pages]), read_kv(b, [pages]))


# Each bound is a little over the rounding error of its type on normal values.
@pytest.mark.parametrize(
    ("dtype", "bound", "page_size", "head_dim", "conditioned"),
    [
        (jnp.int8, 8e-3, 128, 128, False),
        (jnp.int8, 8e-3, 16, 128, True),
        (jnp.int8, 8e-3, 7, 80, True),
        (jnp.float8_e4m3fn, 3e-2, 64, 64, False),
        (jnp.bfloat16, 2e-3, 64, 64, False),
        (jnp.float16, 3e-4, 32, 256, False),
        (jnp.float32, 0, 16, 24, False),
    ],
)
def test_read_returns_what_was_appended(dtype, bound, page_size, head_dim, conditioned):
    extra = conditioning(3, head_dim) if conditioned else {}
    cache = KVCache.create(pages=60, page_size=page_size, kv_heads=3, head_dim=head_dim, dtype=dtype, **extra)
    table = np.random.default_rng(0).permutation(60).reshape(2, 30)
    k, v = normal(2, 2, 200, 3, head_dim)
    k = keys_for(k, **extra)
    for end in (100, 200):
        cache = append_kv(cache, k[:, end - 100 : end], v[:, end - 100 : end], table, [end, end])
    for got, want in zip(read_kv(cache, table), (k, v), strict=True):
        assert got.shape == (2, 30 * page_size, 3, head_dim)
        assert relative_error(got[:, :200], want) <= bound
    assert not cache.overflowed


def test_packed_and_padded_tokens_land_alike():
    x, table, lengths, counts = normal(3, 3, 1, 64), [[2], [0], [3]], [9, 4, 3], [2, 0, 3]
    packed = np.concatenate([x[0, :2], x[2], constant(9, 2)])
    padded = append_kv(small(), x, x, table, lengths, counts)
    assert_same_pages(padded, append_kv(small(), packed, packed, table, lengths, counts))
    written = np.asarray(read_kv(padded, table)[0]).any(axis=(2, 3))
    assert np.argwhere(written).tolist() == [[0, 7], [0, 8], [2, 0], [2, 1], [2, 2]]


@pytest.mark.parametrize(
    ("rounding", "want"), [("even", [127, 1, -1, 2, -2, 127, 0, 2, -2]), ("away", [127, 1, -1, 2, -2, 127, 1, 3, -3])]
)
def test_values_are_rounded_not_truncated(rounding, want):
    x = constant(0, 1, 1)
    x[..., :9] = [127, 0.9, -0.9, 1.6, -1.6, 126.6, 0.5, 2.5, -2.5]
    for got in read_kv(append_kv(small(rounding=rounding), x, x, [[0]], [1]), [[0]]):
        np.testing.assert_array_equal(got[0, 0, 0, :9], want)


def test_the_callers_scales_are_used_and_saturate():
    x = np.broadcast_to(np.float32([1.1, 500] * 32), (2, 1, 2, 64))
    cache = append_kv(small(kv_heads=2), x, x, [[0], [1]], [1, 1], k_scale=[0.5, 2], v_scale=[[0.25], [1]])
    k, v = (np.asarray(y)[:, 0, :, :2] for y in read_kv(cache, [[0], [1]]))
    np.testing.assert_array_equal(k, [[[1, 63.5], [2, 254]]] * 2)
    np.testing.assert_array_equal(v, [[[1, 31.75]] * 2, [[1, 127]] * 2])


@pytest.mark.parametrize(("table", "length", "count"), [([-1], 0, 1), ([0], 0, 1), ([0], 5, 0), ([-1], -3, 1)])
def test_padding_and_idle_rows_write_nothing(table, length, count):
    cache = append_kv(full_of_ones(), constant(9, 1, 1), constant(9, 1, 1), [table], [length], [count])
    assert_same_pages(cache, full_of_ones())
    assert not cache.overflowed


@pytest.mark.parametrize("table", [[2, -1], [2], [2, 4], [2, -(2**31)]])
def test_a_token_with_no_page_is_reported_and_harms_no_other(table):
    cache = append_kv(full_of_ones(), constant(9, 1, 4), constant(9, 1, 4), [table], [18])
    assert_same_pages(cache, full_of_ones(), pages=(0, 1, 3))
    np.testing.assert_allclose(read_kv(cache, [[2]])[1][0, :, 0, 0], [1] * 14 + [9] * 2, rtol=1e-6)
    assert append_kv(cache, constant(9, 1, 4), constant(9, 1, 4), [table], [4]).overflowed


@pytest.mark.parametrize(("tokens", "counts"), [((3,), [2, 2]), ((2, 2), [3, 1])])
def test_counts_beyond_the_tokens_are_reported(tokens, counts):
    assert append_kv(small(), constant(1, *tokens), constant(1, *tokens), [[0], [1]], [8, 8], counts).overflowed


def test_dropped_pages_shift_the_table():
    x = constant(9, 1, 1)
    assert_same_pages(
        append_kv(small(), x, x, [[0, 3]], [16 * 1001 + 2], dropped_pages=[1000]), append_kv(small(), x, x, [[3]], [2])
    )


def test_copy_pages_skips_pairs_with_no_page():
    x = np.arange(1, 65, dtype=np.float32)[None, :, None, None] * constant(1, 1, 64)
    cache = append_kv(small(), x, x, [[0, 1, 2, 3]], [64])
    copied = copy_pages(cache, [1, -1, 2], [0, 2, -1])
    np.testing.assert_array_equal(read_kv(copied, [[0, 1, 2, 3]]), read_kv(cache, [[1, 1, 2, 3]]))


def test_compaction_moves_a_path_across_a_page_edge():
    x, table = normal(2, 20, 1, 64), [[3, 1], [0, 2]]
    cache = append_kv(small(), x, -x, table, [20, 20])
    before, after = read_kv(cache, table), read_kv(compact_kv(cache, table, [14, 10], [[0, 2, 5], [1, -1, -1]]), table)
    want = np.array(before)
    want[:, 0, 14:17], want[:, 1, 10] = want[:, 0, [14, 16, 19]], want[:, 1, 11]
    np.testing.assert_array_equal(after, want)


@pytest.mark.parametrize(
    ("dtype", "moves_tokens"), [(jnp.int8, False), (jnp.int8, True), (jnp.bfloat16, False), (jnp.float32, False)]
)
@pytest.mark.parametrize(("page_size", "head_dim"), [(16, 64), (64, 128)])  # only the second folds int8 values
def test_a_donated_cache_is_updated_in_place(dtype, moves_tokens, page_size, head_dim):
    @jax.jit(donate_argnums=0)
    def update(cache, x, table, lengths):
        cache = append_kv(cache, x, x, table, lengths)
        return copy_pages(compact_kv(cache, table, lengths, table), lengths, table[:, 0]) if moves_tokens else cache

    arguments, temporaries = (normal(2, 1, 1, head_dim), np.zeros((2, 1), np.int32), np.ones(2, np.int32)), []
    for pages in (64, 16384):
        cache = jax.eval_shape(lambda pages=pages: small(dtype, pages=pages, page_size=page_size, head_dim=head_dim))
        memory = update.lower(cache, *arguments).compile().memory_analysis()
        assert memory.alias_size_in_bytes >= sum(y.size * y.dtype.itemsize for y in jax.tree.leaves(cache))
        temporaries.append(memory.temp_size_in_bytes)
    assert temporaries[0] == temporaries[1]


def with_bad_channels():
    """Keys and values of five tokens: a NaN key, an infinite key, a NaN value, an infinite value, and a sound one."""
    k, v = normal(2, 5, 1, 64)
    k[0, 0, 3], k[1, 0, 40], v[2, 0, 63], v[3, 0, 0] = np.nan, -np.inf, np.nan, np.inf
    return k, v


def assert_only_keys_hold_nan(cache):
    k, v = gather_pages(cache, jnp.array([0]))
    assert np.isnan(k[:5]).any(axis=(1, 2)).tolist() == [True] * 4 + [False]
    assert np.isfinite(v).all()
    assert np.isnan(np.array(read_kv(cache, [[0]]))[:, 0, :4]).all()


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn, jnp.bfloat16, jnp.float16, jnp.float32])
def test_a_token_that_is_not_finite_is_stored_as_a_nan_key_and_a_finite_value(dtype):
    assert_only_keys_hold_nan(append_kv(small(dtype), *with_bad_channels(), [[0]], [5], [5]))


def test_the_callers_scales_do_not_hide_nan():
    k, v = with_bad_channels()
    scales = {"k_scale": sequence_scales(k, [5]), "v_scale": sequence_scales(v, [5])}
    assert_only_keys_hold_nan(append_kv(small(), k, v, [[0]], [5], [5], **scales))


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_scale_that_is_not_finite_spoils_only_the_key(name, bad):
    x = constant(1, 1, 1)
    k, v = gather_pages(append_kv(small(), x, x, [[0]], [1], **{name: jnp.float32(bad)}), jnp.array([0]))
    assert np.isnan(k[0]).all()
    assert np.isfinite(v).all()


def test_a_token_that_overflows_float16_counts_as_not_finite():
    k, v = (np.nan_to_num(x, nan=1e5, posinf=1e5, neginf=-1e5) for x in with_bad_channels())
    assert_only_keys_hold_nan(append_kv(small(jnp.float16), k, v, [[0]], [5], [5]))


@pytest.mark.parametrize(("dtype", "conditioned"), [(jnp.int8, True), (jnp.bfloat16, False)])
def test_the_kernel_stores_a_token_that_is_not_finite_alike(mosaic, dtype, conditioned):
    cache, slots = small(dtype, **conditioning(1, 64) if conditioned else {}), np.arange(5, dtype=np.int32)
    write = jax.jit(append_rows.write_tokens)
    k, v = move_nan_to_keys(cache.format, *map(jnp.asarray, with_bad_channels()))
    assert_only_keys_hold_nan(write(cache, Writes(k, v, 0 * slots, slots, np.False_)))


def test_a_token_that_dropped_pages_would_put_on_a_sink_page_is_lost():
    cache, x = small(sliding_window=20, num_sink_tokens=2), constant(9, 1, 1)
    assert not append_kv(cache, x, x, [[0, 1]], [40], dropped_pages=[1]).overflowed
    lost = append_kv(cache, x, x, [[0, 1]], [40], dropped_pages=[2])
    assert lost.overflowed
    assert_same_pages(lost, cache)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "conditioned"),
    [(jnp.int8, 128, True), (jnp.int8, 192, True), (jnp.int8, 256, False), (jnp.bfloat16, 64, False)],
)
def test_the_kernel_stores_what_it_is_given(mosaic, dtype, head_dim, conditioned):
    extra = conditioning(2, head_dim) if conditioned else {}
    cache = small(dtype, page_size=128, kv_heads=2, head_dim=head_dim, **extra)
    k, v = normal(2, 3, 2, head_dim).astype(jnp.bfloat16).astype(np.float32)
    k = keys_for(k, **extra)
    write = jax.jit(append_rows.write_tokens)
    scaled_k = cache.conditioning.key(jnp.asarray(k)) if conditioned else k
    cache = write(cache, Writes(scaled_k, v, np.int32([2, -1, 0]), np.int32([70, 0, 5]), np.True_))
    got_k, got_v = (np.asarray(x)[0] for x in read_kv(cache, [[0, 1, 2, 3]]))
    assert np.flatnonzero(got_v.any(axis=(1, 2))).tolist() == [5, 2 * 128 + 70]
    for got, want in ((got_k, k), (got_v, v)):
        assert relative_error(got[[2 * 128 + 70, 5]], want[::2].astype(float)) <= (8e-3 if dtype == jnp.int8 else 0)
    assert cache.overflowed


@pytest.mark.parametrize(("dtype", "page_size"), [(jnp.int8, 64), (jnp.bfloat16, 16), slow(jnp.int4, 32)])
def test_the_kernel_gives_a_token_the_same_bits_wherever_it_is(mosaic, dtype, page_size):
    cache = small(dtype, pages=8, page_size=page_size, kv_heads=2, head_dim=128, **conditioning(2, 128))
    k, v = normal(2, 37, 2, 128)
    page, offset = np.divmod(np.arange(50, 87, dtype=np.int32), page_size)
    write, order = jax.jit(append_rows.write_tokens), np.random.default_rng(0).permutation(37)
    in_order, shuffled = (write(cache, Writes(k[i], v[i], page[i], offset[i], np.False_)) for i in (slice(None), order))
    chex.assert_trees_all_equal(in_order, shuffled)
    by_xla = jax.jit(append.write_with_xla)(cache, Writes(k, v, page, offset, np.False_))
    for got, want in zip(*(jax.tree.leaves(x) for x in (in_order, by_xla)), strict=True):
        # A sum in another order can move a channel to the next level.
        assert (~np.isclose(np.float32(got), np.float32(want), rtol=1e-5)).sum() <= 2
