"""Runs of tokens, taken from all over the samples."""

import os
from collections.abc import Iterable, Iterator

import numpy as np

from quantkit.decoders.text.codec import TextCodec
from quantkit.decoders.text.passages import Passage, PassageReader
from quantkit.errors import QuantkitError
from quantkit.ir import Array

# About twice what prose takes, so that a passage fills a run.
_CHARACTERS_PER_TOKEN = 8
_FEWEST_STRETCHES = 64
# One token has nothing after it to predict.
_SHORTEST_RUN = 2


def read_runs(data: object, codec: TextCodec, length: int, most_tokens: int) -> list[Array]:
    """int32 runs of at most `length` tokens, in the order of the data, and `most_tokens` in all.

    Each text or chat starts a run, and each run begins with the start token if there is one. The
    data is read once, and only a bounded part of it is kept and tokenized.
    """
    size = length * _CHARACTERS_PER_TOKEN
    stretches = max(_FEWEST_STRETCHES, 2 * -(-most_tokens // length))
    passages, whole = _thinned(PassageReader(codec, size).passages(data), size, stretches)
    runs = []
    for text in _texts(passages, whole):
        # The rest of a passage that stands alone would end in a short run.
        runs += _cut(text, codec, length)[: None if whole else 1]
    if not runs:
        what = data if isinstance(data, str | os.PathLike) else "The data"
        raise QuantkitError(f"{what} has no text of two tokens or more. Give some pages of text.")
    return list(_spread(runs, most_tokens))


def _thinned(passages: Iterable[Passage], size: int, fewest: int) -> tuple[list[Passage], bool]:
    """Those that start in every nth stretch of `size` characters, and whether that is all.

    The input's length is not known ahead, so n doubles whenever twice the `fewest` are held.
    """
    kept: list[tuple[int, Passage]] = []
    step, offset = 1, 0
    for passage in passages:
        stretch = offset // size
        offset += passage.size
        if stretch >= 2 * fewest * step:
            step *= 2
            kept = [pair for pair in kept if pair[0] % step == 0]
        if stretch % step == 0:
            kept.append((stretch, passage))
    return [passage for _, passage in kept], step == 1


def _texts(passages: Iterable[Passage], adjoining: bool) -> Iterator[str]:
    texts: list[list[str]] = []
    for passage in passages:
        if not (adjoining and passage.continues):
            texts.append([])
        texts[-1].append(passage.read())
    return map("".join, texts)


def _cut(text: str, codec: TextCodec, length: int) -> list[Array]:
    if text.isspace():
        return []
    start = [] if codec.start_token is None else [codec.start_token]
    tokens, step = codec.encode(text)[len(start) :], max(1, length - len(start))
    runs = (start + tokens[at : at + step] for at in range(0, len(tokens), step))
    return [np.array(run, np.int32) for run in runs if len(run) >= _SHORTEST_RUN]


def _spread(runs: list[Array], most_tokens: int) -> Iterator[Array]:
    """A run is taken whenever the tokens taken fall behind their share of those passed."""
    total, passed, taken = sum(map(len, runs)), 0, 0
    for run in runs:
        passed += len(run)
        if taken * total < passed * most_tokens and most_tokens - taken >= _SHORTEST_RUN:
            yield run[: most_tokens - taken]
            taken += len(run)
