"""The table of backends: what each can do, why not, and which one a call gets. Nothing else names a backend."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import jax
from jax.typing import DTypeLike

from jaxattn.attention import xla
from jaxattn.attention.blocks import QueryBlocks
from jaxattn.attention.kernels import decode, flash, prefill
from jaxattn.attention.kernels.decode.launch import DecodeKernel
from jaxattn.attention.kernels.prefill.launch import PrefillKernel
from jaxattn.attention.options import Options
from jaxattn.attention.training import cudnn, sharding
from jaxattn.attention.training import xla as dense_xla
from jaxattn.attention.training.nonfinite import Attend
from jaxattn.cache import append
from jaxattn.cache.format import CacheFormat
from jaxattn.cache.kv_cache import KVCache
from jaxattn.cache.slots import Writes
from jaxattn.device import card

type Implementation = Literal["xla", "mosaic", "mosaic_mma"]
type DenseImplementation = Literal["xla", "cudnn", "mosaic"]

WARN_FROM_TOKENS = 1024  # In shorter rows, the XLA path is a small part of a training step.


class Decode(Protocol):
    """Attention for blocks of a few query tokens. Longer rows can be cut into those."""

    def unsupported(self, format: CacheFormat) -> str | None:
        """What keeps it from reading this format, if anything."""

    def max_width(self, group: int, format: CacheFormat) -> int:
        """The most query tokens that a block may have."""

    def attend(
        self, blocks: QueryBlocks, cache: KVCache, options: Options, dtype: DTypeLike
    ) -> tuple[jax.Array, jax.Array]:
        """The output and log-sum-exp of each block."""


class Device(NamedTuple):
    """What a backend runs on."""

    description: str
    is_present: Callable[[], bool]

    def unsupported(self) -> str | None:
        """The default device, if it is not such a one."""
        return None if self.is_present() else f"the {jax.local_devices()[0].device_kind} (it needs {self.description})"


ANY_DEVICE = Device("any device", lambda: True)
HOPPER = Device("a Hopper GPU", card.is_hopper)
SINCE_AMPERE = Device("an NVIDIA GPU of compute capability 8.0 or more", card.is_since_ampere)


class Backend(NamedTuple):
    """Of `paged_attention`."""

    name: Implementation
    decode: Decode
    prefill: PrefillKernel | None = None
    device: Device = ANY_DEVICE
    write: Callable[[KVCache, Writes, bool], KVCache] = append.write
    fused_decode: DecodeKernel | None = None  # `decode`, if it has the registers to append too
    sums_vary_with_width: bool = False  # whether a block's unused query slots can change the bits of the others

    def unsupported(self, format: CacheFormat) -> str | None:
        """What keeps it from reading this format on the default device, if anything."""
        return self.device.unsupported() or self.decode.unsupported(format)


class DenseBackend(NamedTuple):
    """Of `dense_attention`."""

    name: DenseImplementation
    attend: Attend  # for finite inputs on one device
    unsupported: Callable[[jax.Array, jax.Array, Options], str | None]  # what it lacks for these queries and values
    device: Device = ANY_DEVICE
    takes_segments: bool = True
    is_plain_jax: bool = False  # so that the compiler can partition it


XLA = Backend("xla", xla, write=append.write_with_xla, sums_vary_with_width=True)
BACKENDS = (  # fastest first
    Backend("mosaic", decode.HOPPER, prefill.HOPPER, HOPPER, fused_decode=decode.HOPPER),
    Backend("mosaic_mma", decode.MMA, prefill.MMA, SINCE_AMPERE),
    XLA,
)
DENSE_XLA = DenseBackend("xla", dense_xla.attend, dense_xla.unsupported, is_plain_jax=True)
DENSE_BACKENDS = (  # fastest first
    DenseBackend("cudnn", cudnn.attend, cudnn.unsupported, SINCE_AMPERE, takes_segments=False),
    DenseBackend("mosaic", flash.attend, flash.unsupported, HOPPER),
    DENSE_XLA,
)


@dataclasses.dataclass(frozen=True)
class Choice[B]:
    """A call's backends. A process with a GPU can place a program on its CPU, which shows only when it is lowered."""

    on_gpu: B
    elsewhere: B

    def run[T](self, function: Callable[[B], T]) -> T:
        if self.on_gpu == self.elsewhere:
            return function(self.on_gpu)
        return card.on_gpu_else(lambda: function(self.on_gpu), lambda: function(self.elsewhere))


def choose_implementation(q: jax.Array | jax.ShapeDtypeStruct, cache: KVCache) -> Implementation:
    """What `paged_attention` picks for `implementation=None` on the default device. Any `q` gets the same."""
    return fastest(cache.format).name


def fastest(format: CacheFormat) -> Backend:
    return next(backend for backend in BACKENDS if not backend.unsupported(format))


def choose(name: Implementation | None, format: CacheFormat) -> Choice[Backend]:
    """For the argument `implementation`. A named backend runs or raises, and only None may fall back to XLA."""
    on_gpu = jax.default_backend() == "gpu"
    if name is None:
        backend = fastest(format)
        if on_gpu and backend is XLA:
            obstacle = BACKENDS[-2].unsupported(format)  # of the kernel that runs on the most cards
            _warn_once(f"The Mosaic kernels do not support {obstacle}, so attention takes the much slower XLA path.")
        return Choice(backend, XLA)
    backend = _named(name, BACKENDS)
    # Without a GPU, a kernel can still be lowered and interpreted.
    if obstacle := backend.unsupported(format) if on_gpu else backend.decode.unsupported(format):
        raise _refusal(name, obstacle)
    return Choice(backend, backend)


def choose_dense(
    name: DenseImplementation | None, q: jax.Array, v: jax.Array, options: Options, *, has_segments: bool
) -> Choice[DenseBackend]:
    """`choose`, for `dense_attention`."""
    on_gpu = jax.default_backend() == "gpu"

    def obstacle_to(backend: DenseBackend) -> str | None:
        if has_segments and not backend.takes_segments:
            return "segment_ids"
        obstacle = (backend.device.unsupported() if on_gpu else None) or backend.unsupported(q, v, options)
        return obstacle or (None if backend.is_plain_jax else sharding.obstacle_to_division(q))

    if name is not None:
        backend = _named(name, DENSE_BACKENDS)
        if obstacle := obstacle_to(backend):
            raise _refusal(name, obstacle)
        return Choice(backend, backend)
    if not on_gpu:
        return Choice(DENSE_XLA, DENSE_XLA)
    reasons = []
    for backend in DENSE_BACKENDS[:-1]:
        if obstacle := obstacle_to(backend):
            reasons.append(f'"{backend.name}" does not support {obstacle}')
        elif sharding.may_be_split_unseen(q):
            reasons.append(f'"{backend.name}" needs jax.set_mesh unless the program keeps to one of the devices')
        else:
            return Choice(backend, DENSE_XLA)
    if q.dtype.itemsize == 2 and q.shape[1] >= WARN_FROM_TOKENS:  # float32 has no other path
        names = " or ".join(f'"{backend.name}"' for backend in DENSE_BACKENDS if not obstacle_to(backend))
        _warn_once(
            f"{', and '.join(reasons)}, so dense attention takes the much slower XLA path. "
            f"To choose for yourself, without this warning, pass implementation={names}."
        )
    return Choice(DENSE_XLA, DENSE_XLA)


def _named[B: (Backend, DenseBackend)](name: str, backends: tuple[B, ...]) -> B:
    names: list[str] = [backend.name for backend in backends]
    if name not in names:
        raise ValueError(f"implementation={name!r} must be None or one of {names}")
    return backends[names.index(name)]


def _refusal(name: str, obstacle: str) -> NotImplementedError:
    return NotImplementedError(f'implementation="{name}" does not support {obstacle}; use "{XLA.name}"')


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=5)
