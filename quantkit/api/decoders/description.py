"""What a checkpoint holds, under the keys that describe any model."""

from collections import Counter
from pathlib import Path
from typing import Any

from quantkit.decoders.checkpoint import checkpoint_files, read_checkpoint
from quantkit.decoders.decoder import TABLE


def describe_checkpoint(folder: Path) -> dict[str, Any]:
    """It has no graph yet, so its layers are its matrices."""
    decoder = read_checkpoint(folder)
    found = decoder.architecture
    layers = [
        {
            "name": str(slot),
            "names": [str(slot)],
            "op": "EMBEDDING_LOOKUP" if slot == TABLE else "FULLY_CONNECTED",
            "graph": found.family,
            "output": None,
            "weights": {
                "dtype": "float32",
                "shape": list(shape),
                "scale": None,
                "zero_point": None,
            },
        }
        for slot, shape in decoder.shapes.items()
        if slot in decoder.matrices
    ]
    return {
        "model": str(folder),
        "size": sum(file.stat().st_size for file in checkpoint_files(folder)),
        "quantized": False,
        "has_state": False,
        "parameters": {"float32": decoder.weight_count},
        "ops": dict(Counter(layer["op"] for layer in layers).most_common()),
        "metadata": [],
        "signatures": [],
        "layers": layers,
        "takes_rules": False,
        "notes": [
            f"A {found.family} language model of {len(found.blocks)} blocks and "
            f"{decoder.vocabulary:,} tokens, with a context of up to {found.max_context:,}. Its "
            "weights are read as float32."
        ],
    }
