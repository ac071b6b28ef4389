"""Samples of text in the forms that people keep them in, as a stream of short passages."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from quantkit.data.source import reading
from quantkit.decoders.text.codec import TextCodec
from quantkit.errors import QuantkitError

_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_SUFFIXES = (".txt", ".md", *_RECORD_SUFFIXES)
_OTHER_SUFFIXES = (
    ".npz",
    ".npy",
    ".tfrecord",
    ".parquet",
    ".arrow",
    ".gz",
    ".zip",
    ".pdf",
    ".docx",
)
_MOST_RECORD_CHARACTERS = 1 << 26
# An iterable may never end.
_MOST_ITEMS = 1_000_000
# Bytes that are not UTF-8 are read as surrogates. UTF-16 and binary files are full of NULs.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_FORMS = '{"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}'


class Passage(NamedTuple):
    # About how many characters it has.
    size: int
    # Most of a large input is passed over, so parsing and checking wait for this call.
    read: Callable[[], str]
    # It goes on from the passage before it, in the same text.
    continues: bool = False


class PassageReader:
    """Cuts a text of more than `size` characters into several passages."""

    def __init__(self, codec: TextCodec, size: int) -> None:
        self._codec, self._size = codec, size

    def passages(self, data: Any) -> Iterator[Passage]:
        """A `str` alone is a path. In a list it is a text, unless all are the names of files."""
        if isinstance(data, str | os.PathLike):
            data = [Path(data)]
        elif isinstance(data, list | tuple) and all(map(_names_a_file, data)):
            data = map(Path, data)
        elif isinstance(data, Mapping) or (isinstance(data, list | tuple) and _is_chat(data)):
            data = [data]
        elif not isinstance(data, Iterable):
            raise QuantkitError(
                f"A decoder's data cannot be of type {type(data).__name__}. Give a text file, or "
                "a list of texts or of chats."
            )
        for index, item in enumerate(data):
            if index == _MOST_ITEMS:
                raise QuantkitError(
                    f"The data holds more than the limit of {_MOST_ITEMS:,} samples. "
                    "A few hundred are enough to calibrate."
                )
            if isinstance(item, os.PathLike):
                for path in _files_at(Path(item)):
                    yield from self._of_file(path)
            else:
                yield from self._cut(self._text_of(item, f"Sample {index} of the data"))

    def _of_file(self, path: Path) -> Iterator[Passage]:
        if path.suffix.lower() in _OTHER_SUFFIXES:
            raise QuantkitError(
                f"A decoder's samples are text, and {path} is a {path.suffix} file. Give plain "
                f"text, or a .jsonl file with {_FORMS} on each line."
            )
        read = self._of_records if path.suffix.lower() in _RECORD_SUFFIXES else self._of_plain_text
        with reading(path), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            passages = read(file, path)
            first = next(passages, None)
            if first is None:
                raise QuantkitError(f"{path} is empty. Give a file with text in it.")
            # A file of the wrong kind is refused before the rest of it is read.
            first.read()
            yield first
            yield from passages

    def _of_plain_text(self, file: TextIO, path: Path) -> Iterator[Passage]:
        line = 1
        for index, text in enumerate(iter(partial(file.read, self._size), "")):
            yield Passage(len(text), partial(_checked, text, path, line), index > 0)
            line += text.count("\n")

    def _of_records(self, file: TextIO, path: Path) -> Iterator[Passage]:
        lines = iter(partial(file.readline, _MOST_RECORD_CHARACTERS + 1), "")
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            if len(line) > self._size:
                yield from self._cut(self._parse(line, path, number))
            else:
                yield Passage(len(line), partial(self._parse, line, path, number))

    def _cut(self, text: str) -> Iterator[Passage]:
        for start in range(0, len(text), self._size):
            piece = text[start : start + self._size]
            yield Passage(len(piece), partial(str, piece), start > 0)

    def _parse(self, line: str, path: Path, number: int) -> str:
        where = f"Line {number} of {path}"
        if len(_checked(line, path, number)) > _MOST_RECORD_CHARACTERS:
            raise QuantkitError(
                f"{where} is past the limit of {_MOST_RECORD_CHARACTERS:,} characters. "
                "Put each sample on a line of its own."
            )
        try:
            # Files that were joined keep each one's byte order mark.
            record = json.loads(line.lstrip("\ufeff"), strict=False)
        except (ValueError, RecursionError) as error:
            if number == 1 and line.strip() in ("[", "{", "[{"):
                raise QuantkitError(
                    f"{path} is JSON spread over several lines, and not JSONL. Save it with one "
                    f"sample on each line: {_FORMS}."
                ) from error
            cause = getattr(error, "msg", "it is too large or too deep")
            raise QuantkitError(
                f"{where} is not valid JSON: {cause}. Put {_FORMS} on each line, or name the "
                "file .txt if it is plain text."
            ) from error
        return self._text_of(record, where)

    def _text_of(self, record: object, where: str) -> str:
        if isinstance(record, Mapping):
            record = record.get("messages") or record.get("text")
        if isinstance(record, list | tuple) and _is_chat(record):
            chat = [
                {**m, "role": m["role"].strip().lower(), "content": _content_of(m, where)}
                for m in record
            ]
            try:
                record = self._codec.chat_text(chat, for_reply=False)
            except QuantkitError as error:
                raise QuantkitError(f"{where}: {error}") from error
        if not isinstance(record, str):
            raise QuantkitError(f"{where} is neither a text nor a chat. Give a string, {_FORMS}.")
        # JSON can spell half of a character, as where a text was cut short.
        return record.encode(errors="replace").decode()


def _is_chat(messages: list[Any] | tuple[Any, ...]) -> bool:
    return bool(messages) and all(
        isinstance(message, Mapping) and isinstance(message.get("role"), str)
        for message in messages
    )


def _content_of(message: Mapping[str, Any], where: str) -> str:
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        return ""
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise QuantkitError(f'{where} has a message whose "content" is not text. Give {_FORMS}.')
    return "".join(texts)


def _checked(text: str, path: Path, line: int) -> str:
    if found := _NOT_TEXT.search(text):
        line += text.count("\n", 0, found.start())
        cause = ": it holds a NUL" if found[0] == "\0" else ""
        raise QuantkitError(
            f"Line {line} of {path} is not UTF-8 text{cause}. A decoder's samples are plain text "
            "or JSONL: if this file is either, save it as UTF-8."
        )
    return text


def _names_a_file(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    has_suffix = item.lower().endswith(_TEXT_SUFFIXES + _OTHER_SUFFIXES)
    return os.path.isfile(item) or (has_suffix and len(item.split()) == 1)  # noqa: PTH113


def _files_at(path: Path) -> list[Path]:
    with reading(path):
        if not path.is_dir():
            return [path]
        files = sorted(
            file
            for file in path.iterdir()
            if file.suffix.lower() in _TEXT_SUFFIXES and not file.name.startswith(".")
        )
    if not files:
        raise QuantkitError(f"The folder {path} has no .txt or .jsonl file. Give one with text.")
    return files
