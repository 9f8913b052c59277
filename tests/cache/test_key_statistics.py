import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxattn.cache.key_statistics import Moments, after_rms_norm, key_mean_and_scale, projection_moments
from jaxattn.rotary import Rotary, Yarn

condition = jax.jit(key_mean_and_scale, static_argnames="rotary")


def random_moments(rng, *shape):
    return Moments(rng.normal(size=shape).astype(np.float32), rng.uniform(0.1, 4, shape).astype(np.float32))


def test_moments_are_those_of_sampled_tokens():
    rng = np.random.default_rng(0)
    kernel, bias, gain, shift = (rng.normal(size=shape).astype(np.float32) for shape in [(6, 2, 4), (2, 4), 6, 6])
    samples = np.tensordot(rng.normal(size=(200_000, 6)) * gain + shift, kernel, 1) + bias
    mean, variance = jax.jit(projection_moments)(kernel, bias, gain, shift)
    # Five standard errors of the sample.
    np.testing.assert_allclose(mean, samples.mean(0), atol=5 * samples.std(0).max() / len(samples) ** 0.5)
    np.testing.assert_allclose(variance, samples.var(0), rtol=5 * (2 / len(samples)) ** 0.5)


def test_a_norm_leaves_its_gain_whatever_the_projections_size():
    gain = np.array([0.5, 1, 2, -3], np.float32)
    moments = Moments(np.zeros((2, 4), np.float32), np.array([[0.01] * 4, [900] * 4], np.float32))
    np.testing.assert_allclose(jax.jit(after_rms_norm)(moments, gain).variance, [gain**2] * 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("rotary", "slow", "partners"),
    [
        # Frequencies 1, 0.1, 0.01 and 0.001.
        (Rotary(head_dim=8, max_position=200), [3, 7], [4, 5, 6, 7, 0, 1, 2, 3]),
        (Rotary(head_dim=8, max_position=50, pairing="interleaved"), [4, 5, 6, 7], [1, 0, 3, 2, 5, 4, 7, 6]),
        (Rotary(head_dim=8, rotary_dim=4, offset=1), [0, 5, 6, 7], [0, 3, 4, 1, 2, 5, 6, 7]),
        (None, list(range(8)), list(range(8))),
    ],
)
@given(seed=st.integers(0, 2**32))
def test_slow_channels_lose_their_mean_and_pairs_share_a_scale(rotary, slow, partners, seed):
    rng = np.random.default_rng(seed)
    queries, keys = random_moments(rng, 2, 3, 8), random_moments(rng, 2, 8)
    mean, scale = condition(queries, keys, rotary)

    expected_mean = np.zeros((2, 8))
    expected_mean[:, slow] = keys.mean[:, slow]
    key_power = keys.variance + (keys.mean - expected_mean) ** 2
    query_power = (queries.variance + queries.mean.astype(np.float64) ** 2).mean(1)
    ratio = (key_power + key_power[:, partners]) / (query_power + query_power[:, partners])
    np.testing.assert_array_equal(mean, expected_mean)
    np.testing.assert_allclose(scale, ratio**0.25, rtol=1e-5)


def test_the_mean_carries_the_rotary_amplitude():
    rotary = Rotary(head_dim=8, variant=Yarn(factor=4, trained_length=32, attention_factor=1.5), max_position=128)
    rng = np.random.default_rng(0)
    queries, keys = random_moments(rng, 2, 3, 8), random_moments(rng, 2, 8)
    mean, _ = condition(queries, keys, rotary)
    np.testing.assert_allclose(np.asarray(mean)[:, 3], 1.5 * keys.mean[:, 3], rtol=1e-6)


@pytest.mark.parametrize(("query_power", "key_power", "expected"), [(0, 0, 1), (0, 1, 64), (1, 0, 1 / 64)])
def test_zero_weights_give_a_usable_scale(query_power, key_power, expected):
    queries = Moments(np.zeros((2, 3, 8), np.float32), np.full((2, 3, 8), query_power, np.float32))
    keys = Moments(np.zeros((2, 8), np.float32), np.full((2, 8), key_power, np.float32))
    np.testing.assert_allclose(condition(queries, keys, None)[1], expected, rtol=1e-6)
