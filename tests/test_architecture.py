"""The package's imports follow the layers of docs/design.md, and pickles name only public paths."""

import graphlib
import pickle
import pickletools
import re
from pathlib import Path

import pytest

import fastdl
from tests.storage.specimens import PYTORCH_MODELS, SPECIMENS, trained

PACKAGE = Path(fastdl.__file__).parent
# A topic may import only from the layers before its own.
LAYERS = [
    {"_core", "_pickles"},
    {"schedules", "init"},
    {"optim", "norm", "data", "storage", "reference"},
    {"dense", "caffe"},
    {"mlp"},
    {"__init__"},
    {"sklearn", "torch"},
]
IMPORT = re.compile(r"^\s*from (fastdl[\w.]*) c?import (\([^)]*\)|.*)", re.MULTILINE)
PUBLIC_MODULES = {"fastdl"} | {
    f"fastdl.{name}" for name in ("caffe", "init", "mlp", "schedules", "sklearn", "torch")
}


def module_name(path):
    return ".".join(["fastdl", *path.relative_to(PACKAGE).with_suffix("").parts])


def imports_by_module():
    """For each module, the modules that it imports. A package stands for its __init__."""
    sources = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyx", ".pxd")]
    graph = {module_name(path): set() for path in sources}
    for path in sources:
        for source, names in IMPORT.findall(path.read_text()):
            for name in re.findall(r"(?:^|[(,])\s*(\w+)", names.partition("#")[0]):
                candidates = [f"{source}.{name}", f"{source}.{name}.__init__", source]
                candidates.append(f"{source}.__init__")
                graph[module_name(path)] |= set([each for each in candidates if each in graph][:1])
    return graph


def test_imports_point_down_the_layers():
    layer_of = {topic: number for number, topics in enumerate(LAYERS) for topic in topics}
    upward = [
        (module, imported)
        for module, imports in imports_by_module().items()
        for imported in imports
        if (topic := module.split(".")[1]) != (other := imported.split(".")[1])
        and layer_of[other] >= layer_of[topic]
    ]
    assert upward == []


def test_there_is_no_import_cycle():
    graph = imports_by_module()
    assert "fastdl.mlp.training" in graph["fastdl.mlp.fitting"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("name", [name for name in SPECIMENS if name != "public_names"])
def test_a_new_pickle_names_only_public_paths(name):
    if name in PYTORCH_MODELS:
        pytest.importorskip("torch")
    pickled = pickle.dumps(trained(name), protocol=2)  # It spells each path out in one place.
    paths = [path.split() for op, path, _ in pickletools.genops(pickled) if op.name == "GLOBAL"]
    ours = [(module, attribute) for module, attribute in paths if module.startswith("fastdl")]
    assert ours
    assert [path for path in ours if path[0] not in PUBLIC_MODULES or path[1][0] == "_"] == []
