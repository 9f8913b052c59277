"""Where a GPU's time goes, from JAX's profiler."""

import collections
import itertools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

# By a kernel's name; the first match decides. Inside a CUDA graph the profiler does not know its place in the program.
KINDS = {"attention": r"mosaic", "products": r"gemm|nvjet|cutlass|cublas|gemv", "other kernels": r""}
STEP_LAUNCHES = 12  # More other kernels in a row than this lie between two steps, and sample or schedule.


def breakdown(work: Callable[[], object], top: int = 12) -> dict[str, object]:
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
    events = (event for line in lines for event in line.events)
    # Each layer's copy of a fusion has a number of its own.
    return summary(sorted((x.start_ns, x.duration_ns, re.sub(r"_\d+$", "", x.name)) for x in events), top)


def summary(launches: list[tuple[float, float, str]], top: int) -> dict[str, object]:
    """From each launch's start and duration in nanoseconds, and its kernel."""
    seconds, counts, kinds = collections.Counter(), collections.Counter(), collections.Counter()
    idle_ns, busy_until, own = 0, launches[0][0], []
    for start, duration, kernel in launches:
        # A kernel that is launched early waits for the one before it, which gets the time that they share.
        own.append((kernel, max(start + duration - max(start, busy_until), 0) / 1e9))
        seconds[kernel] += own[-1][1]
        counts[kernel] += 1
        idle_ns, busy_until = idle_ns + max(start - busy_until, 0), max(busy_until, start + duration)
    kind_of = {x: next(kind for kind, pattern in KINDS.items() if re.search(pattern, x, re.I)) for x in seconds}
    for kind, run in itertools.groupby(own, lambda launch: kind_of[launch[0]]):
        durations = [duration for _, duration in run]
        kinds["sampling" if kind == "other kernels" and len(durations) > STEP_LAUNCHES else kind] += sum(durations)
    kernels = [
        f"{total * 1e3:.1f} ms in {counts[kernel]} of {kernel[:70]}" for kernel, total in seconds.most_common(top)
    ]
    return {**kinds, "idle": idle_ns / 1e9, "launches": len(launches), "kernels": kernels}
