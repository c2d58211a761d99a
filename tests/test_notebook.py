"""A trainer in a real Jupyter kernel."""

import nbformat
import pytest
from nbclient import NotebookClient


@pytest.mark.slow
def test_progress_shows_and_a_cell_runs_again(config):
    cell = "trainer = mlxtune.Trainer(config, model, tokenizer)\nprint(trainer.fit().train_loss)"
    start = f"""
import mlxtune, mlx_lm
config = {config!r}
model, tokenizer = mlx_lm.load(config["model"])
"""
    cells = [nbformat.v4.new_code_cell(source) for source in (start, cell, cell)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, timeout=120, kernel_name="python3").execute()
    last_lines = set()
    for outputs in (cell.outputs for cell in notebook.cells[1:]):
        [bar] = [output for output in outputs if output.output_type == "display_data"]
        assert "4/4" in bar.data["text/plain"]
        printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
        assert "Iter 4: loss" in printed
        last_lines.add(printed.splitlines()[-1])
    assert len(last_lines) == 1
