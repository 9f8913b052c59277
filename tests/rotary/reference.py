"""Rotation in float64, as multiplication of complex numbers."""

import numpy as np


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def plain_frequencies(rotary_dim, base=10000.0):
    return base ** (-np.arange(0, rotary_dim, 2) / rotary_dim)


def rotate(x, angles, pairing="half", offset=0, amplitude=1.0):
    """Turns `x` [..., heads, head_dim] by `angles` [..., pairs]."""
    pair = np.arange(angles.shape[-1])
    first, second = (pair, pair + len(pair)) if pairing == "half" else (2 * pair, 2 * pair + 1)
    x = np.array(x, np.float64)
    turned = (x[..., offset + first] + 1j * x[..., offset + second]) * amplitude * np.exp(1j * angles[..., None, :])
    x[..., offset + first], x[..., offset + second] = turned.real, turned.imag
    return x
