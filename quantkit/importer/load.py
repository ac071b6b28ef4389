"""From a path to a float model that is ready to calibrate."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.execution import RuntimeFailure
from quantkit.importer import admission
from quantkit.importer.flex import needs_translation, translate_flex_ops
from quantkit.importer.formats import identify
from quantkit.importer.input_shapes import choose_signatures, resolve
from quantkit.importer.layer_names import name_sources
from quantkit.importer.lowering.job import Job
from quantkit.importer.lowering.parent import lower
from quantkit.importer.tflite import read_tflite
from quantkit.ir import Model, check, check_wiring, make_names_unique
from quantkit.passes import (
    densify,
    fold_constants,
    freeze_variables,
    fuse_list_writes,
    propagate_shapes,
    prune,
)
from quantkit.passes.cutting import cut_at


def load_model(
    path: str | Path,
    signatures: Sequence[str] = (),
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    layout: str | None = None,
    static: bool = False,
    outputs: Sequence[str] = (),
) -> Model:
    """A float model: folded, pruned to `signatures`, and with unique tensor names.

    With `static`, an unknown batch size becomes 1, and any other unknown size is an error. With
    `outputs` the model ends at those tensors, and may have any op after them.
    """
    path, kind = identify(Path(path))
    given = {name: [int(size) for size in sizes] for name, sizes in (input_shapes or {}).items()}
    if kind == "onnx":
        # Importing onnx takes a while.
        from quantkit.importer.onnx import import_onnx

        model = import_onnx(path, input_shapes, layout, static, outputs)
        _keep_signatures(model, signatures, path)
    else:
        if kind == "tflite":
            model = _load_tflite(path, signatures, given, static, outputs)
        else:
            model = lower(Job(str(path), kind, list(signatures), given, static))
            if outputs:
                _cut(model, outputs, path)
                # The tail may be what kept the fixed sizes from being carried through.
                if given or static:
                    with suppress(RuntimeFailure):
                        propagate_shapes(model)
            admission.check_float(model, path)
            _use_builtin_ops(model, path)
        _simplify(model)
        admission.check_variables(model, path)
        if layout:
            model.notes.append("--layout changed nothing: it applies to ONNX models only.")
    if static and fuse_list_writes(model):
        prune(model)
    make_names_unique(model)
    name_sources(model)
    check(model, after="import")
    return model


def _load_tflite(
    path: Path,
    signatures: Sequence[str],
    given: Mapping[str, Sequence[int]],
    static: bool,
    outputs: Sequence[str],
) -> Model:
    model = read_tflite(path)
    _keep_signatures(model, signatures, path)
    if outputs:
        _cut(model, outputs, path)
    # An NPU's compiled program reads scratch tensors, and is better called quantized than corrupt.
    admission.check_float(model, path)
    admission.check_sound(model, path)
    _drop_unnamed_outputs(model)
    prune(model)
    resized = _fix_input_shapes(model, given, static, path)
    _use_builtin_ops(model, path)
    if resized:
        _carry_shapes(model, path)
    return model


def _cut(model: Model, outputs: Sequence[str], path: Path) -> None:
    admission.check_sound(model, path)
    name_sources(model)
    cut_at(model, outputs)


def _use_builtin_ops(model: Model, path: Path) -> None:
    if not any(map(needs_translation, model.nodes())):
        return
    # Translators need lengths and axes as constants.
    fold_constants(model)
    translate_flex_ops(model, path)
    prune(model)
    check_wiring(model, after="translating TensorFlow's ops")
    # The converter cannot see through some of them. If the model does not run, later steps say why.
    with suppress(RuntimeFailure):
        propagate_shapes(model)


def _keep_signatures(model: Model, wanted: Sequence[str], path: Path) -> None:
    keys = choose_signatures([signature.key for signature in model.signatures], wanted, path)
    model.signatures = [model.signature(key) for key in keys]


def _drop_unnamed_outputs(model: Model) -> None:
    called = {graph for node in model.nodes() for graph in node.subgraphs}
    for graph in {signature.graph for signature in model.signatures} - called:
        signatures = [signature for signature in model.signatures if signature.graph is graph]
        named = sorted({position for s in signatures for position in s.outputs.values()})
        graph.outputs = [graph.outputs[position] for position in named]
        moved = {old: new for new, old in enumerate(named)}
        for signature in signatures:
            signature.outputs = {name: moved[at] for name, at in signature.outputs.items()}


def _fix_input_shapes(
    model: Model, given: Mapping[str, Sequence[int]], static: bool, path: Path
) -> bool:
    """Whether any changed."""
    inputs = {signature.key: signature.input_tensors() for signature in model.signatures}
    declared = {key: {name: t.shape for name, t in named.items()} for key, named in inputs.items()}
    shapes, notes = resolve(declared, given, static, path)
    model.notes += notes
    for key, named in inputs.items():
        for name, tensor in named.items():
            if shapes[key][name] != tensor.shape:
                tensor.shape, tensor.default_shape = shapes[key][name], None
    return shapes != declared


def _carry_shapes(model: Model, path: Path) -> None:
    if any(node.op == "CUSTOM" for node in model.nodes()):
        model.notes.append(
            "The model has custom ops, so the sizes inside it are left for the runtime to work out."
        )
        return
    try:
        propagate_shapes(model)
    except RuntimeFailure as error:
        raise QuantkitError(
            f"{path} does not run at these input shapes, so check --input-shape. {error}"
        ) from error


def _simplify(model: Model) -> None:
    for step in (densify, freeze_variables, fold_constants, prune):
        step(model)
        check_wiring(model, after=step.__name__)
