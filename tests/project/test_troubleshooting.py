"""Each message that docs/troubleshooting.md quotes is in the source."""

import ast
import functools
import re

import pytest

from tests.children import ROOT

PAGE = (ROOT / "docs/troubleshooting.md").read_text()


def quoted_messages(page):
    """What is in backticks in the first column of each table of messages."""
    tables = re.findall(r"^\| Message \|.*\n.*\n((?:\|.*\n)+)", page, re.M)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    return [quote for cell in cells for quote in re.findall(r"`(.+?)`", cell)]


def python_strings(code):
    """The parser joins a string that is split over lines, and cuts an f-string at its fields."""
    nodes = list(ast.walk(ast.parse(code)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node for node in nodes if isinstance(node, ast.Constant)]
    return [n.value for n in constants if isinstance(n.value, str) and n not in docstrings]


def cpp_strings(code):
    runs = re.findall(r'//.*|((?:"(?:[^"\\\n]|\\.)*"\s*)+)', code)
    return [re.sub(r'"\s*"', "", run.strip()[1:-1]) for run in runs if run]


@functools.cache
def strings_of_the_library():
    python = [python_strings(file.read_text()) for file in ROOT.glob("aiotensor/**/*.py")]
    cpp = [cpp_strings(file.read_text()) for file in ROOT.glob("csrc/**/*.cpp")]
    return [string for strings in python + cpp for string in strings]


@pytest.mark.parametrize("quote", quoted_messages(PAGE))
def test_a_quoted_message_is_in_the_source(quote):
    assert any(quote in string for string in strings_of_the_library())


def test_every_row_but_the_symptoms_is_checked():
    messages = re.sub(r"^\| Symptom \|.*\n(\|.*\n)+", "", PAGE, flags=re.M)
    rows = re.findall(r"^\| (?!Message \||---)(?:`(.+?)`)?", messages, re.M)
    assert rows
    assert set(rows) <= set(quoted_messages(PAGE))


def test_only_what_a_program_can_say_counts():
    python = '"""A docstring."""\nfail(f"item {n} is "\n     "too long")  # "a comment"\n'
    assert python_strings(python) == ["item ", " is too long"]
    assert cpp_strings('fail("no such "\n     "device");  // "a comment"\n') == ["no such device"]
