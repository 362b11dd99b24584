"""The datasets of the loading benchmark. Each item is a tensor and a label."""

import io
import random
import re
import string

import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.io import decode_jpeg

DISTINCT = 512  # items, which repeat; as images they are too many for the processor's cache
TOKENS = 256

Item = tuple[torch.Tensor, int]


class Endless(Dataset[Item]):
    def __len__(self) -> int:
        return 256 * 10_000


def pictures(size: int) -> torch.Tensor:
    """Smooth, with a little noise, so that they compress as photographs do."""
    chance = torch.Generator().manual_seed(0)
    coarse = torch.rand(DISTINCT, 3, 28, 28, generator=chance)
    smooth = torch.nn.functional.interpolate(coarse, size=size, mode="bilinear")
    return smooth.mul_(240).add_(15 * torch.rand(3, size, size, generator=chance)).byte()


def as_jpeg(picture: torch.Tensor) -> bytearray:
    file = io.BytesIO()
    Image.fromarray(picture.permute(1, 2, 0).numpy()).save(file, "JPEG", quality=90)
    return bytearray(file.getvalue())


class InMemory(Endless):
    def __init__(self) -> None:
        self._images = pictures(224)

    def __getitem__(self, index: int) -> Item:
        return self._images[index % DISTINCT], index


class Jpegs(Endless):
    def __init__(self) -> None:
        self._files = [torch.frombuffer(as_jpeg(p), dtype=torch.uint8) for p in pictures(224)]

    def __getitem__(self, index: int) -> Item:
        return decode_jpeg(self._files[index % DISTINCT]), index


class Augmented(Endless):
    def __init__(self) -> None:
        self._files = list(map(as_jpeg, pictures(320)))
        self._augment = transforms.Compose(
            [
                transforms.RandomResizedCrop(224),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )

    def __getitem__(self, index: int) -> Item:
        return self._augment(Image.open(io.BytesIO(self._files[index % DISTINCT]))), index


class Texts(Endless):
    """Cleans a paragraph, tokenizes it, masks some tokens and pads it."""

    def __init__(self) -> None:
        chance = random.Random(0)
        lengths = [chance.randint(2, 9) for _ in range(3000)]
        words = ["".join(chance.choices(string.ascii_letters, k=length)) for length in lengths]
        self._texts = ["  ".join(chance.choices(words, k=100)) for _ in range(DISTINCT)]
        self._tokenizer = Tokenizer(models.BPE())
        self._tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        trainer = trainers.BpeTrainer(vocab_size=4000, show_progress=False)
        self._tokenizer.train_from_iterator(map(str.lower, self._texts), trainer)

    def __getitem__(self, index: int) -> Item:
        text = re.sub(r"\s+", " ", self._texts[index % DISTINCT]).lower()
        tokens = self._tokenizer.encode(text).ids[:TOKENS]
        masked = [1 if random.random() < 0.15 else token for token in tokens]
        return torch.tensor(masked + [0] * (TOKENS - len(masked))), index
