import math

import pytest

from jaxattn.engine import sizing


@pytest.fixture
def single_steps(monkeypatch):
    """For tests that count steps. On a GPU, their small models would take several in a call."""
    monkeypatch.setattr(sizing, "array_bytes", lambda *_: math.inf)
