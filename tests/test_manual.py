"""Checks the links and the API reference of the manual, and runs its examples and notebooks."""

import doctest
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from processes import find_free_port, wait_for_processes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def test_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert script["PAGE_PATH"].read_text("utf-8") == script["render_page"](), "run docs/make_api.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_linked_headings_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text("utf-8")):
        text = (page.parent / (target or page.name)).read_text("utf-8").lower()
        headings = re.findall(r"^#+ (.*)", text, re.M)
        assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in headings]


@pytest.mark.manual
@pytest.mark.parametrize("page", [*filter(extract_code_blocks, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    code = "\n".join(extract_code_blocks(page))
    result = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


PUBLIC_MODULES = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["iter_public_modules"]()
PUBLIC_OBJECTS = {name: target for _, targets in PUBLIC_MODULES for name, target in targets.items()}


@pytest.mark.manual
@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_each_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"np": np, "keras": keras, **PUBLIC_OBJECTS}
    test = doctest.DocTestParser().get_doctest(
        PUBLIC_OBJECTS[name].__doc__, namespace, name, None, 0
    )
    assert test.examples
    assert not doctest.DocTestRunner().run(test).failed


@pytest.mark.manual
def test_multi_machine_example_saves_a_model(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(*extract_code_blocks(ROOT / "docs" / "scaling.md", "py"))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    launcher += [
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
        "--local-addr=127.0.0.1",
    ]
    options = {"cwd": tmp_path, "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}}
    commands = [[*launcher, f"--node-rank={rank}", "train.py"] for rank in (0, 1)]
    wait_for_processes(*[subprocess.Popen(command, **options) for command in commands])
    assert (tmp_path / "slow.keras").exists()


# The notebooks are tested for errors, not for accuracy, so the estimators train briefly.
LIMIT_EPOCHS = """
from keras_powersfa import GraphPowerSFA, PowerSFA

for estimator_class in (GraphPowerSFA, PowerSFA):
    estimator_class.__init__.__kwdefaults__["max_epochs"] = 2
"""


@pytest.mark.manual
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs(path, tmp_path, request):
    if any(name in path.stem for name in ("norb", "kinetics", "phone", "monitoring")):
        request.getfixturevalue("data_dir")
    notebook = nbformat.read(path, as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells), f"{path.name} has no saved outputs"
    # Run in an empty directory, so that no cached results exist. Notebooks read ../docs/figures.
    (working_directory := tmp_path / "notebooks").mkdir()
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    notebook.cells.insert(0, nbformat.v4.new_code_cell(LIMIT_EPOCHS))
    resources = {"metadata": {"path": working_directory}}
    NotebookClient(notebook, timeout=900, resources=resources).execute()
