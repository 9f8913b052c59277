import jax
import numpy as np
import pytest

from jaxattn.cache import quantize_matrix

quantize = jax.jit(quantize_matrix, static_argnames="bits")


@pytest.mark.parametrize(
    ("bits", "dtype", "want"), [(8, "int8", [[127, -127], [-32, 95]]), (4, "uint8", [[0x97], [0x5E]])]
)
def test_columns_are_scaled_by_their_largest_value(bits, dtype, want):
    stored, absmax = quantize(np.array([[1, -4], [-0.25, 3]]), bits=bits)
    assert (stored.dtype, stored.tolist(), absmax.tolist()) == (dtype, want, [1, 4])


@pytest.mark.parametrize(("bits", "largest"), [(8, 127), (4, 7)])
def test_error_is_at_most_half_a_step_with_an_odd_width_and_a_zero_column(bits, largest):
    x = np.random.default_rng(0).normal(size=(50, 5)) * [1e-6, 1, 0, 30, 1e6]
    stored, absmax = jax.device_get(quantize(x, bits=bits))
    if bits == 4:
        nibbles = np.stack([stored & 15, stored >> 4], axis=-1).reshape(50, 6).astype(int)
        assert not nibbles[:, 5].any()
        stored = (nibbles[:, :5] ^ 8) - 8
    assert not stored[:, 2].any()
    assert np.all(np.abs(stored - x / absmax * largest) <= 0.5001)


@pytest.mark.parametrize(("bits", "want"), [(8, [[127, -127, 32, 0]]), (4, [[0x87, 0x02]])])
def test_a_given_absmax_is_kept_and_saturates(bits, want):
    stored, absmax = quantize(np.array([[9.0, -9, 1, 0]]), bits=bits, absmax=4.0)
    assert (stored.tolist(), absmax.tolist()) == (want, [4] * 4)


@pytest.mark.parametrize(("bits", "want"), [(8, [[64, -64]]), (4, [[0xC4]])])
def test_half_of_absmax_is_a_tie_that_goes_to_even(bits, want):
    assert quantize(np.array([[1.0, -1]]), bits=bits, absmax=2.0)[0].tolist() == want


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [((4,), {}, "x has shape"), ((2, 2), {"bits": 2}, "bits=2"), ((2, 2), {"absmax": np.ones(3)}, "absmax has shape")],
)
def test_bad_arguments_are_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        quantize(np.ones(shape), **options)
