"""Pre-trains a tiny language model on two folders of JSON-lines shards, and resumes after a kill.

python examples/pretrain.py web code --write-samples
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/pretrain.py web code --checkpoint lm.pt
python examples/pretrain.py web code --checkpoint lm.pt

Each line of a .jsonl or .jsonl.gz shard is like {"text": "..."}. A job may resume on another
number of ranks, and each step still has the same rows.
"""

import argparse
import gzip
import json
import os
import random
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # if torch imports it after the group is made, gloo may abort the exit
from torch import nn

import aiotensor

WEIGHTS = {"web": 3, "code": 1}  # of documents
END = 256  # the token after each document; the others are bytes
CONTEXT = 64  # tokens
GLOBAL_BATCH = 16  # rows in a step, of all the ranks together
WIDTH = 64


class BadInput(Exception):
    """A file that the user can put right. It is shown without a traceback."""


def make_folder(folder: Path, purpose: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot make the folder for {purpose}: {error}") from None


def find_shards(folder: Path) -> list[str]:
    """Their names, sorted, since every rank and every resume must see one order."""
    paths = [*folder.glob("*.jsonl"), *folder.glob("*.jsonl.gz")]
    shards = sorted(path.name for path in paths if not path.name.startswith("."))
    if not shards:
        raise BadInput(f"{folder} is not a folder with .jsonl or .jsonl.gz files")
    if not any(any(read_shard(folder, shard)) for shard in shards):
        raise BadInput(f"the shards in {folder} have no text")
    return shards


def read_shard(folder: Path, name: str) -> Iterator[list[int]]:
    """Yields the tokens of each document."""
    path = folder / name
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if text := text_of(line, f"{path}, line {number}"):
                    yield [*text, END]
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path} cannot be read: {error}") from None


def text_of(line: bytes, place: str) -> bytes:
    """The document's text as UTF-8. A blank line has none."""
    try:
        if not (content := line.decode("utf-8-sig").strip()):
            return b""
        match json.loads(content):
            case {"text": str(text)}:
                return text.encode(errors="replace")  # scraped text may hold half an emoji
    except UnicodeDecodeError:
        raise BadInput(f"{place}: not UTF-8, so save the file as that") from None
    except json.JSONDecodeError as error:
        raise BadInput(f"{place}, column {error.colno}: not JSON ({error.msg})") from None
    raise BadInput(f'{place}: expected an object with a string, like {{"text": "..."}}')


def join(pieces: list[list[int]]) -> torch.Tensor:
    return torch.tensor([token for piece in pieces for token in piece])


def make_loader(folders: dict[str, Path], world_size: int) -> aiotensor.Pipeline[torch.Tensor]:
    """Every rank makes the same rows, and `shard` comes last. So one position serves them all."""
    sources = {
        name: aiotensor.pipeline(find_shards(folder))
        .shuffle(seed=0)
        .interleave(partial(read_shard, folder))
        .repeat()
        for name, folder in folders.items()
    }
    return (
        aiotensor.mix(sources, WEIGHTS, seed=0)
        .shuffle(1000, seed=0)
        .pack(CONTEXT + 1, split=True, collate=join)  # the last token is only a target
        .shard()
        .batch(GLOBAL_BATCH // world_size, collate=torch.stack)
    )


class TinyModel(nn.Module):
    """One transformer layer, which scores the token that follows each token."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(END + 1, WIDTH)
        self.places = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True)
        self.scores = nn.Linear(WIDTH, END + 1)

    def forward(self, rows: torch.Tensor) -> Any:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.scores(self.layer(self.tokens(rows) + self.places, mask, is_causal=True))


def save(path: Path, step: int, parts: dict[str, Any]) -> None:
    """One file has the model and the loader's position, so a kill cannot leave them at odds."""
    draft = path.with_name(path.name + ".partial")
    state = {"step": step} | {name: part.state_dict() for name, part in parts.items()}
    try:
        torch.save(state, draft)
        draft.replace(path)  # in one step, so that a kill leaves the old file or the new one
    except (OSError, RuntimeError) as error:  # torch raises the second for a file it cannot write
        raise BadInput(f"{path} cannot be written: {error}") from None


def load(path: Path, parts: dict[str, Any]) -> int:
    """Restores the parts, and returns how many steps were done."""
    try:
        saved = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = int(saved["step"])
    except Exception:  # torch raises errors of many kinds for a file that is not its own
        raise BadInput(f"{path} is not a checkpoint of this example: name another file") from None
    try:
        next(iter(parts["loader"]))  # a peek, which checks the position and does not move it
    except ValueError as error:
        raise BadInput(f"{path} does not fit these shards: {error}") from None
    return step


def train(folders: dict[str, Path], steps: int, checkpoint: Path | None, save_every: int) -> None:
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if GLOBAL_BATCH % world_size:
        raise BadInput(f"{world_size} ranks cannot share a step's {GLOBAL_BATCH} rows equally")
    loader = make_loader(folders, world_size)
    if checkpoint:
        make_folder(checkpoint.parent, "the checkpoint")
    torch.manual_seed(0)
    model = TinyModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    done = load(checkpoint, parts) if checkpoint and checkpoint.exists() else 0
    forward = nn.parallel.DistributedDataParallel(model) if world_size > 1 else model
    if rank == 0:
        print(f"{done} of {steps} steps are done", flush=True)

    with loader as batches:
        for step, rows in zip(range(done + 1, steps + 1), batches, strict=False):
            loss = nn.functional.cross_entropy(forward(rows[:, :-1]).mT, rows[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            report(step, rows, loss.item())
            if checkpoint and rank == 0 and (step % save_every == 0 or step == steps):
                save(checkpoint, step, parts)


def report(step: int, rows: torch.Tensor, loss: float) -> None:
    """Prints the loss and a checksum of the global batch, by which runs can be compared."""
    shares = [(rows.tolist(), loss)]
    if dist.is_initialized():
        own = shares[0]
        shares *= dist.get_world_size()
        dist.all_gather_object(shares, own)
        if dist.get_rank() > 0:
            return
    rows_by_rank, losses = zip(*shares, strict=True)
    as_dealt = [row for turn in zip(*rows_by_rank, strict=True) for row in turn]
    checksum = zlib.crc32(json.dumps(as_dealt).encode())
    print(f"step {step}: batch {checksum:08x}, loss {sum(losses) / len(losses):.3f}", flush=True)


def write_samples(folders: dict[str, Path]) -> None:
    for folder in folders.values():
        if folder.exists():
            raise BadInput(f"{folder} exists already: name new folders for the samples")
    chance = random.Random(0)
    animals = ["cat", "dog", "heron", "otter", "wren"]
    forms = {"web": "The {} saw {} {}s. ", "code": "{} = {} * {}\n"}
    for name, folder in folders.items():
        make_folder(folder, "the samples")
        for shard in range(6):
            with (folder / f"{name}-{shard}.jsonl").open("w") as file:
                for _ in range(200):
                    pairs = [chance.sample(animals, 2) for _ in range(chance.randint(1, 8))]
                    text = "".join(forms[name].format(a, chance.randint(2, 9), b) for a, b in pairs)
                    print(json.dumps({"text": text}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, weight in WEIGHTS.items():
        parser.add_argument(name, type=Path, help=f"a folder of shards, with weight {weight}")
    parser.add_argument("--write-samples", action="store_true", help="make the folders, and stop")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkpoint", type=Path, help="the file to save to, and to resume from")
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    options = parser.parse_args()
    if options.save_every < 1:
        parser.error("--save-every must be at least 1")
    folders = {name: getattr(options, name) for name in WEIGHTS}
    if "LOCAL_RANK" in os.environ:  # torchrun started us
        dist.init_process_group("gloo")
    try:
        if options.write_samples:
            write_samples(folders)
        else:
            train(folders, options.steps, options.checkpoint, options.save_every)
    except BadInput as error:
        sys.exit(str(error))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
