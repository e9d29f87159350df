"""Runs each page's Python blocks, in order, as one program."""

import doctest
import importlib.util
import re
from pathlib import Path

import pytest

import fastdl
from tests.checks import ROOT

PAGES = {
    path.relative_to(ROOT).as_posix(): path
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PROGRAMS = {name: "".join(BLOCK.findall(path.read_text())) for name, path in PAGES.items()}
# Only the `frameworks` dependency group installs these.
FRAMEWORKS = {"jax", "onnx", "stable_baselines3", "torch", "transformers"}


@pytest.mark.parametrize("name", [name for name, program in PROGRAMS.items() if program])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_examples_run(name, tmp_path, monkeypatch):
    imported = re.findall(r"^\s*(?:import|from) (?:fastdl\.)?(\w+)", PROGRAMS[name], re.MULTILINE)
    for framework in FRAMEWORKS.intersection(imported):
        if importlib.util.find_spec(framework) is None:
            pytest.skip(f"{framework} is not installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    exec(compile(PROGRAMS[name], name, "exec"), {})


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_is_in_the_api_reference():
    """A module's entry covers all of its `__all__`."""
    pages = "".join(path.read_text() for path in (ROOT / "docs" / "api").glob("*.rst"))
    entries = re.findall(r"^\.\. auto\w+:: fastdl\.(\S+)", pages, re.MULTILINE)
    others = ["mlp.History", "sklearn.MLPClassifier", "sklearn.MLPRegressor", "torch"]
    assert {*fastdl.__all__, *others} <= set(entries)


def test_doctest_finds_every_example_in_a_docstring():
    """It skips compiled methods, and the methods of a class that another module publishes."""
    package, written, found = Path(fastdl.__file__).parent, set(), set()
    for path in package.rglob("*.py*"):
        if path.suffix not in (".py", ".pyx"):
            continue
        written.update(re.findall(r">>> (.*)", path.read_text()))
        parts = path.relative_to(package.parent).with_suffix("").parts
        if path.suffix == ".py" and "torch" not in parts:
            module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            for test in doctest.DocTestFinder().find(module):
                found.update(example.source.splitlines()[0] for example in test.examples)
    assert written <= found


@pytest.mark.parametrize("name", ["docs/contributing.md", "docs/design.md"])
def test_cited_files_exist(name):
    paths = re.findall(
        r"`((?:fastdl|src_c|tests|bench|docs|tools)/[\w./]*)`", PAGES[name].read_text()
    )
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
