"""Tell a decoder from any other model, and say so where one is taken for the other."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from quantkit.decoders.checkpoint import is_checkpoint
from quantkit.decoders.recovery import has_decoder_signatures
from quantkit.errors import QuantkitError
from quantkit.importer.formats import identify

_DECODERS = "a Hugging Face checkpoint folder, or a float .tflite with LiteRT-LM's signatures"
_TRY_TOKENIZER = (
    "This file has a language model's signatures. With --tokenizer tokenizer.json, quantkit takes "
    "text as data, uses its methods for decoders, and can write a .litertlm."
)


def is_bundle(output: Path) -> bool:
    return output.suffix.lower() == ".litertlm"


def goes_as_decoder(model: object, tokenizer: object, context: object) -> bool:
    """Refuses a decoder's options for any other model."""
    path = _path_of(model)
    if path and (
        holds_checkpoint(path) or (tokenizer is not None and has_decoder_signatures(path))
    ):
        return True
    for option, value in (("--tokenizer", tokenizer), ("--context", context)):
        if value is not None:
            raise _only_for_decoders(option, model)
    return False


def holds_checkpoint(path: Path) -> bool:
    try:
        return is_checkpoint(path)
    except OSError:
        # The importer says what is wrong with the path.
        return False


def refuse_checkpoint(path: Path) -> None:
    """For whatever needs a model's graph."""
    if holds_checkpoint(path):
        raise QuantkitError(
            f"{path} is a language model's checkpoint, which only `quantize` and `inspect` take. "
            "Give its path to `quantize`, which calibrates on --data and compares with float."
        )


def refuse_bundle(output: Path, model: object) -> None:
    """For any model that does not go as a decoder."""
    if is_bundle(output):
        raise _only_for_decoders("A .litertlm file", model)


def _only_for_decoders(what: str, model: object) -> QuantkitError:
    if hints := tokenizer_hints(model):
        return QuantkitError(f"{what} needs --tokenizer. {hints[0]}")
    if path := _path_of(model):
        # A wrong path is the likelier mistake.
        identify(path)
    given = f"{path} is neither" if path else "Give its path, and not a loaded model"
    return QuantkitError(f"{what} is for a language model: {_DECODERS}. {given}.")


def tokenizer_hints(model: object) -> list[str]:
    """For a decoder that is being quantized as any other model."""
    path = _path_of(model)
    return [_TRY_TOKENIZER] if path and has_decoder_signatures(path) else []


@contextmanager
def hinting_at_tokenizer(model: object) -> Iterator[None]:
    try:
        yield
    except QuantkitError as error:
        if hints := tokenizer_hints(model):
            raise QuantkitError(f"{error} {hints[0]}") from error
        raise


def _path_of(model: object) -> Path | None:
    return Path(model) if isinstance(model, str | PathLike) else None
