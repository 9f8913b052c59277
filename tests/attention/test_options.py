"""Windows, logits, trees and batch invariance, on every implementation."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import append_kv, read_kv
from jaxattn.attention.extend import _attend
from jaxattn.attention.kernels.decode.stream_k import Schedule
from jaxattn.device import card
from tests.problems import Problem, random_trees
from tests.slow import slow_kernel


def draw_problem(seed):
    """A random combination of options, and the size of its packed form if it is to run packed."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    q_len, heads, keys = pick(1, 3, 8, 17), pick((4, 2), (3, 1), (8, 1), (2, 2)), 256
    q_lengths = np.array([q_len, *rng.integers(0, q_len + 1, 2)])
    lengths = np.array([keys - 1, *rng.integers(0, keys - q_len, 2) + q_lengths[1:]])
    bias_shape = pick((keys,), (1, heads[0], 1, keys), (3, 1, q_len, keys), (3, heads[0], q_len, keys))
    bias = np.where(rng.random(bias_shape) < 0.2, -np.inf, rng.normal(size=bias_shape)).astype(np.float32)
    available = {
        "scale": 0.07,
        "logits_soft_cap": 2.0,
        "sink_logits": rng.normal(2, 1, heads[0]).astype(np.float32),
        "alibi_slopes": rng.uniform(0, 0.1, heads[0]).astype(np.float32),
        "bias": bias,
        "batch_invariant": True,
        "tree_mask": random_trees(rng, 3, q_len),
        "sliding_window": pick(6, 70, 130),
        "num_sink_tokens": pick(1, 4),
    }
    options = {name: x for name, x in available.items() if rng.random() < 0.5}
    if not options.keys() & {"tree_mask", "sliding_window"}:
        options["is_causal"] = pick(True, False)
    dtype, page_size = pick(jnp.int8, jnp.int8, jnp.bfloat16, jnp.float8_e4m3fn), pick(16, 32, 64, 64, 128)
    cache = {"dtype": dtype, "page_size": page_size, "capacity": keys, "conditioned": pick(False, True)}
    problem = Problem.random(lengths, q_lengths, q_len=q_len, heads=heads, seed=seed, **cache, **options)
    if "sliding_window" in options and pick(False, True):
        problem = problem.drop_pages()
    return problem, pick(None, int(q_lengths.sum()) + 2)


@pytest.mark.parametrize("seed", [*range(2), *map(slow_kernel, range(2, 16))])
def test_combinations_of_options_match_the_reference(implementation, seed):
    problem, tokens = draw_problem(seed)
    problem.check(implementation, tokens)


@pytest.mark.parametrize(("window", "want"), [(4, 8.5), (1, 10)])
def test_window_counts_the_query_and_skips_nan_before_it(implementation, window, want):
    out, _ = Problem.probe([10], sliding_window=window).run(implementation)
    assert float(out[0, 0, 0, 0]) == want


@pytest.mark.slow_kernel
def test_small_pages_under_a_window_longer_than_the_row(implementation):
    """The window's start and a padding query's position are negative, and a GPU must compare them as such."""
    Problem.random([40, 150], [1, 2], q_len=2, page_size=16, sliding_window=100).check(implementation)


def test_window_counts_the_sink_tokens(implementation):
    problem = Problem.probe([9], sliding_window=6, num_sink_tokens=2, q_dtype=jnp.float32, dtype=jnp.bfloat16)
    np.testing.assert_allclose(problem.run(implementation)[0], np.mean([1, 2, 6, 7, 8, 9]), rtol=1e-5)


def test_a_window_runs_in_a_bounded_table_at_a_far_position(implementation):
    problem = Problem.random([150], sliding_window=70, num_sink_tokens=2, alibi_slopes=np.full(4, 1e-7, np.float32))
    far = {"dropped_pages": np.array([250_000])}
    dataclasses.replace(problem, lengths=problem.lengths + 250_000 * 64, options=problem.options | far).check(
        implementation
    )


@pytest.fixture
def splits(request, monkeypatch):
    """Makes the kernel cut its tiles into this many partitions."""
    choose = Schedule.choose
    sizes = {"partitions": request.param, "splits": request.param + 1}
    monkeypatch.setattr(Schedule, "choose", lambda *x, **named: dataclasses.replace(choose(*x, **named), **sizes))
    _attend.clear_cache()
    yield
    _attend.clear_cache()


@pytest.mark.parametrize(
    ("splits", "dtype", "window"),
    [
        slow_kernel(1, jnp.int8, None),
        slow_kernel(4, jnp.bfloat16, None),
        (16, jnp.int8, None),
        slow_kernel(16, jnp.bfloat16, 128),
        slow_kernel(4, jnp.int8, 128),
    ],
    indirect=["splits"],
)
def test_a_sink_logit_counts_once_however_a_row_is_split(implementation, splits, dtype, window):
    sink = np.log([window or 1024], dtype=np.float32)
    problem = Problem.probe([1024], page_size=64, dtype=dtype, sliding_window=window, sink_logits=sink)
    ones = np.ones((1, 1024, 1, 64), np.float32)
    cache = append_kv(problem.cache, ones, ones, problem.page_table, problem.lengths, problem.lengths)
    np.testing.assert_array_equal(dataclasses.replace(problem, cache=cache).run(implementation)[0].astype(float), 0.5)


@pytest.mark.slow_kernel
def test_cross_attention_may_have_more_queries_than_keys(implementation):
    Problem.random([3, 0, 70], q_len=5, is_causal=False).check(implementation)


@pytest.mark.slow_kernel
def test_conditioning_stays_exact_under_a_cap_sinks_and_lse(implementation):
    """A dropped q·mean would move these logits by about 1."""
    options = {"logits_soft_cap": 1.5, "sink_logits": np.arange(4, dtype=np.float32)}
    for some in (options, {"sink_logits": options["sink_logits"]}):
        Problem.random([70, 5], conditioned=True, q_dtype=jnp.float32, **some).check(implementation)


@pytest.mark.usefixtures("without_fma")
@pytest.mark.slow_kernel
def test_an_invariant_row_keeps_its_bits_in_any_batch(implementation):
    # The interpreter gets a smaller problem that still spans several runs.
    length, longest, batch, heads = (3000, 8000, 64, (8, 2)) if card.capability() else (1100, 1600, 3, (4, 1))
    shapes = {"heads": heads, "head_dim": 128, "q_dtype": jnp.float32, "conditioned": True, "batch_invariant": True}
    alone = Problem.random([length], **shapes)
    k, v = (np.asarray(x)[:, :length] for x in read_kv(alone.cache, alone.page_table))
    lengths = np.random.default_rng(0).integers(1, longest, batch)
    row = batch // 4 + 1
    lengths[row] = length
    among = Problem.random(lengths, capacity=longest, seed=1, **shapes)
    among.q[row] = alone.q[0]
    alone.cache = append_kv(alone.cache, k, v, alone.page_table, [length])
    among.cache = append_kv(among.cache, k, v, among.page_table[row, None], [length])
    for one, many in zip(alone.run(implementation), among.run(implementation), strict=True):
        np.testing.assert_array_equal(one[0], many[row])


@pytest.mark.usefixtures("without_fma")
@pytest.mark.slow_kernel
def test_an_invariant_row_keeps_its_bits_beside_longer_queries(implementation):
    options = {"q_dtype": jnp.float32, "heads": (4, 1), "batch_invariant": True, "sliding_window": 600}
    among = Problem.random([700, 40], [2, 11], q_len=11, **options)
    alone = dataclasses.replace(
        among, q=among.q[:1, :2], page_table=among.page_table[:1], lengths=among.lengths[:1], q_lengths=None
    )
    for one, many in zip(alone.run(implementation), among.run(implementation, tokens=13), strict=True):
        np.testing.assert_array_equal(one[0], many[0, :2])


@pytest.mark.parametrize("option", [{"tree_mask": np.ones((2, 2, 2), bool)}, {"bias": np.zeros((1, 2, 64))}])
def test_a_packed_row_that_outgrows_its_mask_or_bias_gives_nan(option):
    out, _ = Problem.random([9, 9], [4, 1], q_len=4, **option).run("xla", tokens=5)
    assert np.isnan(out[0, 3].astype(float)).all()
    assert np.isfinite(out[1].astype(float)).all()
