"""Run the examples, and the code in the README and the docs."""

import doctest
import gzip
import os
import re
import runpy

import numpy as np
import pytest

import preval
from preval import evidence
from tests.support import ROOT, run_python

pytest.importorskip("sklearn")

REQUIRED_MODULES = {
    "wide_table": ["aeon", "matplotlib"],
    "time_series": ["aeon", "matplotlib"],
    "batches": [],
    "on_dask": ["distributed"],
    "in_a_library": ["matplotlib"],
    "biomarker": ["matplotlib", "pandas"],
    "linear_probe": ["matplotlib", "onnxruntime", "tokenizers"],
    "text_service": ["matplotlib", "pandas"],
    "raw_table": ["matplotlib", "onnxruntime", "skl2onnx"],
    "idea": ["anndata", "matplotlib"],
}
# These download their data or take about ten seconds each.
CI_ONLY = pytest.mark.skipif(not os.environ.get("CI"), reason="it is slow: set CI=true")
FAST_EXAMPLES = {"wide_table", "batches"}
EXPECTED_OUTPUT = {
    "in_a_library": r"agree: True",
    "biomarker": r"p = 0.001",
    "linear_probe": r"cover (8[89]|9[0-3])%",
    "text_service": r'"topic": "crude"',
    "raw_table": r"agrees: True\n.*pipeline: True",
}
MODEL = "Xenova/all-MiniLM-L6-v2"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))


def run_example(name, directory, *arguments):
    command = [str(ROOT / "examples" / f"{name}.py"), *arguments]
    code = f"import subprocess, sys; subprocess.run([sys.executable, *{command}], check=True)"
    return run_python(code, cwd=directory, MPLBACKEND="agg")


def test_every_example_is_run():
    others = {"demo", "on_gpu", "fashion_mnist"}
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == {*REQUIRED_MODULES, *others}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in FAST_EXAMPLES else CI_ONLY)
        for name in REQUIRED_MODULES
    ],
)
def test_example(name, tmp_path):
    for module in REQUIRED_MODULES[name]:
        pytest.importorskip(module)
    if name == "linear_probe":
        try:
            pytest.importorskip("huggingface_hub").hf_hub_download(MODEL, "onnx/model.onnx")
        except OSError as error:
            pytest.skip(f"the model hub did not serve the embedding model: {error}")
    output = run_example(name, tmp_path)
    assert float(re.findall(r"accuracy ([\d.]+)", output)[-1]) > 0.65
    assert name not in EXPECTED_OUTPUT or re.search(EXPECTED_OUTPUT[name], output)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_guide_code_matches_its_script(page):
    text = page.read_text()
    script = (ROOT / re.search(r"examples/\w+\.py", text).group()).read_text()
    quoted = "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)).splitlines()
    assert quoted
    assert {*map(str.strip, quoted)} <= {*map(str.strip, script.splitlines())}


@CI_ONLY
def test_demo(tmp_path):
    pytest.importorskip("aeon")
    errors = re.findall(r"^(?:PreVal|Logistic).* ([\d.]+)$", run_example("demo", tmp_path), re.M)
    assert len(errors) == 4
    assert max(map(float, errors)) < 0.25


def test_gpu_example(cupy, capsys):
    assert isinstance(runpy.run_path(str(ROOT / "examples/on_gpu.py"))["proba"], cupy.ndarray)
    assert "accuracy 0.9" in capsys.readouterr().out


def test_fashion_mnist_example_reads_idx_files(tmp_path):
    X, y = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    for part, rows in (("train", slice(0, None, 2)), ("t10k", slice(1, None, 2))):
        images, labels = (values[rows].astype(np.uint8).tobytes() for values in (X, y))
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(bytes(8) + labels)
    errors = re.findall(r"error ([\d.]+)", run_example("fashion_mnist", tmp_path, "."))
    assert len(errors) == 2
    assert max(map(float, errors)) < 0.1


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_code_in_the_docs(page, cupy, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("agg")
    pytest.importorskip("dask")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, namespace)
    assert namespace["model"].__sklearn_is_fitted__()


@pytest.mark.parametrize("subject", [preval.PreVal, preval.fit_many, evidence.evaluate])
def test_code_in_the_docstrings(subject):
    (test,) = [t for t in doctest.DocTestFinder().find(subject) if t.examples]
    assert doctest.DocTestRunner().run(test).failed == 0
