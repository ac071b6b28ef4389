"""What a plan costs on the target, and the layers that run faster outside their recipe."""

from dataclasses import replace

from quantkit.execution import Program, RuntimeFailure
from quantkit.execution.failure import HostFailure
from quantkit.ir import Model, Node
from quantkit.ops import MULTIPLYING, WEIGHTS, real_activations
from quantkit.plan import Plan
from quantkit.planner.assign.for_speed import conversion_cost
from quantkit.planner.assign.int4_scales import MOST_NOISE, slow_in_blocks
from quantkit.planner.builder import PlanBuilder, encode
from quantkit.planner.choices import Choices
from quantkit.precision import (
    DYNAMIC_INT4_PER_CHANNEL,
    DYNAMIC_INT8,
    FLOAT,
    INT8,
    WEIGHTS_INT8,
    Precision,
)
from quantkit.rewriter import rewrite
from quantkit.targets.costs import NOTICEABLE, largest_size
from quantkit.targets.target import Target
from quantkit.working.copy import WorkingCopy

# Ops that split a small model are also widened if they take this share of its time.
_NOTICEABLE_SHARE = 0.1
# On fewer values than this, such as a classifier's scores, no kernel is slow.
_FEW_VALUES = 256


def estimated_cost(target: Target, model: Model, layers: dict[Node, Precision]) -> float:
    """Of the layers at these precisions, with the conversions between them."""
    conversions = conversion_cost(target, real_activations(model.tensors()), layers)
    return conversions + sum(target.cost(node, precision) for node, precision in layers.items())


def precisions_of(work: WorkingCopy | Plan) -> dict[Node, Precision]:
    return {node: layer.precision for node, layer in work.layers.items()}


def faster_precisions(builder: PlanBuilder, choices: Choices) -> dict[str, Precision]:
    """For `Request.for_speed`. `choices` are those of a plan that needs no trials."""
    request = builder.request
    if not request.target.costs.declined:
        return {}
    if request.precision.dynamic:
        work = builder.working_copy(Choices())
        return _slow_when_dynamic(work) | _faster_per_channel(work)
    # Integer inputs or outputs are a sign of an NPU, which a float op would split.
    floats = not request.integer_only and request.input_type == request.output_type == "float32"
    if request.precision == INT8 and floats and not builder.ranges_are_pinned:
        return _slow_in_int8(builder.working_copy(choices), choices)
    return {}


def _free(work: WorkingCopy, precision: Precision) -> list[Node]:
    return [n for n in work.layers if work.precision(n) == precision and not work.rule(n).origin]


def _slow_when_dynamic(work: WorkingCopy) -> dict[str, Precision]:
    target = work.request.target
    return {
        node.name: WEIGHTS_INT8
        for node in _free(work, DYNAMIC_INT8)
        if node.op in MULTIPLYING
        and (
            target.costs.price(node, DYNAMIC_INT8) > target.costs.price(node, FLOAT)
            or _loss(target, node, DYNAMIC_INT8) > NOTICEABLE / 5
        )
    }


def _faster_per_channel(work: WorkingCopy) -> dict[str, Precision]:
    """By the weights' own error. A search then chooses again, by the outputs'."""
    return {
        node.name: DYNAMIC_INT4_PER_CHANNEL
        for matrix in slow_in_blocks(work)
        if matrix.error_ratio * MOST_NOISE >= 1
        for node in matrix.nodes
    }


def _loss(target: Target, node: Node, precision: Precision) -> float:
    return target.cost(node, precision) - target.cost(node, FLOAT)


def _slow_in_int8(work: WorkingCopy, choices: Choices) -> dict[str, Precision]:
    """Products of two activations, and the ops that the delegate takes only in float."""
    target, layers = work.request.target, precisions_of(work)
    free = [node for node in _free(work, INT8) if node.op not in WEIGHTS]
    products = [node for node in free if node.op == "BATCH_MATMUL"]
    others = [node for node in free if node.op != "BATCH_MATMUL"]
    bar = min(NOTICEABLE, _NOTICEABLE_SHARE * estimated_cost(target, work.model, layers))

    def matter(nodes: list[Node]) -> bool:
        large = (node for node in nodes if largest_size(node) >= _FEW_VALUES)
        return sum(map(target.costs.of_declined, large)) > bar

    slow = [
        node
        for node in products
        if _loss(target, node, INT8) > NOTICEABLE and len(real_activations(node.operands)) == 2
    ]
    if matter(others):
        names = _declined_only_in_int8(work, choices)
        declined = [node for node in others if node.name in names]
        slow += declined if matter(declined) else []
    return {node.name: FLOAT for node in slow}


def _declined_only_in_int8(work: WorkingCopy, choices: Choices) -> set[str]:
    with Program(work.request.target.runtime) as program:
        try:
            quantized = _declined(program, rewrite(encode(work, choices)[0]))
            return quantized and quantized - _declined(program, work.model)
        except HostFailure:
            raise
        except RuntimeFailure:
            # The verifier will say what is wrong with the file.
            return set()


def _declined(program: Program, model: Model) -> set[str]:
    names: set[str] = set()
    for signature in model.signatures:
        program.load(replace(model, signatures=[signature]), "candidate.tflite")
        names.update(found.declined if (found := program.division()) else ())
    # The rewriter passes an output's name on to its float form.
    return {name.removesuffix(":int8") for name in names}
