"""Run a decoder's file as LiteRT-LM does: a prompt through prefill, then token by token."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from quantkit.decoders.graph import DECODE_KEY
from quantkit.execution import Program
from quantkit.execution.header import read_header
from quantkit.ir import Array

_MASKED = np.float32(-0.7) * np.finfo(np.float32).max


class CachedDecoding:
    """The caches stay in the program's worker. What an earlier text left in them is masked."""

    def __init__(self, program: Program, path: Path) -> None:
        program.load_file(path)
        self._program, self.signatures = program, read_header(path).signatures
        self._context = self.signatures[DECODE_KEY].inputs["mask"].shape[-1]
        self._prefills = {self._length(key): key for key in self.signatures if key != DECODE_KEY}
        # The least CPU time of any call of `decode`.
        self.decode_ms = math.inf

    def logits(self, tokens: Array, prefilled: int) -> Iterator[Array]:
        """What follows each token after the first `prefilled`."""
        at = 0
        while at < prefilled:
            key = self._prefill_for(at, prefilled - at)
            piece = tokens[at : min(at + self._length(key), prefilled)]
            self._step(key, piece, at)
            at += len(piece)
        for at in range(prefilled, len(tokens)):
            outputs, ms = self._step(DECODE_KEY, tokens[at : at + 1], at)
            self.decode_ms = min(self.decode_ms, ms)
            yield outputs["logits"].reshape(-1)

    def _length(self, key: str) -> int:
        return self.signatures[key].inputs["tokens"].shape[1]

    def _prefill_for(self, at: int, count: int) -> str:
        """The shortest that takes all of them, or else the longest. Its padding must fit too."""
        fitting = [length for length in self._prefills if at + length <= self._context]
        enough = [length for length in fitting if length >= count]
        return self._prefills[min(enough, default=max(fitting))] if fitting else DECODE_KEY

    def _step(self, key: str, tokens: Array, at: int) -> tuple[dict[str, Array], float]:
        ports, positions = self.signatures[key].inputs, np.arange(at, at + len(tokens))
        padding = 0, self._length(key) - len(tokens)
        seen = np.pad(np.arange(self._context) <= positions[:, None], (padding, (0, 0)))
        mask = seen if ports["mask"].dtype == np.bool_ else np.where(seen, np.float32(0), _MASKED)
        feed = {
            "tokens": np.pad(tokens, padding)[None],
            "input_pos": np.pad(positions, padding),
            "mask": mask[None, None],
        }
        return self._program.run_keeping(key, feed)
