"""Results, and the JSON files that keep them."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from bench.harness.contender import library_of
from bench.harness.process import CHECKOUT
from bench.harness.workload import Workload
from bench.workloads import WORKLOADS

FOLDER = CHECKOUT / "bench" / "results"
DOCS_ROWS = FOLDER / "docs.json"
DOCS_PROBES = FOLDER / "probes.json"

PEERS = ["NumPy", "PyTorch", "torch.compile", "DeepSpeed", "JAX", "ONNX Runtime", "scikit-learn"]
# These show what is possible, and do not count as peers.
YARDSTICKS = ["Numba", "bare loop", "peak", "products"]
LIBRARIES = ["fastdl", *PEERS, *YARDSTICKS]


@dataclasses.dataclass
class Result:
    """One workload's times and errors by contender, and the machine that they come from."""

    workload: Workload
    seconds: dict[str, float]
    failures: dict[str, str]
    setting: str

    def fastest_peer(self, libraries: list[str] = PEERS) -> str | None:
        names = [name for name in self.seconds if library_of(name) in libraries]
        return min(names, key=self.seconds.__getitem__, default=None)

    def speedup(self, ours: str = "fastdl", libraries: list[str] = PEERS) -> float | None:
        """The fastest peer's time divided by ours, if both ran."""
        peer = self.fastest_peer(libraries)
        if peer is None or ours not in self.seconds:
            return None
        return self.seconds[peer] / self.seconds[ours]


def read_entries(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def replace_entry(path: Path, key: str, value: Any) -> None:
    """Replaces one entry of a file, and keeps the others even if the run is stopped meanwhile."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(read_entries(path) | {key: value}, indent=1))
    draft.replace(path)


def save(path: Path, result: Result) -> None:
    entry = {"seconds": result.seconds, "failures": result.failures, "setting": result.setting}
    replace_entry(path, result.workload.id, entry)


def load(path: Path) -> list[Result]:
    """The saved results, in the order of the table of workloads."""
    entries = read_entries(path)
    return [Result(each, **entries[key]) for key, each in WORKLOADS.items() if key in entries]
