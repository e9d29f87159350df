"""The one table of workloads that both harnesses run, gathered from the topics' folders."""

import importlib
import re

from bench.harness.contender import Contender
from bench.harness.workload import Workload

TOPICS = ["mlp", "sklearn", "optim", "norm", "data", "torch", "init", "storage", "threads"]

WORKLOADS: dict[str, Workload] = {
    workload.id: workload
    for topic in TOPICS
    for workload in importlib.import_module(f"bench.{topic}.workloads").WORKLOADS
}


def matching(pattern: str) -> list[Workload]:
    """The workloads in whose description the regular expression is found."""
    return [each for each in WORKLOADS.values() if re.search(pattern, each.description)]


def contenders_for(workload: Workload) -> dict[str, Contender]:
    module = importlib.import_module(f"bench.{workload.topic}.contenders")
    return {
        name: contender
        for name, contender in module.CONTENDERS[workload.operation].items()
        if name != "torch.compile" or workload.try_compile
    }
