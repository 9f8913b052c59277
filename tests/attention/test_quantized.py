import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.attention import quantize_output, sequence_scales


@pytest.mark.parametrize(("is_packed", "dtype", "largest"), [(False, jnp.int8, 127), (True, jnp.float8_e4m3fn, 448)])
def test_each_sequence_and_head_has_its_own_scale(is_packed, dtype, largest):
    x, counts = np.random.default_rng(0).normal(size=(3, 4, 2, 8)).astype(np.float32), np.array([2, 0, 4])
    x[2, :, 1] = 0
    want = [np.abs(row[:count]).max(axis=(0, 2), initial=0) / largest for row, count in zip(x, counts, strict=True)]
    x[np.arange(4) >= counts[:, None]] = np.nan
    x = np.concatenate([x[0, :2], x[2], x[1]]) if is_packed else x
    scales = np.asarray(jax.jit(sequence_scales, static_argnums=2)(x, counts, dtype))
    np.testing.assert_allclose(scales, want, rtol=1e-6, atol=1e-29)
    assert np.all(scales > 0)


@pytest.mark.parametrize(
    ("rounding", "want"), [("even", [0, 2, 2, -2, 127, -127, 95]), ("away", [1, 2, 3, -3, 127, -127, 95])]
)
def test_int8_output_rounds_and_saturates(rounding, want):
    out = np.array([0.25, 0.75, 1.25, -1.25, 100, -100, (1 + 0.5) * 2], jnp.bfloat16)
    got = jax.jit(functools.partial(quantize_output, rounding=rounding))(out, np.array([2] * 6 + [127 * 0.25]))
    assert (got.dtype, got.tolist()) == (np.int8, want)


def test_fp8_output_saturates_where_a_cast_gives_nan():
    got = jax.jit(quantize_output, static_argnums=2)(np.array([0.75, 1e4, -np.inf]), 2, jnp.float8_e4m3fn)
    assert (got.dtype, got.tolist()) == (jnp.float8_e4m3fn, [1.5, 448, -448])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sequence_scales(np.ones((4, 8)), [4]), "x has shape"),
        (lambda: sequence_scales(np.ones((2, 4, 2, 8)), [4]), "q_lengths has shape"),
        (lambda: sequence_scales(np.ones((4, 2, 8)), [4], jnp.bfloat16), "dtype bfloat16"),
        (lambda: quantize_output(np.ones(4), 1, jnp.uint8), "dtype uint8"),
        (lambda: quantize_output(np.ones(4), np.ones(3)), "multiplier has shape"),
        (lambda: quantize_output(np.ones(4), 1, rounding=1), "rounding=1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)
