"""A checkpoint's chat template, rendered in Jinja's sandbox as `transformers` renders it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from quantkit.errors import QuantkitError
from quantkit.escaping import printable

Chat = Sequence[Mapping[str, Any]]

# These only mark the assistant's words for training. An `if` trims the same white space.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


@dataclass(frozen=True)
class ChatTemplate:
    text: str
    path: Path
    # Such as `bos_token`, by the names that a template knows them by.
    special_tokens: Mapping[str, str]
    # What the template is told that today is. It is fixed, so that samples give the same tokens.
    today: date = date(2025, 1, 1)

    @property
    def source(self) -> str:
        """The text in standard Jinja."""
        return _GENERATION_TAG.sub(
            lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], self.text
        )

    def render(self, messages: Chat, for_reply: bool) -> str:
        try:
            return str(
                self._compiled.render(
                    messages=messages,
                    add_generation_prompt=for_reply,
                    tools=None,
                    documents=None,
                    strftime_now=self.today.strftime,
                    **self.special_tokens,
                )
            )
        # A template is a program, and can raise anything.
        except Exception as error:
            line = f" at its line {error.lineno}" if hasattr(error, "lineno") else ""
            cause = printable(str(error) or type(error).__name__)[:300].rstrip(".")
            raise QuantkitError(
                f"The chat template in {self.path} failed{line}: {cause}. Correct the chat or "
                "the template, or remove the template to treat the model as a base model."
            ) from error

    @cached_property
    def _compiled(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        return sandbox.from_string(self.source, {"raise_exception": _refuse})


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
