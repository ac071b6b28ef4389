"""Tell what kind of model a path holds, by its content where that can be done."""

from pathlib import Path

from quantkit.errors import QuantkitError

_BY_SUFFIX = {".tflite": "tflite", ".lite": "tflite", ".onnx": "onnx", ".keras": "keras"}
_BY_SUFFIX |= {".h5": "h5", ".hdf5": "h5", ".pb": "frozen_graph", ".pbtxt": "frozen_graph"}
_GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
_ACCEPTED = "Give a SavedModel folder, or a .keras, .h5, .onnx, frozen .pb or float .tflite file."


def identify(path: Path) -> tuple[Path, str]:
    """The model's path, and "saved_model", "frozen_graph", "keras", "h5", "onnx" or "tflite"."""
    try:
        if not path.exists():
            raise QuantkitError(f"There is no model at {path}. Check the path.")
        if path.is_dir():
            return path, _folder_kind(path)
        if path.name in _GRAPH_FILES:
            return path.parent, "saved_model"
        return path, _file_kind(path)
    except OSError as error:
        raise QuantkitError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _folder_kind(path: Path) -> str:
    if any((path / name).is_file() for name in _GRAPH_FILES):
        return "saved_model"
    inner = min(path.glob("*/saved_model.pb"), default=None)
    advice = f"Did you mean {inner.parent}?" if inner else _ACCEPTED
    raise QuantkitError(f"{path} is a folder with no saved_model.pb. {advice}")


def _file_kind(path: Path) -> str:
    if not path.is_file():
        raise QuantkitError(f"{path} is not a file. {_ACCEPTED}")
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise QuantkitError(f"{path} is empty. Export or copy it again.")
    if head.startswith(b"version https://git-lfs"):
        raise QuantkitError(f"{path} is a Git LFS pointer, not the model. Run: git lfs pull")
    if head[4:8] == b"TFL3":
        return "tflite"
    # Before Keras 2.12, a file named .keras was HDF5.
    if head.startswith(b"\x89HDF"):
        return "h5"
    if path.suffix.lower() == ".safetensors":
        raise QuantkitError(
            f"{path} is only a checkpoint's weights. Give its folder, {path.parent}."
        )
    if path.suffix.lower() not in _BY_SUFFIX:
        raise QuantkitError(f"{path} is not in a model format that quantkit reads. {_ACCEPTED}")
    return _BY_SUFFIX[path.suffix.lower()]
