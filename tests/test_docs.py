"""The Python snippets of each page run, in order, as one script."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_run(page, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # their tiny heads are not for the kernel
    result = subprocess.run([sys.executable, "-c", snippets(page)], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_importing_starts_no_backend_and_needs_no_extra():
    extras = "safetensors", "tokenizers", "huggingface_hub", "jinja2"
    script = f"import sys; sys.modules.update(dict.fromkeys({extras})); import jax, jaxattn"
    script += "; jax.config.update('jax_num_cpu_devices', 3); assert len(jax.devices('cpu')) == 3"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
