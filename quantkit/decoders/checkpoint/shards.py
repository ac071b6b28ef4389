"""The safetensors files of a checkpoint, and the tensors in them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantkit import limits
from quantkit.decoders.checkpoint.settings import JsonSettings
from quantkit.errors import QuantkitError
from quantkit.ir import Array

INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_FLOAT_TYPES = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class ShardTensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    def check(self, shape: tuple[int, ...]) -> None:
        if self.dtype not in _FLOAT_TYPES:
            raise QuantkitError(
                f"In {self.path}, {self.name} has the type {self.dtype}. "
                "Use a checkpoint in float32, float16 or bfloat16."
            )
        if self.shape != shape:
            raise QuantkitError(
                f"In {self.path}, {self.name} has the shape {list(self.shape)}, but config.json "
                f"calls for {list(shape)}. Check that both files are of one model."
            )
        what = f"values in {self.name}"
        limits.enforce(self.path, what, math.prod(shape), limits.MAX_TENSOR_ELEMENTS)

    def read(self) -> Array:
        # The file is closed each time, or the pages that were read would stay resident.
        with _opened(self.path) as file:
            values: Array = file.get_tensor(self.name).astype(np.float32, copy=False)
        if not (np.isfinite(values.min()) and np.isfinite(values.max())):
            raise QuantkitError(
                f"In {self.path}, {self.name} holds NaN or infinity. "
                "Download the file again, or use an earlier checkpoint."
            )
        return values


def shard_paths(folder: Path) -> list[Path]:
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    if not (folder / INDEX).is_file():
        raise _no_weights(folder)
    index = JsonSettings.read(folder / INDEX)
    names = list(index.table("weight_map").values.values())
    if not names or not all(isinstance(name, str) for name in names):
        raise index.invalid("weight_map", "a map from tensors to the names of files")
    # A shard may be a link, as in Hugging Face's cache, but its name may not lead elsewhere.
    present = {path.name for path in folder.iterdir() if path.is_file()}
    if missing := sorted(set(names) - present):
        raise QuantkitError(
            f"{folder} lacks the shard {missing[0]!r}, which {INDEX} lists. "
            "Each shard must be a file in that folder itself: download it there."
        )
    return [folder / name for name in sorted(set(names))]


def list_tensors(folder: Path) -> Iterator[ShardTensor]:
    paths = shard_paths(folder)
    size = sum(path.stat().st_size for path in paths)
    limits.enforce(folder, "bytes of weights", size, limits.MAX_MODEL_BYTES)
    for path in paths:
        with _opened(path) as file:
            names = file.keys()
            limits.enforce(path, "tensors", len(names), limits.MAX_TENSORS)
            for name in names:
                header = file.get_slice(name)
                yield ShardTensor(path, name, header.get_dtype(), tuple(header.get_shape()))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import ml_dtypes  # noqa: F401  It teaches numpy bfloat16.
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise QuantkitError(
            f"Cannot read {path} as safetensors: {error}. It may be cut short, or be only a Git "
            "LFS pointer. Download it again."
        ) from error


def _no_weights(folder: Path) -> QuantkitError:
    names = sorted(path.name for path in folder.iterdir())
    if any(name.endswith(".safetensors") for name in names):
        return QuantkitError(
            f"{folder} has neither {_SINGLE} nor {INDEX}. Download the index of its shards, or "
            f"name a single file {_SINGLE}."
        )
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        return QuantkitError(
            f"{folder / pickles[0]} is a pickle, which can run code, so quantkit does not open "
            f"it. Download the model's {_SINGLE}, or save it again with transformers."
        )
    return QuantkitError(f"{folder} has no weights. Download the model's {_SINGLE} into it.")
