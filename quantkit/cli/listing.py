"""`quantkit inspect`, for people."""

from itertools import groupby
from typing import Any

from quantkit.escaping import printable
from quantkit.report.wording import size_text, table


def listing(description: dict[str, Any]) -> str:
    traits = ["quantized" if description["quantized"] else "float"]
    traits += [size_text(description["size"])] if description["size"] else []
    traits += ["with state"] if description["has_state"] else []
    facts = [
        ["Model", f"{description['model']} ({', '.join(traits)})"],
        ["Weights", _counts(description["parameters"])],
        ["Ops", _counts(description["ops"])],
        *([["Metadata", ", ".join(description["metadata"])]] if description["metadata"] else []),
        *(["Note", note] for note in description["notes"]),
    ]
    lines = table(facts)
    for signature in description["signatures"]:
        ports = [
            [role, port["name"], _type(port), _parameters(port)]
            for role in ("input", "output")
            for port in signature[f"{role}s"]
        ]
        lines += ["", printable(f"Signature {signature['key']}"), *table(ports, indent="  ")]
    for graph, layers in groupby(description["layers"], lambda layer: layer["graph"]):
        rows = [[x["op"], _type(x["output"]), _type(x["weights"]), _names(x)] for x in layers]
        names = "names, as rules match them" if description["takes_rules"] else "names"
        header = ["op", "output", "weights", names]
        lines += ["", printable(f"Graph {graph}"), *table([header, *rows], indent="  ")]
    return "\n".join(lines)


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"


def _type(tensor: dict[str, Any] | None) -> str:
    if tensor is None:
        return ""
    shape = tensor["shape"]
    sizes = "..." if shape is None else ",".join("?" if n < 0 else str(n) for n in shape)
    return f"{tensor['dtype']}[{sizes}]"


def _parameters(port: dict[str, Any]) -> str:
    if port["scale"] is None:
        return ""
    return f"scale {port['scale']:.9g}, zero point {port['zero_point']}"


def _names(layer: dict[str, Any]) -> str:
    """The first name whole, and of the others only the scopes that add something."""
    shown: list[str] = layer["names"][:1]
    for name in layer["names"][1:]:
        scope = name.rpartition("/")[0] or name
        if not any(_within(seen, scope) or _within(scope, seen) for seen in shown):
            shown.append(scope)
    return "; ".join(shown)


def _within(name: str, scope: str) -> bool:
    return f"{name}/".startswith(f"{scope}/")
