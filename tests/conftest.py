import os

import hypothesis
import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn import gpu, hopper

# Several pytest workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

jax.config.update("jax_numpy_dtype_promotion", "strict")
# A GPU multiplies float32 matrices in tf32 unless told otherwise.
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not hopper.is_present():
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("HF_HUB_OFFLINE=1, and the test downloads a model")


@pytest.fixture
def mosaic(monkeypatch):
    """Runs Mosaic kernels on the Hopper GPU or, without a GPU, in the interpreter with race detection."""
    if hopper.is_present():
        yield "mosaic"
        return
    if jax.default_backend() != "cpu" or jax.__version_info__ < (0, 12):
        pytest.skip("needs a Hopper GPU, or the CPU interpreter of JAX 0.12")
    monkeypatch.setattr(gpu, "multiprocessors", lambda: 1)  # a few workers, which must split and share rows
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True, on_race="raise")):
        yield "mosaic"


@pytest.fixture(params=["xla", "mosaic"])
def implementation(request):
    return request.getfixturevalue("mosaic") if request.param == "mosaic" else "xla"
