"""Benchmarks. Run each as `python -m bench.NAME` from the repository's root."""

import os
from pathlib import Path

RESULTS = Path(os.environ.get("JAXATTN_RESULTS", Path(__file__).parent / "results"))
