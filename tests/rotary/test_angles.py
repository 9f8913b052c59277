import jax
import numpy as np

from jaxattn.rotary.angles import cos_sin


def errors(positions, frequencies):
    cos, sin = map(np.asarray, jax.jit(cos_sin)(np.int32(positions)[:, None], np.float32(frequencies)))
    angles = np.outer(positions, np.float32(frequencies).astype(np.float64))
    return np.abs(cos + 1j * sin - np.exp(1j * angles)), np.abs(angles)


def test_only_the_rounding_of_the_frequency_grows_with_the_angle():
    positions = np.concatenate([np.arange(-500, 500), np.geomspace(500, 2**31 - 1, 1000).astype(int)])
    error, angles = errors(positions, [0, np.pi, -np.pi, 7.5, -0.3, *np.geomspace(1e-10, 1, 200)])
    # Radians become turns in float32, which takes two roundings.
    np.testing.assert_array_less(error, 1e-6 + 1.2e-7 * angles)
