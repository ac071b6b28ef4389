"""Jinja's sandbox, with what `transformers` adds to it, and limits on the work of one render."""

import json
from collections.abc import Mapping, Sized
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

# Calls, turns of a `range`, and the length of what `*` and `**` make.
_MOST_STEPS = 1_000_000


class TemplateSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, source: str) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.filters["tojson"] = _to_json
        self._template = self.from_string(source, {"raise_exception": _refuse})
        self._steps = 0

    def render(self, variables: Mapping[str, Any]) -> str:
        self._steps = 0
        return self._template.render(variables)

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        result = super().call(context, function, *arguments, **keywords)
        self._spend(1 + len(result) if isinstance(result, range) else 1)
        return result

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for repeated, count in (left, right), (right, left):
            if isinstance(repeated, Sized) and isinstance(count, int):
                self._spend(len(repeated) * count)
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            self._spend(left.bit_length() * right)
        return super().call_binop(context, operator, left, right)

    def _spend(self, steps: int) -> None:
        self._steps += max(steps, 0)
        if self._steps > _MOST_STEPS:
            _refuse(f"it takes more than the limit of {_MOST_STEPS:,} steps")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
