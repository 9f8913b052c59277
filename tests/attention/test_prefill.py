"""Long queries, alone and beside decoding rows."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import KVCache, append_kv, paged_attention, read_kv
from jaxattn.attention import routing
from jaxattn.device import card
from tests import reference
from tests.problems import Problem, random_trees
from tests.slow import slow, slow_kernel


@pytest.mark.parametrize(
    ("dtype", "q_dtype", "head_dim", "page_size", "conditioned"),
    [
        (jnp.int8, jnp.bfloat16, 128, 64, True),
        (jnp.int8, jnp.float16, 80, 16, True),
        slow(jnp.int8, jnp.float32, 256, 128, False),
        (jnp.bfloat16, jnp.bfloat16, 128, 64, False),
        slow(jnp.float16, jnp.float16, 64, 32, True),
        slow(jnp.float8_e4m3fn, jnp.bfloat16, 64, 64, False),
    ],
)
def test_a_chunk_on_a_prefix_matches_the_reference(prefill, dtype, q_dtype, head_dim, page_size, conditioned):
    cache = {"dtype": dtype, "head_dim": head_dim, "page_size": page_size, "conditioned": conditioned}
    Problem.random([270], q_len=140, heads=(2, 1), q_dtype=q_dtype, **cache).check(prefill)


def test_fewer_tokens_than_one_copy_takes(prefill):
    Problem.random([90], q_len=40, heads=(2, 1), conditioned=True).check(prefill)


def test_rows_outgrow_their_headroom_at_different_steps_or_never(prefill):
    growth = np.linspace(-0.02, 0.1, 64, dtype=np.float32)  # of a logit, from one key to the next
    bias = growth[:, None] * np.arange(640, dtype=np.float32)
    Problem.random([600], q_len=64, heads=(1, 1), bias=bias).check(prefill)


@pytest.mark.slow
def test_whole_blocks_of_an_empty_row_give_zeros(prefill):
    Problem.random([0, 128], q_len=128, heads=(2, 2)).check(prefill)


def test_a_chunk_of_exactly_one_block_keeps_its_pages_behind_a_decoding_row(prefill):
    Problem.random([150, 130], [1, 128], q_len=128, heads=(1, 1)).check(prefill)


@pytest.mark.parametrize("tokens", [slow_kernel(None), 240], ids=["padded", "packed"])
def test_rows_of_any_size_share_a_batch(implementation, monkeypatch, tokens):
    monkeypatch.setattr(card, "multiprocessors", lambda: 1)  # as in `prefill`
    lengths, q_lengths = [100, 0, 1, 200, 70, 40, 9, 33], [1, 0, 1, 129, 32, 5, 0, 33]
    Problem.random(lengths, q_lengths, q_len=129, heads=(2, 1)).check(implementation, tokens)


def test_more_rows_than_whole_blocks_take_turns_on_the_thread_blocks(prefill, monkeypatch):
    monkeypatch.setattr(routing, "BULK_TOKENS", 0)  # so that rows of five tokens are long
    lengths, q_lengths = [300, 9, 70, 140, 40, 5, 0, 33], [60, 9, 1, 20, 40, 4, 0, 5]
    Problem.random(lengths, q_lengths, q_len=60, heads=(2, 1), conditioned=True).check(prefill, tokens=144)


@pytest.mark.parametrize(
    ("rows", "width", "prompt_tokens", "longest"),
    [(40, 5, 512, 32), (64, 8, 512, 32), (64, 8, 8192, 32), (256, 2, 8192, 8), (1024, 5, 0, 32), (512, 1, 8192, 4)],
)
def test_rows_of_drafts_stay_on_the_decode_kernel(rows, width, prompt_tokens, longest):
    assert routing.longest_short_row((rows * width + prompt_tokens,), rows) == longest >= width


def random_bias(*shape):
    rng = np.random.default_rng(0)
    return np.where(rng.random(shape) < 0.2, -np.inf, rng.normal(size=shape)).astype(np.float32)


@pytest.mark.parametrize(
    "options",
    [
        slow({"is_causal": False, "sink_logits": np.float32([3, 6]), "scale": 0.07}),
        {"sliding_window": 260, "num_sink_tokens": 3, "page_size": 32},
        {"sliding_window": 200, "num_sink_tokens": 0},
        {
            "sliding_window": 70,
            "dtype": jnp.bfloat16,
            "alibi_slopes": np.float32([0.1, 0.01]),
            "bias": random_bias(512),
        },
        {"logits_soft_cap": 2.0, "conditioned": True, "bias": random_bias(2, 2, 100, 512)},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_match_the_reference(prefill, options):
    problem = Problem.random([512, 35], [100, 35], q_len=100, heads=(2, 1), **options)
    (problem.drop_pages() if "num_sink_tokens" in options else problem).check(prefill, tokens=135)


@pytest.mark.parametrize(("k_size", "v_size"), [(1e7, 1e-12), (1e-9, 1e9)])
def test_magnitudes_beyond_float16_and_a_negative_scale(prefill, k_size, v_size):
    problem = Problem.random([200], q_len=40, heads=(1, 1), scale=-0.2)
    k, v = read_kv(problem.cache, problem.page_table)
    spread = 2.0 ** np.random.default_rng(0).integers(-6, 1, (1, 200, 1, 1)).astype(np.float32)
    k, v = k[:, :200] * spread * k_size, v[:, :200] * spread[:, ::-1] * v_size
    problem.q, problem.cache = (
        (problem.q / k_size).astype(jnp.bfloat16),
        append_kv(problem.cache, k, v, problem.page_table, [200]),
    )
    problem.check(prefill)


def test_left_padding_under_a_large_finite_bias(prefill):
    Problem.random([200], q_len=40, heads=(1, 1), bias=np.float32([-1e9] * 130 + [0] * 126)).check(prefill)


def test_a_key_of_nan_spoils_only_the_queries_that_see_it(prefill):
    problem = Problem.random([200], q_len=40, heads=(1, 1))
    (want, _), ones = problem.expected(), np.ones((1, 1, 1, 64), np.float32)
    problem.cache = append_kv(problem.cache, ones * np.nan, ones, problem.page_table, [200])
    out, _ = problem.run(prefill)
    assert reference.relative_error(out[0, :-1], want[0, :-1]) <= 4e-3
    assert np.isnan(out[0, -1].astype(float)).all()


@pytest.mark.slow
def test_a_long_tree_stays_on_the_decode_kernel(prefill):
    Problem.random([50], q_len=40, heads=(1, 1), tree_mask=random_trees(np.random.default_rng(0), 1, 40)).check(prefill)


def test_missing_pages_and_wrong_lengths_stay_out_of_the_sums(prefill):
    problem = Problem.random([256] * 3, q_len=40, heads=(1, 1), page_size=32, dtype=jnp.bfloat16)
    problem.page_table[0, 1], problem.page_table[1, 2] = -1, 2**31 - 1
    problem.check(prefill)
    out, _ = dataclasses.replace(problem, lengths=np.int32([2**31 - 1, -(2**31), 256])).run(prefill)
    assert np.isfinite(out.astype(float)).all()
    assert not out[1].any()
    assert reference.relative_error(out[2], problem.expected()[0][2]) <= 4e-3


def test_an_empty_row_gives_zeros_whatever_its_dropped_pages(prefill):
    problem = Problem.random([128] * 2, q_len=40, heads=(1, 1), sliding_window=100)
    problem.lengths[:], problem.options["dropped_pages"] = 0, np.int32([2**24 + 1, 2**31 - 1])
    assert not problem.run(prefill)[0].any()


@pytest.mark.slow
def test_a_row_of_nan_leaves_its_neighbours_alone(prefill):
    problem = Problem.random([150, 150], [40, 40], q_len=40, heads=(1, 1))
    want, _ = problem.expected()
    nan = np.full((1, 150, 1, 64), np.nan, np.float32)
    problem.q[1], problem.cache = np.nan, append_kv(problem.cache, nan, nan, problem.page_table[1:], [150])
    assert reference.relative_error(problem.run(prefill, tokens=80)[0][0], want[0]) <= 4e-3


@pytest.mark.slow_kernel
def test_a_prompt_in_chunks_matches_one_prefill(monkeypatch, implementation):
    monkeypatch.setattr(card, "multiprocessors", lambda: 1)  # as in `prefill`
    whole = Problem.random([80, 64], [80, 1], q_len=80, heads=(1, 1), conditioned=True)
    want, _ = whole.expected()
    k, v = (np.asarray(x) for x in read_kv(whole.cache, whole.page_table))
    cache = append_kv(whole.cache, k[:1] * np.nan, v[:1] * np.nan, whole.page_table[:1], [80], [80])

    @jax.jit
    def extend(cache, q, k, v, *rows):
        cache = append_kv(cache, k, v, whole.page_table, *rows)
        return paged_attention(q, cache, whole.page_table, *rows, implementation=implementation), cache

    for start, end in itertools.pairwise([0, 1, 2, 45, 45, 49, 80]):
        # The chunk, then the token of a decoding row, then padding.
        q, new_k, new_v = (np.zeros((48, 1, 64), x.dtype) for x in (whole.q, k, v))
        for packed, x, last in ((q, whole.q, 0), (new_k, k, 63), (new_v, v, 63)):
            packed[: end - start + 1] = np.concatenate([x[0, start:end], x[1, last, None]])
        out, cache = extend(cache, q, new_k, new_v, np.int32([end, 64]), np.int32([end - start, 1]))
        wanted = np.concatenate([want[0, start:end], want[1, :1]])
        assert reference.relative_error(out[: len(wanted)], wanted) <= 4e-3
    assert extend._cache_size() == 1
    assert not cache.overflowed


@pytest.mark.parametrize("implementation", ["xla", pytest.param("mosaic", marks=pytest.mark.gpu)])
def test_a_chunk_of_a_128k_prompt_needs_under_a_gigabyte(implementation):
    ones = np.ones((8, 128), np.float32)
    cache = jax.eval_shape(lambda: KVCache.create(pages=2048, kv_heads=8, head_dim=128, key_mean=ones, key_scale=ones))
    q, rows = jax.ShapeDtypeStruct((2048, 32, 128), jnp.bfloat16), np.ones(1, np.int32)
    attend = jax.jit(paged_attention, static_argnames="implementation")
    compiled = attend.lower(
        q, cache, np.zeros((1, 2048), np.int32), rows, rows, implementation=implementation
    ).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e9


@pytest.mark.gpu
def test_many_short_prompts_on_thread_blocks_that_stay():
    """They begin at any token, and end in either consumer's half of a block."""
    lengths = np.random.default_rng(0).integers(33, 300, 24)
    Problem.random(lengths, lengths, q_len=300, heads=(16, 4), head_dim=128, conditioned=True).check("mosaic", 4500)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16])
@pytest.mark.parametrize("kernel", ["mosaic", "mosaic_mma"])
def test_full_size_heads_on_every_multiprocessor(kernel, dtype):
    shapes = {"heads": (32, 8), "head_dim": 128, "dtype": dtype, "conditioned": dtype == jnp.int8}
    Problem.random([700, 2000, 1100], [1, 1100, 300], q_len=1100, **shapes).check(kernel, tokens=1408)
