"""Pick layers by the names that they had in the source model."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import translate

from quantkit.ir import Model, Node
from quantkit.ir.flow import CARRIERS, Dependencies


def named(nodes: Iterable[Node], globs: Sequence[str]) -> set[Node]:
    """The layers with a name in which a glob matches a run of whole "/"-separated steps."""
    forms = [form.format(g) for g in globs for form in ("{}", "{}/*", "*/{}", "*/{}/*")]
    pattern = re.compile("|".join(map(translate, forms)))
    return {
        node
        for node in nodes
        if any(name in globs or pattern.match(name) for name in (*node.sources, node.name))
    }


def descendants(model: Model, ancestors: Iterable[Node]) -> set[Node]:
    """The layers that read, directly or not, what the ancestors compute within one call."""
    dependencies = Dependencies(model.nodes())
    for node in model.nodes():
        if node.op in CARRIERS:
            dependencies.add(node.operands, list(node.outputs))
    reached = dependencies.after(tensor for node in ancestors for tensor in node.outputs)
    return {node for tensor in reached for node in tensor.readers}
