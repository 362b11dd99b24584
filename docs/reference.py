"""Writes reference.md from the docstrings."""

import functools
import inspect
import re
import typing
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any

import aiotensor
from aiotensor._offload.hooks import Offload
from aiotensor._pipeline.description import Pipeline
from aiotensor._pipeline.running import Items

PAGE = Path(__file__).with_suffix(".md")
SECTIONS = {
    "waiting": "ready fence Fence on_ready_callback on_ready_event Handle DeviceError ClosedError",
    "transfers": "to_host to_device item tolist",
    "workers": "run_in_worker Worker",
    "pipelines": "pipeline Pipeline Items",
    "serving": "Batcher OverloadedError isolated",
    "offloading": "offload Offload",
    "observing": "trace counters",
}
RETURNED = {"Pipeline": Pipeline, "Items": Items, "Offload": Offload}  # and not exported
NEVER_CALLED = (*RETURNED.values(), aiotensor.Fence, aiotensor.Handle, aiotensor.trace.Span)

Entry = tuple[str, str, str]  # a name, its parameters if a user calls it, and its docstring


def entries(names: str = " ".join(SECTIONS.values())) -> Iterator[Entry]:
    for name in names.split():
        yield from _entries(name, RETURNED.get(name) or getattr(aiotensor, name))


def _entries(name: str, value: Any) -> Iterator[Entry]:
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from _entries(f"{name}.{member}", getattr(value, member))
        return
    is_error = isinstance(value, type) and issubclass(value, Exception)
    call = "" if is_error or value in NEVER_CALLED else _parameters(value)
    yield name, call, inspect.getdoc(value) or ""
    for member, method in vars(value).items():
        if inspect.isfunction(method) and method.__doc__ and not member.startswith("_"):
            yield from _entries(f"{name}.{member}", method)


def _parameters(fn: Any) -> str:
    own = [p for p in inspect.signature(fn).parameters.values() if p.name != "self"]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in own]))


def _is_awaited(name: str) -> bool:
    first, *rest = name.split(".")
    value: Any = functools.reduce(getattr, rest, RETURNED.get(first) or getattr(aiotensor, first))
    returns = getattr(value, "__annotations__", {}).get("return")
    return inspect.iscoroutinefunction(value) or typing.get_origin(returns) is Coroutine


def render() -> str:
    parts = ["# Reference", "`make docs` builds this page from the docstrings."]
    parts[-1] += " `Pipeline`, `Items` and `Offload` are returned,\nand not exported."
    for page, names in SECTIONS.items():
        parts.append(f"## [{page.title()}]({page}.md)")
        for name, call, text in entries(names):
            listed = re.sub(r"^    (\w+):", r"- `\1`:", text.replace("Args:\n", ""), flags=re.M)
            parts += [f"### `{'await ' * _is_awaited(name)}{name}{call}`", listed]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
