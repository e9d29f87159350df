"""The rows of the initializers."""

from bench.harness.workload import random_matrix_rows

WORKLOADS = random_matrix_rows("init", "init.he", "init.glorot, uniform")
