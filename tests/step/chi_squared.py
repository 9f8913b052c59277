import jax
import numpy as np


def p_value(observed, expected):
    """Of Pearson's chi-squared test."""
    observed, expected = np.array(observed), np.array(expected)
    return float(jax.jit(jax.scipy.stats.chi2.sf)(((observed - expected) ** 2 / expected).sum(), len(expected) - 1.0))
