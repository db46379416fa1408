"""The README, the docs, the examples and the installed package all run."""

import doctest
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bridge import cuda, de

ROOT = Path(__file__).resolve().parents[1]
# The page on Julia needs its environment, and tests/julia runs it.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/julia.md"})]


def code_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


def run(*command, cwd):
    environment = {**os.environ, "MPLBACKEND": "Agg"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def run_script(code, folder):
    for extra in ("torch", "jax", "numpyro"):
        if f"import {extra}" in code and not importlib.util.find_spec(extra):
            pytest.skip(f"{extra} is not installed")
    (folder / "script.py").write_text(code)
    printed = run(sys.executable, "script.py", cwd=folder)
    assert "SolveWarning" not in printed
    return printed


@pytest.mark.parametrize("page", [x for x in PAGES if code_of(x)], ids=lambda path: path.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    printed = run_script(code_of(page), tmp_path).splitlines()
    # A comment beside a print is its output, if it starts as a value does.
    for shown in re.findall(r"^print\(.*\) +# (True|[(\[]?\d.*)$", code_of(page), re.MULTILINE):
        assert shown in printed


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    run_script(example.read_text(), tmp_path)


@pytest.mark.parametrize("name", [x for x in de.__all__ if ">>>" in (getattr(de, x).__doc__ or "")])
def test_the_examples_in_a_docstring_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(getattr(de, name).__doc__, {}, name, "", 0)
    assert not doctest.DocTestRunner().run(examples).failed


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page.name, link)


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/reference.md").read_text()))
    own = [x for x in cuda.__all__ if not x.startswith("GPU") and x not in de.__all__]
    assert not {*(f"de.{x}" for x in de.__all__), *(f"cuda.{x}" for x in own)} - listed


def test_the_gallery_is_as_its_script_would_write_it():
    page = runpy.run_path(str(ROOT / "docs/gallery.py"))["page"]
    assert page() == (ROOT / "docs/gallery.md").read_text()


def test_the_notebook_runs(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "examples/basins.ipynb", as_version=4)
    for cell in notebook.cells:  # the whole grid would only take longer
        cell.source = cell.source.replace("np.linspace(-2, 2, 2000)", "np.linspace(-2, 2, 500)")
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.get("data", {}) for output in outputs]
    assert sum("image/png" in data for data in shown) == 2
    assert any("250,000 Success" in data.get("text/html", "") for data in shown)
    # The picture is symmetric about the x axis, which swaps two of the magnets.
    printed = "".join(output.get("text", "") for output in outputs)
    shares = re.search(r"share of each magnet: \[(.*)\]", printed)[1].split()
    assert float(shares[1]) == pytest.approx(float(shares[2]), abs=0.002)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_when_installed_outside_the_checkout(source, tmp_path):
    uv = [sys.executable, "-m", pytest.importorskip("uv").__name__]
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("not a git checkout")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*uv, "build", "--out-dir", tmp_path, cwd=ROOT)  # the wheel is built from the sdist
        (requirement,) = tmp_path.glob("*.whl")
    python = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin") / "python"
    run(*uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    run(*uv, "pip", "install", "--python", python, requirement, cwd=tmp_path)
    (tmp_path / "readme.py").write_text(code_of(ROOT / "README.md") + "print(sol)")
    assert "10,000 Success" in run(python, "-I", "readme.py", cwd=tmp_path)
    (package,) = tmp_path.glob("env/**/site-packages/bridge")
    assert (package / "py.typed").exists() and (package / "_julia/Project.toml").exists()
