"""Match a checkpoint's tensors to the weights that its config.json calls for."""

import re
from pathlib import Path

import numpy as np

from quantkit.decoders.checkpoint.description import CheckpointDescription, describe
from quantkit.decoders.checkpoint.shards import INDEX, ShardTensor, list_tensors, shard_paths
from quantkit.decoders.decoder import HEAD, TABLE, Decoder, Slot
from quantkit.errors import QuantkitError
from quantkit.extras import LLM
from quantkit.ir import Array

_CONFIG = "config.json"
# Releases of transformers nest the same modules in different ways.
_OUTER_MODULES = re.compile(r"^(model\.|language_model\.)+")
# Older checkpoints store these, which follow from the settings.
_DERIVED = "rotary_emb.inv_freq"


def is_checkpoint(path: Path) -> bool:
    """A Keras model saved as a folder has a config.json too."""
    if (path / "model.weights.h5").is_file() or any(path.glob("saved_model.pb*")):
        return False
    return (path / _CONFIG).is_file() or any(path.glob("*.safetensors"))


def checkpoint_files(folder: Path) -> list[Path]:
    """Those that `read_checkpoint` reads."""
    settings = [folder / name for name in (_CONFIG, INDEX)]
    return [*filter(Path.is_file, settings), *shard_paths(folder)]


def read_checkpoint(folder: Path) -> Decoder:
    LLM.require()
    if not (folder / _CONFIG).is_file():
        raise QuantkitError(f"{folder} has no {_CONFIG}. Download the model's whole folder.")
    description = describe(folder / _CONFIG)
    tensors = _match(folder, description)
    offset = np.float32(description.family.gain_offset)

    def read(slot: Slot) -> Array:
        values = tensors[slot].read()
        return values + offset if slot.role.endswith("_norm") else values

    shapes = {slot: tensor.shape for slot, tensor in tensors.items()}
    return Decoder(description.architecture, shapes, read)


def _match(folder: Path, description: CheckpointDescription) -> dict[Slot, ShardTensor]:
    stored, tensors = _decoder_tensors(folder, description.other_parts), {}
    for slot, (name, shape) in description.weights.items():
        if name in stored:
            tensors[slot] = stored.pop(name)
            tensors[slot].check(shape)
    if description.is_tied:
        _tie(tensors)
    for slot, (name, _) in description.weights.items():
        if slot not in tensors and not (slot == HEAD and description.is_tied):
            raise QuantkitError(
                f"{folder} lacks the tensor {name}, which its {_CONFIG} calls for. "
                "Check that its files are all there, and of one model."
            )
    if extra := next(iter(stored.values()), None):
        raise QuantkitError(
            f"{extra.path} holds {extra.name!r}, which has no place in the model that {_CONFIG} "
            "describes. Check that both files are of one model, and merge any adapter first."
        )
    return tensors


def _decoder_tensors(folder: Path, other_parts: tuple[str, ...]) -> dict[str, ShardTensor]:
    stored: dict[str, ShardTensor] = {}
    for tensor in list_tensors(folder):
        name = _OUTER_MODULES.sub("", tensor.name)
        if name.endswith(_DERIVED) or name.startswith(other_parts):
            continue
        if (first := stored.setdefault(name, tensor)) is not tensor:
            raise QuantkitError(
                f"{tensor.name!r} is stored twice, in {first.path} and in {tensor.path}. "
                "Download the model again, into an empty folder."
            )
    return stored


def _tie(tensors: dict[Slot, ShardTensor]) -> None:
    """Either name may be the one stored. As in transformers, two that differ stay apart."""
    if HEAD not in tensors:
        return
    if TABLE not in tensors:
        tensors[TABLE] = tensors.pop(HEAD)
    elif np.array_equal(tensors[TABLE].read(), tensors[HEAD].read()):
        del tensors[HEAD]
