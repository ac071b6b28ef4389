"""From a loaded ONNX model to a lean float model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantkit.importer.onnx.fusion import fuse
from quantkit.importer.onnx.loading import OnnxModel
from quantkit.importer.onnx.naming import name_tensors
from quantkit.importer.onnx.translation import edges
from quantkit.importer.onnx.translation.walker import Walker
from quantkit.importer.values.scope import Scope
from quantkit.importer.values.sizes import Size
from quantkit.importer.values.value import Layout, Value, plain
from quantkit.ir import Model, Signature, check_wiring


@dataclass(frozen=True)
class Conversion:
    """A model, and how its tensors correspond to the ONNX graph's."""

    model: Model
    inputs: dict[str, Value]
    output_layouts: dict[str, Layout]
    # By ONNX name. Fusion drops some of these tensors, but never changes what one holds.
    values: dict[str, Value]
    window_counts: list[Size]
    widened_16_bit: bool


def convert(
    source: OnnxModel,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    nhwc: bool = False,
    static: bool = False,
) -> Conversion:
    walker, layouts = Walker(source), {}
    with Scope("main").entered() as scope:
        inputs = edges.declare_inputs(source, input_shapes or {}, nhwc, static)
        images_in = any(x.layout != plain(x.rank) for x in inputs.values())
        for info, x in zip(source.proto.graph.output, walker.run(inputs), strict=True):
            if info.name not in layouts:
                layouts[info.name] = edges.output_layout(x, nhwc, images_in)
                scope.graph.outputs += (edges.output(info.name, x, layouts[info.name]),)
    if nhwc and not images_in and all(layout == plain(len(layout)) for layout in layouts.values()):
        scope.shared.note("--layout changed nothing: no input or output is a channels-first image.")
    positions = ({name: i for i, name in enumerate(names)} for names in (inputs, layouts))
    model = Model([Signature("serving_default", scope.graph, *positions)], notes=scope.shared.notes)
    model.corrected = sorted(scope.shared.corrected)
    model.constant_pins = scope.shared.constant_pins
    check_wiring(model, "translation from ONNX")
    fuse(model, scope.shared.names)
    bodies = {node.subgraphs[1] for node in model.nodes() if node.op == "WHILE"}
    for graph in model.graphs:
        edges.separate_outputs(graph, scope.shared.names, graph in bodies)
    name_tensors(model)
    check_wiring(model, "naming the tensors")
    values = {name: x for name, x in walker.environment.items() if isinstance(x, Value)}
    widened = sorted(scope.shared.widened)
    model.notes += [
        f"The model's {name} values are held and computed in float32." for name in widened
    ]
    narrow = any(name.endswith("16") for name in widened)
    return Conversion(model, inputs, layouts, values, scope.shared.window_counts, narrow)
