"""Write an op that a target lacks, or that integers cannot hold, as ops that serve."""

from collections.abc import Callable, Collection
from functools import partial

from quantkit.ir import Model, Names, Node, check
from quantkit.ops import op_names
from quantkit.passes.elementwise import ELEMENTWISE
from quantkit.passes.fusion import fold
from quantkit.passes.fusion.editor import Editor
from quantkit.passes.respelling import (
    activations,
    arithmetic,
    decisions,
    fourier,
    movement,
    reductions,
    volumes,
)
from quantkit.passes.respelling.draft import Draft
from quantkit.passes.respelling.rule import Demand, Respelling, Shortfall

_CHEAP, _LAST_RESORT = Shortfall.STAYS_FLOAT, Shortfall.REFUSED
_in_place = partial(Respelling, when=_CHEAP, adds_tensors=False)
_CURVE_ENDS = "ADD DIV LOG MUL NEG SELECT SELECT_V2 SUB"
_BY_SEGMENT = " ".join(f"UNSORTED_SEGMENT_{kind}" for kind in ("MAX", "MIN", "PROD", "SUM"))
JUMPS = "has jumps, near which one rounding makes a large error that the verdict may miss"

# A pattern comes before the rules for its parts.
RESPELLINGS = (
    Respelling("sigmoids", _CURVE_ENDS, activations.plain, _CHEAP, unquantizable=True),
    Respelling("softplus", _CURVE_ENDS, activations.soft, unquantizable=True),
    _in_place(
        "finite-guards",
        "SELECT SELECT_V2",
        decisions.finite_guard,
        when=_LAST_RESORT,
        unquantizable=True,
    ),
    Respelling("upsampling", "RESHAPE", movement.upsampling, _CHEAP, culprit=movement.tile_before),
    _in_place("squares", "POW SQUARE", arithmetic.square, always=True),
    _in_place("negation", "NEG", arithmetic.negation, always=True),
    _in_place("computed-weights", "FULLY_CONNECTED", reductions.computed_weights, always=True),
    _in_place("selection", "SELECT SELECT_V2", decisions.selection),
    _in_place("one-hot", "ONE_HOT", decisions.one_hot, when=Shortfall.STRANDED),
    _in_place("buckets", "BUCKETIZE", decisions.buckets, when=_LAST_RESORT),
    _in_place("any", "REDUCE_ANY", reductions.any_true),
    Respelling("powers", "POW", arithmetic.power),
    Respelling("division", "DIV", arithmetic.division),
    Respelling(
        "floor-division",
        "FLOOR_DIV FLOOR_MOD",
        arithmetic.floor_division,
        _LAST_RESORT,
        caveat=JUMPS,
    ),
    Respelling(
        "general-powers",
        "POW",
        arithmetic.general_power,
        _LAST_RESORT,
        caveat="holds only for a base of 1e-6 or more",
    ),
    Respelling("angles", "ATAN2", arithmetic.angle, _LAST_RESORT, caveat=JUMPS),
    Respelling("running-sums", "CUMSUM", reductions.running_sum),
    Respelling("halving", " ".join(reductions.PAIRWISE), reductions.by_halves),
    Respelling("grouped-rows", _BY_SEGMENT, reductions.by_segment),
    Respelling("spectra", "COMPLEX_ABS IMAG REAL", fourier.spectrum, _LAST_RESORT),
    Respelling("sums", "ADD_N", arithmetic.sum_of_many, _CHEAP),
    Respelling("clamps", "RELU_0_TO_1 RELU_N1_TO_1", arithmetic.clamp, _CHEAP),
    Respelling(
        "gelu", "GELU", arithmetic.gelu, _LAST_RESORT, caveat="is approximate, within 0.003"
    ),
    Respelling("conv3d", "CONV_3D", volumes.convolution, _CHEAP),
    Respelling("conv3d-transpose", "CONV_3D_TRANSPOSE", volumes.transposed_convolution),
    Respelling("tiling", "TILE", movement.tiling),
    Respelling("broadcasting", "BROADCAST_TO", movement.broadcasting),
    Respelling("long-joins", "CONCATENATION", movement.long_join),
    Respelling("slicing", "SLICE STRIDED_SLICE", movement.slicing),
    Respelling("transposition", "TRANSPOSE", movement.transposition),
    Respelling("padding", "PAD PADV2", movement.padding),
    Respelling("padded-blocks", "SPACE_TO_BATCH_ND", movement.padded_blocks, _CHEAP),
)


def respell(
    model: Model,
    demand: Demand,
    admits: Callable[[Respelling, Node, Shortfall], bool],
    pinned: Collection[Node] = (),
) -> dict[Respelling, list[Node]]:
    """Edit the model. Returns the nodes that each rule replaced, or had a part in replacing.

    `admits` has the last word, given what would become of the op. A pattern takes in no `pinned`
    node but its last.
    """
    editor = Editor(model, Names.of(model), pinned)
    done: dict[Respelling, list[Node]] = {}

    def apply(rule: Respelling, editor: Editor) -> None:
        ops = op_names(rule.ops)
        for node in reversed([node for node in model.nodes() if node.op in ops]):
            if not (culprit := rule.culprit(node)):
                continue
            lack = Shortfall.NONE if rule.unquantizable else demand.shortfall(culprit, culprit)
            stake = demand.unquantizable(node) if rule.unquantizable else lack
            if stake < rule.when or any(t.is_variable or t.quantization for t in node.tensors):
                continue
            # What is left of a curve is written as segments, once its range is known.
            later = ELEMENTWISE if demand.wanted(node).static else ()
            draft = Draft(editor, node, demand, RESPELLINGS, later)
            # Values that fit are a gain even if an op stays float, where float is cheap.
            to_beat = max(stake, Shortfall.STRANDED) if rule.unquantizable else stake
            result = draft.attempt(rule, node, to_beat)
            if result and _is_needed(node) and admits(rule, node, lack):
                draft.commit(result)
                for used in dict.fromkeys(draft.used):
                    done.setdefault(used, []).append(node)

    if editor.run([partial(apply, rule) for rule in RESPELLINGS]):
        check(model, after="respelling")
    return done


def _is_needed(node: Node) -> bool:
    """False once the pattern that it was part of has been replaced."""
    pending, seen = [node], {node}
    while pending:
        outputs = pending.pop().outputs
        readers = [reader for tensor in outputs for reader in tensor.readers]
        if not outputs or any(t.is_returned for t in outputs) or len(seen) > 64:
            return True
        pending += [reader for reader in dict.fromkeys(readers) if reader not in seen]
        seen.update(readers)
    return any(step.has_effects() for step in seen)


def fuse_into_volumes(model: Model, pinned: Collection[Node]) -> None:
    """3-D convolutions take in what follows them only once they are 2-D."""
    passes = volumes.steps_before_reshapes, fold.scales_and_offsets, fold.activations
    if Editor(model, Names.of(model), pinned).run(passes):
        check(model, after="fusing into 3-D convolutions")
