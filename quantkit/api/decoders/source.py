"""Where a decoder and its tokenizer come from."""

import os
from contextlib import suppress
from pathlib import Path

from quantkit import progress
from quantkit.api.outputs import paths_in
from quantkit.api.source import PathArgument
from quantkit.decoders.checkpoint import checkpoint_files, read_checkpoint
from quantkit.decoders.decoder import Decoder
from quantkit.decoders.recovery import recover_decoder
from quantkit.decoders.text import TextCodec, open_tokenizer, tokenizer_files
from quantkit.errors import QuantkitError
from quantkit.extras import LLM

# An earlier run may have left these in a folder of texts.
_WRITTEN = (".tflite", ".litertlm", ".html")


def open_decoder(path: Path, tokenizer: object) -> tuple[Decoder, TextCodec]:
    if not isinstance(tokenizer, str | os.PathLike | None):
        raise QuantkitError("The tokenizer must be the path of a tokenizer.json.")
    LLM.require()
    progress.report("Loading")
    if path.is_dir():
        decoder, codec = read_checkpoint(path), open_tokenizer(tokenizer or path)
    else:
        # Recovery takes longer, so a bad tokenizer is refused first.
        codec, decoder = open_tokenizer(tokenizer or path.parent), recover_decoder(path)
    if codec.size > decoder.vocabulary:
        raise QuantkitError(
            f"{codec.path} has {codec.size:,} tokens, and the table of {path} has rows for only "
            f"{decoder.vocabulary:,}. Give this model's own tokenizer with --tokenizer."
        )
    codec.limit_to(decoder.vocabulary)
    return decoder, codec


def text_paths(data: object) -> list[Path]:
    """There are none in a list of texts."""
    paths = paths_in(data)
    return paths if all(map(os.path.exists, paths)) else []


def files_read(path: Path, tokenizer: PathArgument | None, data: object) -> list[Path]:
    """No output may replace one of these."""
    texts = text_paths(data)
    found = [path, *tokenizer_files(tokenizer or path), *texts]
    # Whatever reads them will say what is wrong.
    with suppress(OSError):
        beside = (file for folder in filter(Path.is_dir, texts) for file in folder.iterdir())
        found += [file for file in beside if file.suffix.lower() not in _WRITTEN]
    with suppress(OSError, QuantkitError):
        found += checkpoint_files(path) if path.is_dir() else []
    return found
