"""Where a GPU's time goes, from JAX's profiler."""

import collections
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

# By a kernel's name; the first match decides. Inside a CUDA graph the profiler does not know its place in the program.
KINDS = {"attention": r"mosaic", "products": r"gemm|nvjet|cutlass|cublas|gemv", "other kernels": r""}


def breakdown(work: Callable[[], object], top: int = 30) -> dict[str, object]:
    """The seconds of each kind of kernel and of idle time while `work` runs, and the costliest kernels."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    if not lines:
        raise RuntimeError("the profiler saw no kernel; it needs a GPU, and a CUPTI as new as JAX's CUDA plugin")
    seconds, counts, spans = collections.Counter(), collections.Counter(), []
    for event in (event for line in lines for event in line.events):
        kernel = re.sub(r"_\d+$", "", event.name)  # Each layer's copy of a fusion has a number of its own.
        seconds[kernel] += event.duration_ns / 1e9
        counts[kernel] += 1
        spans.append((event.start_ns, event.start_ns + event.duration_ns))
    idle_ns, busy_until = 0, min(spans, default=(0, 0))[0]
    for start, end in sorted(spans):
        idle_ns, busy_until = idle_ns + max(start - busy_until, 0), max(busy_until, end)
    kinds = dict.fromkeys(KINDS, 0.0)
    for kernel, total in seconds.items():
        kinds[next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel, re.I))] += total
    kernels = [
        f"{total * 1e3:.1f} ms in {counts[kernel]} of {kernel[:70]}" for kernel, total in seconds.most_common(top)
    ]
    return kinds | {"idle": idle_ns / 1e9, "launches": counts.total(), "kernels": kernels}
