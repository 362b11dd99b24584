"""What a guard is, and the search that turns one into a changed source file."""

import functools
from dataclasses import dataclass

from tests.children import ROOT


@dataclass(frozen=True)
class Mutant:
    """The file `path`, with `stand_in` in the place of `source[start:end]`."""

    path: str
    source: str
    start: int
    end: int
    stand_in: str

    def changed_source(self):
        return self.source[: self.start] + self.stand_in + self.source[self.end :]

    def __str__(self):
        line = self.source.count("\n", 0, self.start) + 1
        removed = " ".join(self.source[self.start : self.end].split())
        return f"{self.path}:{line}: {removed!r} -> {self.stand_in!r}"


@dataclass(frozen=True)
class Guard:
    """`edit` takes a guard out of the function `where`, and then one of `tests` must fail."""

    where: str
    edit: object  # from python_edits.py or cpp_edits.py
    tests: str

    def mutant(self, sources):
        """Searches `sources`, a text for each path. Raises unless there is exactly one target."""
        found = []
        for path, source in sources.items():
            if path.endswith(self.edit.SUFFIXES):
                found += self.edit.mutants(path, source, self.where)
        if len(found) != 1:
            listed = "".join(f"\n  {mutant}" for mutant in found)
            raise LookupError(f"{self.where}: {self.edit} has {len(found)} targets{listed}")
        return found[0]


@functools.cache
def read_sources():
    """The text of each file of the package and of its core, by its path in the checkout."""
    files = [*ROOT.glob("aiotensor/**/*.py"), *ROOT.glob("csrc/*/*")]
    return {file.relative_to(ROOT).as_posix(): file.read_text("utf-8") for file in sorted(files)}
