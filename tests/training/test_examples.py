"""The examples run top to bottom at small size, and learn what they say they do."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from zoo.language import get_model_directory

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL_EXAMPLE_ENVIRONMENT = {"EXAMPLE_SIZE": "small"}


def execute_notebook(name, checks, working_directory):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(EXAMPLES / name, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    NotebookClient(notebook, timeout=900).execute(cwd=working_directory, env=os.environ | SMALL_EXAMPLE_ENVIRONMENT)
    mime_types = {
        key for cell in notebook.cells for output in cell.get("outputs", ()) for key in output.get("data", ())
    }
    assert "image/png" in mime_types


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_shows_its_results_and_is_small(path):
    text = path.read_text()
    assert all(cell["execution_count"] for cell in json.loads(text)["cells"] if cell["cell_type"] == "code")
    assert "image/png" in text and len(text) < 400_000
    assert not re.search(r"/(home|root|tmp|Users|work)/|site-packages", re.sub(r'"image/\w+": ".*"', "", text))


@pytest.mark.language
def test_teach_chat(tmp_path):
    (tmp_path / "smollm2_4bit").symlink_to(get_model_directory("smollm2_4bit"))
    execute_notebook("teach_chat.ipynb", "assert tuned == list(FACTS.values()), tuned", tmp_path)


@pytest.mark.zoo
@pytest.mark.large
def test_fine_tune_text(tmp_path):
    checks = (
        "assert accuracy['untrained head'] < 0.5 and min(accuracy['all layers'], accuracy['LoRA']) > 0.75, accuracy"
    )
    execute_notebook("fine_tune_text.ipynb", checks, tmp_path)


@pytest.mark.zoo
@pytest.mark.large
def test_explain_images(tmp_path):
    checks = """
assert accuracy > 0.9, accuracy
for own_half, (saliency, grad_cam) in enumerate(explanations.values()):
    assert np.split(np.asarray(grad_cam), 2, axis=1)[own_half].sum() > 0.7 * grad_cam.sum()
    assert np.isfinite(saliency).all() and saliency.any()
"""
    execute_notebook("explain_images.ipynb", checks, tmp_path)


@pytest.mark.zoo
def test_surrogate():
    checks = """
import surrogate
errors = surrogate.main()
assert errors['fit'] < 0.005 and errors['jacobian'] < 1e-8 and errors['posterior'] < 0.04, errors
"""
    subprocess.run([sys.executable, "-c", checks], cwd=EXAMPLES, env=os.environ | SMALL_EXAMPLE_ENVIRONMENT, check=True)
