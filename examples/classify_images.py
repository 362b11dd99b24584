"""Classifies a folder of images with ResNet-50. A file that will not decode is reported."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

import aiotensor

Batch = tuple[list[Path], torch.Tensor]


class Classifier:
    def __init__(self, name: str, device: str) -> None:
        self.device = device
        self.processor = AutoImageProcessor.from_pretrained(name)
        self.model = AutoModelForImageClassification.from_pretrained(name).to(device)
        if self.model.config.model_type == "resnet":  # quicker, but not every model can take it
            self.model.to(memory_format=torch.channels_last)

    def decode(self, path: Path) -> tuple[Path, torch.Tensor]:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return path, self.processor(image.convert("RGB"), return_tensors="pt").pixel_values[0]

    @torch.inference_mode()
    def predict(self, batch: Batch) -> Batch:
        paths, pixels = batch
        return paths, self.model(pixels).logits.softmax(dim=1)


def collate(rows: list[tuple[Path, torch.Tensor]]) -> Batch:
    return [path for path, _ in rows], torch.stack([pixels for _, pixels in rows])


def report(error: Exception, path: Path) -> None:
    print(f"skipped {path}: {error}", file=sys.stderr)


async def classify(paths: list[Path], classifier: Classifier, batch_size: int) -> None:
    predictions = (
        aiotensor.pipeline(paths)
        .map(classifier.decode, concurrency=4, on_error=report)
        .batch(batch_size, collate=collate)
        .to(classifier.device)
        .run(classifier.predict)
        .to("cpu")
        .unbatch()
    )
    labels = classifier.model.config.id2label
    async with predictions as results:
        async for path, chances in results:
            print(f"{path}\t{chances.max():.0%}\t{labels[int(chances.argmax())]}")
    print(f"\n{results.stats()}", file=sys.stderr)


def draw_samples(folder: Path, count: int) -> list[Path]:
    """JPEG files of coloured discs, with enough grain to take as long to decode as photographs."""
    chance = np.random.default_rng(0)
    paths = [folder / f"sample{number:03}.jpg" for number in range(count)]
    for path in paths:
        image = Image.new("RGB", (1024, 768), tuple(chance.integers(200, size=3)))
        for x, y, radius in chance.integers(50, (1000, 750, 250), size=(5, 3)).tolist():
            ImageDraw.Draw(image).circle((x, y), radius, tuple(chance.integers(200, size=3)))
        grain = chance.integers(40, size=(768, 1024, 1), dtype=np.uint8)
        Image.fromarray(np.asarray(image) + grain).save(path)
    return paths


def main() -> None:
    present = torch.accelerator.current_accelerator(check_available=True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: a few images drawn now")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a hub name, or a folder")
    parser.add_argument("--device", default=str(present or "cpu"))
    parser.add_argument("--batch-size", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if options.folder is None:
            (folder / "corrupt.jpg").write_bytes(draw_samples(folder, 6)[0].read_bytes()[:5000])
        paths = sorted(path for path in folder.rglob("[!.]*") if not path.is_dir())
        if not paths:
            parser.error(f"{folder} is not a folder with files in it")
        asyncio.run(classify(paths, Classifier(options.model, options.device), options.batch_size))


if __name__ == "__main__":
    main()
