"""Bring an imported model to the form that is planned: with ops fused, and respelled.

Import must give the same graph in every release, since stored files are tied to it. So whatever
improves a graph happens here, on a copy. A tensor that stays keeps its name and its values.
"""

from collections.abc import Collection
from dataclasses import dataclass

from quantkit.ir import Model, Node, Tensor, make_names_unique
from quantkit.ir.parameters import Parameters
from quantkit.ops import WEIGHTS
from quantkit.passes import FUSIONS, Fusion, fuse
from quantkit.passes.respelling import GPU_RESPELLINGS, RESPELLINGS, Respelling
from quantkit.planner.assign.respell import respell_for, respelled_at_best
from quantkit.targets.target import as_computed
from quantkit.working.request import Request

# Plans record both kinds in one list.
_STEPS: tuple[Fusion | Respelling, ...] = (*FUSIONS, *RESPELLINGS, *GPU_RESPELLINGS)
FUSION_NAMES = tuple(step.name for step in _STEPS)
ADDING_TENSORS = frozenset(step.name for step in _STEPS if step.adds_tensors)


@dataclass(frozen=True)
class Prepared:
    model: Model
    # Those that changed it, and why any other that could have was skipped.
    fusions: tuple[str, ...]
    notes: list[str]

    @property
    def respelled(self) -> bool:
        return not {fusion.name for fusion in FUSIONS}.issuperset(self.fusions)


def prepare(
    model: Model,
    request: Request,
    wanted: Collection[str],
    stats_given: bool = False,
) -> Prepared:
    """Layers that a rule picks are left as the rule found them."""
    copy, applied, notes = _fused(model, request, []), list[Fusion](), []
    lacking, allowed = _lacking_kernels(copy, request), set(wanted)
    for fusion in (fusion for fusion in FUSIONS if fusion.name in wanted):
        if not fuse(copy, [fusion], _pinned(copy, request)):
            continue
        new = _lacking_kernels(copy, request) - lacking
        if new and request.wide.static and not stats_given:
            new &= _lacking_kernels(respelled_at_best(copy, request.target), request)
        if new:
            reason = f"the {request.target.name} target has no kernel for the {min(new)} it writes"
        elif fusion.adds_tensors and stats_given:
            reason = "it adds tensors that the statistics have no range for. Give only --data"
        else:
            applied.append(fusion)
            continue
        allowed.remove(fusion.name)
        notes.append(f"The fusion of {fusion.name} was skipped: {reason}.")
        copy = _fused(model, request, applied)
    if _pinned(copy, request) and fuse(copy.copy(), [f for f in FUSIONS if f.name in allowed]):
        notes.append(
            "Some ops were not fused, since a rule picks them. A rule covers only the ops that it "
            "matches among those that `quantkit inspect` lists."
        )
    respelled, said = respell_for(copy, request, wanted, stats_given)
    # Tied weights become one array here, so that each working copy finds them at a glance.
    Parameters(copy)
    return Prepared(copy, (*(fusion.name for fusion in applied), *respelled), notes + said)


def fully_fused(model: Model) -> Model:
    """A copy, as it is prepared when no rule or target stands in the way."""
    model = _with_dense_layers(model)
    fuse(model, FUSIONS)
    return model


def _fused(model: Model, request: Request, fusions: list[Fusion]) -> Model:
    model = _with_dense_layers(model)
    fuse(model, fusions, _pinned(model, request))
    return model


def _with_dense_layers(model: Model) -> Model:
    model = model.copy()
    transposed: dict[Tensor, Tensor] = {}
    for node in model.nodes():
        if node.op == "BATCH_MATMUL":
            _as_dense(node, transposed)
    make_names_unique(model)
    return model


def _pinned(model: Model, request: Request) -> list[Node]:
    return [node for node in model.nodes() if node.name in request.rules]


def _lacking_kernels(model: Model, request: Request) -> set[str]:
    widest = request.precision.without_narrow_weights
    real = (node for node in model.nodes() if any(tensor.is_float for tensor in node.outputs))
    asked = ((node, widest if node.op in WEIGHTS else as_computed(node, widest)) for node in real)
    return {node.op for node, precision in asked if request.target.refusal(node, precision)}


def _as_dense(node: Node, transposed: dict[Tensor, Tensor]) -> None:
    """A product with a constant matrix is a dense layer, which has a scale for each channel."""
    source, weights = node.operands
    if weights.data is None or weights.data.ndim != 2 or not weights.is_float:
        return
    if source.data is not None or node.options.get("adj_x"):
        return
    if not node.options.get("adj_y"):
        if weights not in transposed:
            transposed[weights] = Tensor.constant(weights.name, weights.data.T.copy())
        weights = transposed[weights]
    node.op, node.inputs = "FULLY_CONNECTED", [source, weights, None]
    node.options, node.carried = {"keep_num_dims": True}, {}
