"""Neighbouring rows share a CTA's columns and their common pages, and nothing else."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxattn import Batch, append_kv
from jaxattn.attention.blocks import into_blocks
from jaxattn.attention.kernels.decode.bundles import MIN_ROWS, bundle
from jaxattn.attention.kernels.tiles import COUNT_BITS
from jaxattn.attention.options import Options
from jaxattn.attention.scoring import Scoring
from jaxattn.batch import NewTokens
from tests.problems import Problem

ON_GPU = jax.default_backend() == "gpu"


@jax.jit
def bundled(table, lengths):
    new, q = NewTokens.of(Batch(table, lengths), (len(table), 1)), jnp.zeros((len(table), 1, 1, 8))
    return bundle(into_blocks(q, None, new, Options(Scoring(scale=1), False, None, None, None), 32, 1)[0], 4, 32)


@given(st.integers(0, 2**32 - 1))
def test_each_row_sees_its_own_keys_once(seed):
    rng = np.random.default_rng(seed)
    table, lengths = rng.choice(2, (8, 7), p=[0.9, 0.1]) + 2 * np.arange(7), rng.choice([0, 1, 64, 128, 150, 224], 8)
    blocks = jax.device_get(bundled(table, lengths))
    for row, length in enumerate(lengths):
        block, bit = divmod(row, 4)
        masks = blocks.tile_masks[block, : blocks.span.end[block] // 64]
        seen = [
            (blocks.page_table[block, 2 * tile + i // 32], i % 32)
            for tile in np.flatnonzero(masks >> COUNT_BITS + bit & 1)
            for i in range(masks[tile] % 2**COUNT_BITS)
        ]
        assert sorted(seen) == [(table[row, i // 32], i % 32) for i in range(length)]


def test_a_common_prefix_is_listed_once():
    table = np.array([[0, 1, 2, 3, 4 + row, -1, -1] for row in range(8)])
    assert bundled(table, np.full(8, 150)).span.end.tolist() == [64 * (2 + 4)] * 2


def samples(**options):
    """Runs of three rows begin alike. The interpreter is slow, so on a CPU most rows are idle."""
    lengths = np.random.default_rng(0).integers(1, 900, MIN_ROWS) * ON_GPU
    lengths[:12] = 200, 130, 128, 0, 70, 190, 1, 0, 0, 0, 0, 65
    problem = Problem.random(lengths, **options)
    for row in (row for row in range(MIN_ROWS) if row % 3):
        pages = min(lengths[row - 1 : row + 1]) // problem.cache.page_size
        problem.page_table[row, :pages] = problem.page_table[row - 1, :pages]
    return problem


@pytest.mark.parametrize(
    "options",
    [
        {"heads": (4, 1), "conditioned": True, "logits_soft_cap": 3.0},
        pytest.param({"heads": (4, 2), "dtype": jnp.bfloat16, "page_size": 16}, marks=pytest.mark.slow),
        pytest.param({"heads": (16, 8), "head_dim": 128, "conditioned": True}, marks=pytest.mark.slow),
        pytest.param({"heads": (3, 1), "dtype": jnp.int4, "sink_logits": 1.0}, marks=pytest.mark.slow),
        pytest.param({"heads": (2, 2), "head_dim": 80, "dtype": jnp.float8_e4m3fn}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_samples_of_a_prompt_match_the_reference(implementation, options):
    samples(**options).check(implementation)


@pytest.mark.slow_kernel
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16])
def test_a_row_of_nan_leaves_its_neighbours_alone(implementation, dtype):
    clean = samples(heads=(4, 1), dtype=dtype)
    nan, q = np.full((1, 1, 1, 64), np.nan, np.float32), clean.q.copy()
    q[4] = np.nan
    cache = append_kv(clean.cache, np.zeros_like(nan), nan, clean.page_table[1:2], clean.lengths[1:2])
    out, expected = dataclasses.replace(clean, q=q, cache=cache).run(implementation)[0], clean.run(implementation)[0]
    assert np.isnan(out[[1, 4]]).all()
    np.testing.assert_array_equal(np.delete(out, [1, 4], axis=0), np.delete(expected, [1, 4], axis=0))
