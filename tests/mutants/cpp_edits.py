"""The way to take a guard out of C++ code. It looks at tokens, so layout and comments are free."""

import re
from dataclasses import dataclass

from tests.mutants.mutant import Mutant

# A comment, a string, a character, a word, or any other sign.
_TOKEN = re.compile(r"""//[^\n]*|/\*.*?\*/|"(\\.|[^"\\])*"|'(\\.|[^'\\])'|\w+|\S""", re.DOTALL)


@dataclass(frozen=True)
class ReplaceCpp:
    """Puts `stand_in` in the place of `code`, in a function or class named as it is defined."""

    code: str
    stand_in: str

    SUFFIXES = (".cpp", ".h")

    def mutants(self, path, source, where):
        tokens = tokenize(source)
        for _, after_name in _occurrences(tokens, where):
            body = _body(tokens[after_name:])
            for start, stop in _occurrences(body, self.code):
                yield Mutant(path, source, body[start].start(), body[stop - 1].end(), self.stand_in)


def tokenize(source):
    """A regular expression's match for each token that is no comment."""
    return [token for token in _TOKEN.finditer(source) if not token[0].startswith(("//", "/*"))]


def _occurrences(tokens, code):
    """Yields the start and stop of each run of `tokens` that spells `code`."""
    texts = [token[0] for token in tokens]
    wanted = [token[0] for token in tokenize(code)]
    for start in range(len(texts)):
        stop = start + len(wanted)
        if texts[start:stop] == wanted:
            yield start, stop


def _body(after_name):
    """The tokens up to a definition's closing brace. It is empty if the name was only used."""
    depth = 0
    for index, token in enumerate(after_name):
        if token[0] in ("(", "{"):
            depth += 1
        elif token[0] in (")", "}"):
            depth -= 1
        if depth < 0 or (depth == 0 and token[0] == ";"):
            break
        if depth == 0 and token[0] == "}":
            return after_name[:index]
    return []
