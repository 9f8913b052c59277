"""What the benchmarks share: a timer, the bare-read rate, and the results folder."""

import importlib.metadata
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp

from bench import RESULTS


def time_us(call: Callable[[], object], *, repeats: int = 10, samples: int = 5) -> float:
    """The median time of `call`, which starts device work and returns its result.

    A sample is how much longer a queue of calls takes with `repeats` more in it, which leaves out the wait for the
    first launch. The host needs some 50 µs for each, so chain shorter work inside one `jit` and divide.
    """
    _queue_s(call, repeats)
    return statistics.median(_queue_s(call, 1 + repeats) - _queue_s(call, 1) for _ in range(samples)) / repeats * 1e6


def latency_us(call: Callable[[], object], *, samples: int) -> float:
    """The median time from making one call to having its result, on the host's clock."""
    return statistics.median(_queue_s(call, 1) for _ in range(samples)) * 1e6


def _queue_s(call: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = call()
    jax.block_until_ready(result)
    return time.perf_counter() - start


def threaded[T](step: Callable[..., T], state: T) -> Callable[..., T]:
    """A call that feeds `step` its own last result, and then any arguments of the call.

    Donate that argument. When a buffer moves between calls, XLA patches its CUDA graph and the GPU waits meanwhile.
    """

    def call(*arguments: object) -> T:
        nonlocal state
        state = step(state, *arguments)
        return state

    return call


def bare_read_bytes_per_us(nbytes: int = 2**32) -> float:
    """How fast the device sums a large contiguous array: the ceiling for anything that reads memory once."""
    x = jax.jit(lambda: (jnp.arange(nbytes // 4, dtype=jnp.uint32) * jnp.uint32(2654435761)).reshape(-1, 2**14))()
    read = jax.jit(lambda x: x.sum(axis=1))
    return nbytes / time_us(lambda: read(x))


def _version(package: str) -> str | None:
    """Of the copy that an import finds, if several are on the path."""
    return next((x.version for x in importlib.metadata.distributions(name=package)), None)


def read_results(name: str) -> dict:
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def write_results(name: str, results: object, packages: tuple[str, ...] = ()) -> Path:
    """Writes `bench/results/NAME.json`, with the card and the versions."""
    device = jax.devices()[0]
    versions = {"jax": jax.__version__} | {package: _version(package) for package in ("flax", *packages)}
    record = {"card": device.device_kind, "platform": device.client.platform_version, **versions, "results": results}
    RESULTS.mkdir(parents=True, exist_ok=True)
    path = RESULTS / f"{name}.json"
    path.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    return path
