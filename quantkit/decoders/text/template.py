"""A checkpoint's chat template, rendered in Jinja's sandbox as `transformers` renders it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.escaping import printable

Chat = Sequence[Mapping[str, Any]]

# These only mark the assistant's words for training. An `if` trims the same white space.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# Some templates write the date. A prompt has today's, as in LiteRT-LM, but samples must not vary.
_TIME_OF_SAMPLES = datetime(2025, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class ChatTemplate:
    text: str
    path: Path
    # Such as `bos_token`, by the names that a template knows them by.
    special_tokens: Mapping[str, str]

    @property
    def source(self) -> str:
        """The text in standard Jinja."""
        return _GENERATION_TAG.sub(
            lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], self.text
        )

    def render(self, messages: Chat, for_reply: bool) -> str:
        now = datetime.now(UTC) if for_reply else _TIME_OF_SAMPLES
        variables = {
            "messages": messages,
            "add_generation_prompt": for_reply,
            "tools": None,
            "documents": None,
            "strftime_now": now.strftime,
            **self.special_tokens,
        }
        try:
            return str(self._sandbox.render(variables))
        # A template is a program, and can raise anything.
        except Exception as error:
            line = f" at its line {error.lineno}" if hasattr(error, "lineno") else ""
            cause = printable(str(error) or type(error).__name__)[:300].rstrip(".")
            raise QuantkitError(
                f"The chat template in {self.path} failed{line}: {cause}. Correct the chat or "
                "the template, or remove the template to treat the model as a base model."
            ) from error

    @cached_property
    def _sandbox(self) -> Any:
        # It imports Jinja, which is optional.
        from quantkit.decoders.text.sandbox import TemplateSandbox

        return TemplateSandbox(self.source)
