"""Data-parallel training, with each step's all-reduce overlapping the loading of the next batch.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py
"""

import argparse
import asyncio
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.nn  # if torch imports it after the group is made, gloo may abort the exit
from torch.utils.data import default_collate

import aiotensor

TRUTH = torch.tensor([2.0, -3.0, 0.5, 1.0])


async def load(number: int) -> tuple[torch.Tensor, torch.Tensor]:
    await asyncio.sleep(0.002)  # stands for a read from object storage
    x = torch.randn(4, generator=torch.Generator().manual_seed(number))
    return x, x @ TRUTH


async def train(device: torch.device) -> None:
    weights = torch.zeros(4, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.1)
    for epoch in range(2):
        # Every rank has the same order, loads only its own shard, and takes as many steps.
        shard = aiotensor.pipeline(range(1001)).shuffle(1001, seed=epoch).shard()
        loader = shard.map(load, concurrency=16).batch(16, collate=default_collate).to(device)
        async with loader as batches:
            async for x, y in batches:
                optimizer.zero_grad()
                ((x @ weights - y).square().mean() / dist.get_world_size()).backward()
                assert weights.grad is not None
                # `wait()` would block the loop here, and with it the loading.
                await aiotensor.ready(dist.all_reduce(weights.grad, async_op=True))
                optimizer.step()
    sys.stdout.write(f"rank {dist.get_rank()}: {await aiotensor.tolist(weights)}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    kind = parser.parse_args().device
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as `--help` shows")
    if kind == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    asyncio.run(train(torch.device(kind)))
    dist.destroy_process_group()
