"""The process that runs TensorFlow: `python -m quantkit.importer.lowering.child FOLDER`."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from quantkit.errors import QuantkitError
from quantkit.escaping import printable
from quantkit.files import full_disk_in
from quantkit.importer import input_shapes
from quantkit.importer.input_shapes import Shapes
from quantkit.importer.lowering import converter
from quantkit.importer.lowering.job import ANSWER_FILE, FLATBUFFER_FILE, JOB_FILE, Answer, Job
from quantkit.importer.lowering.lost_activations import activations_named, fused_into_matmuls

if TYPE_CHECKING:
    from quantkit.importer.lowering.saved_model import SavedModel

_KERAS_KINDS = ("keras", "h5")
_LOOP_NEEDS_BATCH = "TFLite needs it fixed for this model's loop"
_NMS_NEEDS_BATCH = "TFLite's non-max suppression takes one image at a time"
_WIDENED = "The model's 16-bit floats are held and computed in float32."


def serve(folder: Path) -> None:
    job = Job(**json.loads((folder / JOB_FILE).read_text()))
    lower = _lower_keras if job.kind in _KERAS_KINDS else _lower_saved_model
    try:
        answer = lower(job, folder)
    except converter.NativeConverterMissingError:
        answer = Answer(needs_public_api=True)
    except QuantkitError as error:
        answer = Answer(error=str(error))
    except Exception as error:  # TensorFlow and Keras raise every kind, the base class included.
        answer = Answer(error=_explain(job, error, folder))
    (folder / ANSWER_FILE).write_text(json.dumps(asdict(answer)))


def _lower_saved_model(job: Job, folder: Path) -> Answer:
    path = Path(job.path)
    if job.kind == "frozen_graph":
        from quantkit.importer.lowering.frozen_graph import save_frozen_graph

        path = Path(tempfile.mkdtemp(dir=folder))
        save_frozen_graph(Path(job.path), path)
    elif not job.public_api:
        converter.skip_python_api()
    from quantkit.importer.lowering.saved_model import SavedModel

    model = SavedModel(path, job.path)
    keys = input_shapes.choose_signatures(
        model.keys(), job.signatures or model.default_keys(), job.path
    )
    because = _NMS_NEEDS_BATCH if model.uses("CombinedNonMaxSuppression", keys) else None
    notes = _lower(job, folder, model.input_shapes(keys), lambda _: model, because)
    return Answer({key: model.names(key) for key in keys}, notes)


def _lower_keras(job: Job, folder: Path) -> Answer:
    from quantkit.importer.lowering.keras.file import read_keras_file

    (key,) = input_shapes.choose_signatures(["serving_default"], job.signatures, job.path)
    file = read_keras_file(Path(job.path), job.kind)
    # Only now is the file known to be worth the seconds that these imports take.
    from quantkit.importer.lowering.keras.network import load_network, save_network
    from quantkit.importer.lowering.saved_model import SavedModel

    network = load_network(file, folder)
    names: list[dict[str, str]] = []

    def export(shapes: Shapes) -> SavedModel:
        saved = Path(tempfile.mkdtemp(dir=folder))
        names[:] = save_network(network, shapes[key], saved)
        return SavedModel(saved, job.path)

    declared = {key: {name: shape for name, (shape, _) in network.inputs.items()}}
    because = _LOOP_NEEDS_BATCH if file.has_recurrent_layers() else None
    notes = _lower(job, folder, declared, export, because)
    return Answer({key: names}, notes)


def _lower(
    job: Job,
    folder: Path,
    declared: Shapes,
    source: Callable[[Shapes], "SavedModel"],
    needs_batch_because: str | None,
) -> list[str]:
    """Write the flatbuffer, keeping an unknown batch size if that can be done. Return notes."""
    shapes, notes = input_shapes.resolve(declared, job.input_shapes, job.static, job.path)
    because = needs_batch_because or _LOOP_NEEDS_BATCH
    single, single_notes = input_shapes.with_batch_of_one(shapes, because)
    content = None
    if single_notes and not needs_batch_because:
        model = source(shapes)
        content = _convert_any_batch(job, folder, model, shapes)
    if content is None:
        model = source(single)
        content, notes = _convert(job, folder, model, single), notes + single_notes
    (folder / FLATBUFFER_FILE).write_bytes(content)
    return notes + [_WIDENED] * model.is_widened


def _convert_any_batch(job: Job, folder: Path, model: "SavedModel", shapes: Shapes) -> bytes | None:
    """None if the model has a loop whose arrays could not be lowered."""
    if not model.uses("TensorList", list(shapes)):
        return _convert(job, folder, model, shapes)
    try:
        content = _convert(job, folder, model, shapes)
    except Exception:  # If the batch size is not the cause, the next attempt raises it again.
        return None
    return None if b"FlexTensorList" in content else content


def _convert(job: Job, folder: Path, model: "SavedModel", shapes: Shapes) -> bytes:
    model.check(list(shapes))
    model.widen(list(shapes))
    content = _convert_once(job, folder, model, shapes, set())
    fused = fused_into_matmuls(content)
    if activations_named(model.graph.graph_def, fused):
        return _convert_once(job, folder, model, shapes, fused)
    return content


def _convert_once(
    job: Job, folder: Path, model: "SavedModel", shapes: Shapes, apart: set[str]
) -> bytes:
    keys, copy = list(shapes), Path(tempfile.mkdtemp(dir=folder)) / "model"
    # A Keras model has just been traced at these shapes, and under other names.
    fixed = model.input_shapes(keys) if job.kind in _KERAS_KINDS else shapes
    model.write_copy(copy, fixed, apart)
    convert = converter.convert_publicly if job.public_api else converter.convert_natively
    return convert(copy, model.tags, keys)


def _explain(job: Job, error: Exception, folder: Path) -> str:
    """One line from a message that may run to pages of stack traces and MLIR."""
    text = re.sub(r"\x1b\[\d*m", "", str(error))
    text = re.sub(rf"{re.escape(str(folder))}[/\\]\w+[/\\]model", lambda _: job.path, text)
    if full := full_disk_in(text):
        return str(full)
    if isinstance(error, UnicodeEncodeError) and str(folder) in error.object:
        return (
            f"TensorFlow cannot work in {folder.parent}, since that name is not UTF-8. "
            "Set TMPDIR to another folder."
        )
    if unknown := re.search(r"Op type not registered '(\w+)'", text):
        return (
            f"{job.path} needs the op {unknown[1]!r}, which neither TensorFlow nor TFLite has. "
            "Convert it with that op's library and allow_custom_ops, and give the float .tflite."
        )
    if "RestoreV2" in text:
        return (
            f"{job.path} is truncated or corrupt: its variables cannot be restored. "
            "Export or copy it again, with its whole variables folder."
        )
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [repr(error)]
    complaint = next((line for line in lines if "error: " in line), " ".join(lines[:3]))
    cause = re.sub(r".*error: (loc\(.*\): )?", "", complaint)[:400].rstrip(".")
    return (
        f"TensorFlow could not read or lower {job.path}: {printable(cause)}. If the model is not "
        "truncated or corrupt, check --input-shape, or convert it to a float .tflite and give that."
    )


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
    # TensorFlow takes a while to shut down, and nothing is left to flush.
    os._exit(0)
