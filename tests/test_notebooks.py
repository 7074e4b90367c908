import re
from itertools import chain

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT

pytestmark = pytest.mark.slow

FOLDER = ROOT / "notebooks"
WIDEST_LINE = 100


def run(name, monkeypatch):
    """Per code cell, the text that it showed."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = NotebookClient(nbformat.read(FOLDER / name, 4)).execute()
    cells = [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]
    for output in chain(*cells):
        assert "IProgress" not in output.get("text", "")
        for line in re.sub(r"\x1b\[[\d;]*m", "", output.get("text", "")).splitlines():
            assert len(line) <= WIDEST_LINE or "lightning_logs" in line
        assert "<pre" not in output.get("data", {}).get("text/html", ""), "It would be clipped."
    return [
        "".join(output.get("text") or output["data"]["text/plain"] for output in outputs)
        for outputs in cells
    ]


def alarms_per_fit(cells):
    fits = [cell for cell in cells if re.search(r"found in \d+ steps", cell)]
    return [re.findall(r"nndebug: (?:warning|error) \[(.+?)\]", cell) for cell in fits]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_without_outputs_and_its_links_hold(path):
    notebook = nbformat.read(path, 4)

    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert not cell.get("outputs")
        assert all((FOLDER / link).exists() for link in re.findall(r"\]\((.+\.ipynb)", cell.source))


def test_the_tour(monkeypatch, tmp_path):
    cells = run("1-tour.ipynb", monkeypatch)

    assert alarms_per_fit(cells) == [[], [], []]
    assert any("('dead-units', 'info'" in " ".join(cell.split()) for cell in cells)
    assert (tmp_path / cells[-1].splitlines()[-1]).is_file()


def test_each_of_five_faults_is_diagnosed_and_then_fixed(monkeypatch):
    cells = run("2-break-it-five-ways.ipynb", monkeypatch)

    alarms = alarms_per_fit(cells)
    accuracies = list(map(int, re.findall(r"Test accuracy: (\d+)%", "".join(cells))))
    assert alarms[0::2] == [
        ["not-in-optimizer"],
        ["no-gradient"],
        ["labels-unrelated"],
        ["lr-too-high"],
        ["double-softmax"],
    ]
    assert alarms[1::2] == [[]] * 5
    assert min(accuracies[1::2]) >= 90


def test_the_nan_hunt(monkeypatch):
    cells = run("3-nan-hunt.ipynb", monkeypatch)

    *_, ruined, _, guarded, replayed, sample, mended, _ = cells
    assert alarms_per_fit(cells) == [["non-finite"], []]
    assert "NaN" in ruined
    assert re.search(r"encoder +1/1 +not finite", ruined)
    assert "3/3 tensors changed" in guarded
    assert "NaN" not in guarded
    assert "step 31 repeats" in replayed
    assert "sqrt" in replayed
    assert sample == "Sample 1000, whose brightest pixel is 0.0\n"
    assert "does not repeat" in mended
