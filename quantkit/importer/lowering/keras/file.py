"""Open a .keras or .h5 file and vet its layer list, before Keras sees any of it."""

import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from quantkit import limits
from quantkit.errors import QuantkitError
from quantkit.importer.refusals import already_quantized_error, corrupt_error

EXPORT_ADVICE = (
    "In an environment that can load it, export it as a SavedModel (model.export) and give that."
)
_RECURRENT = frozenset({"RNN", "SimpleRNN", "GRU", "LSTM", "ConvLSTM1D", "ConvLSTM2D"})
_WEIGHTS_MEMBER = "model.weights.h5"
# Weights do not compress by this much, so a file that claims to is a trap or is corrupt.
_MAX_EXPANSION = 1000


@dataclass(frozen=True)
class KerasFile:
    path: Path
    # "keras" for the zip format, or "h5".
    kind: str
    config: dict[str, Any]
    is_keras_2: bool

    def objects(self) -> Iterator[dict[str, Any]]:
        """Every serialized layer, function and other object, at any depth."""
        pending: list[Any] = [self.config]
        while pending:
            item = pending.pop()
            if isinstance(item, dict):
                pending += item.values()
                if isinstance(item.get("class_name"), str):
                    yield item
            elif isinstance(item, list):
                pending += item

    def has_recurrent_layers(self) -> bool:
        """Those that lower to a loop."""
        return any(
            item["class_name"] in _RECURRENT and not item["config"].get("unroll")
            for item in self.objects()
        )

    @contextmanager
    def weights(self, folder: Path) -> Iterator[Any]:
        """The HDF5 group that holds the weights. A zip's is unpacked into `folder`."""
        path = self.path
        if self.kind == "keras":
            with zipfile.ZipFile(path) as archive:
                path = Path(archive.extract(_WEIGHTS_MEMBER, folder))
        with h5py.File(path, "r") as file:
            self._check_datasets(file, path.stat().st_size)
            yield file if self.kind == "keras" else file["model_weights"]

    def _check_datasets(self, file: Any, file_size: int) -> None:
        pending, seen, claimed = [file], set(), 0
        while pending:
            item = pending.pop()
            if isinstance(item, h5py.Dataset):
                claimed += math.prod(item.shape or ()) * item.dtype.itemsize
                reaches_out = item.is_virtual or item.external
            else:
                links = [item.get(name, getlink=True) for name in item]
                reaches_out = not all(isinstance(link, h5py.HardLink) for link in links)
                if not reaches_out and item.id not in seen:
                    seen.add(item.id)
                    pending += item.values()
            if reaches_out:
                raise corrupt_error(self.path, "its weights link to data elsewhere")
        _check_size(self.path, claimed, file_size)


def read_keras_file(path: Path, kind: str) -> KerasFile:
    try:
        config, version = _read_zip(path) if kind == "keras" else _read_h5(path)
        file = KerasFile(path, kind, dict(json.loads(config)), not version.startswith("3"))
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise corrupt_error(path, "it cannot be opened as a Keras model") from error
    except RecursionError as error:
        raise corrupt_error(path, "its layers nest too deeply") from error
    for item in file.objects():
        _vet(path, item)
    return file


def _read_zip(path: Path) -> tuple[str | bytes, str]:
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(item.file_size for item in archive.infolist()), path.stat().st_size)
        for name in ("config.json", "metadata.json"):
            size = archive.getinfo(name).file_size
            limits.enforce(path, f"bytes of {name}", size, limits.MAX_STRUCTURE_BYTES)
        version = json.loads(archive.read("metadata.json"))["keras_version"]
        return archive.read("config.json"), str(version)


def _read_h5(path: Path) -> tuple[str | bytes, str]:
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise QuantkitError(
                f"{path} holds weights but no model. Save the whole model with model.save()."
            )
        version = file.attrs.get("keras_version", "2")
        version = version.decode() if isinstance(version, bytes) else version
        return file.attrs["model_config"], version


def _vet(path: Path, item: dict[str, Any]) -> None:
    kind, config = item["class_name"], item.get("config")
    name = config.get("name", kind) if isinstance(config, dict) else kind
    # A Lambda holds marshalled Python, or names a function to call. TFSMLayer and
    # TorchModuleWrapper load other files and pickles.
    if kind in ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper"):
        raise QuantkitError(
            f"{path} has a {kind} layer, {name!r}. Loading it would run code from the file, "
            f"which quantkit never does. {EXPORT_ADVICE}"
        )
    if kind.rpartition(">")[2] in ("QuantizeLayer", "QuantizeWrapper", "QuantizeWrapperV2"):
        raise QuantkitError(
            f"{path} has a {kind} layer, {name!r}, which only tensorflow-model-optimization can "
            f"load. {EXPORT_ADVICE} Its trained ranges are then kept."
        )
    if kind.startswith("Quantized") and kind.endswith("Policy"):
        raise already_quantized_error(path, "Keras's quantize() was called on it")


def _check_size(path: Path, claimed: int, file_size: int) -> None:
    limits.enforce(path, "bytes of weights", claimed, limits.MAX_MODEL_BYTES)
    if claimed > max(file_size * _MAX_EXPANSION, 1 << 24):
        raise corrupt_error(path, f"it claims {claimed:,} bytes of weights in {file_size:,}")
