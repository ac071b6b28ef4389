"""What a respelling is, and when it is called for."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Protocol

from quantkit.ir import Node, Tensor
from quantkit.precision import Precision

if TYPE_CHECKING:
    from quantkit.passes.respelling.draft import Draft


class Shortfall(IntEnum):
    """What becomes of an op that is left as it is."""

    NONE = 0
    STAYS_FLOAT = 1
    # It stays float where that is a last resort, as beside an NPU, or stays coarse.
    STRANDED = 2
    REFUSED = 3


class Demand(Protocol):
    """What is asked of the ops. The planner answers, from the target and the request."""

    def shortfall(self, node: Node, in_place_of: Node) -> Shortfall:
        """Of a node that does some of the work of another, or of itself."""

    def unquantizable(self, node: Node) -> Shortfall:
        """Of a node that has a kernel, if integers cannot hold its values."""

    def lacks_wanted(self, node: Node) -> bool:
        """Whether it has no kernel for the integers that are wanted, even if it has for others."""

    def wanted(self, node: Node) -> Precision: ...


@dataclass(frozen=True)
class Respelling:
    # Saved plans record it, so it is never removed or given another meaning.
    name: str
    # With spaces between them.
    ops: str
    # Drafts the ops that give the node's result, before its activation. None if it cannot.
    write: Callable[["Draft", Node], Tensor | None]
    # The least that it is worth its price for.
    when: Shortfall = Shortfall.STRANDED
    # It can make a float activation that the model lacked, for which statistics have no range.
    adds_tensors: bool = True
    # The op that the target must lack, where that is not the last of the pattern.
    culprit: Callable[[Node], Node | None] = lambda node: node
    # It replaces ops whose values integers cannot hold, whether or not they have kernels.
    unquantizable: bool = False
    # It also replaces an op that would only fall back to narrower integers.
    keeps_precision: bool = False
    # `write` applies the node's activation itself.
    activates: bool = False
    # Plans from before respellings were recorded had it, so it runs whatever a plan says.
    always: bool = False
    # What the user is told of it, unless it is exact.
    caveat: str = ""
