import functools

import jax
import pytest

from jaxattn.attention import dispatch, paged


@pytest.fixture
def without_fma(monkeypatch):
    """Which multiplies the CPU fuses with adds in an interpreted kernel depends on the shapes, and moves a bit."""

    def attend(*arguments, **static):
        options = None if static["implementation"] == "xla" else {"xla_backend_optimization_level": 0}
        return jax.jit(functools.partial(dispatch.attend, **static), compiler_options=options)(*arguments)

    if jax.default_backend() == "cpu":
        monkeypatch.setattr(paged, "attend", attend)
