"""A model's inputs and outputs: their names, shapes and layouts."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from quantkit.errors import QuantkitError
from quantkit.importer.input_shapes import check_within_limits, require_static
from quantkit.importer.onnx.loading import OnnxModel
from quantkit.importer.onnx.ops.table import tensor_type
from quantkit.importer.values.layout import arrange, channels_last
from quantkit.importer.values.scope import current
from quantkit.importer.values.sizes import Size, unknown
from quantkit.importer.values.value import Layout, Unsupported, Value, plain
from quantkit.ir import Graph, Names, Node, Tensor
from quantkit.ir.schema import TYPE_CODES

_MOST_IMAGE_CHANNELS = 4


def declare_inputs(
    model: OnnxModel, given: Mapping[str, Sequence[int]], nhwc: bool, static: bool
) -> dict[str, Value]:
    """Add the inputs to the current scope. Sizes with the same name in the file are equal."""
    infos = {info.name: info for info in model.inputs}
    if strangers := sorted(given.keys() - infos.keys()):
        raise QuantkitError(
            f"--input-shape names {strangers[0]!r}, but the inputs of {model.name} are "
            f"{', '.join(map(repr, infos))}."
        )
    declared = {name: _declared_shape(info, given.get(name)) for name, info in infos.items()}
    layouts = {name: _input_layout(shape, nhwc) for name, shape in declared.items()}
    fixed = {name: _given_shape(name, declared[name], layouts[name], given[name]) for name in given}
    named = _named_sizes(declared, fixed)
    if static:
        _fix_batch(declared, named)
    inputs = {}
    for name, info in infos.items():
        numbers = fixed.get(name) or _numbers(declared[name])
        shape = tuple(
            size if size >= 0 else named.setdefault(str(label), unknown(least=1))
            for label, size in zip(declared[name], numbers, strict=True)
        )
        inputs[name] = current().input(name, _input_type(info), shape, layouts[name])
    if static:
        require_static({name: x.tensor.shape for name, x in inputs.items() if x.tensor})
    return inputs


def _declared_shape(info: onnx.ValueInfoProto, given: Sequence[int] | None) -> list[int | str]:
    """Each size, or a name for it."""
    if not info.type.HasField("tensor_type"):
        raise QuantkitError(
            f"Input {info.name!r} is a sequence, map or optional, and TFLite takes only tensors."
        )
    if info.type.tensor_type.HasField("shape"):
        dims = list(info.type.tensor_type.shape.dim)
    elif given is not None:
        dims = [onnx.TensorShapeProto.Dimension() for _ in given]
    else:
        raise QuantkitError(f"Input {info.name!r} has no shape. Give it one with --input-shape.")
    return [_declared_size(dim, f"{info.name}[{axis}]") for axis, dim in enumerate(dims)]


def _declared_size(dim: onnx.TensorShapeProto.Dimension, unique_name: str) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    # Exporters write these for sizes that have nothing to do with each other.
    return unique_name if dim.dim_param in ("", "?", "None", "-1") else str(dim.dim_param)


def _numbers(declared: Sequence[int | str]) -> list[int]:
    return [-1 if isinstance(size, str) else size for size in declared]


def _input_type(info: onnx.ValueInfoProto) -> str:
    try:
        return tensor_type(info.type.tensor_type.elem_type)
    except Unsupported as error:
        raise QuantkitError(f"Input {info.name!r} cannot be converted: {error}.") from error


def _input_layout(declared: Sequence[int | str], nhwc: bool) -> Layout:
    """With `nhwc`, 4-D inputs are images, unless they look channels-last already."""
    if not nhwc or len(declared) != 4:
        return plain(len(declared))
    first, last = (0 < size <= _MOST_IMAGE_CHANNELS for size in _numbers(declared)[1::2])
    return plain(4) if last and not first else channels_last(4)


def _given_shape(
    name: str, declared: Sequence[int | str], layout: Layout, given: Sequence[int]
) -> list[int]:
    """A shape from the command line, which may be in the file's order or in the result's."""
    check_within_limits(name, given)
    expected = _numbers(declared)
    if len(given) == len(expected):
        for shape in (list(given), [given[layout.index(axis)] for axis in range(len(given))]):
            if all(old < 0 or new in (old, -1) for old, new in zip(expected, shape, strict=True)):
                return [max(pair) for pair in zip(expected, shape, strict=True)]
    raise QuantkitError(
        f"--input-shape gives {name!r} the shape {list(given)}, but the model declares "
        f"{list(declared)}. Only the named sizes can be set."
    )


def _named_sizes(
    declared: Mapping[str, Sequence[int | str]], fixed: Mapping[str, Sequence[int]]
) -> dict[str, Size]:
    named: dict[str, Size] = {}
    for name, shape in fixed.items():
        for label, size in zip(declared[name], shape, strict=True):
            if isinstance(label, str) and size >= 0:
                named.setdefault(label, size)
    return named


def _fix_batch(declared: Mapping[str, Sequence[int | str]], named: dict[str, Size]) -> None:
    for name, shape in declared.items():
        if len(shape) > 1 and isinstance(shape[0], str) and shape[0] not in named:
            named[shape[0]] = 1
            current().shared.note(f"The unknown batch size of input {name!r} was set to 1.")


def output_layout(x: Value, nhwc: bool, images_in: bool) -> Layout:
    """With `nhwc`, a 4-D output is an image unless it is known to be channels-last already."""
    if not nhwc or x.rank != 4:
        return plain(x.rank)
    long_axes = [axis for axis in x.layout if axis is not None and x.shape[axis] != 1]
    held_as_declared = long_axes == sorted(long_axes) and x.layout != channels_last(4)
    return plain(4) if held_as_declared and not images_in else channels_last(4)


def output(name: str, x: Value, layout: Layout) -> Tensor:
    if x.items is not None or 0 in x.shape:
        problem = "a sequence" if x.items is not None else "always empty"
        raise QuantkitError(f"Output {name!r} is {problem}, which LiteRT cannot return. Remove it.")
    return current().local(arrange(x, layout))


def separate_outputs(graph: Graph, names: Names, is_loop_body: bool) -> None:
    """Give each output a tensor of its own, written by an op, as runtimes expect."""
    written = {tensor for tensor in graph.outputs if tensor.producer}
    for index, tensor in enumerate(graph.outputs):
        passed_through = is_loop_body and graph.inputs[index] is tensor
        if tensor not in written and not passed_through:
            graph.set_output(index, _copy(graph, tensor, names))
        written.discard(tensor)


def _copy(graph: Graph, tensor: Tensor, names: Names) -> Tensor:
    sizes = tensor.shape or ()
    copy = Tensor(names.fresh(tensor.name), tensor.dtype, sizes)
    shape = Tensor.constant(names.fresh(f"{tensor.name};shape"), np.array(sizes, np.int32))
    if -1 in sizes:
        shape.data = None
        graph.append(Node("SHAPE", [tensor], [shape], {"out_type": TYPE_CODES["int32"]}))
    inputs: list[Tensor | None] = [tensor, shape] if sizes else [tensor]
    graph.append(Node("RESHAPE", inputs, [copy], {} if sizes else {"new_shape": []}))
    return copy
