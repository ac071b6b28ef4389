"""What a request asks of each op, as the respellings need to know it."""

import re
from dataclasses import dataclass, replace

from quantkit.ir import Model, Names, Node
from quantkit.passes.elementwise import ELEMENTWISE
from quantkit.passes.fusion.editor import Editor
from quantkit.passes.respelling import Shortfall, segments
from quantkit.passes.respelling.runs import Curve
from quantkit.precision import FLOAT, INT8, Precision
from quantkit.working.request import LayerRule, Request

# How the editor names an op that it puts in front of another.
_INSERTED = re.compile(r"(.+)/[a-z0-9_]+(#\d+)?")


@dataclass(frozen=True)
class RequestDemand:
    request: Request

    def rule(self, node: Node) -> LayerRule | None:
        """The ops that stand for a layer follow its rule, but for the range of its result."""
        name, rules = node.name, self.request.rules
        while name not in rules and (parts := _INSERTED.fullmatch(name)):
            if (name := parts[1]) not in node.sources:
                return None
        rule = rules.get(name)
        return replace(rule, output_range=None) if rule and name != node.name else rule

    def wanted(self, node: Node) -> Precision:
        rule = self.rule(node) if self.request.rules else None
        return (rule and rule.precision) or self.request.precision

    def shortfall(self, node: Node, in_place_of: Node) -> Shortfall:
        declines = self.request.target.declines
        least = Shortfall.STRANDED if declines and declines(node) else Shortfall.NONE
        return max(least, self._of_kernels(node, in_place_of))

    def _of_kernels(self, node: Node, in_place_of: Node) -> Shortfall:
        request, wanted = self.request, self.wanted(in_place_of)
        quantized = wanted.static and any(tensor.is_float for tensor in node.tensors)
        choices = (wanted.without_narrow_weights, *([INT8] if request.wide.static else []))
        if quantized and not all(request.target.refusal(node, choice) for choice in choices):
            return Shortfall.NONE
        if request.target.refusal(node, FLOAT):
            return Shortfall.REFUSED
        return self._in_float(in_place_of) if quantized else Shortfall.NONE

    def lacks_wanted(self, node: Node) -> bool:
        wanted = self.wanted(node).without_narrow_weights
        return wanted.static and self.request.target.refusal(node, wanted) is not None

    def unquantizable(self, node: Node) -> Shortfall:
        shortfall = self._in_float(node)
        # Only the search would widen it.
        untried = shortfall == Shortfall.STAYS_FLOAT and self.request.effort == "fast"
        # What integers cannot hold, float16 cannot either.
        if untried or self.request.target.computes_in_float16:
            return max(shortfall, Shortfall.STRANDED)
        return shortfall

    def _in_float(self, node: Node) -> Shortfall:
        if not self.wanted(node).static:
            return Shortfall.NONE
        if self.request.integer_only:
            return Shortfall.REFUSED
        return Shortfall.STRANDED if self.request.wide.static else Shortfall.STAYS_FLOAT

    def pinned(self, model: Model) -> list[Node]:
        """The layers whose rules would be lost if a longer pattern took them in."""
        ruled = ((node, self.request.rules.get(node.name)) for node in model.nodes())
        return [n for n, rule in ruled if rule and (rule.output_range or not self.wanted(n).static)]

    def needs_segments(self, node: Node) -> bool:
        is_real = node.op in ELEMENTWISE and node.outputs[0].is_float and self.wanted(node).static
        return is_real and self.shortfall(node, node) == Shortfall.REFUSED

    def curves(self, model: Model) -> list[Curve]:
        """Those that only segments can stand for."""
        editor = Editor(model, Names(), self.pinned(model))
        return segments.lacking_curves(editor, self.needs_segments)
