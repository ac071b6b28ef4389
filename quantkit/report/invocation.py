"""How a result was asked for, and how to ask for it again with a change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantkit.escaping import path_word, shell_word
from quantkit.report import wording
from quantkit.targets import target_named
from quantkit.targets.target import Target
from quantkit.working.request import Request


@dataclass(frozen=True)
class Suggestion:
    """Another run, as it differs from the one that was made."""

    # In words, such as "int16 outputs".
    change: str
    # A recipe's name, or a file's path.
    recipe: str
    # What that file must hold, if it is not one that the user has.
    recipe_text: str | None = None
    output_type: str | None = None


class Reached(NamedTuple):
    verdict: str
    sqnr_db: float | None
    size: int

    def __str__(self) -> str:
        return self.verdict + (
            "" if self.sqnr_db is None else f", {wording.sqnr_text(self.sqnr_db)}"
        )


@dataclass(frozen=True)
class Invocation:
    """How the result was asked for. `request` is None for a file from elsewhere."""

    request: Request | None = None
    source: str | None = None
    data: str | None = None
    # Further words of the command line, which the next run needs too.
    options: Sequence[str] = ()
    output_type: str | None = None
    # The path and the text of the user's recipe file.
    recipe_file: tuple[str, str] | None = None
    # For a file from elsewhere.
    target_name: str = "cpu"
    # Raises if the float model's weights can no longer be read.
    check_source: Callable[[], None] = lambda: None
    # Does what a suggestion's command does at --effort fast, but writes nothing.
    retry: Callable[[Suggestion], Reached] | None = None

    @property
    def target(self) -> Target:
        return self.request.target if self.request else target_named(self.target_name)

    @property
    def integer_only(self) -> bool:
        return bool(self.request and self.request.integer_only)

    def command(self, recipe: str, *extra: str, output_type: str | None = None) -> str:
        words = ["quantkit", "quantize", path_word(self.source or "MODEL"), "-o", "retry.tflite"]
        words += ["--data", self.data or "SAMPLES", "--recipe", recipe]
        words += ["--target", self.target.name] if self.target.name != "cpu" else []
        words += ["--integer-only"] if self.integer_only else []
        words += ["--per-tensor"] if self.request and self.request.per_tensor else []
        words += self.options
        if output_type := output_type or self.output_type:
            words += ["--output-type", output_type]
        return " ".join(map(shell_word, [*words, *extra]))
