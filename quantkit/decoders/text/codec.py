"""A tokenizer.json, with the tokens that start and stop a text, and the template of a chat."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from quantkit.decoders.text.settings import SETTINGS_FILES, TokenizerSettings, damaged, read_text
from quantkit.decoders.text.template import Chat
from quantkit.errors import QuantkitError
from quantkit.extras import LLM

PROBE_REPLY = "Fine, thanks"
PROBE_CHAT = [
    {"role": "user", "content": "How are you?"},
    {"role": "assistant", "content": PROBE_REPLY},
]


class TextCodec:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._tokenizer = _load(path)
        settings = TokenizerSettings(path.parent)
        # Added tokens do not count: a text model's table may lack those that stand for images.
        self.size = _count(self._tokenizer, with_added_tokens=False)
        self._rows = _count(self._tokenizer, with_added_tokens=True)
        # None for a base model.
        self.chat_template = settings.chat_template()
        # None unless the tokenizer puts one before every text.
        self.start_token = self._added_start()
        named_end = self._tokenizer.token_to_id(settings.special_tokens.get("eos_token", ""))
        added = self._tokenizer.get_added_tokens_decoder()
        special = sorted(token for token in added if added[token].special)
        ends = [*settings.end_tokens(), named_end, self._end_of_turn(special)]
        stops = [token for token in ends if token is not None and 0 <= token < self._rows]
        # Where no file names one, any special token ends a text.
        self.stop_tokens: tuple[int, ...] = tuple(dict.fromkeys(stops or special))

    @property
    def start_text(self) -> str:
        return "" if self.start_token is None else self._tokenizer.id_to_token(self.start_token)

    def limit_to(self, rows: int) -> None:
        """Refuse any text with a token that a table of so many rows lacks."""
        self._rows = rows

    def encode(self, text: str) -> list[int]:
        """The start token, if there is one, and then the text's. It is never doubled."""
        tokens = self.encode_bare(text)
        if self.start_token is None or tokens[:1] == [self.start_token]:
            return tokens
        return [self.start_token, *tokens]

    def encode_bare(self, text: str) -> list[int]:
        """With no token added."""
        tokens = list(_encoding(self._tokenizer, self.path, text, add_special_tokens=False).ids)
        if (highest := max(tokens, default=-1)) >= self._rows:
            raise QuantkitError(
                f"The text holds {self._tokenizer.id_to_token(highest)!r}, which is in "
                f"{self.path} but has no row in the model's table. Take it out of the samples, "
                "or give this model's own tokenizer."
            )
        return tokens

    def decode(self, tokens: Iterable[int]) -> str:
        """Special tokens are left out."""
        return str(self._tokenizer.decode([int(token) for token in tokens]))

    def chat_text(self, messages: Chat, for_reply: bool) -> str:
        """With no template, it is what the messages say, with a line break between them."""
        if self.chat_template is None:
            return "\n".join(message["content"] for message in messages)
        return self.chat_template.render(messages, for_reply)

    def chat_tokens(self, messages: Chat, for_reply: bool) -> list[int]:
        return self.encode(self.chat_text(messages, for_reply))

    def as_json(self) -> str:
        return str(self._tokenizer.to_str())

    def _added_start(self) -> int | None:
        encoding = _encoding(self._tokenizer, self.path, "a", add_special_tokens=True)
        return int(encoding.ids[0]) if encoding.special_tokens_mask[:1] == [1] else None

    def _end_of_turn(self, special: list[int]) -> int | None:
        """The special token that follows a reply. Not every checkpoint lists it as an end."""
        _, reply, after = self.chat_text(PROBE_CHAT, False).rpartition(PROBE_REPLY)
        following = self.encode_bare(after.strip())[:1] if reply else []
        return next((token for token in following if token in special), None)


def open_tokenizer(path: str | os.PathLike[str]) -> TextCodec:
    """From a checkpoint's folder or a tokenizer.json. Settings beside that file are read too."""
    LLM.require()
    file = tokenizer_files(path)[0]
    if not os.path.isfile(file):  # noqa: PTH113 (Path's raises for a name that is too long)
        raise QuantkitError(
            f"There is no file {file}. Download the model's tokenizer.json, or write one with "
            "AutoTokenizer.from_pretrained(...).save_pretrained(...) in transformers."
        )
    return TextCodec(file)


def tokenizer_files(path: str | os.PathLike[str]) -> list[Path]:
    """The tokenizer, and then the settings that are read with it."""
    file = Path(path) / "tokenizer.json" if os.path.isdir(path) else Path(path)  # noqa: PTH112
    return [file, *filter(os.path.exists, (file.parent / name for name in SETTINGS_FILES))]


def _load(path: Path) -> Any:
    from tokenizers import Tokenizer

    if path.suffix.lower() == ".model":
        raise QuantkitError(f"{path} is for SentencePiece. Give the model's tokenizer.json.")
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    # The library has no error class of its own.
    except Exception as error:
        raise damaged(path, f"it is not a Hugging Face tokenizer ({error})") from error
    # Left from training, these would cut or pad every prompt, in LiteRT-LM too.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _count(tokenizer: Any, with_added_tokens: bool) -> int:
    return int(max(tokenizer.get_vocab(with_added_tokens).values(), default=-1)) + 1


def _encoding(tokenizer: Any, path: Path, text: str, add_special_tokens: bool) -> Any:
    try:
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
    except Exception as error:
        raise damaged(path, f"it cannot encode {text[:40]!r} ({error})") from error
