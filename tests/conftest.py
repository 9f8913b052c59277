import contextlib
import gc
import os
import signal
import tempfile
from pathlib import Path

import hypothesis
import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.attention import extend
from jaxattn.attention.kernels import inline, transpose
from jaxattn.attention.kernels.prefill import consumer
from jaxattn.cache import nibbles
from jaxattn.device import card, rows
from tests import plain_rows
from tests.slow import skip_if_slow, slow

# Several pytest workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Each warpgroup in the interpreter blocks one of XLA's CPU threads, so a machine of few cores would deadlock.
os.environ.setdefault("PJRT_NPROC", "8")
# A background job inherits an ignored SIGINT, and some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# A GPU multiplies float32 matrices in tf32 unless told otherwise.
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Most of the tests' time is compilation, so all their processes share a compilation cache, for this run alone."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        config.add_cleanup((folder := tempfile.TemporaryDirectory()).cleanup)
        for name, value in (
            ("jax_compilation_cache_dir", folder.name),
            ("jax_persistent_cache_min_compile_time_secs", 0.1),
        ):
            os.environ[name.upper()] = str(value)
            jax.config.update(name, value)
    # One process may read an entry while another writes it, and then compiles for itself.
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")
    gc.set_threshold(100_000)  # Tracing makes so many objects that collecting at the usual rate takes a tenth longer.


def pytest_addoption(parser):
    parser.addoption("--all-mma", action="store_true", help='interpret "mosaic_mma" in the whole attention suite')
    parser.addoption("--require-ptxas", action="store_true", help="fail, and do not skip, without NVIDIA's compiler")


def pytest_collection_modifyitems(config, items):
    """The interpreter is slow, so without a GPU "mosaic_mma" skips the shared suite, and keeps test_mma.py."""
    if config.getoption("--all-mma") or card.capability():
        return
    for item in items:
        if "implementation" in item.fixturenames and "mosaic_mma" in item.name:
            item.add_marker(pytest.mark.skip(reason='"mosaic_mma" takes the shared suite on a GPU, or with --all-mma'))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except NotImplementedError as error:
        if "fp8 cache on an Ampere GPU" in str(error):
            pytest.skip(str(error))
        raise


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow"):
        skip_if_slow()
    if item.get_closest_marker("slow_kernel") and "xla" not in map(str, item.callspec.params.values()):
        skip_if_slow()
    if item.get_closest_marker("gpu") and not card.is_hopper():
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("HF_HUB_OFFLINE=1, and the test downloads a model")


@contextlib.contextmanager
def optimised(is_optimised):
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", not is_optimised and jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True, scope="module")
def quick_compilation(request):
    """On a CPU, optimising machine code takes far longer than most tests run it."""
    with optimised(request.node.get_closest_marker("optimised")):
        yield


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Linux gives a process 65,530 memory mappings, and each engine's programs take thousands."""
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@contextlib.contextmanager
def interpreted(monkeypatch):
    """Runs Mosaic kernels in the interpreter, with race detection."""
    if jax.default_backend() != "cpu" or jax.__version_info__ < (0, 12):
        pytest.skip("needs a GPU that the kernel supports, or the CPU interpreter of JAX 0.12")
    monkeypatch.setattr(card, "multiprocessors", lambda: 1)  # a few workers, which must split and share rows
    # The interpreter runs only Pallas. attention/test_inline.py checks what it can of the real functions.
    monkeypatch.setattr(inline, "to_float16", lambda x, layout: x.astype("float16"))
    monkeypatch.setattr(inline, "as_mma_lhs", lambda x: x)
    monkeypatch.setattr(inline, "unpack_nibbles", lambda packed, layout: nibbles.unpack(packed))
    for name in ("load", "deinterleave"):
        monkeypatch.setattr(transpose, name, getattr(plain_rows, f"transpose_{name}"))
    monkeypatch.setattr(inline, "barrier", lambda: None)
    monkeypatch.setattr(inline, "prefetch", lambda gmem: None)
    for name in ("gather", "scatter", "swap_columns", "any_in_warp"):
        monkeypatch.setattr(rows, name, getattr(plain_rows, name))
    for name in ("partial_sums", "complete_sums", "partial_maxima", "complete_maxima"):
        monkeypatch.setattr(rows, name, getattr(plain_rows, name))
    # The race detector takes all of a union for one place, though each consumer keeps to its own half.
    monkeypatch.setattr(consumer, "RefUnion", lambda *members: members)
    params = plgpu.InterpretGPUParams(detect_races=True, on_race="raise")
    with plgpu.force_gpu_interpret_mode(params), optimised(False):
        yield


@pytest.fixture
def mosaic(monkeypatch):
    with contextlib.nullcontext() if card.is_hopper() else interpreted(monkeypatch):
        yield "mosaic"


@pytest.fixture
def mosaic_mma(monkeypatch):
    if card.is_since_ampere():
        yield "mosaic_mma"
        return
    # The interpreter lacks this one operation.
    monkeypatch.setattr(plgpu, "mma", lambda acc, a, b: acc + a.astype(acc.dtype) @ b.astype(acc.dtype))
    with interpreted(monkeypatch):
        yield "mosaic_mma"


@pytest.fixture(params=["mosaic", slow("mosaic_mma")])
def prefill(request, monkeypatch):
    """A backend whose prefill kernel takes even small problems, which would leave a real card idle."""
    monkeypatch.setattr(card, "multiprocessors", lambda: 1)
    extend._attend.clear_cache()
    yield request.getfixturevalue(request.param)
    extend._attend.clear_cache()


@pytest.fixture(params=["xla", "mosaic", "mosaic_mma"])
def implementation(request):
    return "xla" if request.param == "xla" else request.getfixturevalue(request.param)
