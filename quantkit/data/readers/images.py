"""Images, with class subfolders as their labels."""

import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from quantkit.data.inputs import Input
from quantkit.data.interface import Interface
from quantkit.data.options import DataOptions
from quantkit.data.readers.labels import folder_labels
from quantkit.data.source import Row, RowSource, StreamSpan, file_identity, reading, unreadable
from quantkit.errors import QuantkitError
from quantkit.ir import Array

MAX_IMAGE_PIXELS = 128_000_000
# Pillow knows others, and hands one of them to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class ImageSource(RowSource):
    def __init__(
        self,
        root: Path,
        files: list[Path],
        interface: Interface,
        options: DataOptions,
        notes: list[str],
    ) -> None:
        key, spec = interface.sole_input("Images", "an image", is_image)
        self._decoder = ImageDecoder(spec, options)
        self._labels = folder_labels(root, files, notes)
        self._files = [file.absolute() for file in files]
        self.spans = [StreamSpan(key, len(files))]
        # Headers are cheap, and most bad files then fail before any long work.
        for file in files:
            with _opened(file, file):
                pass
        if spec.kind == "f" and not options.normalizes:
            notes.append(
                f"The images in {root} were fed as pixels from 0 to 255. If the model was trained "
                "on other values, give --preset, or --mean and --std; if not, --preset raw."
            )

    def read(self, rows: Sequence[int]) -> Iterator[Row]:
        for row in rows:
            x = self._decoder.decode(self._files[row], self._files[row])
            yield Row({self._decoder.spec.name: x}, self._labels[row])

    def identity(self) -> str:
        return repr((self._decoder, [file_identity(file) for file in self._files]))


def is_image(spec: Input) -> bool:
    return spec.kind in "fiu" and spec.image_axes is not None


class ImageDecoder:
    """Turns an encoded image into one input's value."""

    def __init__(self, spec: Input, options: DataOptions) -> None:
        axes = spec.image_axes
        assert axes is not None and spec.shape is not None
        self.spec, self._options, self._preset = spec, options, options.preprocessing()
        self._height, self._width, self._channels, self._channels_first = axes
        self._rank = len(spec.shape)
        spec.check_channels(self._preset.mean, self._preset.std)
        if options.resize and options.resize < min(self._height, self._width):
            raise QuantkitError(
                f"Images resized to {options.resize} are too small to crop for input {spec}. "
                "Give a larger --resize."
            )

    def __repr__(self) -> str:
        return repr((self.spec, self._options))

    def decode(self, file: Path | IO[bytes], name: object) -> Array:
        with _opened(file, name) as image:
            ImageOps.exif_transpose(image, in_place=True)
            x = np.asarray(self._resized(_in_mode(image, _MODES[self._channels])))
        x = x.reshape(*x.shape[:2], self._channels)
        if self._preset.bgr:
            x = x[..., self._options.normalization.order(self._channels)]
        # An integer input takes the pixels themselves: the model does its own normalizing.
        if self.spec.kind == "f":
            mean, std = (np.array(v, np.float32) for v in (self._preset.mean, self._preset.std))
            x = (x - mean) / std
        elif self.spec.dtype == "int8":
            x = x.astype(np.int16) - 128
        if self._channels_first:
            x = x.transpose(2, 0, 1)
        return self.spec.convert(x[None] if self._rank == 4 else x, str(name))

    def _resized(self, image: Image.Image) -> Image.Image:
        width, height = self._size_for(*image.size)
        if width * height > MAX_IMAGE_PIXELS:
            raise ValueError(_too_large(f"resized to {width} x {height}, it"))
        if self._options.crop == "none":
            return image.resize((width, height), Image.Resampling.BILINEAR)
        scale = max(width / image.width, height / image.height)
        if self._options.resize:
            scale = max(scale, self._options.resize / min(image.size))
        elif min(self._height, self._width) > 0:
            scale /= self._preset.kept
        left = max(0.0, (image.width - width / scale) / 2)
        top = max(0.0, (image.height - height / scale) / 2)
        if scale == 1:
            return image.crop((int(left), int(top), int(left) + width, int(top) + height))
        box = (left, top, image.width - left, image.height - top)
        return image.resize((width, height), Image.Resampling.BILINEAR, box)

    def _size_for(self, width: int, height: int) -> tuple[int, int]:
        """The input's size. Where that is unknown, the image keeps its proportions."""
        scale = max(self._width / width, self._height / height)
        if scale < 0:
            scale = (self._options.resize or min(width, height)) / min(width, height)
        return (
            self._width if self._width > 0 else max(1, round(width * scale)),
            self._height if self._height > 0 else max(1, round(height * scale)),
        )


@contextmanager
def _opened(file: Path | IO[bytes], name: object) -> Iterator[Image.Image]:
    with reading(name, ValueError, SyntaxError, struct.error), warnings.catch_warnings():
        # Pillow warns of sizes below our limit, and of damaged metadata that it then skips.
        warnings.simplefilter("ignore")
        try:
            with Image.open(file, formats=_FORMATS) as image:
                if image.width * image.height > MAX_IMAGE_PIXELS:
                    raise ValueError(_too_large(f"at {image.width} x {image.height}, it"))
                yield image
        except Image.DecompressionBombError as error:
            raise unreadable(name, _too_large("it")) from error
        except UnidentifiedImageError as error:
            raise unreadable(name, f"it is not a {', '.join(_FORMATS)} image") from error


def _too_large(subject: str) -> str:
    return f"{subject} is over the limit of {MAX_IMAGE_PIXELS:,} pixels"


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    # Pillow would clip 16-bit grey to 255 rather than scale it.
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) // 257).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("its pixels are floats of no known range; save them as .npy")
    return image if image.mode == mode else image.convert(mode)
