"""Each row alternates a matrix product with a kernel from another topic, as training does."""

from bench.harness.workload import Workload

KERNELS = [
    "Adam: 784-256-256-10",
    "Adam: 2^20 values",
    "Momentum: 200 tensors of 512",
    "BatchNorm forward: 256x256",
    "BatchNorm backward: 512x1024",
    "BatchNorm forward: 64x512x7x7",
    "Shuffling: epoch of 60,000x784, batch 128",
]

WORKLOADS = [
    Workload("threads", "Real loop", kernel.replace("epoch of", "one batch of"), {"kernel": kernel})
    for kernel in KERNELS
]
