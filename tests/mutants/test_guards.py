"""Checks the table of guards without running a mutant, so that a stale entry is seen at once."""

import ast
import builtins
import symtable

import pytest

from tests.children import ROOT
from tests.mutants.cpp_edits import ReplaceCpp, tokenize
from tests.mutants.guards import GUARDS
from tests.mutants.mutant import Guard, read_sources
from tests.mutants.python_edits import Drop, DropItem, Force, Replace, ReplaceArgument

each_guard = pytest.mark.parametrize("guard", GUARDS, ids=lambda guard: guard.where)


def without_layout(path, source):
    """The same code with other line breaks, and no comments."""
    if path.endswith(".py"):
        return ast.unparse(ast.parse(source))
    return "\n".join(token[0] for token in tokenize(source))


def with_renamed_locals(source):
    tree = ast.parse(source)
    for function in ast.walk(tree):
        if isinstance(function, (ast.FunctionDef, ast.AsyncFunctionDef)):
            names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
            assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
            parameters = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
            for name in names:
                if name.id in assigned - parameters:
                    name.id += "_renamed"
    return ast.unparse(tree)


def refactored(path, source):
    if path.endswith(".py"):
        return with_renamed_locals(source)
    return without_layout(path, source)


def undefined_names(source):
    module = symtable.symtable(source, "mutant", "exec")
    defined = {symbol.get_name() for symbol in module.get_symbols() if symbol.is_local()}
    used = set()
    tables = [module]
    while tables:
        table = tables.pop()
        used |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
        tables += table.get_children()
    return used - defined - set(dir(builtins))


@each_guard
def test_a_guard_has_one_target_and_changes_the_code(guard):
    mutant = guard.mutant(read_sources())
    changed = mutant.changed_source()
    assert without_layout(mutant.path, changed) != without_layout(mutant.path, mutant.source)
    if mutant.path.endswith(".py"):  # a NameError would fail the tests for the wrong reason
        assert undefined_names(changed) <= undefined_names(mutant.source)


@each_guard
def test_a_guard_survives_reformatting_and_renamed_locals(guard):
    mutant = guard.mutant(read_sources())
    path = mutant.path
    found_again = guard.mutant({path: refactored(path, mutant.source)})
    expected = refactored(path, mutant.changed_source())
    assert without_layout(path, found_again.changed_source()) == expected


def test_each_guard_names_one_test_file():
    for name in {guard.tests.partition(" -k ")[0] for guard in GUARDS}:
        assert len(list(ROOT.glob(f"tests/**/test_{name}.py"))) == 1, name


@pytest.mark.parametrize(
    ("edit", "before", "after"),
    [
        (Drop("wait"), "x = 'é'; a.wait(); no_wait()", "x = 'é'; pass; no_wait()"),
        (Drop("wait", "b"), "wait(a); wait(b)", "wait(a); pass"),
        (DropItem("b"), "return [a, (b, c)]", "return [a, (*(), c)]"),
        (Force("b", True), "if a and not b(): c()", "if a and True: c()"),
        (Replace("b", "None"), "return a.b(c).d", "return (None).d"),
        (Replace("b", "None"), "a.b = a.b", "a.b = (None)"),
        (ReplaceArgument("a", 1, "[]"), "a(b, c)", "a(b, ([]))"),
        (ReplaceArgument("a", "after", "None"), "a(b, after=c)", "a(b, after=(None))"),
    ],
)
def test_what_each_edit_does(edit, before, after):
    mutant = Guard("f", edit, "").mutant({"any.py": f"def f():\n    {before}"})
    assert mutant.changed_source() == f"def f():\n    {after}"


def test_cpp_is_changed_only_in_the_definition():
    source = "void f(); void g() { if (f()) { wait(); } } void f() { /* wait() } */ %s; }"
    guard = Guard("f", ReplaceCpp("wait()", "0"), "")
    assert guard.mutant({"any.cpp": source % "wait ( )"}).changed_source() == source % "0"


@pytest.mark.parametrize(("body", "count"), [("pass", 0), ("a.wait(); b.wait()", 2)])
def test_a_missing_or_ambiguous_target_is_refused(body, count):
    with pytest.raises(LookupError, match=f"has {count} targets"):
        Guard("f", Drop("wait"), "").mutant({"any.py": f"def f(): {body}"})
