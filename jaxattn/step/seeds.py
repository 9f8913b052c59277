"""Where a request's randomness comes from.

A token is drawn with a key made of its request's seed and prompt, its sample's number and its position, and of nothing
else. So it does not depend on the batch, and different prompts never share their randomness.
"""

import hashlib
import secrets
from typing import Any

import jax
import numpy as np

from jaxattn.checks import check_number
from jaxattn.device import mesh

SEED_BYTES = 16  # as many as JAX's widest keys have


def is_key(value: object) -> bool:
    """Whether `value` is one JAX key, from `jax.random.key` or `jax.random.PRNGKey`."""
    if not isinstance(value, jax.Array):
        return False
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.ndim == 0
    return value.shape == (2,) and value.dtype == np.uint32


def as_seed(value: Any) -> int:
    """A whole number or a JAX key, as a Python integer."""
    if is_key(value):
        return int.from_bytes(np.asarray(jax.random.key_data(value), ">u4").tobytes())
    try:
        check_number("seed", value, 0, 256**SEED_BYTES - 1, whole=True)
    except (ValueError, TypeError, NotImplementedError):
        raise ValueError(
            f"seed={value!r:.60} must be a whole number from 0 to 2**128 - 1, one JAX key, or None for fresh randomness"
        ) from None
    return int(value)


def fresh() -> int:
    """A seed from the operating system. Under a mesh that spans processes, all must call this, and get the same."""
    words = np.frombuffer(secrets.token_bytes(SEED_BYTES), np.uint32)
    return int.from_bytes(mesh.from_first_process(words).tobytes())


def of(own: Any, fresh_seed: int, index: int) -> int:
    """The seed of the request of this number: its own, or if that is None, one derived from a fresh seed."""
    return derive(fresh_seed, index) if own is None else as_seed(own)


def spawn(seed: Any, count: int) -> list[int]:
    """A seed for each of a job's prompts, from one for the job."""
    seed = as_seed(seed)
    return [derive(seed, index) for index in range(count)]


def request_key(seed: int, packed_prompt: bytes) -> np.ndarray:
    """The data of a threefry key."""
    return np.frombuffer(_hash(seed, packed_prompt, 8), "<u4")


def derive(seed: int, index: int) -> int:
    """The seed's child of this number. It is independent of its siblings, and of the children of other seeds."""
    return int.from_bytes(_hash(seed, index.to_bytes(8), SEED_BYTES))


def _hash(seed: int, message: bytes, size: int) -> bytes:
    return hashlib.blake2b(message, key=seed.to_bytes(SEED_BYTES), digest_size=size).digest()
