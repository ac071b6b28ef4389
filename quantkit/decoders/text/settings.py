"""What the files beside a tokenizer.json say about special tokens and the chat template."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantkit.decoders.text.template import ChatTemplate
from quantkit.errors import QuantkitError
from quantkit.escaping import printable

_TOKENIZER, _SPECIAL = "tokenizer_config.json", "special_tokens_map.json"
_GENERATION, _MODEL, _TEMPLATE = "generation_config.json", "config.json", "chat_template.jinja"
SETTINGS_FILES = (_TOKENIZER, _SPECIAL, _GENERATION, _MODEL, _TEMPLATE)
_SPECIAL_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise damaged(path, error.strerror or str(error)) from error
    except UnicodeDecodeError as error:
        raise damaged(path, "it is not UTF-8 text") from error


def damaged(path: Path, cause: str) -> QuantkitError:
    return QuantkitError(
        f"Cannot read {path}: {printable(cause)[:300]}. Correct it, or download it again."
    )


class TokenizerSettings:
    """Any of the files may be missing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = {
            name: _read_object(folder / name)
            for name in (_TOKENIZER, _SPECIAL, _GENERATION, _MODEL)
        }

    @property
    def special_tokens(self) -> dict[str, str]:
        """Their texts, by names such as `bos_token`."""
        found = {}
        for file in (_SPECIAL, _TOKENIZER):
            for name in (f"{role}_token" for role in _SPECIAL_ROLES):
                value = self._files[file].get(name)
                text = value.get("content") if isinstance(value, dict) else value
                if isinstance(text, str):
                    found[name] = text
                elif value is not None:
                    raise damaged(self._folder / file, f"its {name} is not text")
        return found

    def end_tokens(self) -> Iterator[int]:
        for file in (_GENERATION, _MODEL):
            value = self._files[file].get("eos_token_id")
            for token in [] if value is None else value if isinstance(value, list) else [value]:
                if type(token) is not int:
                    raise damaged(self._folder / file, "its eos_token_id is not a whole number")
                yield token

    def chat_template(self) -> ChatTemplate | None:
        path = self._folder / _TEMPLATE
        if path.exists():
            text = read_text(path)
        else:
            path = self._folder / _TOKENIZER
            text = _default_template(self._files[_TOKENIZER].get("chat_template") or "", path)
        return ChatTemplate(text, path, self.special_tokens) if text.strip() else None


def _default_template(value: object, path: Path) -> str:
    if isinstance(value, list):
        value = {str(t.get("name")): t.get("template") for t in value if isinstance(t, dict)}
    if isinstance(value, dict):
        value = value.get("default")
    if not isinstance(value, str):
        raise damaged(path, 'its chat_template is not text, or a list with one named "default"')
    return value


def _read_object(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise damaged(path, "it is not a JSON object")
    return content
