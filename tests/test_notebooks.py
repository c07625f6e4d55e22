"""The notebooks run from top to bottom in Jupyter, where they assert their own results."""

import os
import re

import pytest

from .support.processes import QUICK_INDUCTOR, ROOT

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")

FOLDER = ROOT / "notebooks"
every_notebook = pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.ipynb")))

# Without a GPU, the notebook only compiles the kernel of its cell. Triton's interpreter runs it.
LAST_CELLS = {
    "2-your-own-kernel.ipynb": """
from tests.support import interpreter

args = x.detach().cpu(), 5.0
interpreter.run(soft_cap, args, out := soft_cap.allocate(args))
torch.testing.assert_close(out, 5 * torch.tanh(args[0] / 5), rtol=1e-4, atol=1e-4)
"""
}
FIRST_CELL = f"import torch._inductor.config; torch._inductor.config.load_config({QUICK_INDUCTOR})"


def read(name):
    return nbformat.read(FOLDER / name, nbformat.NO_CONVERT)


@every_notebook
def test_notebook_runs(name):
    notebook, cell = read(name), nbformat.v4.new_code_cell
    notebook.cells = [cell(FIRST_CELL), *notebook.cells, cell(LAST_CELLS.get(name, ""))]
    client = nbclient.NotebookClient(notebook)
    client.km = client.create_kernel_manager()
    client.km.kernel_spec_manager.kernel_dirs = []  # Leaves only this environment's Python.
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    client.execute(cwd=str(FOLDER), env=os.environ | {"PYTHONPATH": path}, cleanup_kc=True)


@every_notebook
def test_notebook_is_stored_without_outputs(name):
    notebook = read(name)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@every_notebook
def test_links_and_plots_exist(name):
    text = "\n".join(cell.source for cell in read(name).cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\(([^)#]+)", text)
    assert links
    assert [link for link in links if not (FOLDER / link).exists()] == []
