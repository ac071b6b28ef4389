"""A GPU gathers from a float16 table only into float16, and not through a DEQUANTIZE."""

from collections.abc import Callable

import numpy as np

from quantkit.ir import Model, Names, Node, Tensor
from quantkit.numerics import fits_float16
from quantkit.passes.fusion.editor import Editor


def gather_in_float16(model: Model, is_wanted: Callable[[Node], bool]) -> None:
    """Halve each constant table, and cast the rows that are taken from it."""
    halved: dict[Tensor, Tensor] = {}

    def rewrite(editor: Editor) -> None:
        for node in filter(is_wanted, editor.nodes("GATHER")):
            table, ids = node.operands
            if not table.is_float or table.data is None or not fits_float16(table.data):
                continue
            if table not in halved:
                halved[table] = editor.constant(node, table.data.astype(np.float16), "float16")
            rows = editor.insert(node, "GATHER", [halved[table], ids], like=node.outputs[0])
            rows.options, rows.outputs[0].dtype = node.options, "float16"
            editor.rewrite(node, "CAST", rows.outputs)

    Editor(model, Names.of(model)).run([rewrite])
