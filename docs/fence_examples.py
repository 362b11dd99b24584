"""Has the site show a docstring's last section, "Example", as code."""

import textwrap
from typing import Any

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            text, _heading, code = obj.docstring.value.partition("\nExample:\n")
            if code:
                obj.docstring.value = f"{text}\n```python\n{textwrap.dedent(code)}\n```"
