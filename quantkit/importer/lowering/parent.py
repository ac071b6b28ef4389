"""Get a TensorFlow or Keras model lowered, from the cache or by a child process."""

import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from quantkit import limits, progress
from quantkit.errors import QuantkitError
from quantkit.execution import RuntimeFailure
from quantkit.execution.worker import child_environment, describe_exit
from quantkit.exporter import export
from quantkit.files import full_disk_in, no_room, scratch_folder
from quantkit.importer.lowering import cache
from quantkit.importer.lowering.job import (
    ANSWER_FILE,
    FLATBUFFER_FILE,
    JOB_FILE,
    MARKER,
    Answer,
    Job,
)
from quantkit.importer.tflite import read_tflite
from quantkit.ir import Graph, Model, Signature
from quantkit.passes import propagate_shapes

_NOTES = "quantkit_import_notes"
# The variables that name the temporary folder, on any system.
_TEMPORARY = ("TMPDIR", "TEMP", "TMP")
_ROOM_FOR_AN_ANSWER = 1 << 16
_CHILD_SETTINGS = {
    # With a GPU in sight, Keras would trace cuDNN's recurrent ops, which TFLite lacks.
    "CUDA_VISIBLE_DEVICES": "-1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "KERAS_BACKEND": "tensorflow",
    "PYTHONHASHSEED": "0",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TF_USE_LEGACY_KERAS": "0",
}


def lower(job: Job) -> Model:
    try:
        model = _cached_or_lowered(job)
    except OSError as error:
        if full_disk_in(str(error)):
            raise no_room(error) from error
        raise QuantkitError(
            f"Cannot lower {job.path}: {error}. Check that it is readable."
        ) from error
    model.notes = json.loads(model.metadata[_NOTES])
    # A SavedModel or Keras file has no metadata of the user's.
    model.metadata = {}
    return model


def _cached_or_lowered(job: Job) -> Model:
    files = _source_files(Path(job.path))
    size = sum(file.stat().st_size for file in files)
    limits.enforce(job.path, "bytes", size, limits.MAX_MODEL_BYTES)
    key = cache.cache_key(job, files)
    if entry := cache.find(key):
        return read_tflite(entry, job.path)
    progress.report("Lowering with TensorFlow")
    model = _lower_in_child(job)
    cache.store(key, export(model))
    return model


def _source_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    parts = [*path.glob("saved_model.pb*"), *path.glob("variables/*"), *path.glob("assets/**/*")]
    return sorted(part for part in parts if part.is_file())


def _lower_in_child(job: Job) -> Model:
    with scratch_folder() as folder:
        answer = _ask(job, folder)
        if answer.needs_public_api:
            return _lower_in_child(replace(job, public_api=True))
        if answer.error:
            if full := full_disk_in(answer.error):
                raise no_room(full)
            raise QuantkitError(answer.error)
        # A mapping outlives its file, but Windows will not delete a file that is mapped.
        lowered = folder / FLATBUFFER_FILE
        model = read_tflite(lowered.read_bytes() if sys.platform == "win32" else lowered, job.path)
    for graph in model.graphs:
        _remove_markers(graph)
    model.signatures = [
        _restore(model.signature(key), *names) for key, names in answer.names.items()
    ]
    if job.input_shapes or answer.notes:
        # The converter does not carry fixed sizes into loops. If the model cannot run, later
        # steps say why.
        with suppress(RuntimeFailure):
            propagate_shapes(model)
    model.metadata = {_NOTES: json.dumps(answer.notes).encode()}
    return model


def _ask(job: Job, folder: Path) -> Answer:
    (folder / JOB_FILE).write_text(json.dumps(asdict(job)))
    with (folder / "log").open("wb+") as log:
        status = subprocess.run(
            # -P: modules in the working folder must not stand in for ours.
            [sys.executable, "-P", "-m", "quantkit.importer.lowering.child", folder],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=child_environment() | _CHILD_SETTINGS | dict.fromkeys(_TEMPORARY, str(folder)),
        ).returncode
        log.seek(max(0, log.seek(0, 2) - 4000))
        lines = log.read().decode(errors="replace").splitlines()
    if status == 0:
        return Answer(**json.loads((folder / ANSWER_FILE).read_text()))
    # On a full disk the child cannot even write why it failed, and neither can we write this.
    (folder / "room").write_bytes(bytes(_ROOM_FOR_AN_ANSWER))
    said = next((line for line in reversed(lines) if "Check failed" in line or "Error" in line), "")
    raise QuantkitError(
        f"TensorFlow crashed while lowering {job.path}: {describe_exit(status)} "
        + (f"It said {said[-300:]!r}. " if said else "")
        + "If the model is not corrupt, convert it to a float .tflite and give that."
    )


def _restore(signature: Signature, inputs: dict[str, str], outputs: dict[str, str]) -> Signature:
    """Give the signature its source's names, and put the graph's ends in their order."""
    graph, given, returned = signature.graph, signature.input_tensors(), signature.output_tensors()
    graph.inputs = [given[lowered] for lowered in inputs]
    graph.outputs = [returned[lowered] for lowered in outputs]
    for lowered, name in inputs.items():
        if lowered != name:
            given[lowered].name = name
    positions = ({name: i for i, name in enumerate(side.values())} for side in (inputs, outputs))
    return Signature(signature.key, graph, *positions)


def _remove_markers(graph: Graph) -> None:
    markers = [node for node in graph.nodes if node.custom_code in (MARKER, f"Flex{MARKER}")]
    for node in markers:
        graph.replace_uses({node.outputs[0]: node.input(0)})
    graph.nodes = [node for node in graph.nodes if node not in markers]
