"""Turn variables that nothing writes into constants."""

from dataclasses import replace

from quantkit.ir import Model, Node
from quantkit.ir.flow import CARRIERS, Variable, variables
from quantkit.passes.dead_code import drop_idle_initializers


def freeze_variables(model: Model) -> bool:
    """Such a variable is assigned once, from a constant, by the subgraph that CALL_ONCE runs."""
    initializers = model.initializers()
    if not initializers or not (known := _known_variables(model)):
        return False
    dropped: set[Node] = set()
    for variable in known:
        match variable.assignments:
            case [only] if only.graph in initializers and only.input(1).data is not None:
                dropped.update([only, *variable.reads])
                for read in variable.reads:
                    constant = replace(only.input(1), name=read.name)
                    read.graph.replace_uses({read.outputs[0]: constant})
    for graph in model.graphs:
        graph.nodes = [node for node in graph.nodes if node not in dropped]
    drop_idle_initializers(model)
    return bool(dropped)


def unwritten_variables(model: Model) -> list[str]:
    """The names of variables that are read, though nothing ever gives them a value."""
    return sorted(v.keys[0][1] for v in _known_variables(model) if v.reads and not v.assignments)


def _known_variables(model: Model) -> list[Variable]:
    """Empty if any handle is unclear, since that one could be any variable's."""
    found = variables(model)
    return found if all(map(_is_clear, found)) else []


def _is_clear(variable: Variable) -> bool:
    chosen = any(t.producer and t.producer.op == "IF" and t.readers for t in variable.handles)
    escapes = any(node.op not in CARRIERS for t in variable.handles for node in t.readers)
    return len(variable.keys) == 1 and not chosen and not escapes
