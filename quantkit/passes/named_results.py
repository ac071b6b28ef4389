"""Find the tensor that a name from the source model stands for.

A converter names an op for all the source's ops that it fused, as "net/relu/Relu;net/stem/Conv2D".
Those names are all that tells whether the op ends where a layer did.
"""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from quantkit.errors import QuantkitError
from quantkit.ir import Model, Node, Signature, Tensor
from quantkit.ir.flow import Dependencies
from quantkit.ir.names import joined_names

# The last step of a source op's name.
_PRODUCT = re.compile(r"(conv(\dd|olution)|depthwise|matmul|separable_conv)[^/]*$", re.IGNORECASE)
_ACTIVATION = re.compile(r"(relu|clip_by_value|m(in|ax)imum)[^/]*$", re.IGNORECASE)
_ARITHMETIC = re.compile(r"(batchnorm|add|sub|mul|div)[^/]*$", re.IGNORECASE)
_MOST_LISTED = 4


def result_named(signature: Signature, name: str) -> Tensor | None:
    """An output, a tensor, or the result of a layer or of one of its ops, in that order."""
    if name in signature.outputs:
        return signature.output_tensors()[name]
    results = [tensor for node in signature.graph.nodes for tensor in node.outputs]
    if exact := [tensor for tensor in results if tensor.name == name]:
        return exact[0]
    layer = _full_name(name.removesuffix(":0"), signature.graph.nodes)
    if layer is None:
        return None
    nodes = _ops_of(layer, signature.graph.nodes)
    read = Dependencies(signature.graph.nodes).before(t for node in nodes for t in node.operands)
    last = [tensor for node in nodes for tensor in node.outputs if tensor not in read]
    last = [tensor for tensor in last if tensor.uses] or last
    _check_single(name, [tensor.name for tensor in last], "results")
    return _before_later_layers(last[0], layer) if last else None


def known_names(model: Model) -> list[str]:
    nodes = (node for signature in model.signatures for node in signature.graph.nodes)
    sources = [source for node in nodes for source in node.sources]
    return [*(step for source in sources for step in source.split("/")[:-1]), *sources]


def unknown_name_error(name: str, known: Sequence[str]) -> QuantkitError:
    """`known` is in the order of the ops, and what is meant is likely near the end."""
    spellings = {each.lower(): each for each in reversed(known)}
    close = difflib.get_close_matches(name.lower(), spellings, n=3)
    ending = [each for each in spellings if name and each.endswith(name.lower())]
    similar = [repr(spellings[each]) for each in dict.fromkeys(ending + close)][:3]
    # `inspect` cannot list the names of a model whose tail is refused.
    last = ", ".join(map(repr, list(spellings.values())[:_MOST_LISTED]))
    hint = f"Did you mean {' or '.join(similar)}?" if similar else f"The last names are {last}."
    return QuantkitError(
        f"--outputs names {name!r}, and no layer or computed tensor outside a loop or branch is "
        f"called that. {hint} `quantkit inspect MODEL` lists the layers."
    )


def _check_single(name: str, meanings: Sequence[str], what: str) -> None:
    if len(meanings) > 1:
        listed = ", ".join(map(repr, meanings[:_MOST_LISTED]))
        raise QuantkitError(
            f"--outputs names {name!r}, which stands for {len(meanings)} {what}. Name those that "
            f"you want, such as {listed}."
        )


def _full_name(name: str, nodes: Iterable[Node]) -> str | None:
    """With the scopes around it. A layer called "add" is not any other layer's op of that name."""
    sources = dict.fromkeys(f"/{source}" for node in nodes for source in node.sources)
    layers = [s[: s.index(f"/{name}/")] + f"/{name}" for s in sources if f"/{name}/" in s]
    found = list(dict.fromkeys(layers or (s for s in sources if s.endswith(f"/{name}"))))
    # Weights may lack the outer scopes.
    full = [a[1:] for a in found if not any(b != a and b.endswith(a) for b in found)]
    _check_single(name, full, "layers")
    return full[0] if name and full else None


def _is_of(layer: str, source: str) -> bool:
    return f"{source}/".startswith(f"{layer}/")


def _ops_of(layer: str, nodes: Iterable[Node]) -> list[Node]:
    """A converter also names an op for any layer that has a constant in common with it."""
    named = [node for node in nodes if any(_is_of(layer, source) for source in node.sources)]

    def is_another_layer(node: Node) -> bool:
        own = [source for source in node.sources if _is_of(layer, source)]
        products = [source for source in node.sources if _PRODUCT.search(source)]
        return set(own) < set(products) and node.sources[0] not in own

    return [node for node in named if not is_another_layer(node)] or named


def _before_later_layers(tensor: Tensor, layer: str) -> Tensor:
    """A fused activation can be taken off again. What was folded into weights cannot."""
    node = tensor.producer
    assert node is not None
    fused = [source for source in joined_names(node.name) if source]
    own = [source for source in fused if _is_of(layer, source)]
    if not own or any(map(_ACTIVATION.search, own)):
        return tensor
    linear = [source for source in fused if not _ACTIVATION.search(source)]
    if later := _maybe_later(linear, own):
        raise QuantkitError(
            f"--outputs names {layer!r}, which conversion merged with {later[0]!r}. Name the "
            f"merged op, {tensor.name!r}, or export the model up to this layer."
        )
    if node.activation == "NONE" or linear == fused:
        return tensor
    bare = replace(tensor, name=";".join(linear))
    copy = node.copy({tensor: bare})
    copy.options["fused_activation_function"] = "NONE"
    node.graph.insert_before(node, [copy])
    return bare


def _maybe_later(fused: list[str], own: list[str]) -> list[str]:
    """Of the source's ops that became one, those that may have come after `own`."""
    products = list(filter(_PRODUCT.search, fused))
    others = [source for source in fused if source not in (*own, *products)]
    if any(source in products for source in own):
        return list(filter(_ARITHMETIC.search, others))
    if products and not any(map(_ARITHMETIC.search, own)):
        # Padding or flattening, which the layer after it took in.
        return products
    if fused[0] not in products:
        # Later ops come first.
        return [source for source in others if fused.index(source) < fused.index(own[0])]
    # A dense layer's come in any order, but its own bias is first to be added.
    dense = fused[0].rpartition("/")[0]
    return [s for s in others if _ARITHMETIC.search(s) and not (dense and _is_of(dense, s))]
