"""The rows of `save` and `load`."""

from bench.harness.workload import random_matrix_rows

WORKLOADS = random_matrix_rows("storage", "save and load")
