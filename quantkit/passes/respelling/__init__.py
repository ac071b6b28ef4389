"""Write an op that a target lacks, or that integers cannot hold, as ops that serve."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from quantkit.ir import Model, Names, Node, check
from quantkit.ops import op_names
from quantkit.passes.elementwise import ELEMENTWISE
from quantkit.passes.fusion import fold, merge
from quantkit.passes.fusion.editor import Editor, has_plain_tensors
from quantkit.passes.respelling import (
    activations,
    arithmetic,
    decisions,
    dilation,
    fourier,
    movement,
    normalizers,
    plain_layers,
    ranks,
    reductions,
    volumes,
)
from quantkit.passes.respelling.draft import Draft
from quantkit.passes.respelling.rule import Demand, Respelling, Shortfall

_CHEAP, _LAST_RESORT = Shortfall.STAYS_FLOAT, Shortfall.REFUSED
_in_place = partial(Respelling, when=_CHEAP, adds_tensors=False)
_plain_layer = partial(_in_place, keeps_precision=True, activates=True)
# Each tensor that these add holds values of the layer's input or result, and so has a range.
_reshaping = partial(Respelling, adds_tensors=False)
_CURVE_ENDS = "ADD DIV LOG MUL NEG SELECT SELECT_V2 SUB"
_BY_SEGMENT = " ".join(f"UNSORTED_SEGMENT_{kind}" for kind in ("MAX", "MIN", "PROD", "SUM"))
JUMPS = "has jumps, near which one rounding makes a large error that the verdict may miss"

_CURVES = (
    Respelling("sigmoids", _CURVE_ENDS, activations.plain, _CHEAP, unquantizable=True),
    Respelling("softplus", _CURVE_ENDS, activations.soft, unquantizable=True),
)
# A pattern comes before the rules for its parts.
RESPELLINGS = (
    *_CURVES,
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
    _reshaping("dense-rows", "FULLY_CONNECTED", plain_layers.dense_on_rows, _LAST_RESORT),
    _reshaping("matrix-stacks", "BATCH_MATMUL", plain_layers.product_of_stacks, _LAST_RESORT),
    _plain_layer("separate-groups", "CONV_2D", plain_layers.group_by_group),
    _plain_layer("separate-activation", "TRANSPOSE_CONV", plain_layers.activation_apart),
    _plain_layer("uncropped-transpose", "TRANSPOSE_CONV", plain_layers.uncropped),
    Respelling("tiling", "TILE", movement.tiling),
    Respelling("broadcasting", "BROADCAST_TO", movement.broadcasting),
    Respelling("long-joins", "CONCATENATION", movement.long_join),
    Respelling("slicing", "SLICE STRIDED_SLICE", movement.slicing),
    _reshaping("transposition", "TRANSPOSE", movement.transposition),
    _reshaping("padding", "PAD PADV2", movement.padding),
    Respelling("padded-blocks", "SPACE_TO_BATCH_ND", movement.padded_blocks, _CHEAP),
)

_REDUCERS = "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM"
_BY_VALUE = " ".join([*(op for op in ELEMENTWISE if op != "SELECT"), "CAST EQUAL NOT_EQUAL PRELU"])
# For what a GPU would leave to the CPU.
GPU_RESPELLINGS = (
    Respelling("dilation", "BATCH_TO_SPACE_ND", dilation.convolution),
    Respelling("space-to-batch", "SPACE_TO_BATCH_ND", dilation.space_to_batch),
    Respelling("batch-to-space", "BATCH_TO_SPACE_ND", dilation.batch_to_space),
    _in_place(
        "softmax-guards", "SELECT SELECT_V2", decisions.finite_guard, culprit=decisions.softmax_test
    ),
    Respelling("full-selection", "SELECT_V2", decisions.full_selection),
    Respelling("tempered-softmax", "SOFTMAX", normalizers.tempered_softmax),
    Respelling("log-softmax", "LOG_SOFTMAX", normalizers.log_softmax),
    Respelling("unit-length", "L2_NORMALIZATION", normalizers.unit_length),
    Respelling("merged-elementwise", _BY_VALUE, ranks.elementwise),
    Respelling("merged-reductions", _REDUCERS, ranks.reduction),
    Respelling("merged-softmax", "SOFTMAX", ranks.softmax),
    Respelling("merged-rows", "FULLY_CONNECTED", plain_layers.dense_on_rows),
    Respelling("merged-products", "BATCH_MATMUL", plain_layers.product_of_stacks),
    Respelling("merged-joins", "CONCATENATION PACK", ranks.joining),
    Respelling("flat-indices", "GATHER", ranks.gathering),
    Respelling("repetition", "BROADCAST_TO TILE", ranks.repetition),
    Respelling("padded-images", "MIRROR_PAD PAD PADV2", ranks.padded_image),
    _in_place("relabelling", "EXPAND_DIMS SQUEEZE", ranks.relabelling),
)
# Once axes are merged, RESHAPEs stand between the steps of a curve and hide it.
IN_GPU_ORDER = tuple(dict.fromkeys((*_CURVES, *GPU_RESPELLINGS, *RESPELLINGS)))


def respell(
    model: Model,
    demand: Demand,
    admits: Callable[[Respelling, Node, Shortfall], bool],
    pinned: Collection[Node] = (),
    rules: Sequence[Respelling] = RESPELLINGS,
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
            if rule.keeps_precision and demand.lacks_wanted(node):
                lack = max(lack, Shortfall.STAYS_FLOAT)
            stake = demand.unquantizable(node) if rule.unquantizable else lack
            if stake < rule.when or not has_plain_tensors(node):
                continue
            # What is left of a curve is written as segments, once its range is known.
            later = ELEMENTWISE if demand.wanted(node).static else ()
            draft = Draft(editor, node, demand, rules, later)
            # Values that fit are a gain even if an op stays float, where float is cheap.
            to_beat = max(stake, Shortfall.STRANDED) if rule.unquantizable else stake
            result = draft.attempt(rule, node, to_beat)
            if result and _is_needed(node) and admits(rule, node, lack):
                draft.commit(result)
                for used in dict.fromkeys(draft.used):
                    done.setdefault(used, []).append(node)

    if editor.run([partial(apply, rule) for rule in rules]):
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


def merge_reshapes(model: Model, pinned: Collection[Node]) -> None:
    if Editor(model, Names.of(model), pinned).run([merge.reshapes]):
        check(model, after="merging reshapes")
