"""The ways to take a guard out of Python code. They look at its syntax tree, not at its text.

Every name here may be dotted, and matches the end of a longer one: `wait` and `_event.wait` both
match `self._event.wait`. If the target of an edit is inside another, only the inner one counts.
"""

import ast
import functools

from tests.mutants.mutant import Mutant

DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


class Edit:
    SUFFIXES = (".py",)

    def targets(self, node):
        """Yields each part of `node` that this edit applies to, with the code for its place."""
        raise NotImplementedError

    def mutants(self, path, source, where):
        found = {}
        for scope in find_scopes(path, source, where):
            for node in ast.walk(scope):
                found.update(self.targets(node))
        for target, stand_in in found.items():
            if not any(inner in found for inner in ast.walk(target) if inner is not target):
                start = _offset(source, target.lineno, target.col_offset)
                end = _offset(source, target.end_lineno, target.end_col_offset)
                yield Mutant(path, source, start, end, stand_in)

    def __repr__(self):
        arguments = ", ".join(map(repr, vars(self).values()))
        return f"{type(self).__name__}({arguments})"


class Drop(Edit):
    """Drops the call statement, or the `raise`, that mentions all of `names`."""

    def __init__(self, *names):
        self.names = names

    def targets(self, node):
        is_plain_statement = isinstance(node, (ast.Expr, ast.Raise))
        if is_plain_statement and all(_mentions(node, name) for name in self.names):
            yield node, "pass"


class DropItem(Edit):
    """Drops the item that mentions `name` from a `with`, or from a list, tuple or set."""

    def __init__(self, name):
        self.name = name

    def targets(self, node):
        if isinstance(node, ast.withitem) and _mentions(node, self.name):
            yield node.context_expr, "__import__('contextlib').nullcontext()"
        elif isinstance(node, (ast.List, ast.Tuple, ast.Set)):
            for item in node.elts:
                if _mentions(item, self.name):
                    yield item, "*()"


class Force(Edit):
    """Gives `value` to the condition, or the operand of `and` or `or`, that mentions `name`."""

    def __init__(self, name, value):
        self.name = name
        self.value = value

    def targets(self, node):
        conditions = []
        if isinstance(node, (ast.If, ast.IfExp, ast.While)):
            conditions = [node.test]
        elif isinstance(node, ast.comprehension):
            conditions = node.ifs
        elif isinstance(node, ast.BoolOp):
            conditions = node.values
        for condition in conditions:
            if _mentions(condition, self.name):
                yield condition, repr(self.value)


class Replace(Edit):
    """Puts `stand_in` in the place of the call of `name`, or of the one use of that name."""

    def __init__(self, name, stand_in):
        self.name = name
        self.stand_in = stand_in

    def targets(self, node):
        for child in ast.iter_child_nodes(node):
            if isinstance(node, ast.Call) and child is node.func:
                continue  # the whole call is the target
            named = child.func if isinstance(child, ast.Call) else child
            if _is_named(named, self.name):
                yield child, f"({self.stand_in})"


class ReplaceArgument(Edit):
    """Passes `stand_in` to the call of `name`, as the argument with that position or keyword."""

    def __init__(self, name, argument, stand_in):
        self.name = name
        self.argument = argument
        self.stand_in = stand_in

    def targets(self, node):
        if isinstance(node, ast.Call) and _is_named(node.func, self.name):
            arguments = dict(enumerate(node.args))
            for keyword in node.keywords:
                arguments[keyword.arg] = keyword.value
            if self.argument in arguments:
                yield arguments[self.argument], f"({self.stand_in})"


def find_scopes(path, source, where):
    """The functions, classes and modules whose full dotted name ends with `where`."""
    return [scope for name, scope in _scopes_of_file(path, source) if _ends_with(name, where)]


@functools.cache
def _scopes_of_file(path, source):
    module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    tree = ast.parse(source)
    return [(module, tree), *_scopes_inside(tree, module)]


def _scopes_inside(node, name):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, DEFINITIONS):
            yield f"{name}.{child.name}", child
            yield from _scopes_inside(child, f"{name}.{child.name}")
        else:
            yield from _scopes_inside(child, name)


def _mentions(node, name):
    return any(_is_named(inner, name) for inner in ast.walk(node))


def _is_named(node, name):
    """Whether `node` reads the variable or attribute `name`."""
    if not isinstance(node, (ast.Name, ast.Attribute)) or not isinstance(node.ctx, ast.Load):
        return False
    return _ends_with(ast.unparse(node), name)


def _ends_with(dotted, name):
    return dotted == name or dotted.endswith(f".{name}")


def _offset(source, line, column):
    """The index in `source` of a node's position, whose column counts bytes."""
    lines = source.split("\n")
    earlier_lines = sum(len(text) + 1 for text in lines[: line - 1])
    return earlier_lines + len(lines[line - 1].encode()[:column].decode())
