"""Runs each page's Python blocks, in order, as one program."""

import importlib.util
import re

import pytest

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
