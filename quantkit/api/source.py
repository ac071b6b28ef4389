"""Where a float model comes from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

from quantkit import progress
from quantkit.api.decoders.routing import refuse_checkpoint
from quantkit.api.edge_options import apply_edges, edges_of
from quantkit.api.mapped_files import MappedFiles
from quantkit.api.option_values import LAYOUTS
from quantkit.data import DataOptions
from quantkit.errors import QuantkitError, check_choice
from quantkit.importer import load_model
from quantkit.ir import Model
from quantkit.ir.edges import Edges
from quantkit.targets import target_named

PathArgument = str | PathLike[str]
InputShapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class ModelSource:
    """A file or folder, and how to import it."""

    path: Path
    signatures: Sequence[str] = ()
    input_shapes: InputShapes = field(default_factory=dict)
    layout: str | None = None
    edges: Edges = field(default_factory=Edges)
    # `edges` leave these inputs and outputs as they are.
    state_pairs: Mapping[str, str] = field(default_factory=dict)

    def load(self, static: bool) -> "LoadedModel":
        refuse_checkpoint(self.path)
        progress.report("Loading")
        model = load_model(
            self.path, self.signatures, self.input_shapes, self.layout, static, self.edges.outputs
        )
        apply_edges(model, self.edges, self.state_pairs)
        return LoadedModel(**vars(model), source=self, static=static, mapped=MappedFiles.of(model))

    def flags(self) -> Iterator[str]:
        for key in self.signatures:
            yield from ("--signature", key)
        for name, shape in self.input_shapes.items():
            yield from ("--input-shape", f"{name}={','.join(map(str, shape))}")
        if self.layout:
            yield from ("--layout", self.layout)
        yield from self.edges.flags()


@dataclass(eq=False)
class LoadedModel(Model):
    """A float model that remembers its source, to name it in advice and never to overwrite it."""

    source: ModelSource = field(kw_only=True)
    static: bool = field(kw_only=True)
    mapped: MappedFiles = field(kw_only=True)

    def feeding_back(self, state_pairs: Mapping[str, str]) -> "LoadedModel":
        """`load` is not told what is state, and may have split it or taken it for an image."""
        model = self
        if (
            self.edges.split_outputs or self.edges.folded
        ) and state_pairs != self.source.state_pairs:
            model = replace(self.source, state_pairs=state_pairs).load(self.static)
        return replace(model, state_pairs=state_pairs)

    def __repr__(self) -> str:
        keys = ", ".join(signature.key for signature in self.signatures)
        return f"<model {self.source.path}: {sum(1 for _ in self.nodes())} ops, signatures {keys}>"


def load(
    path: PathArgument,
    *,
    signatures: Sequence[str] = (),
    input_shapes: InputShapes | None = None,
    layout: str | None = None,
    outputs: Sequence[str] = (),
    split_outputs: bool = False,
    fold_normalization: bool = False,
    data_options: DataOptions | None = None,
    target: str = "cpu",
) -> LoadedModel:
    """Import a SavedModel, or a float .keras, .h5, .pb, .tflite or .onnx file.

    The result is a handle for `quantize`, `compare` and `Calibrator`. For a `target` that needs
    fixed shapes, an unknown batch size becomes 1. `data_options` has the normalization to fold.
    """
    edges = edges_of(outputs, split_outputs, fold_normalization, data_options)
    static = target_named(target).fixed_shapes
    return open_model(path, signatures, input_shapes, layout, static, edges)


def open_model(
    model: object,
    signatures: Sequence[str],
    input_shapes: InputShapes | None,
    layout: str | None,
    static: bool,
    edges: Edges,
    state_pairs: Mapping[str, str] | None = None,
) -> LoadedModel:
    """A path or a loaded model, with fixed shapes if `static`."""
    if isinstance(model, LoadedModel):
        if signatures or input_shapes or layout:
            raise QuantkitError(
                "The model is already loaded. Give signatures, input_shapes and layout to "
                "quantkit.load instead."
            )
        model.mapped.check_unchanged()
        edges = edges.over(model.edges)
        if edges == model.edges and not (static and _has_unknown_sizes(model)):
            return model
        source = replace(model.source, edges=edges, state_pairs=state_pairs or {})
        return source.load(static or model.static)
    if not isinstance(model, str | PathLike):
        raise QuantkitError(
            f"The model must be a path or the result of quantkit.load, not {type(model).__name__}. "
            "Save it first, as with model.export('saved_model') for Keras or torch.onnx.export."
        )
    if layout is not None:
        check_choice("layout", layout, LAYOUTS)
    if not isinstance(input_shapes, Mapping | None):
        raise QuantkitError("input_shapes maps names to shapes, as in {'ids': (1, 64)}.")
    keys = [signatures] if isinstance(signatures, str) else list(signatures)
    shapes = dict(input_shapes or {})
    return ModelSource(Path(model), keys, shapes, layout, edges, state_pairs or {}).load(static)


def _has_unknown_sizes(model: Model) -> bool:
    """Inside it too: a static import also gives fixed sizes to the arrays that loops fill."""
    return not all(tensor.has_fixed_shape for tensor in model.tensors())
