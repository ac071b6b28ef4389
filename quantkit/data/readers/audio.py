"""WAV files as waveforms. Each file is a stream of windows."""

import math
import os
import struct
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import soundfile

from quantkit.data.inputs import Input
from quantkit.data.interface import Interface
from quantkit.data.options import DataOptions
from quantkit.data.readers.labels import folder_labels
from quantkit.data.source import (
    Row,
    RowSource,
    StreamSpan,
    check_sample_bytes,
    file_identity,
    reading,
    unreadable,
)
from quantkit.errors import QuantkitError
from quantkit.ir import Array

_MOST_HERTZ = 768_000
# A recorder that writes to a pipe cannot go back to fill in the size, and leaves one near 2 GiB.
_PLACEHOLDER_SIZES = 0x7FFF0000
# scipy's resampling filter reaches this many periods of the slower rate to each side.
_FILTER_REACH = 10


class AudioSource(RowSource):
    def __init__(
        self,
        root: Path,
        files: list[Path],
        interface: Interface,
        options: DataOptions,
        notes: list[str],
    ) -> None:
        key, self._spec = interface.sole_input("WAV files", "a mono waveform", _is_waveform)
        self._shape = _waveform_shape(self._spec) or ()
        # None where the model takes any length, and so a whole file.
        self._window = None if -1 in self._shape else math.prod(self._shape)
        self._hop = options.hop or self._window or 1
        self._labels = folder_labels(root, files, notes)
        self._files = [file.absolute() for file in files]
        headers = [_read_header(file) for file in files]
        self._rate = options.sample_rate or _common_rate(files, [rate for rate, _ in headers])
        if self._rate > _MOST_HERTZ:
            raise QuantkitError(f"sample_rate must be at most {_MOST_HERTZ}, not {self._rate}.")
        self._lengths = [-(-frames * self._rate // rate) for rate, frames in headers]
        for file, length in zip(files, self._lengths, strict=True):
            check_sample_bytes(4 * (self._window or length), file)
        self.spans = [
            StreamSpan(key, self._count(n), stream) for stream, n in enumerate(self._lengths)
        ]
        self._starts = np.cumsum([0, *(span.length for span in self.spans)])

    def read(self, rows: Sequence[int]) -> Iterator[Row]:
        for number, group in groupby(rows, lambda row: self._starts.searchsorted(row, "right") - 1):
            path, length = self._files[number], self._window or self._lengths[number]
            with (
                reading(path, soundfile.SoundFileError),
                soundfile.SoundFile(_native(path)) as file,
            ):
                for row in group:
                    window = row - int(self._starts[number])
                    x = _read_window(file, window * self._hop, length, self._rate)
                    if self._spec.dtype == "int16":
                        x = np.rint(x * 32768).clip(-32768, 32767)
                    x = self._spec.convert(x.reshape(self._shape), f"sample {window} ({path})")
                    yield Row({self._spec.name: x}, self._labels[number])

    def identity(self) -> str:
        return repr((self._spec, self._rate, self._hop, [file_identity(f) for f in self._files]))

    def _count(self, length: int) -> int:
        if self._window is None or length <= self._window:
            return min(length, 1)
        return 1 + (length - self._window) // self._hop


def _native(path: Path) -> str | bytes:
    """soundfile encodes a name strictly, which fails for one that is not UTF-8."""
    return os.fsencode(path) if os.name == "posix" else str(path)


def _is_waveform(spec: Input) -> bool:
    return (spec.kind == "f" or spec.dtype == "int16") and _waveform_shape(spec) is not None


def _waveform_shape(spec: Input) -> tuple[int, ...] | None:
    """The input's shape with a batch of 1, if that leaves one axis, for time."""
    shape = spec.shape or ()
    if shape[:1] == (-1,) and any(size != 1 for size in shape[1:]):
        shape = (1, *shape[1:])
    return shape if shape and 0 not in shape and sum(size != 1 for size in shape) <= 1 else None


def _read_header(path: Path) -> tuple[int, int]:
    """The sample rate and the number of frames."""
    with reading(path, soundfile.SoundFileError, struct.error):
        with path.open("rb") as file:
            magic, claimed = struct.unpack("<4sI", file.read(8).ljust(8))
        if magic not in (b"RIFF", b"RIFX", b"RF64"):
            raise unreadable(path, "it is not a WAV file")
        held = path.stat().st_size
        if magic == b"RIFF" and held < claimed < _PLACEHOLDER_SIZES:
            raise unreadable(path, f"it claims {claimed:,} bytes and holds {held:,}")
        header = soundfile.info(_native(path))
    if header.samplerate > _MOST_HERTZ:
        raise unreadable(path, f"it claims a sample rate of {header.samplerate:,} Hz")
    return header.samplerate, header.frames


def _common_rate(files: list[Path], rates: list[int]) -> int:
    for file, rate in zip(files, rates, strict=True):
        if rate != rates[0]:
            raise QuantkitError(
                f"{file} is at {rate} Hz, and {files[0]} at {rates[0]} Hz. "
                "Give the model's rate with --sample-rate, and they are resampled."
            )
    return rates[0]


def _read_window(file: soundfile.SoundFile, start: int, length: int, rate: int) -> Array:
    """The values that resampling the whole file would give here. Silence follows its end."""
    if rate == file.samplerate:
        return _read_mono(file, start, length)
    from scipy.signal import resample_poly  # Takes about a second.

    # `down` frames of the file make a block of `up` values. Whole blocks keep the filter's phase.
    common = math.gcd(rate, file.samplerate)
    up, down = rate // common, file.samplerate // common
    margin = _FILTER_REACH // min(up, down) + 1
    first, last = max(0, start // up - margin), (start + length) // up + 1 + margin
    check_sample_bytes(4 * (last - first) * down, file.name)
    resampled = resample_poly(_read_mono(file, first * down, (last - first) * down), up, down)
    return np.asarray(resampled[start - first * up :][:length])


def _read_mono(file: soundfile.SoundFile, start: int, length: int) -> Array:
    file.seek(min(start, file.frames))
    mono = file.read(min(length, file.frames), "float32", always_2d=True).mean(axis=1)
    return np.pad(mono, (0, length - len(mono)))
