"""The Python snippets of each page, and the cells of each notebook, run in order as one script."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *NOTEBOOKS]


def cells(notebook, kind):
    return [cell for cell in json.loads(notebook.read_bytes())["cells"] if cell["cell_type"] == kind]


def prose(page):
    if page in NOTEBOOKS:
        return "\n".join("".join(cell["source"]) for cell in cells(page, "markdown"))
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def snippets(page):
    if page in NOTEBOOKS:
        return "\n".join("".join(cell["source"]) for cell in cells(page, "code"))
    return "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8")))


def marked(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.hub] if "models.load(" in snippets(page) else [])


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if snippets(page)])
def test_snippets_run(page, monkeypatch):
    if page in NOTEBOOKS:
        pytest.importorskip("matplotlib")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # their tiny heads are not for the kernel
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling takes longer than running
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    result = subprocess.run([sys.executable, "-c", snippets(page)], cwd=page.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_a_notebook_is_stored_run_from_the_top_with_small_plots_and_no_noise(notebook):
    code = cells(notebook, "code")
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    kinds = {output.get("name") or min(output.get("data", ["error"])) for output in outputs}
    assert kinds - {"stdout"} == {"image/png"}
    assert notebook.stat().st_size < 250_000


def test_importing_starts_no_backend_and_needs_no_extra():
    extras = "safetensors", "tokenizers", "huggingface_hub", "jinja2"
    script = f"import sys; sys.modules.update(dict.fromkeys({extras})); import jax, jaxattn"
    script += "; jax.config.update('jax_num_cpu_devices', 3); assert len(jax.devices('cpu')) == 3"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
