"""Trains a small classifier, saves as it goes, and resumes after a kill to the very same weights.

python examples/train.py --checkpoint run.pt
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train.py --checkpoint run.pt
"""

import argparse
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # if torch imports it after the group is made, gloo may abort the exit
from torch.utils.data import Dataset, default_collate

import aiotensor


class Points(Dataset[tuple[torch.Tensor, int]]):
    """Points, and whether each is inside a circle. A little noise stands for an augmentation."""

    def __init__(self) -> None:
        self.points = torch.randn(4000, 2, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        point = self.points[index]
        return point + 0.01 * torch.randn(2), int(point.square().sum() < 1.4)


class Checkpoints:
    """One file has the model and every rank's position, so a kill cannot leave them at odds."""

    def __init__(self, path: Path | None, parts: dict[str, Any]) -> None:
        self._path = path
        self._parts = parts  # each has a `state_dict`
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def load(self) -> dict[str, Any] | None:
        """Restores the parts, and returns this rank's position."""
        if self._path is None or not self._path.exists():
            return None
        try:
            saved = torch.load(self._path)
            for name, part in self._parts.items():
                part.load_state_dict(saved[name])
            # A rank that the saved job lacked takes the last one's, which serves as well.
            position: dict[str, Any] = saved["positions"][: self._rank + 1][-1]
        except Exception as error:  # torch has many for a file that is not its own
            raise SystemExit(
                f"{self._path} is not a checkpoint of this job ({type(error).__name__}): remove "
                "it to start afresh, or name another file"
            ) from None
        return position

    def save(self, position: dict[str, Any]) -> None:
        """Takes a snapshot now, and writes it while the training goes on."""
        if self._path is None:
            return
        positions = [position]
        if dist.is_initialized():
            positions *= dist.get_world_size()
            dist.all_gather_object(positions, position)
        if self._rank == 0:
            self.finish()  # so that snapshots cannot pile up
            state = {name: part.state_dict() for name, part in self._parts.items()}
            snapshot = aiotensor.download({**state, "positions": positions})
            self._writing = self._writer.submit(write, snapshot, self._path)

    def finish(self) -> None:
        """Waits for the last write, and raises its error."""
        if self._writing is not None:
            self._writing.result()


def write(snapshot: aiotensor.Fence[Any], path: Path) -> None:
    partial = path.with_name(path.name + ".partial")
    state = snapshot.wait()
    try:
        torch.save(state, partial)
        partial.replace(path)  # in one step, so that a kill leaves the old file or the new one
    except (OSError, RuntimeError) as error:  # torch raises the second for a file it cannot write
        raise SystemExit(f"{path} cannot be written: {error}") from None


def train(device: torch.device, epochs: int, checkpoint: Path | None, save_every: int) -> None:
    dataset = Points()
    loader = (
        aiotensor.pipeline(range(len(dataset)))
        .shuffle(seed=0)
        .shard()
        .map(dataset.__getitem__, concurrency=2, processes=True, seed=0)
        .batch(64, collate=default_collate)
        .to(device)
    )
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.03)
    steps = max(1, epochs * len(loader))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    checkpoints = Checkpoints(checkpoint, parts)
    state = checkpoints.load()
    forward = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

    for epoch in range(state["epoch"] if state else 0, epochs):
        losses = []
        with loader.epoch(epoch, resume=state) as batches:
            for points, labels in batches:
                loss = torch.nn.functional.cross_entropy(forward(points), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                losses.append(loss.detach())
                if schedule.last_epoch % save_every == 0:  # which counts steps
                    checkpoints.save(batches.state_dict())
        checkpoints.save(batches.state_dict())
        if losses and (not dist.is_initialized() or dist.get_rank() == 0):
            print(f"epoch {epoch + 1}: loss {torch.stack(losses).mean():.3f}", flush=True)
    checkpoints.finish()


def main() -> None:
    present = torch.accelerator.current_accelerator(check_available=True)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default=str(present or "cpu"))
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--checkpoint", type=Path, help="the file to save to, and to resume from")
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    options = parser.parse_args()
    if options.save_every < 1:
        parser.error("--save-every must be at least 1")
    if options.checkpoint is not None:
        try:
            options.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make the checkpoint's folder: {error}")
    device = torch.device(options.device)
    if "LOCAL_RANK" in os.environ:  # torchrun started us
        if device.type == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(device, options.epochs, options.checkpoint, options.save_every)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
