"""Trains on several processes or machines with PyTorch's DistributedDataParallel.

    torchrun --nproc-per-node 2 examples/distributed.py checkpoint.pt [--zero]

Each rank takes its shard of one shared order, and all end with the weights that one process would
get from the global batches. Run it again to resume from the checkpoint, with any number of ranks.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import distributed, nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import fastdl
import fastdl.torch

JOINT_BATCH = 64


def train(arguments: argparse.Namespace) -> None:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    X, y = load_digits(return_X_y=True)
    X = (X / 16).astype(np.float32)
    batches = fastdl.Batches(
        X, y, batch_size=JOINT_BATCH // ranks, seed=0, drop_last=True, shard=(rank, ranks)
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))
    parallel = nn.parallel.DistributedDataParallel(model)
    if arguments.zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), fastdl.torch.AdamW, lr=0.01)
    else:
        optimizer = fastdl.torch.AdamW(model.parameters(), lr=0.01)
    parts, step = {"model": model, "optimizer": optimizer, "batches": batches}, 0
    if arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]

    while step < arguments.steps:
        for rows, labels in batches:
            optimizer.zero_grad()
            outputs = parallel(torch.from_numpy(rows))
            nn.functional.cross_entropy(outputs, torch.from_numpy(labels)).backward()
            optimizer.step()
            if (step := step + 1) == arguments.steps:
                break
        if arguments.zero:
            optimizer.consolidate_state_dict()
        if rank == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save(state | {"step": step}, unfinished := f"{arguments.checkpoint}.part")
            os.replace(unfinished, arguments.checkpoint)
            right = model(torch.from_numpy(X)).argmax(1).numpy() == y
            print(f"step {step}: {right.mean():.1%} of the training digits")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on handwritten digits over gloo.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=280, help="stop at this many in all")
    parser.add_argument("--zero", action="store_true", help="shard the optimizer's state too")
    arguments = parser.parse_args()
    distributed.init_process_group("gloo")
    # The model must go before the group does. If it holds the last reference, PyTorch joins gloo's
    # threads without releasing the GIL, and can hang.
    train(arguments)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
