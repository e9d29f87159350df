"""The one table of work that every contender is timed on."""

import itertools
import random
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Workload(NamedTuple):
    topic: str  # The module in this folder that knows how to run it.
    operation: str
    name: str
    spec: dict[str, Any]
    core: bool = True  # Core rows make the headline means.
    drawn: bool = False  # At random, to find slow corners.

    @property
    def id(self) -> str:
        return f"{self.operation}: {self.name}"

    @property
    def description(self) -> str:
        """What a pattern on the command line is matched against."""
        return (
            f"{self.topic} {self.id} {'drawn' if self.drawn else 'core' if self.core else 'broad'}"
        )


def dense_network(*widths: int) -> list[Shape]:
    return [s for n, m in itertools.pairwise(widths) for s in ((n, m), (m,))]


def resnet50() -> list[Shape]:
    kernels, inputs = [(64, 3, 7, 7)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        kernels.append((4 * width, inputs, 1, 1))
        for _ in range(blocks):
            kernels += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            inputs = 4 * width
    return [s for k in kernels for s in (k, k[:1], k[:1])] + dense_network(2048, 1000)


def gpt2_small() -> list[Shape]:
    norm: list[Shape] = [(768,), (768,)]
    block = [*norm, *dense_network(768, 2304), *dense_network(768, 768)]
    block += [*norm, *dense_network(768, 3072, 768)]
    return [(50257, 768), (1024, 768), *block * 12, *norm]


def optimizer_workloads() -> list[Workload]:
    network = dense_network(784, 256, 256, 10)
    core: dict[str, list[Shape]] = {
        "1,000 values": [(1000,)],
        "784-256-256-10": network,
        "200 tensors of 512": [(512,)] * 200,
        "2^20 values": [(2**20,)],
        "2^25 values": [(2**25,)],
    }
    broad: dict[str, dict[str, Any]] = {
        "784-256-256-10, float64": {"shapes": network, "dtype": "float64"},
        "2^23 values, float64": {"shapes": [(2**23,)], "dtype": "float64"},
        "30,011 values, misaligned": {"shapes": [(30_011,)], "offset": 1},
        "3,000,017 values, misaligned": {"shapes": [(3_000_017,)], "offset": 3},
        "ResNet-50": {"shapes": resnet50()},
        "GPT-2 small": {"shapes": gpt2_small()},
    }
    options: dict[str, list[dict[str, Any]]] = {
        "Momentum": [{"weight_decay": 0.01}, {"nesterov": True}],
        "RMSprop": [{"weight_decay": 0.01}, {"centered": True}, {"momentum": 0.9}],
        "Adam": [
            {"weight_decay": 0.01},
            {"weight_decay": 0.01, "decoupled_decay": True},
            {"amsgrad": True},
            {"maximize": True},
            {"max_grad_norm": 1.0},
        ],
    }
    rows = []
    for kind, variants in options.items():
        rows += [Workload("optim", kind, name, {"shapes": s}) for name, s in core.items()]
        rows += [Workload("optim", kind, name, spec, False) for name, spec in broad.items()]
        for chosen in variants:
            name = f"784-256-256-10, {list(chosen)[-1]}"
            rows.append(
                Workload("optim", kind, name, {"shapes": network, "options": chosen}, False)
            )
    for name, zero_steps in [("zero gradients", 0), ("after 3,000 zero gradients", 3000)]:
        spec = {"shapes": network, "zero_steps": zero_steps}
        rows.append(Workload("optim", "Adam", f"784-256-256-10, {name}", spec, False))
    return rows


def batchnorm_workloads() -> list[Workload]:
    images: list[Shape] = [(64, 512, 7, 7), (64, 256, 14, 14), (32, 64, 56, 56)]
    core: list[dict[str, Any]] = [
        *({"shape": s} for s in [(64, 100), (256, 256), (512, 1024), (8192, 1024)]),
        *({"shape": s, "channels_last": last} for s in images for last in (False, True)),
    ]
    broad: list[dict[str, Any]] = [
        {"shape": (256, 256), "dtype": "float64"},
        {"shape": (32, 128, 28, 28), "dtype": "float64"},
        {"shape": (1000, 333)},
        {"shape": (1_000_000, 3)},
        {"shape": (16, 50_000)},
        {"shape": (128, 512, 2, 2)},
        {"shape": (16, 3, 224, 224)},
        {"shape": (50, 40, 301)},
        {"shape": (4, 24, 16, 30, 30)},
        {"shape": (100, 5000), "axis": 0},
    ]

    def name(spec: dict[str, Any]) -> str:
        notes = ["channels last"] * spec.get("channels_last", 0) + ["axis 0"] * ("axis" in spec)
        notes += [spec["dtype"]] if "dtype" in spec else []
        return ", ".join(["x".join(map(str, spec["shape"])), *notes])

    return [
        Workload("batchnorm", f"BatchNorm {operation}", name(spec), spec, spec in core)
        for operation in ("forward", "backward", "inference")
        for spec in core + broad
    ]


def shuffle_workloads() -> list[Workload]:
    core: dict[str, dict[str, Any]] = {
        **{f"permutation of {n:,}": {"n": n} for n in (60_000, 10**6, 10**7)},
        "epoch of 60,000x784, batch 128": {"shape": (60_000, 784), "batch": 128},
        "epoch of 2,000,000x16, batch 256": {"shape": (2_000_000, 16), "batch": 256},
    }
    broad: dict[str, dict[str, Any]] = {
        "permutation of 100": {"n": 100},
        "epoch of 600,000x784, batch 128": {"shape": (600_000, 784), "batch": 128},
        "epoch of 20,000,000x16, batch 256": {"shape": (20_000_000, 16), "batch": 256},
        "epoch of 50,000x32x32x3 uint8, batch 128": {
            "shape": (50_000, 32, 32, 3),
            "batch": 128,
            "dtype": "uint8",
        },
        "epoch of 784x20,000, axis 1, batch 128": {"shape": (784, 20_000), "batch": 128, "axis": 1},
        "epoch of 60,000x784, batch 1": {"shape": (60_000, 784), "batch": 1},
        "epoch of 60,000x784, batch 32": {"shape": (60_000, 784), "batch": 32},
        "epoch of 60,000x784, one batch": {"shape": (60_000, 784), "batch": 60_000},
        "epoch of 5,000,000 uint8, batch 1,024": {
            "shape": (5_000_000,),
            "batch": 1024,
            "dtype": "uint8",
        },
        "epoch of 200x500,000, batch 4": {"shape": (200, 500_000), "batch": 4},
    }
    return [
        Workload("shuffle", "Shuffling", name, spec, name in core)
        for name, spec in (core | broad).items()
    ]


def training_workloads() -> list[Workload]:
    """Epochs of 60,000 rows of 784 features, the size of Fashion-MNIST, and of a small table."""
    core = [((100, 100, 100), 60), ((256, 256), 128), ((1000, 1000), 128)]
    specs: list[dict[str, Any]] = [{"hidden": hidden, "batch": batch} for hidden, batch in core]
    specs += [
        {"hidden": (512, 128), "batch": 1000, "shape": (30_000, 300)},
        {"hidden": (32, 32), "batch": 32, "shape": (5000, 20)},
        {"hidden": (200,), "batch": 200, "shape": (20_000, 100), "dtype": "float64"},
    ]
    rows = []
    for k, spec in enumerate(specs):
        spec.setdefault("shape", (60_000, 784))
        widths = "-".join(map(str, [spec["shape"][1], *spec["hidden"], 10]))
        name = f"{widths}, batch {spec['batch']}" + ", float64" * ("dtype" in spec)
        rows.append(Workload("training", "Training", name, spec, k < len(core)))
    for count in (1, 10_000):
        spec = {"hidden": (256, 256), "batch": 128, "shape": (1000, 784), "predict": count}
        rows.append(Workload("training", "Prediction", f"784-256-256-10, batch {count:,}", spec))
    return rows


def pytorch_workloads() -> list[Workload]:
    rows = []
    for kind in ("Adam", "SGD", "RMSprop"):
        for model in ("MLP", "ResNet-18", "transformer"):
            spec: dict[str, Any] = {"model": model}
            rows.append(Workload("in_pytorch", f"PyTorch {kind}.step", model, spec))
            if kind == "Adam":
                rows.append(Workload("in_pytorch", "PyTorch whole step", model, spec))
    for channels, side in [(64, 112), (64, 56), (128, 28), (256, 14), (512, 7)]:
        for last in (False, True):
            spec = {"shape": (32, channels, side, side), "channels_last": last}
            name = f"32x{channels}x{side}x{side}" + ", channels last" * last
            rows.append(Workload("in_pytorch", "PyTorch BatchNorm2d, both passes", name, spec))
    return rows


def loop_workloads() -> list[Workload]:
    """Each alternates a matrix product with a kernel from the tables above."""
    kernels = [
        "Adam: 784-256-256-10",
        "Adam: 2^20 values",
        "Momentum: 200 tensors of 512",
        "BatchNorm forward: 256x256",
        "BatchNorm backward: 512x1024",
        "BatchNorm forward: 64x512x7x7",
        "Shuffling: epoch of 60,000x784, batch 128",
    ]
    return [
        Workload("loop", "Real loop", kernel.replace("epoch of", "a batch of"), {"kernel": kernel})
        for kernel in kernels
    ]


def random_shape(rng: random.Random, size: float, ndim: int) -> Shape:
    shares = [rng.random() + 0.1 for _ in range(ndim)]
    return tuple(max(2, round(size ** (share / sum(shares)))) for share in shares)


def drawn(topic: str, operation: str, spec: dict[str, Any]) -> Workload:
    name = ", ".join(f"{key} {value}" for key, value in spec.items())
    return Workload(topic, operation, name, spec, core=False, drawn=True)


def drawn_workloads() -> list[Workload]:
    """Seeded random shapes, dtypes and layouts, of 10 to 10^8 values."""
    rng, rows = random.Random(0), []

    def add(topic: str, operation: str, spec: dict[str, Any]) -> None:
        rows.append(drawn(topic, operation, spec))

    for exponent in [1 + k / 2 for k in range(15)]:
        size = 10**exponent

        def draw(low: int, high: int, size: float = size) -> dict[str, Any]:
            dtype = rng.choice(["float32", "float64"]) if size < 5e7 else "float32"
            return {"shape": random_shape(rng, size, rng.randint(low, high)), "dtype": dtype}

        spec = draw(1, 4)
        spec = {"shapes": [spec.pop("shape")], **spec, "grad_order": rng.choice("CCF")}
        add("optim", rng.choice(["Momentum", "RMSprop", "Adam"]), spec)
        for operation in ("forward", "backward", "inference"):
            spec = draw(2, 5)
            layout = rng.choice([{}, {"channels_last": True}, {"axis": 0}])
            add("batchnorm", f"BatchNorm {operation}", spec | layout)
        spec = draw(1, 3) | {"dtype": rng.choice(["uint8", "float32", "int64"][: 2 + (size < 5e7)])}
        spec["axis"] = rng.randrange(len(spec["shape"]))
        length = spec["shape"][spec["axis"]]
        spec["batch"] = max(round(length ** rng.random()), length // 20_000)
        add("shuffle", "Shuffling", spec)
        if exponent in (1, 3, 5, 7):
            for operation in OTHER_FUNCTIONS:
                add("others", operation, draw(2, 2))
    add("others", "schedules.cosine", {"shape": (1, 1)})
    # Slow corners that other seeds found.
    add("optim", "Momentum", {"shapes": [(9, 14, 7, 4)], "dtype": "float32", "grad_order": "F"})
    add("others", "EMA.update, beta 0.999", {"shape": (1853, 5396), "dtype": "float32"})
    add("shuffle", "Shuffling", {"shape": (381, 829), "dtype": "int64", "axis": 0, "batch": 22})
    return rows


def drawn_model_workloads() -> list[Workload]:
    """The same through PyTorch's interfaces, and random networks through `MLP` and an estimator."""
    rng, rows = random.Random(1), []

    def width(most: int) -> int:
        return round(4 * (most / 4) ** rng.random())

    for size in [10**exponent for exponent in range(1, 9)]:
        dtype = rng.choice(["float32", "float64"]) if size < 5e7 else "float32"
        kind, tensors = rng.choice(["Adam", "SGD", "RMSprop"]), min(width(200), size // 10)
        spec = {"tensors": tensors, "shape": random_shape(rng, size / tensors, 2), "dtype": dtype}
        rows.append(drawn("in_pytorch", f"PyTorch {kind}.step", spec))
        spec = {"shape": random_shape(rng, size, rng.randint(2, 5)), "dtype": dtype}
        spec["channels_last"] = len(spec["shape"]) > 3 and rng.random() < 0.5
        rows.append(drawn("in_pytorch", "PyTorch BatchNorm, both passes", spec))
        batch, hidden = width(1000), tuple(width(1000) for _ in range(rng.randint(1, 3)))
        spec = {"shape": (max(2000, 20 * batch), width(1000)), "hidden": hidden, "batch": batch}
        rows.append(drawn("training", "Training", spec | {"dtype": dtype}))
        spec |= {"dtype": dtype, "predict": round(size**0.6 / 4)}
        rows.append(drawn("training", "Prediction", spec))
    return rows


OTHER_FUNCTIONS = [
    "adam_update", "EMA.update", "BatchNorm layer", "Standardizer", "fold_batchnorm",
    "take", "shuffle", "init.he", "save and load",
    "momentum_update", "rmsprop_update", "Caffe's layers", "init.glorot, uniform",
    "EMA.update, beta 0.999",
]  # fmt: skip
TABLES = (
    optimizer_workloads,
    batchnorm_workloads,
    shuffle_workloads,
    training_workloads,
    pytorch_workloads,
    loop_workloads,
    drawn_workloads,
    drawn_model_workloads,
)
WORKLOADS = {workload.id: workload for table in TABLES for workload in table()}
