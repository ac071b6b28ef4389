"""Make a decoder's .litertlm, and keep it only if LiteRT-LM runs it."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quantkit import progress
from quantkit.decoders.bundle import bundle_overhead, write_bundle
from quantkit.decoders.compression import Compressed
from quantkit.decoders.decoder import Decoder
from quantkit.decoders.proof import Answers, ask_both, check_can_ask
from quantkit.decoders.text import TextCodec
from quantkit.errors import QuantkitError


class Bundling:
    """`wanted` is None where the output is not yet named. A failure then waits in `obstacle`."""

    def __init__(
        self, codec: TextCodec, context: int, max_size: int | None, wanted: bool | None
    ) -> None:
        self._codec, self._context, self._max_size, self._wanted = codec, context, max_size, wanted
        # The very file that answered. Its mapping outlives it, and takes no anonymous memory.
        self.content: mmap.mmap | None = None
        self.answers: Answers | None = None
        self.obstacle = ""
        # Zero unless a bundle is to be made.
        self._overhead = 0
        if wanted is not False:
            with self._attempt():
                check_can_ask(codec, context)
                self._overhead = bundle_overhead(codec, context)

    @property
    def size(self) -> int | None:
        return None if self.content is None else len(self.content)

    def leaving_room(self, compress: Callable[..., Compressed]) -> Compressed:
        """Within the size limit as a .litertlm, unless only a .tflite fits and may be wanted."""
        if self._max_size is not None and self._overhead:
            with self._attempt():
                return compress(max_size=self._max_size, reserved=self._overhead)
        return compress(max_size=self._max_size)

    def make(self, decoder: Decoder, tflite: Path) -> None:
        """It is written beside `tflite`, which must be in a temporary folder."""
        if not self._overhead:
            return
        progress.report("Packing the .litertlm")
        path = tflite.with_suffix(".litertlm")
        with self._attempt():
            write_bundle(path, tflite, self._codec, self._context)
            self.answers = ask_both(decoder, path, self._codec, self._context)
            with path.open("rb") as file:
                self.content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def warnings(self) -> list[str]:
        return [f"It cannot be saved as a .litertlm. {self.obstacle}"] if self.obstacle else []

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except QuantkitError as error:
            if self._wanted:
                raise
            self.obstacle, self._overhead = str(error), 0
