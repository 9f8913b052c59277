import functools
import math

import jax
import numpy as np
import pytest

from jaxattn.attention import alibi_slopes, block_sparse_bias, prefix_bias, t5_bias, unpack_tree_mask
from tests.problems import Problem

TOKENS = np.arange(4)


def t5_buckets(distances, buckets=32, **options):
    """A table that holds each bucket's number shows which one a distance gets."""
    bias = jax.jit(functools.partial(t5_bias, **options))(np.arange(buckets)[None], np.asarray(distances), TOKENS[:1])
    return np.ravel(bias).tolist()


def test_alibi_slopes_halve_and_extra_heads_fall_between():
    assert alibi_slopes(1) == (2**-8,)
    assert alibi_slopes(8) == tuple(2.0**-k for k in range(1, 9))
    assert alibi_slopes(12) == (*alibi_slopes(8), 2**-0.5, 2**-1.5, 2**-2.5, 2**-3.5)


def test_t5_buckets_are_exact_and_then_logarithmic():
    assert t5_buckets([-3, 0, 15, 16, 32, 64, 127, 500]) == [0, 0, 15, 16, 21, 26, 31, 31]


@pytest.mark.parametrize(("buckets", "limit", "bidirectional"), [(32, 128, False), (32, 128, True), (7, 5, False)])
def test_t5_buckets_follow_the_formula(buckets, limit, bidirectional):
    def bucket(distance):
        n = buckets // 2 if bidirectional else buckets
        d, exact = abs(distance) if bidirectional else max(distance, 0), n // 2
        if d >= exact:
            d = min(n - 1, exact + math.floor((n - exact) * math.log(d / exact) / math.log(limit / exact) + 1e-9))
        return d + n * (bidirectional and distance < 0)

    got = t5_buckets(np.arange(-200, 200), buckets, max_distance=limit, bidirectional=bidirectional)
    assert got == [bucket(distance) for distance in range(-200, 200)]


def test_t5_bias_gives_each_row_and_head_its_own_entries():
    table, positions = np.arange(64.0).reshape(2, 32), np.array([[3], [9]])
    want = [[[table[head, position - TOKENS]] for head in range(2)] for position in (3, 9)]
    np.testing.assert_array_equal(jax.jit(t5_bias)(table, positions, TOKENS), want)


@pytest.mark.parametrize(("q_heads", "step"), [(None, 0), (2, 2), (8, 1)])
def test_block_sparse_keeps_local_and_strided_blocks(q_heads, step):
    build = functools.partial(block_sparse_bias, block_size=3, local_blocks=2, stride=4, q_heads=q_heads)
    want = np.full((q_heads or 1, 40, 40), -np.inf)
    for head, i, j in np.ndindex(want.shape):
        if j <= i and (i // 3 - j // 3 < 2 or (j // 3 + head * step + 1) % 4 == 0):
            want[head, i, j] = 0
    np.testing.assert_array_equal(jax.jit(build)(np.arange(40), np.arange(40)), want)


def test_glm_hides_the_last_prompt_token_from_the_others():
    bias = np.asarray(jax.jit(prefix_bias)(TOKENS, TOKENS, np.array([3, 0])))
    np.testing.assert_array_equal(bias[0, 0] == 0, [[1, 1, 1, 0]] * 3 + [[1, 1, 1, 1]])
    np.testing.assert_array_equal(bias[1, 0] == 0, np.tri(4))


def test_a_prefix_is_seen_whole_through_the_cache():
    bias = prefix_bias(TOKENS, np.arange(16), 2)
    out, _ = Problem.probe([4], q_len=4, is_causal=False, bias=bias).run("xla")
    np.testing.assert_allclose(out[0, :, 0, 0].astype(float), [1.5, 1.5, 2, 2.5], rtol=4e-3)


def test_packed_masks_of_fixed_and_varying_lengths():
    unpack = jax.jit(unpack_tree_mask, static_argnums=1)
    tree = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]]
    np.testing.assert_array_equal(unpack(np.array([1, 3, 5, 11, 1, 3, 7, 15])[:, None], 4), [tree, np.tri(4)])
    ragged = unpack(np.array([1, 3, 1, 3, 5, 11, -1])[:, None], 4, np.array([2, 0, 4]))
    np.testing.assert_array_equal(ragged, [np.tri(4) * (TOKENS < 2)[:, None], np.zeros((4, 4)), tree])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_packed_masks_use_the_sign_bit_and_further_words(dtype):
    mask = np.random.default_rng(0).random((40, 64)) < 0.5
    packed = np.packbits(mask, axis=1, bitorder="little").view(dtype)
    np.testing.assert_array_equal(jax.jit(unpack_tree_mask, static_argnums=1)(packed, 40)[0], mask[:, :40])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: alibi_slopes(0), "q_heads=0"),
        (lambda: t5_bias(np.ones(32), TOKENS, TOKENS), "table has shape"),
        (lambda: t5_bias(np.ones((4, 2)), TOKENS, TOKENS, bidirectional=True), "at least 2 buckets"),
        (lambda: t5_bias(np.ones((4, 32)), TOKENS, TOKENS, max_distance=0), "max_distance=0"),
        (lambda: block_sparse_bias(TOKENS, TOKENS, block_size=2, local_blocks=1, stride=0), "stride=0"),
        (lambda: prefix_bias(TOKENS, 4, 2), "key_positions is a scalar"),
        (lambda: prefix_bias(TOKENS / 1, TOKENS, 2), "query_positions has dtype"),
        (lambda: unpack_tree_mask(np.ones((40, 1), int), 40), r"packed has shape .*words=2"),
        (lambda: unpack_tree_mask(np.ones((6, 1), int), 4), "pass q_lengths"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)
