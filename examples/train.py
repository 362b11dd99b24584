"""Trains a small classifier on records from an async source, while the loop stays free."""

import argparse
import asyncio
from collections.abc import AsyncIterator

import torch
from torch.utils.data import default_collate

import aiotensor

Record = tuple[list[float], int]


async def fetch_records() -> AsyncIterator[Record]:
    """Stands for a database cursor or a queue: points, and whether each is inside a circle."""
    chance = torch.Generator().manual_seed(0)
    for _ in range(40):
        await asyncio.sleep(0.002)  # the next page arrives
        for x, y in torch.randn(100, 2, generator=chance).tolist():
            yield [x, y], int(x * x + y * y < 1.4)


def to_tensors(record: Record) -> tuple[torch.Tensor, int]:
    return torch.tensor(record[0]), record[1]


async def train(device: str, epochs: int) -> None:
    model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.01)

    def step(batch: list[torch.Tensor]) -> torch.Tensor:
        points, labels = batch
        loss = torch.nn.functional.cross_entropy(model(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    loader = aiotensor.pipeline(fetch_records).shuffle(500).map(to_tensors)
    steps = loader.batch(64, collate=default_collate).to(device).run(step)
    for epoch in range(1, epochs + 1):
        async with steps as losses:
            mean = torch.stack([loss async for loss in losses]).mean()
        print(f"epoch {epoch}: loss {await aiotensor.item(mean):.3f}")


if __name__ == "__main__":
    present = torch.accelerator.current_accelerator(check_available=True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=str(present or "cpu"))
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    asyncio.run(train(options.device, options.epochs))
