"""Digests of a source's items, by which a resumed run, or another rank, knows the same source.

They are part of the stored format, and so can never change.
"""

import dataclasses
import itertools
import numbers
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch

from aiotensor._pipeline.planning.saved_state import SavedState, cannot_resume

HEAD = 16  # how many of the source's first items are digested

_MOST_PARTS = 256  # of one item
_SAMPLE = 256  # of an array's values
_NAMES = (str, PurePath, os.DirEntry)


class Head:
    """The digest of a source's first items, which it checks against a saved one as it grows."""

    def __init__(self, saved: SavedState) -> None:
        self._saved = saved
        self.digests: list[int] = []  # of the first item, of the first two, and so on
        self.is_open = True
        self.looks_at_arrays = True
        self.has_seen_arrays = False
        self._has_seen_something = False

    def longest(self) -> tuple[int, int]:
        """The most items that a digest is known to vouch for, and that digest."""
        digests = self.digests.copy()
        if self._has_seen_something and len(digests) > self._saved.head_count:
            return len(digests), digests[-1]
        return self._saved.head_count, self._saved.head_digest

    def has_matched(self) -> bool:
        return not self.is_open or len(self.digests) >= self._saved.head_count

    def add(self, item: object) -> None:
        if not self.is_open:
            return
        parts = list(itertools.islice(_parts_of(item), _MOST_PARTS))
        mark = _names_and_numbers(parts)
        # Arrays come second, since a source that keeps its order may still augment them at random.
        if mark is None and self.looks_at_arrays:
            mark = b"".join(filter(None, map(_sample_of, parts))) or None
            self.has_seen_arrays = True
        self._has_seen_something |= mark is not None
        self.digests.append(zlib.crc32(mark or b"?", self.digests[-1] if self.digests else 0))
        count = len(self.digests)
        if count == self._saved.head_count and self.digests[-1] != self._saved.head_digest:
            raise _other_items()
        self.is_open = count < max(HEAD, self._saved.head_count)

    def end(self) -> None:
        """The source has no more items."""
        if not self.has_matched():
            raise _other_items()
        self.is_open = False


def whole_digest(source: Any) -> int | None:
    """Of a sequence in memory, if all its items are names or numbers."""
    if type(source) is range:
        source = [source.start, source.stop, source.step]
    elif getattr(source, "ndim", 1) != 1 or not getattr(source, "is_cpu", True):
        return None
    elif hasattr(source, "tolist"):
        source = source.tolist()
    kinds = set(map(type, source))
    if kinds == {str}:  # a million names take a twentieth of a second this way
        return zlib.crc32("\0".join(source).encode(errors="surrogatepass"))
    if not all(issubclass(kind, (numbers.Real, *_NAMES)) for kind in kinds):
        return None
    return whole_digest(list(map(_as_text, source)) or [""])


def _names_and_numbers(parts: list[object]) -> bytes | None:
    if texts := [text for text in map(_as_text, parts) if text is not None]:
        return "".join(map(ascii, texts)).encode()
    return b"nothing" if all(part is None for part in parts) else None


def _parts_of(item: Any, depth: int = 0) -> Iterator[object]:
    inside: Iterable[object]
    if isinstance(item, Mapping):
        inside = item.values()
    elif dataclasses.is_dataclass(type(item)):
        inside = [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    elif isinstance(item, (list, tuple)):
        inside = item
    else:
        yield item
        return
    for part in inside if depth < 8 else ():
        yield from _parts_of(part, depth + 1)


def _as_text(item: object) -> str | None:
    if isinstance(item, numbers.Integral):
        return f"{int(item):x}"  # Python refuses to write a huge one in decimal
    if isinstance(item, numbers.Real):
        return float(item).hex()
    return str(os.fsdecode(item)) if isinstance(item, _NAMES) else None


def _sample_of(part: Any) -> bytes | None:
    """Values from all over an array, a byte string or an image. Reading a device's would block."""
    if isinstance(part, torch.Tensor):
        if not part.is_cpu or part.layout is not torch.strided or part.is_nested:
            return None
        part = part.dequantize() if part.is_quantized else part.detach()
    elif hasattr(part, "__array_interface__") and not hasattr(part, "reshape"):
        part = part.tobytes()  # a PIL image
    if isinstance(part, (bytes, bytearray)):
        return bytes(part[:: len(part) // _SAMPLE + 1]) + b"%d" % len(part)
    if not hasattr(part, "reshape") or getattr(part.dtype, "hasobject", False):
        return None
    values = part.reshape(-1)
    return repr(values[:: len(values) // _SAMPLE + 1].tolist()).encode()


def _other_items() -> ValueError:
    return cannot_resume(
        "the source does not begin with the items that it began with before. Sort a set or a "
        "folder's files, and keep the data as it was. If the source shuffles itself, let the "
        "pipeline's shuffle() do that, or give it a seed and a set_epoch()"
    )
