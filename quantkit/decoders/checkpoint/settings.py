"""The values in a checkpoint's JSON files, each checked as it is asked for."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from quantkit import limits
from quantkit.errors import QuantkitError

# An index of 100,000 tensors takes a third of this.
_MOST_BYTES = 32 << 20
_LONGEST_QUOTE = 100
_SMALLEST_NUMBER, _LARGEST_NUMBER = 1e-30, 1e30


@dataclass(frozen=True)
class JsonSettings:
    """A null counts as a missing value."""

    path: Path
    values: Mapping[str, Any]
    # The keys that lead to these values, for errors.
    prefix: str = ""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise QuantkitError(
                    f"{path} is past the limit of {_MOST_BYTES:,} bytes. Download it again."
                )
            values = json.loads(path.read_bytes())
        except OSError as error:
            raise QuantkitError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, RecursionError) as error:
            raise QuantkitError(f"{path} is not valid JSON: {error}. Download it again.") from error
        if not isinstance(values, dict):
            raise QuantkitError(f"{path} does not hold a JSON object. Download it again.")
        return cls(path, values)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """They stand in for missing keys, but not for nulls."""
        return replace(self, values={**defaults, **self.values})

    def table(self, key: str) -> Self:
        values = self._get(key, {})
        if not isinstance(values, dict):
            raise self.invalid(key, "a JSON object")
        return replace(self, values=values, prefix=f"{self.prefix}{key}.")

    def count(
        self,
        key: str,
        default: int | None = None,
        least: int = 1,
        most: int = limits.MAX_TENSOR_ELEMENTS,
    ) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not _SMALLEST_NUMBER <= value <= _LARGEST_NUMBER:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str) -> bool:
        value = self._get(key, False)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self._get(key, default)
        if value is None:
            raise self.invalid(key, f"one of {', '.join(choices)}")
        if not isinstance(value, str) or value not in choices:
            raise self.unimplemented(key, f"It implements {', '.join(choices)}.")
        return value

    def invalid(self, key: str, wanted: str) -> QuantkitError:
        return QuantkitError(
            f"{self._describe(key)}, but it must be {wanted}. Correct it, or download it again."
        )

    def unimplemented(self, key: str, advice: str) -> QuantkitError:
        return QuantkitError(f"{self._describe(key)}, which quantkit does not implement. {advice}")

    def _get(self, key: str, default: Any) -> Any:
        return self.values[key] if self.has(key) else default

    def _describe(self, key: str) -> str:
        value = repr(self.values[key]) if self.has(key) else "not set"
        if len(value) > _LONGEST_QUOTE:
            value = f"{value[:_LONGEST_QUOTE]}..."
        return f"In {self.path}, {self.prefix}{key} is {value}"
