"""The fusions that are part of ONNX import.

Stored statistics and plans are tied to a fingerprint of the graph and the names that they give.
So the list below, and what each pass does to a translated graph, are frozen. A new fusion, or a
wider match, belongs in `FUSIONS`, which runs after import.
"""

from collections.abc import Callable, Hashable

import numpy as np

from quantkit.importer.onnx.naming import name_after_sources, onnx_nodes
from quantkit.importer.values.kernels import COMPARISONS
from quantkit.ir import Array, Model, Names, Node, Tensor, check_wiring
from quantkit.passes import prune
from quantkit.passes.fusion import fold, merge, norms, recognise
from quantkit.passes.fusion.editor import Editor


def _compare_integers(editor: Editor) -> None:
    """tf2onnx compares loop counters as floats, which would be quantized."""
    for node in editor.nodes(*COMPARISONS):
        makers = {t: editor.producer(t, "CAST", alone=False) for t in node.operands if t.is_float}
        casts = {t: cast.input(0) for t, cast in makers.items() if cast}
        whole = {t: t.data for t in makers if t.data is not None and _is_whole(t.data)}
        types = {source.dtype for source in casts.values()}
        if types in ({"int32"}, {"int64"}) and {*casts, *whole} == {*node.operands}:
            (dtype,) = types
            operands = [
                casts.get(t) or editor.constant(node, whole[t], dtype) for t in node.operands
            ]
            editor.rewrite(node, node.op, operands)


def _is_whole(data: Array) -> bool:
    return bool((np.abs(data) < 2**24).all() and (data % 1 == 0).all())


_FROZEN_PASSES = (
    recognise.curves,
    merge.reshapes,
    norms.mean_from_sum,
    norms.centre_variance,
    norms.square_difference,
    norms.multiply_by_rsqrt,
    norms.centre_first,
    norms.gamma_last,
    recognise.softmax,
    recognise.needless_nan_guards,
    _compare_integers,
    merge.flattened_reductions,
    fold.transposes,
    fold.scales_and_offsets,
    merge.constants,
    fold.activations,
)


def fuse(model: Model, names: Names) -> None:
    prune(model)
    for node in model.nodes():
        node.sources = onnx_nodes(node.outputs[0])
    _FrozenEditor(model, names).run(_FROZEN_PASSES)
    for node in model.nodes():
        name_after_sources(node)
    check_wiring(model, "fusing ops")


class _FrozenEditor(Editor):
    """Where fusing on import differs from fusing after it."""

    def constant_operand(self, node: Node) -> tuple[Tensor, Tensor] | None:
        return super().constant_operand(node) if node.input(1).data is not None else None

    def _replacement(
        self, layer: Node, change_of: Callable[[Node], Hashable], compute: Callable[[], Array]
    ) -> Array:
        return compute()

    def absorb(self, node: Node, earlier: Node) -> None:
        flattens = node.op == "RESHAPE"
        super().absorb(node, earlier)
        if flattens:
            # Global pooling is not named for the flattening after it.
            node.sources, node.outputs[0].name = list(earlier.sources), earlier.name

    def _may_bypass(self, result: Tensor) -> bool:
        """Every rank is known, and outputs get their names and tensors later."""
        return True

    def _inherit_names(self, node: Node, dropped: set[Node]) -> None:
        """A layer is named only for the nodes that it absorbed."""
