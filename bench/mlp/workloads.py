"""The rows of a training epoch and of prediction."""

import random

from bench.harness.workload import Spec, Workload, random_row, random_width

FASHION_MNIST = (60_000, 784)
STEPS = 50
MAIN: list[Spec] = [
    {"shape": (5000, 20), "hidden": (32, 32), "batch": 32},
    {"shape": FASHION_MNIST, "hidden": (100, 100, 100), "batch": 60},
    {"shape": FASHION_MNIST, "hidden": (256, 256), "batch": 128},
    {"shape": FASHION_MNIST, "hidden": (1000, 1000), "batch": 128},
]
EXTRA: list[Spec] = [
    {"shape": (30_000, 300), "hidden": (512, 128), "batch": 1000},
    {"shape": (20_000, 100), "hidden": (200,), "batch": 200, "dtype": "float64"},
    {"shape": (30_000, 333), "hidden": (177, 93), "batch": 45},
    *(spec | {"precision": "bfloat16"} for spec in MAIN[2:]),
]


def epoch_row(spec: Spec) -> Workload:
    widths = "-".join(map(str, [spec["shape"][1], *spec["hidden"], 10]))
    options = [spec[key] for key in ("dtype", "precision") if key in spec]
    name = ", ".join([widths, f"batch {spec['batch']}", *options])
    if spec in MAIN:
        return Workload("mlp", "Training epoch", name, spec, whole_job=True, try_compile=True)
    return Workload("mlp", "Training epoch", name, spec, kind="extra", whole_job=True)


def steps_row(spec: Spec) -> Workload:
    """An epoch that is short enough for the reference."""
    spec = spec | {"shape": (STEPS * spec["batch"], spec["shape"][1])}
    return Workload("mlp", "Training steps", f"{STEPS} of {epoch_row(spec).name}", spec)


def prediction_row(count: int) -> Workload:
    spec = {"shape": (1000, 784), "hidden": (256, 256), "batch": 128, "predict": count}
    name = f"784-256-256-10, batch {count:,}"
    return Workload("mlp", "Prediction", name, spec, whole_job=True, try_compile=True)


def random_network_rows() -> list[Workload]:
    rng = random.Random(0)
    rows = []
    for predicted in (1, 4, 16, 64, 250, 1000, 4000, 16_000):
        batch = random_width(rng, 1000)
        spec = {
            "shape": (max(2000, 20 * batch), random_width(rng, 1000)),
            "hidden": tuple(random_width(rng, 1000) for _ in range(rng.randint(1, 3))),
            "batch": batch,
            "dtype": rng.choice(["float32", "float64"]),
        }
        rows.append(random_row("mlp", "Training epoch", spec))
        rows.append(random_row("mlp", "Prediction", spec | {"predict": predicted}))
    return rows


WORKLOADS = [
    *map(epoch_row, MAIN + EXTRA),
    *map(steps_row, MAIN[:3]),
    *map(prediction_row, (1, 10_000)),
    *random_network_rows(),
]
